"""The reader's guarantees, over datasets, mixes, world sizes and places to stop."""

import json
from collections import Counter
from itertools import islice

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.reader.order.first_mix_order import FirstMixOrder
from tests.support.building import column

KINDS = ["tiny", "rows", "sequences", "foreign", "packed", "mix"]


@pytest.fixture(scope="module")
def cases(make_dataset, dataset):
    mix = shardmill.Mix({dataset: 5, make_dataset(40, 10_000): 3, make_dataset(90, 20_000): 1.5})
    return {
        "tiny": (make_dataset(13), None),
        "rows": (dataset, None),
        "sequences": (dataset, 7),
        "foreign": (shardmill.Dataset.from_parquet(dataset.files), 11),
        "packed": (make_dataset(300, pack=16), None),
        "mix": (mix, 7),
    }


@st.composite
def layouts(draw, global_batch):
    world_size = draw(st.sampled_from([w for w in range(1, 7) if global_batch % w == 0]))
    return world_size, draw(st.sampled_from([b for b in range(1, 13) if global_batch // world_size % b == 0]))


common = {
    "seed": st.integers(0, 3),
    "shuffle": st.booleans(),
    "drop_last": st.booleans(),
    "shuffle_window": st.sampled_from([3000, 20_000, "1GiB"]),
    "global_batch_size": st.sampled_from([1, 4, 6, 12]),
}


def samples(batch):
    """Without padding, which depends on a batch's longest row."""
    masks = batch.get("attention_mask", batch["input_ids"] >= 0)
    return [tuple(ids[mask != 0].tolist()) for ids, mask in zip(batch["input_ids"], masks, strict=True)]


def run(case, layout, options, state=None, steps=None):
    """The global batches that all ranks deliver together, and their state afterwards."""
    (source, seq_len), (world_size, batch_size) = case, layout
    ranks = [
        shardmill.Stream(source, batch_size, seq_len, rank=r, world_size=world_size, **options)
        for r in range(world_size)
    ]
    share = options["global_batch_size"] // world_size
    delivered = []
    for stream in ranks:
        if state:
            stream.load_state_dict(json.loads(json.dumps(state)))
        batches = list(islice(stream, steps and steps * share // batch_size))
        assert steps is not None or state or len(batches) == len(stream)
        delivered.append([sample for batch in batches for sample in samples(batch)])
    assert len({len(rank) for rank in delivered}) == 1
    assert all(stream.state_dict() == ranks[0].state_dict() for stream in ranks)
    merged = [[s for rank in delivered for s in rank[at : at + share]] for at in range(0, len(delivered[0]), share)]
    return merged, ranks[0].state_dict()


@pytest.mark.filterwarnings("ignore:The row groups")
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(options=st.fixed_dictionaries(common), data=st.data())
def test_any_world_size_and_any_stops_give_the_unbroken_stream(cases, kind, options, data):
    assume(options["drop_last"] or kind != "mix")
    options |= {"epochs": 2}
    size = options["global_batch_size"]
    unbroken, _ = run(cases[kind], (1, size), options)
    edge = len(unbroken) // 2
    stops = sorted(data.draw(st.lists(st.integers(0, 2 * edge) | st.just(edge), min_size=2, max_size=2)))
    first, state = run(cases[kind], data.draw(layouts(size)), options, None, stops[0])
    second, state = run(cases[kind], data.draw(layouts(size)), options, state, stops[1] - stops[0])
    third, _ = run(cases[kind], data.draw(layouts(size)), options, state)
    assert first + second + third == unbroken


@pytest.mark.filterwarnings("ignore:The row groups")
@pytest.mark.parametrize("kind", KINDS[:-1])
@settings(max_examples=25)
@given(options=st.fixed_dictionaries(common), data=st.data())
def test_an_epoch_holds_each_token_at_most_once_and_drops_less_than_a_batch(cases, dataset, kind, options, data):
    (source, seq_len), size = cases[kind], options["global_batch_size"]
    batches, _ = run(cases[kind], data.draw(layouts(size)), options)
    stored = [
        token for ids in column(dataset._catalog.root if kind == "foreign" else source._catalog.root) for token in ids
    ]
    delivered = [token for batch in batches for sample in batch for token in sample]
    assert not Counter(filter(None, delivered)) - Counter(stored)
    if options["drop_last"]:
        assert len(batches) == (len(stored) // seq_len if seq_len else len(source)) // size
    else:
        assert sorted(filter(None, delivered)) == sorted(filter(None, stored))
    if not options["shuffle"] and kind != "packed":
        assert delivered == stored[: len(delivered)]


@settings(max_examples=20)
@given(st.lists(st.floats(0.01, 10), min_size=2, max_size=8), st.sampled_from([1, 3, 16]), st.integers(0, 9))
def test_each_parts_share_is_right_at_every_step(weights, size, seed):
    order = FirstMixOrder(weights, seed, size, range(size))
    drawn, by_slot = Counter(), Counter()
    for step in range(300):
        for slot in range(size):
            part, own_step = order.draw(step, slot)
            assert own_step == by_slot[part, slot]
            by_slot[part, slot] += 1
            drawn[part] += 1
        for part, weight in enumerate(weights):
            assert abs(drawn[part] - (step + 1) * size * weight / sum(weights)) <= 2 * size
