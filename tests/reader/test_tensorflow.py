import subprocess
import sys

import numpy as np
import pytest

import shardmill
from tests.support.building import ROOT


def test_shapes_are_known_and_each_pass_is_the_next_epoch(dataset):
    pytest.importorskip("tensorflow")
    batches = shardmill.tensorflow.to_tf_dataset(dataset, features="input_ids", label="labels", batch_size=4, seq_len=8)
    assert [spec.shape for spec in batches.element_spec] == [(4, 8), (4, 8)]
    expected = [batch["input_ids"].tolist() for batch in shardmill.Stream(dataset, 4, 8, epochs=2)]
    assert [ids.numpy().tolist() for _ in range(2) for ids, _ in batches] == expected
    assert len(batches) == len(expected) // 2


@pytest.mark.slow
def test_the_keras_example_fits_for_several_epochs(tmp_path):
    pytest.importorskip("tensorflow")
    command = [sys.executable, ROOT / "examples/fit_keras.py", tmp_path, "--files", "3", "--epochs", "3"]
    output = subprocess.check_output(command, text=True)
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("epoch")]
    assert len(losses) == 3
    assert losses[-1] < losses[0]


def test_jax_takes_the_batches(dataset):
    jax = pytest.importorskip("jax")
    batch = next(iter(shardmill.Stream(dataset, 4, 8)))
    assert jax.jit(lambda b: b["input_ids"].sum())(batch) == np.sum(batch["input_ids"])
