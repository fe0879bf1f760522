import csv
import io
import json
import random
import shutil
import zipfile
from itertools import islice

import pyarrow as pa
import pytest
from click.testing import CliRunner

import shardmill
from shardmill.cli import cli
from shardmill.errors import DatasetError, UsageError
from shardmill.storage import Location
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support.building import ROOT, build, counting, jsonl, write
from tests.support.files import parquet

TEXTS = counting(random.Random(0).choices([1, 3, 9], k=400))
TEXT_OF = {int(word): number for number, text in enumerate(TEXTS) for word in text.split()}


def trace(folder, state, *arguments):
    write(folder / "state.json", json.dumps(state))
    words = ["trace", "--state", *map(str, [folder / "state.json", *arguments])]
    output = CliRunner().invoke(cli, words, standalone_mode=False, catch_exceptions=False).output
    return list(map(json.loads, output.splitlines())) if "--json" in words else output


def as_jsonl(folder):
    """With blank and bad lines, which count as lines too."""
    lines, places = [], []
    for number, text in enumerate(TEXTS):
        lines += [b"\n"] * (number % 7 == 0) + [b"{bad\n"] * (number % 50 == 9) + [jsonl([text])]
        places.append((f"{folder}/a.jsonl", f"line {len(lines)}"))
    write(folder / "a.jsonl", b"".join(lines))
    return places


def as_csv(folder):
    out, places = io.StringIO(), []
    csv.writer(out).writerow(["text", "note"])
    for number, text in enumerate(TEXTS):
        places.append((f"{folder}/a.csv", f"line {out.getvalue().count(chr(10)) + 1}"))
        csv.writer(out).writerow([text, "more\nlines" * (number % 3)])
    write(folder / "a.csv", out.getvalue())
    return places


def as_parquet(folder):
    write(folder / "a.parquet", parquet(pa.table({"text": TEXTS}), 30))
    return [(f"{folder}/a.parquet", f"row {number + 1}") for number in range(400)]


def as_small_files(folder):
    write(folder / "0.jsonl", TEXTS[:10])
    with zipfile.ZipFile(folder / "1.zip", "w") as archive:
        for part in range(1, 40):
            archive.writestr(f"é/{part:02}.txt", "\n".join(TEXTS[10 * part :][:10]))
    names = ["0.jsonl", *(f"1.zip/é/{part:02}.txt" for part in range(1, 40))]
    return [(f"{folder}/{names[number // 10]}", f"line {number % 10 + 1}") for number in range(400)]


@pytest.mark.parametrize("source", [as_jsonl, as_csv, as_parquet, as_small_files])
@pytest.mark.parametrize(("pack", "seq_len"), [(None, None), (None, 16), (8, None)])
def test_every_token_of_a_step_leads_to_its_line(tmp_path, numbers, source, pack, seq_len):
    places, output = source(tmp_path / "in"), tmp_path / "out"
    build(tmp_path / "in", output, numbers, shard_size=2500, max_rejected=0.5, pack=pack, validation_fraction=0.3)
    for split in ("train", "validation"):
        stream = shardmill.Stream(shardmill.Dataset(output, split), 25, seq_len, epochs=None)
        batch = next(islice(stream, 9, None))["input_ids"].tolist()
        samples = trace(tmp_path, stream.state_dict(), output, "--step", 9, "--json")
        for ids, sample in zip(batch, samples, strict=True):
            traced = [token for piece in sample["documents"] for token in piece["values"]["input_ids"]]
            assert traced + [0] * (len(ids) - len(traced)) == ids
            for piece in sample["documents"]:
                words = [word for word in piece["decoded"].split() if word != "<end>"]
                assert {places[TEXT_OF[int(word)]] for word in words} <= {(*piece["files"], piece["place"])}


def test_lines_that_were_appended_are_counted_on(tmp_path, numbers):
    for rows in (9000, 9004):
        build(write(tmp_path / "a.jsonl", list(map(str, range(1, rows + 1)))), tmp_path / "out", numbers)
    state = shardmill.Stream(tmp_path / "out", 4, shuffle=False).state_dict()
    assert "a.jsonl, line 9003: 2 tokens\n  9003 <end>" in trace(tmp_path, state, tmp_path / "out", "--step", 2250)


def test_a_continued_mix_is_traced_from_its_datasets_in_any_order(make_dataset, tmp_path):
    parts = [make_dataset(50, start, output=tmp_path / str(start)) for start in (1, 5001)]
    old, new = shardmill.Stream(parts[0], 2, 8), shardmill.Stream(shardmill.Mix(dict.fromkeys(parts, 1)), 4, 8)
    list(islice(old, 3))
    new.continue_from(old.state_dict())
    samples = trace(tmp_path, state := new.state_dict(), tmp_path / "5001", tmp_path / "1", "--json")
    traced = [[token for piece in sample["documents"] for token in piece["values"]["input_ids"]] for sample in samples]
    assert traced == next(iter(new))["input_ids"].tolist()
    with pytest.raises(UsageError, match=r"part 2 of this state's mix. Name all 2"):
        trace(tmp_path, state, tmp_path / "1")


def test_data_without_origins_leads_to_the_shards_range(tmp_path):
    folder = shutil.copytree(ROOT / "tests/format/format_1", tmp_path / "stored")
    samples = trace(tmp_path, json.loads((folder / "state.json").read_text()), folder / "dataset", "--json")
    assert {piece["place"][:6] for sample in samples for piece in sample["documents"]} == {"bytes "}


def test_origins_are_small_and_are_verified_and_collected(tmp_path, numbers):
    generator, output = random.Random(1), tmp_path / "out"
    for _ in range(2):
        texts = [" ".join(map(str, generator.choices(range(1, 20_000), k=8))) for _ in range(40_000)]
        size = (
            build(write(tmp_path / "a.jsonl", texts), output, numbers, shard_size="1MiB").manifest.splits["train"].size
        )
    before = len(list(output.glob("origins/*")))
    collect_garbage(Location(output), 1, delete=True)
    files = list(output.glob("origins/*"))
    assert (len(files), 0 < sum(file.stat().st_size for file in files) < size / 100) == (before // 2, True)
    files[0].write_bytes(files[0].read_bytes()[::-1])
    with pytest.raises(DatasetError, match=f"{files[0].name} has the wrong checksum"):
        verify(Location(output))


def test_a_dataset_gives_its_tokenizer_and_decodes(tmp_path, gpt2):
    build(write(tmp_path / "a.jsonl", ["Grüße, world"]), tmp_path / "out", gpt2)
    dataset = shardmill.Dataset(tmp_path / "out")
    batch = next(iter(shardmill.Stream(dataset, 1, columns=["input_ids", "labels"])))
    texts = {dataset.decode(row) for row in (0, dataset[0], batch["input_ids"][0])}
    assert (texts, dataset.decode(batch["labels"][0])) == ({"Grüße, world<|endoftext|>"}, "üße, world<|endoftext|>")
    assert dataset.decode([11, 99_999, 995]) == ",<id 99999> world"
    assert [*dataset.tokenizer.encode("Grüße, world").ids, 50256] == dataset[0]["input_ids"]
