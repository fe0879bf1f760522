"""A Mix that is given as epochs, or whose weights change at stated steps, and the forecast of either."""

import json
from collections import Counter
from itertools import islice

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from shardmill import Mix, Stream
from shardmill.errors import UsageError
from shardmill.reader.dataset import catalog_of
from shardmill.reader.state import parse_state
from shardmill.reader.trace import trace
from tests.support.building import build, counting, write

GLOBAL_BATCH = 4
STEPS = 60


@pytest.fixture(scope="module")
def parts(make_dataset):
    """Three datasets. The ids of the first are below 5,000, those of the second below 10,000."""
    return [make_dataset(size, start, keep=["id"]) for size, start in ((150, 1), (90, 5001), (60, 10_001))]


def samples(stream, batches=None):
    return [
        [token for token in row if token] for batch in islice(stream, batches) for row in batch["input_ids"].tolist()
    ]


weights = st.dictionaries(st.integers(0, 2), st.sampled_from([1, 2, 7]), min_size=1)


@settings(max_examples=12, phases=[Phase.generate])
@given(
    first=weights,
    later=st.dictionaries(st.integers(1, STEPS - 5), weights, min_size=1, max_size=3),
    seq_len=st.sampled_from([None, 8]),
    window=st.sampled_from([9000, 2**20]),
    saved_at=st.integers(0, STEPS - 1),
    sought=st.integers(0, STEPS - 1),
)
def test_changes_are_those_of_continue_from_wherever_a_run_stops(
    parts, first, later, seq_len, window, saved_at, sought
):
    def named(numbered):
        return {parts[number]: weight for number, weight in numbered.items()}

    def stream(mix, rank=0, world_size=1):
        options = {"rank": rank, "world_size": world_size, "shuffle_window": window, "epochs": None}
        return Stream(mix, GLOBAL_BATCH // world_size, seq_len, **options)

    by_hand = stream(Mix(named(first)))
    expected = []
    for step in sorted(later):
        expected += samples(by_hand, step - len(expected) // GLOBAL_BATCH)
        state = by_hand.state_dict()
        by_hand = stream(Mix(named(later[step])))
        by_hand.continue_from(state)
    expected += samples(by_hand, STEPS - max(later))

    def at(step):
        return expected[step * GLOBAL_BATCH : (step + 1) * GLOBAL_BATCH]

    mix = Mix(named(first), changes={step: named(numbered) for step, numbered in later.items()})
    whole = stream(mix)
    assert samples(whole, saved_at) == expected[: saved_at * GLOBAL_BATCH]
    state = json.loads(json.dumps(whole.state_dict()))
    assert samples(whole, STEPS - saved_at) == expected[saved_at * GLOBAL_BATCH :]

    ranks = [stream(mix, rank, 2) for rank in range(2)]
    ranks[0].load_state_dict(state)
    assert set(ranks[1].continue_from(state).values()) == {0}
    assert ranks[0].state_dict() == ranks[1].state_dict() == state
    loops = list(map(iter, ranks))
    for step in range(saved_at, STEPS):
        assert [sample for loop in loops for sample in samples(loop, 1)] == at(step)
    for rank in ranks:
        rank.seek(sought)
    assert [sample for loop in loops for sample in samples(loop, 1)] == at(sought)

    traced = trace([catalog_of(part) for part in parts], parse_state(state), sought)
    ids = [[token for piece in pieces for token in piece.values["input_ids"] if token] for pieces in traced]
    assert ids == at(sought)


def test_a_loop_and_its_statistics_go_on_across_a_change(parts):
    mix = Mix({parts[0]: 1, parts[1]: 0}, changes={10: {parts[0]: 0, parts[1]: 1}})
    stream = Stream(mix, 5)
    assert [min(sample) // 5000 for sample in samples(stream) if sample] == [0] * 50 + [1] * 100
    assert list(stream.stats()["epochs"].values()) == pytest.approx([50 / 150, 100 / 90])
    assert len(samples(stream)) == 150


def test_a_running_job_gets_a_change_by_continue_from_and_never_by_accident(parts):
    plain = Stream(Mix({parts[0]: 1, parts[1]: 1}), 4, 8, epochs=None)
    samples(plain, 5)
    state = plain.state_dict()
    mix = Mix({parts[0]: 1, parts[1]: 1}, changes={20: {parts[2]: 1}})
    changing = Stream(mix, 4, 8, epochs=None)
    with pytest.raises(UsageError, match=r"changes at the steps \[\], not \[20\]"):
        changing.load_state_dict(state)
    changing.continue_from(state)
    with pytest.raises(UsageError, match=r"changes at the steps \[20\], not \[\]"):
        plain.load_state_dict(changing.state_dict())
    assert samples(changing, 15) == samples(plain, 15)
    assert all(min(sample) > 10_000 for sample in samples(changing, 5))


@pytest.mark.parametrize("changes", [{0: {}}, {1.5: {}}, {5: [1, 2]}, {5: {}}])
def test_a_malformed_change_is_refused(parts, changes):
    with pytest.raises(UsageError, match=r"changes has|at least one dataset"):
        Mix({parts[0]: 1}, changes=changes)


@pytest.mark.parametrize("seq_len", [None, 8])
@pytest.mark.parametrize("window", [9000, 2**20])
def test_one_epoch_of_a_mix_has_the_epochs_that_its_parts_were_given(parts, seq_len, window):
    stream = Stream(Mix.from_epochs({parts[0]: 1, parts[1]: 0.5, parts[2]: 3}), 2, seq_len, shuffle_window=window)
    times_seen = Counter(map(tuple, samples(stream)))
    for number, epochs in enumerate([1, 0.5, 3]):
        counts = [count for sample, count in times_seen.items() if max(sample) // 5000 == number]
        in_one_epoch = parts[number].num_tokens // seq_len if seq_len else len(parts[number])
        assert sum(counts) == pytest.approx(epochs * in_one_epoch, abs=4)
        if not seq_len:  # Each epoch cuts other sequences.
            assert sum(count != max(epochs, 1) for count in counts) <= 4


def test_epochs_resume_on_the_version_that_they_began_with(tmp_path, numbers, parts):
    write(tmp_path / "in/a.jsonl", counting([3] * 20, 20_001))
    build(tmp_path / "in", tmp_path / "out", numbers)

    def stream():
        return Stream(Mix.from_epochs({tmp_path / "out": 2, parts[2]: 1}), 4)

    first = stream()
    samples(first, 3)
    state = first.state_dict()
    write(tmp_path / "in/b.jsonl", counting([3] * 20, 21_001))
    build(tmp_path / "in", tmp_path / "out", numbers)
    loaded, continued = stream(), stream()
    assert len(loaded) == (2 * 40 + 60) // 4
    loaded.load_state_dict(state)
    continued.continue_from(state)
    assert samples(loaded) == samples(continued) == samples(first)


@pytest.mark.parametrize("seq_len", [None, 8])
def test_a_forecast_is_what_a_stream_then_reads(parts, seq_len):
    mix = Mix({parts[0]: 3, parts[1]: 1}, changes={200: {parts[1]: 1, parts[2]: 2}})
    read = Counter()
    for batch in islice(Stream(mix, 4, seq_len, epochs=None), 500):
        for row in batch["input_ids"].tolist():
            read[max(row) // 5000] += seq_len or sum(map(bool, row)) + 1

    forecast = mix.forecast(read.total(), seq_len=seq_len, global_batch_size=4)
    for number, part in enumerate(forecast.values()):
        assert part["tokens"] == pytest.approx(read[number], rel=0.03)
        assert part["epochs"] == pytest.approx(read[number] / parts[number].num_tokens, rel=0.03)
    assert str(forecast).splitlines()[0].split() == ["part", "tokens", "share", "epochs"]
    with pytest.raises(UsageError, match="needs global_batch_size"):
        mix.forecast(1000)
