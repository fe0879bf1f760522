"""The files under format_1/, format_2/ and format_3/ stand for what users have stored. Never write them again."""

import json
import shutil

import numpy as np
import pytest

import shardmill
from shardmill.storage import Location
from shardmill.tasks.verify import verify
from tests.support.building import ROOT, cli, counting, number_ids
from tests.support.exporting import export
from tests.support.looking import asked, examples, shown

FROZEN = ROOT / "tests/format"


@pytest.mark.parametrize("name", ["split", "plain"])
def test_format_1_token_pages_still_open(name):
    """Written by shardmill's own page writer, with --pack 16."""
    rows = shardmill.Dataset(FROZEN / "format_1" / f"packed-{name}")
    assert [rows[n] for n in range(len(rows))] == [
        {"input_ids": [*range(1, 16), 0], "doc_lengths": [16]},
        {"input_ids": [*range(16, 25), 0, *range(25, 30), 0], "doc_lengths": [10, 6]},
    ]
    (batch,) = shardmill.Stream(rows, batch_size=2, shuffle=False)
    assert batch["input_ids"].tolist() == [rows[0]["input_ids"], rows[1]["input_ids"]]
    assert batch["position_ids"].tolist() == [[*range(16)], [*range(10), *range(6)]]


def test_what_format_1_stored_still_opens():
    folder = FROZEN / "format_1"
    dataset = shardmill.Dataset(folder / "dataset")
    texts = counting([1, 2, 3, 4, 5, 6, 7, 8, 9] * 2)
    assert [dataset[n] for n in range(len(dataset))] == [
        {"input_ids": ids, "id": n} for n, ids in enumerate(number_ids(texts))
    ]
    stream = shardmill.Stream(folder / "dataset", batch_size=2, seq_len=4, seed=7)
    stream.load_state_dict(json.loads((folder / "state.json").read_text()))
    assert [batch["input_ids"].tolist() for batch in stream] == json.loads((folder / "rest.json").read_text())


@pytest.mark.parametrize("manifests", sorted(FROZEN.glob("*/*/manifests")), ids=lambda path: path.parent.name)
def test_each_verifies(manifests):
    assert verify(Location(manifests.parent)).files > 0


def test_a_dataset_with_a_second_sequence_still_opens():
    (batch,) = shardmill.Stream(FROZEN / "format_2/targets", batch_size=2, shuffle=False)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 0], [5, 0, 0, 0]]
    assert batch["labels"].tolist() == [[4, 0, -100], [6, 7, 0]]


def test_a_curated_dataset_still_has_its_rows_drops_and_origins():
    """It was built from these texts: a, b, a, the test item, e, d, and e with one more word."""
    (a, b, item, d, e), url = counting([8, 8, 13, 8, 60]), FROZEN / "format_2/curated"
    dataset = shardmill.Dataset(url)
    assert [dataset[n]["input_ids"] for n in range(len(dataset))] == number_ids([a, b, e, d])
    found = [json.loads(line) for line in cli("inspect", url, "--dropped", "--json").stdout.splitlines()]
    assert [(f["reason"], f["content"], f["position"], (f.get("repeats") or {}).get("position")) for f in found] == [
        ("evals.jsonl", item, "line 4", None),
        ("exact", a, "line 3", "line 1"),
        ("near", f"{e} 1", "line 7", "line 5"),
    ]


@pytest.mark.parametrize("name", ["format_1/mix.json", "format_2/mix.json", "format_2/continued.json"])
@pytest.mark.parametrize("world_size", [1, 3])
def test_a_state_of_a_mix_gives_the_same_batches_and_keeps_its_order(name, world_size):
    saved, urls = json.loads((FROZEN / name).read_text()), [FROZEN / "format_2/curated", FROZEN / "format_1/dataset"]
    mix = shardmill.Mix(dict(zip(urls, (1, 4) if "continued" in name else (3, 2), strict=True)))
    size, options = 3 // world_size, {"seed": 7, "epochs": 2, "shuffle_window": 4000, "world_size": world_size}
    for rank in range(world_size):
        stream = shardmill.Stream(mix, size, 4, rank=rank, **options)
        stream.load_state_dict(saved["state"])
        assert stream.state_dict() == saved["state"]
        assert [batch["input_ids"].tolist() for batch in stream] == [b[rank * size :][:size] for b in saved["rest"]]


# format_3/ is from the release that brought states of format 3. Its dataset `clean` was built from these texts, each
# with a URL: A, B, A, the test item, E, E with one more word, one on a blocked host, and one that scores too low.
A, B, _, E, BLOCKED, LOW = counting([8, 9, 13, 60, 8, 2])
ITEM = " ".join(str(100 + n * n * 7 % 97) for n in range(13))
THIRD = FROZEN / "format_3"


def test_the_evidence_and_the_whole_text_of_drops_are_still_shown():
    by_line = {found["position"]: found for found in examples(THIRD / "clean")}
    assert by_line["line 4"]["test_item"] == ITEM
    assert by_line["line 6"]["repeats"]["position"] == "line 5"
    assert "blocked.example" in str(by_line["line 7"]["evidence"])
    whole = {found["position"]: found["content"] for found in examples(THIRD / "clean", "--all")}
    assert whole == {"line 3": A, "line 4": ITEM, "line 6": f"{E} 1", "line 7": BLOCKED, "line 8": LOW}


def test_fates_hosts_and_scores_are_still_known():
    assert "row 1" in shown("fate", THIRD / "clean", "--url", "https://site.example/2")
    assert "dropped by dedup as exact" in shown("fate", THIRD / "clean", "--url", "https://site.example/3")
    hosts = [line.split()[:3] for line in shown("inspect", THIRD / "clean", "--by", "host").splitlines()[1:]]
    assert hosts == [["site.example", "7", "3"], ["blocked.example", "1", "0"]]
    dataset = shardmill.Dataset(THIRD / "clean")
    assert [(dataset[n]["text"], dataset[n]["words"]) for n in range(len(dataset))] == [(A, 8), (B, 9), (E, 60)]
    assert "words" in str(asked("inspect", THIRD / "clean")[0]["scores"])


def test_lineage_still_tells_of_an_upstream_dataset_that_is_gone():
    (upstream,) = asked("inspect", THIRD / "tokens")[0]["lineage"]["upstream"]
    assert (upstream["url"], upstream["version"], upstream["job"]["curate"]["dedup"]) == (
        "/data/frozen/clean",
        1,
        "near",
    )
    assert "dedup: near" in shown("inspect", THIRD / "clean", "--job")


def test_masks_from_our_own_page_writer_still_open():
    (batch,) = shardmill.Stream(THIRD / "masked", batch_size=2, shuffle=False)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 0, 5, 6, 0], [7, 8, 9, 10, 11, 12, 0, 0]]
    assert batch["labels"].tolist() == [[-100, -100, 3, 4, 0, -100, 6, 0], [-100] * 3 + [10, 11, 12, 0, -100]]


def test_an_export_is_still_known_to_be_complete(tmp_path):
    output = shutil.copytree(THIRD / "exported", tmp_path / "exported")
    assert np.fromfile(output / "train.bin", np.uint16).tolist() == [n for ids in number_ids([A, B, E]) for n in ids]
    result = export(THIRD / "tokens", output, "bin")
    assert (result.parts_written, result.parts_reused) == (0, 1)


@pytest.mark.parametrize("name", ["changes", "epochs"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_state_of_a_mix_with_changes_or_epochs_gives_the_same_batches(name, world_size):
    saved, tokens, plain = json.loads((THIRD / f"{name}.json").read_text()), THIRD / "tokens", THIRD / "plain"
    if name == "changes":
        mix = shardmill.Mix({tokens: 3, plain: 1}, changes={4: {tokens: 1, plain: 2}, 9: {plain: 1}})
    else:
        mix = shardmill.Mix.from_epochs({tokens: 2, plain: 0.5})
    size = 2 // world_size
    for rank in range(world_size):
        stream = shardmill.Stream(mix, size, 4, seed=7, epochs=2, rank=rank, world_size=world_size)
        stream.load_state_dict(saved["state"])
        assert [batch["input_ids"].tolist() for batch in stream] == [b[rank * size :][:size] for b in saved["rest"]]
