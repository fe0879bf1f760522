import random
import subprocess
import sys
import threading
from itertools import islice
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.errors import DatasetError, UsageError
from shardmill.storage import Location
from shardmill.tasks.gc import collect_garbage
from tests.support import tokenizers
from tests.support.building import build, counting, write
from tests.support.files import parquet
from tests.support.proxy import FAULTS, proxy


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def lists(batch):
    return {name: values.tolist() for name, values in batch.items()}


@pytest.fixture
def small(tmp_path, numbers):
    records = [{"text": text, "tag": f"t{n}"} for n, text in enumerate(counting([2, 4, 1]))]
    build(write(tmp_path / "in.jsonl", records), tmp_path / "out", numbers, keep=["tag"])
    return shardmill.Dataset(tmp_path / "out")


def test_looking_at_a_dataset(small):
    assert (len(small), small.num_tokens, small.version, len(small.files)) == (3, 10, 1, 1)
    assert small[-1] == {"input_ids": [7, 0], "tag": "t2"}
    with pytest.raises(IndexError):
        small[3]


def test_rows_are_padded_and_filling_is_marked(small):
    first, last = map(lists, shardmill.Stream(small, 2, shuffle=False, drop_last=False))
    assert first["input_ids"] == [[1, 2, 0, 0, 0], [3, 4, 5, 6, 0]]
    assert first["attention_mask"] == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]
    assert last == {
        "input_ids": [[7, 0], [0, 0]],
        "tag": ["t2", ""],
        "attention_mask": [[1, 1], [0, 0]],
        "sample_mask": [True, False],
    }


def test_labels_and_positions_restart_at_each_document(small):
    (batch,) = shardmill.Stream(
        small, 2, 6, shuffle=False, drop_last=False, columns=["input_ids", "labels", "position_ids"]
    )
    assert batch["input_ids"].tolist() == [[1, 2, 0, 3, 4, 5], [6, 0, 7, 0, 0, 0]]
    assert batch["labels"].tolist() == [[-100, 2, 0, -100, 4, 5], [-100, 0, -100, 0, -100, -100]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 0, 1]]


def test_each_loop_is_the_next_epoch_and_a_broken_one_goes_on(dataset):
    expected = ids(shardmill.Stream(dataset, 4, 8, epochs=2))
    stream = shardmill.Stream(dataset, 4, 8)
    assert ids(islice(stream, 3)) + ids(stream) + ids(stream) == expected
    stream.set_epoch(0)
    assert ids(stream) == expected[: len(stream)] != expected[len(stream) :]
    assert ids(islice(shardmill.Stream(dataset, 4, 8, epochs=None), len(expected) + 1))[:-1] == expected


def test_rank_and_world_size_come_from_torchruns_variables(dataset, monkeypatch):
    expected = ids(shardmill.Stream(dataset, 2, 8, rank=1, world_size=2))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids(shardmill.Stream(dataset, 2, 8)) == expected


def test_a_state_keeps_its_version_and_its_global_batch(make_dataset, tmp_path):
    stream = shardmill.Stream(make_dataset(100, output=tmp_path), 4, 8)
    next(iter(stream))
    make_dataset(120, output=tmp_path)
    resumed = shardmill.Stream(tmp_path, 2, 8)
    resumed.load_state_dict(stream.state_dict())
    assert np.concatenate(ids(resumed)).tolist() == np.concatenate(ids(stream)).tolist()


def test_a_state_from_other_data_or_settings_is_refused(dataset, small):
    stream = shardmill.Stream(dataset, 1, 2, global_batch_size=2)
    state = stream.state_dict()
    next(iter(stream))
    attempts = {
        "seed was 0 and is 1, seq_len was 2 and is 3": (shardmill.Stream(dataset, 1, 3, seed=1), state),
        "other data: version 1": (shardmill.Stream(small, 1, 2), state),
        "within a global batch": (shardmill.Stream(dataset, 1, 2, world_size=2), stream.state_dict()),
        "order_version 3": (stream, state | {"order_version": 3}),
        "not a stream's state": (stream, {"step": 1}),
    }
    for message, (target, saved) in attempts.items():
        with pytest.raises(UsageError, match=message):
            target.load_state_dict(saved)
    resumed = shardmill.Stream(dataset, 1, 2)
    resumed.load_state_dict(stream.state_dict())
    assert ids(islice(resumed, 5)) == ids(islice(stream, 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 301}, "too few for one global batch"),
        ({"rank": 2, "world_size": 2}, "not within"),
        ({"global_batch_size": 12}, "not a multiple"),
        ({"columns": ["nope"]}, "It can give"),
        ({"memory_limit": 100}, "memory_limit"),
        ({"memory_limit": 0}, "memory_limit: 0 is not a size"),
        ({"shuffle_window": "big"}, "shuffle_window: 'big' is not a size"),
        ({"seq_len": 0}, "at least 1"),
    ],
)
def test_mistakes_are_refused_at_construction(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        shardmill.Stream(dataset, **options)


def test_the_memory_limit_never_changes_the_order(dataset):
    assert ids(shardmill.Stream(dataset, 2, 8, shuffle_window=8000, memory_limit=1800)) == ids(
        shardmill.Stream(dataset, 2, 8, shuffle_window=8000)
    )


def test_ranks_and_resumed_streams_read_only_their_part(dataset):
    def fetched(state=None, **options):
        stream = shardmill.Stream(dataset, 1, 8, shuffle_window=40_000, global_batch_size=2, **options)
        if state:
            stream.load_state_dict(stream.state_dict() | state)
        list(stream)
        return stream.stats()["bytes_read"] - sum(file.footer_size for file in dataset._catalog.files)

    whole = fetched()
    assert fetched(rank=1, world_size=2) < 0.7 * whole
    assert fetched({"step": dataset.num_tokens // 16 * 9 // 10}) < 0.45 * whole


def test_groups_of_small_and_large_ids_mix_in_one_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.format.writer.GROUP_WEIGHT", 1)
    source = write(tmp_path / "in.jsonl", ["1 65535", "65536 69999", "3 4"])
    build(source, tmp_path / "out", tokenizers.numbers(tmp_path, 70_000))
    (batch,) = shardmill.Stream(tmp_path / "out", 2, 4, shuffle=False)
    assert batch["input_ids"].tolist() == [[1, 65535, 0, 65536], [69999, 0, 3, 4]]
    assert batch["input_ids"].dtype == np.int32


def test_leaving_a_loop_early_frees_the_threads(dataset):
    before = set(threading.enumerate())
    for _ in shardmill.Stream(dataset, 2, 8, epochs=None):
        assert set(threading.enumerate()) - before
        break
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize("keep", [[], ["id"]], ids=["own pages", "pyarrow's pages"])
def test_damage_anywhere_in_a_file_is_never_returned_as_data(make_dataset, keep):
    small = make_dataset(3, keep=keep)
    file = Location(small.files[0])
    sound, expected = file.read(), [lists(batch) for batch in shardmill.Stream(small, 1)]
    caught = 0
    for place in range(len(sound)):
        file.write(sound[:place] + bytes([sound[place] ^ 1 << place % 8]) + sound[place + 1 :])
        try:
            assert [
                lists(batch) for batch in shardmill.Stream(shardmill.Dataset(small._catalog.root.url), 1)
            ] == expected
        except DatasetError as error:
            caught += file.url in str(error)
    assert caught > len(sound) // 3


@pytest.mark.parametrize("cut", [None, 50])
def test_a_missing_or_short_file_is_named(make_dataset, place, cut):
    dataset = make_dataset(100, output=place)
    file = Location(dataset.files[-1])
    file.write(file.read()[:cut]) if cut else file.delete()
    with pytest.raises(DatasetError, match=file.url):
        list(shardmill.Stream(dataset, 1))


def test_passing_s3_faults_are_retried_and_counted(make_dataset, s3, s3_endpoint, quick_retries):
    expected = ids(shardmill.Stream(make_dataset(100, output=s3), 2, 8))
    chance = random.Random(0)
    with proxy(
        s3_endpoint, lambda _, path: chance.choice([*FAULTS, *[None] * 15]) if "/data/" in path else None
    ) as url:
        stream = shardmill.Stream(shardmill.Dataset(s3, storage_options={"endpoint_url": url}), 2, 8)
        assert ids(stream) == expected
    stats = stream.stats()
    assert min(stats["retries"], stats["bytes_read"], stats["wait_seconds"]) > 0


def test_foreign_parquet_is_pinned_and_its_row_groups_are_checked(tmp_path):
    table = pa.table({"x": np.arange(4000.0), "unused": ["y" * 100] * 4000})
    write(tmp_path / "a.parquet", parquet(table, rows=1000))
    dataset = shardmill.Dataset.from_parquet(tmp_path / "*.parquet")
    stream = shardmill.Stream(dataset, 100, columns=["x"])
    assert sorted(np.concatenate([batch["x"] for batch in stream])) == list(range(4000))
    with pytest.warns(UserWarning, match="too large to mix well"):
        shardmill.Stream(dataset, shuffle_window=30_000)
    with pytest.raises(UsageError, match=r"a\.parquet has a row group.*Rebuild.*raise"):
        shardmill.Stream(dataset, shuffle_window=5000)
    write(tmp_path / "b.parquet", parquet(table))
    with pytest.raises(UsageError, match="other data"):
        shardmill.Stream(shardmill.Dataset.from_parquet(tmp_path), 100).load_state_dict(stream.state_dict())


def test_a_mix_follows_its_weights_and_restarts_a_part_that_runs_out(dataset, make_dataset):
    little = make_dataset(20, 10_000)
    stream = shardmill.Stream(shardmill.Mix({dataset: 3, little._catalog.root.url: 1}), 4)
    firsts = np.concatenate([batch["input_ids"][:, 0] for batch in stream])
    assert (len(firsts), len(set(firsts[firsts < 10_000]))) == (320, 240)
    assert set(np.unique(firsts[firsts >= 10_000], return_counts=True)[1]) == {4}
    assert list(stream.stats()["epochs"].values()) == [0.8, 4.0]


def test_a_mix_of_tokenizers_is_refused(dataset, tmp_path):
    build(write(tmp_path / "in.jsonl", ["1"]), tmp_path / "out", tokenizers.numbers(tmp_path, 10))
    with pytest.raises(UsageError, match="different tokenizers"):
        shardmill.Mix({dataset: 1, tmp_path / "out": 1})


def test_the_reader_loads_no_prefect_dask_or_tokenizer(dataset):
    code = (
        f"import shardmill, sys; list(shardmill.Stream({dataset._catalog.root.url!r}));"
        "print([name for name in ('prefect', 'dask', 'distributed', 'tokenizers', 'gigatoken') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("fault", ["errors", "silence"])
def test_a_stream_waits_out_an_outage_up_to_its_timeout(make_dataset, s3, s3_endpoint, quick_retries, caplog, fault):
    expected, is_back = ids(shardmill.Stream(make_dataset(30, output=s3), 2, 8)), threading.Event()

    def choose(*_):
        return None if is_back.wait(20 if fault == "silence" else 0) else 503

    is_back.set()
    with proxy(s3_endpoint, choose) as url:
        dataset = shardmill.Dataset(s3, storage_options={"endpoint_url": url})
        impatient, patient = (shardmill.Stream(dataset, 2, 8, timeout=timeout) for timeout in (1, 60))
        is_back.clear()
        with pytest.raises(shardmill.ShardmillError, match=r"no data came.*raise timeout"):
            next(iter(impatient))
        assert "Waited" in caplog.text
        if fault == "silence":
            with pytest.raises(shardmill.ShardmillError, match=r"no data came for 1 s while"):
                shardmill.Stream(dataset, 2, 8, timeout=1)
        threading.Timer(1, is_back.set).start()
        assert ids(patient) == expected


def test_a_stream_says_when_gc_has_removed_its_version(make_dataset, tmp_path):
    stream = shardmill.Stream(make_dataset(30, output=tmp_path), 2, 8)
    make_dataset(40, output=tmp_path)
    collect_garbage(Location(tmp_path), 1, delete=True)
    with pytest.raises(DatasetError, match=r"version 1 of .* was removed by gc"):
        list(stream)


HELD = """
import sys, tracemalloc, pyarrow as pa, shardmill
stream = shardmill.Stream(sys.argv[1], 64, shuffle_window="16MiB", memory_limit="16MiB")
next(iter(stream))  # for the imports
tracemalloc.start()
most = 0
for _, batch in zip(range(1200), stream):
    most = max(most, tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
print(most)
"""


@pytest.mark.parametrize(("text", "rows"), [("a" * 2000 + "😀", 20_000), ("ab", 300_000)], ids=["long", "short"])
def test_rows_are_held_within_the_memory_limit(tmp_path, text, rows):
    table = pa.table({"text": [f"{n}{text}" for n in range(rows)]})
    pq.write_table(table, tmp_path / "in.parquet")
    with patch("shardmill.format.writer.GROUP_WEIGHT", 2**17):
        build(tmp_path / "in.parquet", tmp_path / "out")
    held = subprocess.run([sys.executable, "-c", HELD, tmp_path / "out"], capture_output=True, check=True).stdout
    assert 2**20 < int(held) < 18 * 2**20
