"""The files under format_1/ and format_2/ stand for what users have stored. Never write them again."""

import json

import pytest

import shardmill
from shardmill.storage import Location
from shardmill.tasks.verify import verify
from tests.support.building import ROOT, cli, counting, number_ids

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
