"""Datasets that are made of datasets."""

import json

import deltalake
import pyarrow as pa
import pytest

from shardmill.errors import UsageError
from tests.support.building import build, column, counting, write

TEXTS = counting([2] * 2000)


@pytest.fixture(params=["text", "tokens"])
def chain(request, tmp_path, numbers):
    """Return a function that builds a dataset of the one that it built last, and returns the sizes of its splits."""
    sources = [write(tmp_path / "in.jsonl", TEXTS)]

    def build_next(**options):
        sources.append(tmp_path / str(len(sources)))
        built = build(sources[-2], sources[-1], numbers if request.param == "tokens" else None, **options)
        return {name: split.rows for name, split in built.manifest.splits.items()}

    return build_next


def test_each_sample_takes_its_share_of_the_one_before(chain):
    rows = len(TEXTS)
    for options in [{"sample": 0.5}, {"sample": 0.5}, {}, {"sample": 0.5}, {"sample": 0.5, "seed": 1}]:
        before, rows = rows, chain(**options)["train"]
        assert rows / before == pytest.approx(options.get("sample", 1), abs=0.1)


def test_each_validation_fraction_moves_its_share_of_what_is_left(chain):
    rows = len(TEXTS)
    for options in [{"validation_fraction": 0.3}, {"validation_fraction": 0.3}, {}, {"validation_fraction": 0.2}]:
        splits = chain(**options)
        assert 1 - splits["train"] / rows == pytest.approx(options.get("validation_fraction", 0), abs=0.06)
        assert sum(splits.values()) == len(TEXTS)
        rows = splits["train"]


def test_a_manifest_that_counts_no_draws_shows_its_own_by_its_recipe(chain, tmp_path):
    rows = chain(sample=0.5)["train"]
    path = tmp_path / "1/manifests/00000001.json"
    path.write_text(
        json.dumps({name: value for name, value in json.loads(path.read_text()).items() if name != "draws"})
    )
    assert chain(sample=0.5)["train"] / rows == pytest.approx(0.5, abs=0.1)


def save_dataset(texts, folder):
    build(write(folder.with_suffix(".jsonl"), texts), folder, replace=True)


def save_delta_table(texts, folder):
    deltalake.write_deltalake(folder, pa.table({"text": texts}), mode="overwrite")


@pytest.mark.parametrize("save", [save_dataset, save_delta_table])
def test_an_edit_upstream_is_followed_but_a_great_loss_is_not(tmp_path, save):
    for texts in (TEXTS, ["edited", *TEXTS[1:]]):
        save(texts, tmp_path / "upstream")
        build(tmp_path / "upstream", tmp_path / "out")
        assert column(tmp_path / "out", "text") == texts
    save(TEXTS[:5], tmp_path / "upstream")
    with pytest.raises(UsageError, match="keep only"):
        build(tmp_path / "upstream", tmp_path / "out")
    save(TEXTS, tmp_path / "another")
    with pytest.raises(UsageError, match="keep only 0 B"):
        build(tmp_path / "another", tmp_path / "out")
