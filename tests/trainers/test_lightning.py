import json
from itertools import islice

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shardmill
from shardmill.torch import StreamDataset
from tests.support.launch import python
from tests.trainers import lightning_run
from tests.trainers.lightning_run import fit

pytestmark = pytest.mark.filterwarnings("ignore")


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.fixture(scope="module")
def url(make_dataset, tmp_path_factory):
    make_dataset(60, output=(folder := tmp_path_factory.mktemp("lightning") / "set"))
    return str(folder)


@pytest.mark.parametrize("end", [{"max_steps": 16}, {"max_epochs": 3}])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("epochs", "saving", "options"),
    [
        (None, {"every_n_train_steps": 1}, {}),
        (None, {}, {"limit_train_batches": 4}),
        (1, {"every_n_train_steps": 1}, {}),
        (1, {}, {}),
        (1, {}, {"validation": torch.utils.data.DataLoader([0])}),
        (1, {}, {"limit_train_batches": 0.8}),
    ],
)
def test_any_checkpoint_resumes_exactly(url, tmp_path, workers, epochs, saving, options, end):
    def loader():
        return StatefulDataLoader(StreamDataset(url, 12, 8, epochs=epochs), batch_size=None, num_workers=workers)

    assert len(shardmill.Stream(url, 12, 8)) == 6
    # With max_steps, Lightning resumes from an epoch's end with one batch of a loop that it then drops.
    if workers == 1 and not saving and "max_steps" in end:
        end = {"max_epochs": 4}
    options = options | ({"max_steps": 20} if epochs is None and saving else end)
    _, unbroken = fit(loader(), tmp_path / "first", saving, **options)
    if "limit_train_batches" not in options:
        assert unbroken == ids(islice(shardmill.Stream(url, 12, 8, epochs=None), len(unbroken)))
    steps = [step for step in (4, 6, 8, 12) if (tmp_path / f"first/step={step}.ckpt").exists() and step < len(unbroken)]
    assert len(steps) >= 2
    for step in steps:
        _, resumed = fit(loader(), tmp_path / "next", saving, tmp_path / f"first/step={step}.ckpt", **options)
        assert resumed == unbroken[step:], step


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: torch.utils.data.DataLoader(source, None)])
def test_without_a_stateful_loader_an_epochs_end_resumes(url, tmp_path, wrap):
    def run(*resume):
        return fit(wrap(StreamDataset(url, 12, 8)), tmp_path, {}, *resume, max_epochs=3)[1]

    expected = ids(shardmill.Stream(url, 12, 8, epochs=3))
    assert (run(), run(tmp_path / "step=12.ckpt")) == (expected, expected[12:])


@pytest.mark.parametrize("epochs", [None, 1])
def test_two_processes_share_the_stream_and_resume(url, tmp_path, epochs):
    def seen(folder, *resume):
        done = python(lightning_run.__file__, url, folder, json.dumps(epochs), *resume)
        assert done.returncode == 0, done.stderr
        return [a + b for a, b in zip(*(json.loads((folder / f"{r}.json").read_text()) for r in (0, 1)), strict=True)]

    expected = ids(islice(shardmill.Stream(url, 8, 8, epochs=None), 30))
    assert seen(tmp_path / "first") == expected
    assert seen(tmp_path / "next", tmp_path / "first/step=15.ckpt") == expected[15:]
