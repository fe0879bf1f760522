import numpy as np

from shardmill.reader.order.blend import Blend
from shardmill.reader.order.epoch import EpochOrder, OrderSettings
from shardmill.reader.order.first_mix_order import FirstMixOrder
from shardmill.reader.order.hashing import hashes

UNITS = np.array([5, 3, 8, 4, 6, 2, 7, 5])


def order(window, seed=0, epoch=0, units=UNITS):
    settings = OrderSettings(seed, shuffle=True, window=window, global_batch=2, sample_size=1, drop_last=True)
    found = EpochOrder(units, units * 256, settings, epoch)
    line = np.concatenate([np.arange(units[g]) + units[:g].sum() for g in found.groups])
    return [int(line[p]) for w in range(len(found.edges) - 1) for p in found.window_samples(w, range(2)).ravel()]


def numbers(text):
    return [int(word) for word in text.split()]


def test_the_hash_is_splitmix64():
    # The first outputs of the reference generator for the seed 0.
    assert hashes(np.arange(3)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_the_order_is_pinned():
    """Saved states depend on these. If this fails, the change needs a new order version."""
    assert order(1 << 20) == numbers(
        "23 32 13 1 4 33 38 28 14 24 29 11 22 17 10 0 21 18 37 26 15 3 34 19 9 2 27 7 16 35 6 20 12 30 25 31 8 36 5 39"
    )
    assert order(24 * 256, seed=1, epoch=2) == numbers(
        "4 32 2 6 3 30 0 31 1 28 26 29 5 7 27 33 8 39 11 37 13 36 12 35 10 38 9 14 34 15 23 16 20 18 24 19 21 17 22 25"
    )
    mix = FirstMixOrder([0.2, 0.5, 0.3], 4, 3, range(3))
    assert [mix.draw(step, slot)[0] for step in range(6) for slot in range(3)] == numbers(
        "2 1 1 1 2 0 0 1 1 1 2 2 2 1 1 1 0 0"
    )


def test_the_blend_is_pinned():
    blend = Blend([0.2, 0.5, 0.3], 4, 3, 5)
    assert [blend.parts(number).ravel().tolist() for number in (0, 1)] == [
        numbers("2 0 1 1 1 2 1 2 0 2 1 1 0 1 2"),
        numbers("0 1 2 1 2 1 1 0 1 1 1 2 1 2 0"),
    ]


def test_seeds_and_epochs_give_unrelated_orders():
    units = np.full(200, 10)
    orders = [order(400 * 256, seed, epoch, units) for seed, epoch in [(0, 0), (0, 1), (1, 0), (1, 1)]]
    correlations = np.corrcoef([np.argsort(found) for found in orders])
    assert np.abs(correlations - np.eye(4)).max() < 0.25


def test_a_dataset_that_fits_the_window_is_shuffled_fully():
    found = np.array(order(1 << 30, units=np.full(2, 1000))).reshape(-1, 2)
    assert 0.45 < ((found[:, 0] < 1000) == (found[:, 1] < 1000)).mean() < 0.55
