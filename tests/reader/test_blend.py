"""A Mix in its present order: its shares, and what ranks fetch and hold."""

from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.errors import UsageError
from shardmill.reader.io.feed import Feed
from shardmill.reader.order.blend import Blend
from shardmill.reader.order.first_mix_order import FirstMixOrder
from shardmill.reader.order.mix_schedule import MixSchedule
from shardmill.reader.stream import core_of

WEIGHTS = st.lists(st.floats(0.001, 10), min_size=2, max_size=60)


@settings(max_examples=200, deadline=None)
@given(WEIGHTS, st.sampled_from([1, 3, 16, 100]), st.sampled_from([1, 7, 90]), st.integers(0, 9))
def test_each_parts_share_is_right_at_every_step(weights, size, period, seed):
    blend = Blend(weights, seed, size, period)
    parts = np.concatenate([blend.parts(number) for number in range(4)])
    drawn = np.cumsum([np.bincount(step, minlength=len(weights)) for step in parts], axis=0)
    expected = np.arange(1, len(parts) + 1)[:, None] * size * np.array(weights) / sum(weights)
    assert np.abs(drawn - expected).max() <= 2 * size
    assert blend.before_step(len(parts) - 1) == drawn[-2].tolist()
    assert len(np.unique(blend.parts(0)[:, 0])) <= blend.most_parts(1)


@pytest.fixture(scope="module")
def mix(make_dataset):
    return shardmill.Mix({make_dataset(400, 4000 * n + 1): 1 + n % 3 for n in range(6)})


def test_a_slot_of_a_large_batch_reads_few_parts_at_a_time_and_all_in_the_end():
    blend = Blend([1] * 50, 0, 256, 100)
    assert max(len(np.unique(lane)) for number in range(5) for lane in blend.parts(number).T) == 2
    assert len(np.unique([blend.parts(number)[:, 0] for number in range(500)])) == 50


def first_order(stream):
    return {name: value for name, value in stream.state_dict().items() if name != "period"} | {"order_version": 1}


def test_a_rank_needs_fewer_row_groups_than_in_the_first_order(make_dataset):
    parts = shardmill.Mix({make_dataset(100 + n, 1000 * n + 1): 1 for n in range(40)})
    new, old = (shardmill.Stream(parts, 1, 4, rank=5, world_size=64, shuffle_window=250_000) for _ in range(2))
    old.load_state_dict(first_order(old))
    for stream in (new, old):
        assert sum(1 for _ in stream) == len(stream)
    assert new.stats()["bytes_read"] < old.stats()["bytes_read"] / 3


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def schedule_of(stream):
    return core_of(stream).batcher.schedules[0]


def need(stream):
    """The lowest memory limit that the stream would take."""
    return schedule_of(stream).memory_needed(0)


def test_only_a_saved_state_gets_the_first_order(mix, dataset, monkeypatch):
    state = first_order(shardmill.Stream(mix, 2, 8))
    monkeypatch.setattr(FirstMixOrder, "__init__", lambda *_: 1 / 0)
    with pytest.raises(UsageError, match="Raise memory_limit"):
        shardmill.Stream(mix, 2, 8, memory_limit=1)
    continued = shardmill.Stream(mix, 4, 8, memory_limit="1MiB")
    continued.continue_from(shardmill.Stream(mix, 2, 8).state_dict())
    assert next(iter(continued))
    shardmill.Stream(dataset, 4, 8).continue_from(shardmill.Stream(dataset, 2, 8).state_dict())
    with pytest.raises(ZeroDivisionError):
        shardmill.Stream(mix, 2, 8).load_state_dict(state)


def test_a_state_of_the_first_order_loads_within_the_memory_that_it_had(mix):
    options = {"rank": 0, "world_size": 12, "shuffle_window": 50_000}
    roomy = shardmill.Stream(mix, 1, 4, **options)
    roomy.load_state_dict(state := first_order(roomy))
    tight = shardmill.Stream(mix, 1, 4, memory_limit=need(roomy), **options)
    tight.load_state_dict(state)
    assert ids(islice(tight, 20)) == ids(islice(roomy, 20))


@pytest.fixture
def most_held(monkeypatch):
    """A function that gives the most decoded bytes that a feed has held or been fetching, since its last call."""
    sizes = []
    submit = Feed._submit

    def submit_and_measure(feed, number):
        future = submit(feed, number)
        sizes.append(sum(map(feed._groups.decoded_bytes, feed._futures)))
        return future

    def most():
        peak = max(sizes)
        sizes.clear()
        return peak

    monkeypatch.setattr(Feed, "_submit", submit_and_measure)
    return most


@pytest.mark.parametrize(
    ("batch_size", "world_size", "seq_len", "window"), [(1, 12, 4, 50_000), (2, 4, None, 60_000), (2, 6, 8, 60_000)]
)
def test_a_new_stream_keeps_to_a_limit_that_was_enough_for_the_first_order(
    mix, most_held, batch_size, world_size, seq_len, window
):
    stream = partial(shardmill.Stream, mix, batch_size, seq_len, world_size=world_size, shuffle_window=window, epochs=2)
    old = stream()
    old.load_state_dict(first_order(old))
    limit = need(old)
    assert limit < schedule_of(stream()).whole_window_bytes(0)
    batches = ids(stream(memory_limit=limit))
    assert most_held() <= limit
    assert batches == ids(stream())
    resumed = stream(memory_limit=limit)
    resumed.seek(37)
    assert ids(resumed) == batches[37:]
    with pytest.raises(UsageError, match="Raise memory_limit"):
        stream(memory_limit=limit - 1)


@pytest.mark.parametrize("limit", [0, 3000, 8000])
def test_windows_that_are_cut_short_give_the_same_batches(mix, most_held, limit):
    stream = partial(shardmill.Stream, mix, 2, 8, global_batch_size=4, shuffle_window=20_000)
    with patch.object(MixSchedule, "memory_needed", return_value=0):
        batches = ids(stream(memory_limit=limit or 1))
    assert most_held() <= (limit or 8 * 1500)  # one step is always held
    assert batches == ids(stream())


@pytest.mark.parametrize("window", [40_000, 75_000])
def test_a_memory_limit_of_one_window_is_enough(mix, window):
    stream = shardmill.Stream(mix, 4, 64, epochs=3, shuffle_window=window, memory_limit=window)
    assert sum(1 for _ in stream) == len(stream)


@pytest.mark.parametrize(("world_size", "seq_len"), [(1, 8), (4, 8), (12, 8), (1, None), (4, None)])
def test_a_memory_limit_that_is_taken_lasts_through_epochs(mix, most_held, world_size, seq_len):
    """The limit is checked only for the first epoch. Later ones have their row groups in other orders."""
    options = {"world_size": world_size, "epochs": 3, "shuffle_window": 100_000}
    for rank in sorted({0, world_size // 2, world_size - 1}):
        stream = partial(shardmill.Stream, mix, 12 // world_size, seq_len, rank=rank, **options)
        limit = need(stream())
        with pytest.raises(UsageError, match="Raise memory_limit"):
            stream(memory_limit=limit - 1)
        expected = ids(stream())
        assert most_held() > limit
        limited = stream(memory_limit=limit)
        assert ids(limited) == expected
        assert most_held() <= limit
        assert min(limited.stats()["epochs"].values()) > 1


def test_the_advice_for_too_little_memory_can_be_followed(mix):
    stream = partial(shardmill.Stream, mix, 2, 8)
    with pytest.raises(UsageError, match=r"to 1MiB, or lower shuffle_window"):
        stream(memory_limit=30_000)
    assert ids(stream(memory_limit="1MiB")) == ids(stream())
    assert ids(stream(memory_limit=30_000, shuffle_window=10_000)) == ids(stream(shuffle_window=10_000))
    for window in ("256MiB", 100):
        with pytest.raises(UsageError, match=r"to 1MiB\. However small the window"):
            stream(memory_limit=3000, shuffle_window=window)


def test_a_part_that_is_too_small_is_named_with_its_split(make_dataset, tmp_path):
    train = make_dataset(100, output=tmp_path / "out", validation_fraction=0.1)
    held_out = shardmill.Dataset(str(tmp_path / "out"), split="validation")
    with pytest.raises(UsageError, match=f"out#validation has {len(held_out)} samples"):
        shardmill.Stream(shardmill.Mix({train: 1, held_out: 1}), 50)


def test_the_advice_for_a_part_that_is_too_small_can_be_followed(make_dataset):
    small, other = make_dataset(3), make_dataset(4, 1000)
    with pytest.raises(UsageError, match=r"Lower batch_size or seq_len\.$"):
        shardmill.Stream(shardmill.Mix({small: 1, other: 1}), 8)
    with pytest.raises(UsageError, match="or pass drop_last=False"):
        shardmill.Stream(small, 8)
    assert len(list(shardmill.Stream(small, 8, drop_last=False))) == 1
