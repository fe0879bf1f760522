import json
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.errors import UsageError

WINDOWS = [9000, 30_000, 2**20]  # the last shuffles fully


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.fixture(scope="module")
def parts(make_dataset):
    return [make_dataset(size, start, keep=["id"]) for size, start in ((150, 1), (90, 5001), (60, 10_001))]


@pytest.mark.parametrize("mixed", [False, True])
def test_a_seek_gives_that_steps_batches(parts, mixed):
    source = shardmill.Mix({parts[0]: 3, parts[1]: 1}) if mixed else parts[0]

    def stream(**options):
        return shardmill.Stream(source, 2, 8, global_batch_size=4, shuffle_window=9000, **options)

    expected, per_epoch = ids(stream(epochs=3)), len(stream())
    for step in (0, 7, per_epoch // 2, per_epoch + 3):
        (sought := stream(epochs=3)).seek(step)
        assert ids(sought) == expected[2 * step :]
    (sought := stream()).seek(per_epoch // 2 + 3)
    sought.set_epoch(1)
    assert ids(sought) + ids(sought) == expected[per_epoch + 6 :]


def test_a_seek_may_go_any_distance(dataset):
    stream = shardmill.Stream(dataset, 2, 8, epochs=None, shuffle_window=9000)
    stream.seek(10**15)
    assert (len(next(iter(stream))["input_ids"]), stream.state_dict()["step"]) == (2, 10**15 + 1)


def test_a_running_loop_follows_a_seek_as_far_as_its_own_end(dataset):
    expected, stream = ids(shardmill.Stream(dataset, 2, 8, epochs=2)), shardmill.Stream(dataset, 2, 8)
    per_epoch, seen = len(stream), []
    for batch in stream:
        seen += ids([batch])
        if len(seen) in (5, 8):
            stream.seek(40 if len(seen) == 5 else per_epoch + 2)
    assert seen == expected[:5] + expected[40:43]
    assert ids(stream) == expected[per_epoch + 2 :]
    with pytest.raises(UsageError, match="no step -1"):
        stream.seek(-1)


phases = st.fixed_dictionaries(
    {
        "weights": st.dictionaries(st.integers(0, 2), st.sampled_from([1, 2, 7]), min_size=1),
        "batch_size": st.sampled_from([2, 4, 6]),
        "shuffle_window": st.sampled_from(WINDOWS),
        "steps": st.integers(0, 12) | st.integers(0, 60),
    }
)


class EpochModel:
    """One part's current epoch, worked out from only what streams deliver and report as put off."""

    def __init__(self, samples):
        self.samples = samples
        self.left = samples
        self.seen = set()

    def deliver(self, tokens):
        assert self.seen.isdisjoint(tokens)
        self.seen.update(tokens)
        self.left -= 1

    def start_over_unless_it_has(self, samples):
        assert self.left >= 0
        if self.left < samples:
            self.left = self.samples
            self.seen = set()


@settings(max_examples=60)
@given(st.lists(phases, min_size=2, max_size=4), st.booleans(), st.sampled_from([None, 8]))
def test_no_part_repeats_a_sample_within_its_epoch(parts, schedule, shuffle, seq_len):
    models = [EpochModel(part.num_tokens // seq_len if seq_len else len(part)) for part in parts]
    state = None
    for phase in schedule:
        mix = shardmill.Mix({parts[number]: weight for number, weight in phase["weights"].items()})
        options = {"shuffle_window": phase["shuffle_window"], "shuffle": shuffle, "epochs": None}
        stream = shardmill.Stream(mix, phase["batch_size"], seq_len, **options)
        if state:
            for number, put_off in zip(phase["weights"], stream.continue_from(state).values(), strict=True):
                models[number].left -= put_off
        begin = json.loads(json.dumps(stream.state_dict()))
        batches = ids(islice(stream, phase["steps"]))
        halves = [
            shardmill.Stream(mix, phase["batch_size"] // 2, seq_len, rank=r, world_size=2, **options) for r in (0, 1)
        ]
        for half in halves:
            half.load_state_dict(begin)
        resumed = [a + b for a, b in zip(*(ids(islice(half, phase["steps"])) for half in halves), strict=True)]
        assert [[list(filter(None, row)) for row in batch] for batch in resumed] == [
            [list(filter(None, row)) for row in batch] for batch in batches
        ]
        state = stream.state_dict()
        assert state["step"] == begin["step"] + phase["steps"]

        # A dataset on its own drops what is too little for a batch. A part of a Mix is used to its last sample.
        least = phase["batch_size"] if len(phase["weights"]) == 1 else 1
        for number in phase["weights"]:
            models[number].start_over_unless_it_has(least)
        for batch in batches:
            for slot, row in enumerate(batch, 1):
                tokens = list(filter(None, row))
                model = models[tokens[0] // 5000]
                model.deliver(tokens)
                if slot % least == 0:
                    model.start_over_unless_it_has(least)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("steps", [0, 1, 9, 20])
def test_what_is_reported_as_put_off_is_all_that_is_missing(dataset, window, shuffle, steps):
    options = {"shuffle_window": window, "shuffle": shuffle, "drop_last": False}
    old, new = shardmill.Stream(dataset, 4, **options), shardmill.Stream(dataset, 7, **options)

    def rows(batches):
        return [row for batch in batches for row in batch["id"][batch["sample_mask"]].tolist()]

    seen = rows(islice(old, steps))
    (put_off,) = new.continue_from(old.state_dict()).values()
    length, rest = len(new), list(new)
    seen += rows(rest)
    assert (len(seen), len(set(seen)), len(rest)) == (300 - put_off, 300 - put_off, length)
    assert put_off <= (window // 256 if shuffle and window < 2**20 else 0)
    assert list(new.stats()["put_off"].values()) == [put_off]
    assert sorted(rows(new)) == list(range(1, 301))


def test_a_part_that_comes_back_goes_on_where_it_was(parts):
    state, seen = None, []
    for source in (parts[0], parts[1], shardmill.Mix({parts[1]: 1, parts[0]: 1})):
        stream = shardmill.Stream(source, 4)
        if state:
            stream.continue_from(state)
        seen += [row for batch in islice(stream, 12) for row in batch["id"].tolist()]
        state = stream.state_dict()
    assert len(set(seen)) == len(seen) == 144


def test_new_weights_hold_from_the_first_step(parts):
    old = shardmill.Stream(shardmill.Mix({parts[0]: 9, parts[1]: 1}), 8)
    list(islice(old, 3))
    new = shardmill.Stream(shardmill.Mix({parts[0]: 1, parts[1]: 3}), 8)
    new.continue_from(old.state_dict())
    assert [int((batch["id"] > 5000).sum()) for batch in islice(new, 5)] == [6] * 5
    with pytest.raises(UsageError, match="begins at step 3"):
        new.seek(2)


def test_with_nothing_changed_the_order_is_the_same(dataset):
    old, new = (shardmill.Stream(dataset, 2, 8, shuffle_window=9000) for _ in range(2))
    list(islice(old, 5))
    assert list(new.continue_from(old.state_dict()).values()) == [0]
    assert (new.state_dict(), ids(new)) == (old.state_dict(), ids(old))


def test_after_a_finished_loop_comes_the_next_epoch(dataset):
    old, new = shardmill.Stream(dataset, 4), shardmill.Stream(dataset, 5)
    list(old)
    new.continue_from(old.state_dict())
    (expected := shardmill.Stream(dataset, 5)).set_epoch(1)
    assert ids(new) == ids(expected)


def test_a_part_stays_at_the_version_that_it_was_at(make_dataset, tmp_path):
    old = shardmill.Stream(make_dataset(40, output=tmp_path / "out", keep=["id"]), 4)
    seen = [row for batch in islice(old, 5) for row in batch["id"].tolist()]
    new = shardmill.Stream(make_dataset(80, output=tmp_path / "out", keep=["id"]), 2)
    new.continue_from(old.state_dict())
    assert sorted(seen + [row for batch in new for row in batch["id"].tolist()]) == list(range(1, 41))


def test_what_can_not_change_is_refused(dataset):
    old = shardmill.Stream(dataset, 2, 8, global_batch_size=4)
    with pytest.raises(UsageError, match="seq_len was 8 and is 16"):
        shardmill.Stream(dataset, 2, 16).continue_from(old.state_dict())
    next(iter(old))
    with pytest.raises(UsageError, match="within a global batch"):
        shardmill.Stream(dataset, 2, 8).continue_from(old.state_dict())


def test_putting_off_much_of_an_epoch_is_logged(parts, caplog):
    next(iter(old := shardmill.Stream(parts[0], 2, 8)))
    shardmill.Stream(parts[0], 4, 8).continue_from(old.state_dict())
    assert not caplog.messages
    (put_off,) = shardmill.Stream(parts[0], 2, 8, shuffle_window=9000).continue_from(old.state_dict()).values()
    assert caplog.messages[0].startswith(f"{put_off:,} of the ")
