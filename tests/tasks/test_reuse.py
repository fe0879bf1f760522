"""A build costs only what is new, and gives the rows that a first build would."""

import os
import random
import shutil

import pytest

from shardmill.errors import ShardmillError
from shardmill.storage import Location, faults
from shardmill.tasks.gc import collect_garbage
from tests.support.building import Recorder, build, column, jsonl, write


def texts(name, count=20):
    return [f"{name} says {number} and no more than that" for number in range(count)]


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def rebuilt_bytes(output, *arguments, **options):
    """The source bytes that a build reads for new shards."""
    progresses = (reporter := Recorder()).progresses
    build(*arguments, output, reporter=reporter, **options)
    return progresses[-1].done if progresses else 0


def test_a_days_file_is_all_that_is_built(place):
    days = [texts(day) for day in range(12)]
    for day in range(10):
        write(place / f"in/{day:02}.jsonl", days[day])
    assert build(place / "in", place / "out").built == 1
    for day in (10, 11):
        write(place / f"in/{day}.jsonl", days[day])
        assert rebuilt_bytes(place / "out", place / "in") == len(jsonl(days[day]))
    assert not build(place / "in", place / "out").is_new
    assert column(place / "out", "text") == [text for day in days for text in day]


def test_additions_in_several_places_cost_only_themselves_from_the_second_day(tmp_path):
    def add(day):
        return sum(write(tmp_path / f"in/{site}/{day}.jsonl", texts((site, day), 100)).stat().st_size for site in "abc")

    costs = [(add(day), rebuilt_bytes(tmp_path / "out", tmp_path / "in", shard_size="1MiB")) for day in range(4)]
    assert [added == rebuilt for added, rebuilt in costs[2:]] == [True, True]
    expected = [text for site in "abc" for day in range(4) for text in texts((site, day), 100)]
    assert column(tmp_path / "out", "text") == expected


@pytest.mark.parametrize("shard_size", ["50KiB", "256MiB"])
@pytest.mark.parametrize("name", ["log.jsonl", "log.txt"])
def test_lines_added_to_a_file_are_all_that_is_built(tmp_path, name, shard_size):
    encode = jsonl if name == "log.jsonl" else lambda lines: "".join(f"{line}\n" for line in lines).encode()
    source, expected = write(tmp_path / name, encode(texts("old", 3000))), texts("old", 3000)
    build(source, tmp_path / "out", shard_size=shard_size)
    for day in range(3):
        append(source, added := encode(texts(day, 3000)))
        expected += texts(day, 3000)
        assert rebuilt_bytes(tmp_path / "out", source, shard_size=shard_size) == len(added)
    shutil.rmtree(tmp_path / "out/data")
    build(source, tmp_path / "out", shard_size=shard_size)
    assert column(tmp_path / "out", "text") == expected


def test_a_line_that_was_unfinished_is_read_again_whole(tmp_path):
    source = write(tmp_path / "log.txt", "\n".join([*texts("old", 3000), "half a"]))
    build(source, tmp_path / "out")
    append(source, b" line\n")
    build(source, tmp_path / "out")
    assert column(tmp_path / "out", "text") == [*texts("old", 3000), "half a line"]


@pytest.fixture
def corpus(tmp_path):
    for number in range(30):
        write(tmp_path / f"in/small/{number:02}.jsonl", texts(number, 3))
    write(tmp_path / "in/large.jsonl", texts("large", 1000))
    write(tmp_path / "in/table.csv", "\n".join(["text", *(f'"{text}\nand on"' for text in texts("table", 1000))]))
    return tmp_path / "in"


@pytest.mark.parametrize("change", ["chmod", "touch", "copy back", "copy elsewhere"])
def test_files_with_the_same_bytes_rebuild_nothing(corpus, tmp_path, change, monkeypatch):
    output = tmp_path / "out"
    build(corpus, output, shard_size="16KiB")
    expected = column(output, "text")
    for path in corpus.rglob("*.*") if change in ("chmod", "touch") else ():
        path.chmod(0o600) if change == "chmod" else os.utime(path)
    if change.startswith("copy"):
        copy = shutil.copytree(corpus, tmp_path / "copy")
        shutil.rmtree(corpus)
        corpus = copy.rename(corpus) if change == "copy back" else copy
    again = build(corpus, output, shard_size="16KiB")
    assert (again.built, again.is_new) == (0, False)
    collect_garbage(Location(output), 1, delete=True)
    with monkeypatch.context() as later:
        later.delattr("shardmill.tasks.plan.compare_sources.digest_sources")  # the bytes are compared only once
        assert build(corpus, output, shard_size="16KiB").built == 0
    shutil.rmtree(output / "data")
    build(corpus, output, shard_size="16KiB")
    assert column(output, "text") == expected


def test_a_copy_is_built_if_its_bytes_or_its_partition_differ(tmp_path):
    output, options = tmp_path / "out", {"keep": ["text", "lang"], "replace": True}
    build(write(tmp_path / "lang=de/a.jsonl", ["one"]), output, **options)
    build(write(tmp_path / "lang=en/a.jsonl", ["one"]), output, **options)
    assert column(output, "lang") == ["en"]
    build(write(tmp_path / "copy/lang=en/a.jsonl", ["two"]), output, **options)
    assert column(output, "text") == ["two"]


def test_a_copy_beside_its_original_counts_too(tmp_path):
    original, output = write(tmp_path / "a/x.jsonl", ["one"]).parent, tmp_path / "out"
    build(original, output)
    sources = [shutil.copytree(original, tmp_path / name) for name in "bc"]
    for copies in (1, 2):
        assert build([*sources[:copies], original], output).built == 1
        assert not build([*sources[:copies], original], output).is_new
        assert column(output, "text") == ["one"] * (copies + 1)


@pytest.mark.parametrize("seed", range(4))
def test_any_history_gives_the_rows_of_the_files_as_they_are(tmp_path, seed):
    draw, folder, files = random.Random(seed), tmp_path / "0", {"first.jsonl": texts("first")}
    write(folder / "first.jsonl", files["first.jsonl"])
    options = {"shard_size": "200KiB", "replace": True}
    for step in range(30):
        name, change = draw.choice(sorted(files)), draw.choice(["add", "add", "grow", "edit", "remove", "move"])
        if change == "add":
            name = f"{draw.randrange(1000):03}.jsonl"
            files[name] = texts(step, draw.choice([1, 20, 2000, 6000]))
        elif change == "grow":
            files[name] += texts(step)
        elif change == "edit":  # to the same size, or with more after it
            files[name] = [files[name][0].swapcase(), *files[name][1:], *texts(step, draw.choice([0, 5]))]
        elif change == "remove" and len(files) > 1:
            (folder / name).unlink()
            del files[name]
        elif change == "move":
            folder = folder.rename(tmp_path / str(step + 1))
        if name in files:
            write(folder / name, files[name])
        build(folder, tmp_path / "out", **options)
        assert column(tmp_path / "out", "text") == [text for name in sorted(files) for text in files[name]]
        assert not build(folder, tmp_path / "out", **options).is_new


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:40] + b"x" + data[41:], lambda _: b""])
def test_a_damaged_bundle_costs_only_requests(corpus, tmp_path, damage):
    build(corpus, tmp_path / "out", shard_size="16KiB")
    (bundle,) = (tmp_path / "out/receipts").glob("*.gz")
    write(bundle, damage(whole := bundle.read_bytes()))
    assert (build(corpus, tmp_path / "out", shard_size="16KiB").built, bundle.stat().st_size) == (0, len(whole))


def test_the_requests_of_a_run_with_nothing_to_do_do_not_grow_with_its_shards(s3, monkeypatch):
    calls, counts, real = [], [], faults.with_retries
    monkeypatch.setattr(faults, "with_retries", lambda *what, **how: (calls.append(what[1:]), real(*what, **how))[1])
    for numbers in (range(10), range(10, 30)):
        for number in numbers:
            write(Location(f"{s3}/in/{number:02}.jsonl"), texts(number))
        build(f"{s3}/in", f"{s3}/out", shard_size=600)
        calls.clear()
        assert not build(f"{s3}/in", f"{s3}/out", shard_size=600).is_new
        counts.append(len(calls))
    assert counts[0] == counts[1] < 45, calls


def test_a_corpus_may_be_moved_and_added_to(tmp_path):
    for folder, rows in (("old", 100), ("new", 110)):
        for name in ("a/data", "b/data", "c/data"):
            write(tmp_path / f"{folder}/{name}.jsonl", [f"{name} {number}" for number in range(rows)])
        assert build(tmp_path / folder, tmp_path / "out").counts.rows == 3 * rows
    with pytest.raises(ShardmillError, match="keep only"):
        build(tmp_path / "old/a", tmp_path / "out")
