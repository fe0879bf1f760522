"""What an upgrade does to the shards of an earlier revision."""

from unittest.mock import patch

import numpy as np
import pytest

from shardmill.pipeline.stages import split
from shardmill.storage import Location
from shardmill.tasks.build import revisions
from shardmill.tasks.build.shard import ShardWork
from shardmill.tasks.verify import verify
from tests.support.building import build, counting, write
from tests.support.prose import page

TEXTS = counting([6] * 40) * 2


def build_and_count_attempts(*arguments, **options):
    with patch.object(ShardWork, "_attempt", autospec=True, side_effect=ShardWork._attempt) as attempt:
        return build(*arguments, **options), attempt.call_count


@pytest.mark.parametrize("options", [{}, {"dedup": "exact"}, {"dedup": "near", "max_tokens": 100}])
def test_a_new_revision_that_changes_nothing_publishes_nothing(tmp_path, numbers, monkeypatch, options):
    arguments = (write(tmp_path / "in.jsonl", TEXTS), tmp_path / "out", numbers)
    build(*arguments, shard_size=1000, **options)
    files = sorted(tmp_path.glob("out/[cdo]*/**/*"))

    monkeypatch.setattr(revisions, "REVISION", revisions.REVISION + 1)
    checked, attempts = build_and_count_attempts(*arguments, shard_size=1000, **options)
    assert attempts > 0
    assert (checked.is_new, checked.built, checked.manifest.version) == (False, 0, 1)
    assert sorted(tmp_path.glob("out/[cdo]*/**/*")) == files
    verify(Location(tmp_path / "out"))
    assert build_and_count_attempts(*arguments, shard_size=1000, **options)[1] == 0


def test_revision_3_builds_again_only_the_shards_that_it_can_change(tmp_path, numbers, monkeypatch):
    splits = {name: [write(tmp_path / f"{name}.jsonl", TEXTS)] for name in ("train", "train_sft", "test")}
    options = {"splits": splits, "validation_fraction": 0.5}
    with monkeypatch.context() as earlier:
        earlier.setattr(revisions, "REVISION", 2)
        earlier.setattr(split, "is_training", lambda name: name == "train")
        assert build([], tmp_path / "out", numbers, **options).manifest.splits["train_sft"].rows == len(TEXTS)

    mended, attempts = build_and_count_attempts([], tmp_path / "out", numbers, **options)
    assert (attempts, mended.built, mended.manifest.version) == (1, 1, 2)
    assert mended.manifest.splits["train_sft"].rows == mended.manifest.splits["train"].rows


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"dedup": "near"}, ("shardmill.dedup.minhash._sketch", lambda values: np.zeros((len(values), 8), np.uint64))),
        ({"filter": "fineweb", "dedup": "exact"}, ("shardmill.curate.filters._with_line_feeds", lambda texts: texts)),
    ],
)
def test_revision_4_brings_back_the_documents_that_curation_lost(tmp_path, monkeypatch, options, fault):
    texts = [f"{page('template', 30)}\n{page(n, 20)}".replace("\n", "\r\n" if n else "\n") for n in range(200)]
    source = write(tmp_path / "in.jsonl", texts)
    with monkeypatch.context() as earlier:
        earlier.setattr(revisions, "REVISION", 3)
        earlier.setattr(*fault)
        assert build(source, tmp_path / "out", **options).counts.rows < 195
    assert build(source, tmp_path / "out", **options).counts.rows == 200
