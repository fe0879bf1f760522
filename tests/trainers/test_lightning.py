import json
import re
from itertools import islice

import lightning
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardmill
from shardmill.errors import UsageError
from shardmill.lightning import StreamLoader
from shardmill.torch import StreamDataset
from tests.support.launch import python
from tests.trainers import lightning_run
from tests.trainers.lightning_run import QUIET, Noting, Scheduled, fit

pytestmark = pytest.mark.filterwarnings("ignore")
EACH_STEP = {"every_n_train_steps": 1}
EACH_EPOCH = {}
VALIDATED = {"make_validation": lambda trainer: DataLoader([0])}
THE_CHANGE = r"shardmill\.lightning\.StreamLoader\(dataset, trainer\)"


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.fixture(scope="module")
def url(make_dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning") / "set"
    make_dataset(60, output=folder)
    assert len(shardmill.Stream(str(folder), 12, 8)) == 6
    return str(folder)


@pytest.fixture(scope="module")
def expected(url):
    return ids(islice(shardmill.Stream(url, 12, 8, epochs=None), 60))


def loader_of(url, epochs=1, **options):
    return lambda trainer: StreamLoader(StreamDataset(url, 12, 8, epochs=epochs), trainer, **options)


def saved_steps(folder):
    return sorted(int(path.stem.removeprefix("step=")) for path in folder.glob("step=*.ckpt"))


# Each is the dataset's epochs, when checkpoints are saved, and the trainer's options.
RUNS = {
    "each step": (1, EACH_STEP, {}),
    "each epoch": (1, EACH_EPOCH, {}),
    "two epochs a loop": (2, {"every_n_train_steps": 3}, {}),
    "after validation": (1, EACH_EPOCH, VALIDATED),
    "each step, with validation": (1, EACH_STEP, VALIDATED),
    "after validation within an epoch": (1, EACH_EPOCH, VALIDATED | {"val_check_interval": 2}),
    "short epochs": (1, EACH_EPOCH, {"limit_train_batches": 0.8}),
    "each step of short epochs": (1, EACH_STEP, {"limit_train_batches": 4}),
    "no end, in short epochs": (None, EACH_EPOCH, {"limit_train_batches": 4}),
    "no end, each step of short epochs": (None, EACH_STEP, {"limit_train_batches": 4}),
    "a new loader for each epoch": (1, EACH_EPOCH, {"reload_dataloaders_every_n_epochs": 1}),
    "each step, with new loaders": (1, EACH_STEP, {"reload_dataloaders_every_n_epochs": 1}),
    "an early set-up, each step": (1, EACH_STEP, {"kind": Scheduled}),
    "an early set-up, each epoch": (1, EACH_EPOCH, {"kind": Scheduled}),
}


@pytest.mark.parametrize("end", [{"max_steps": 16}, {"max_epochs": 3}], ids=["max_steps", "max_epochs"])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", RUNS)
def test_any_checkpoint_resumes_exactly(url, expected, tmp_path, name, workers, end):
    epochs, saving, options = RUNS[name]
    loader = loader_of(url, epochs, num_workers=workers)
    unbroken = fit(loader, tmp_path / "first", saving, **options, **end).seen
    if "limit_train_batches" in options:  # Each of Lightning's epochs has the first four of one of the stream's.
        expected = [batch for step, batch in enumerate(expected) if step % 6 < 4]
    assert len(unbroken) >= 12
    assert unbroken == expected[: len(unbroken)]
    steps = saved_steps(tmp_path / "first")
    assert len(steps) >= 3
    for step in steps:
        resumed = fit(loader, tmp_path / "next", saving, tmp_path / f"first/step={step}.ckpt", **options, **end)
        assert resumed.seen == unbroken[step:], step


# A checkpoint that is saved after `fit` has stopped within an epoch makes Lightning count one epoch too many.
MISCOUNTED = pytest.mark.xfail(strict=True, reason="a dataset that is made anew starts at Lightning's epoch")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=MISCOUNTED) if "reload_dataloaders_every_n_epochs" in options else name
        for name, (_, _, options) in RUNS.items()
    ],
)
def test_a_run_that_is_resumed_again_and_again_has_the_unbroken_runs_batches(url, tmp_path, name):
    epochs, saving, options = RUNS[name]
    loader = loader_of(url, epochs)
    unbroken = fit(loader, tmp_path / "unbroken", saving, max_steps=19, **options).seen
    checkpoint, done = None, 0
    for stop in (2, 4, 6, 7, 12, 13, 19):
        module = fit(loader, tmp_path, saving, checkpoint, max_steps=stop, **options)
        assert module.seen == unbroken[done:stop], stop
        checkpoint, done = tmp_path / f"after-{stop}.ckpt", stop
        module.trainer.save_checkpoint(checkpoint)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("epochs", [None, 1])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_run_by_steps_resumes_exactly(url, expected, tmp_path, accumulation, epochs, workers):
    loader = loader_of(url, epochs, **workers)
    options = {"max_steps": 9, "accumulate_grad_batches": accumulation}
    assert fit(loader, tmp_path, EACH_STEP, **options).seen == expected[: 9 * accumulation]
    for step in (3, 5, 6):
        resumed = fit(loader, tmp_path / "next", EACH_STEP, tmp_path / f"step={step}.ckpt", **options)
        assert resumed.seen == expected[step * accumulation : 9 * accumulation], step


@pytest.mark.parametrize("saving", [EACH_STEP, EACH_EPOCH])
def test_each_of_several_loaders_resumes_on_its_own_version_of_the_data(make_dataset, url, tmp_path, saving):
    growing = str(tmp_path / "growing")

    def loaders(trainer):
        return [loader_of(url)(trainer), StreamLoader(StreamDataset(growing, 18, 8, seed=1), trainer)]

    make_dataset(60, output=growing)
    assert len(shardmill.Stream(growing, 18, 8)) == 4  # So Lightning starts it over within each epoch.
    unbroken = fit(loaders, tmp_path, saving, max_epochs=3).seen
    make_dataset(60, 3001, output=growing)
    for step in saved_steps(tmp_path):
        resumed = fit(loaders, tmp_path / "next", saving, tmp_path / f"step={step}.ckpt", max_epochs=3)
        assert resumed.seen == unbroken[2 * step :], step


def test_a_run_that_stopped_within_an_epoch_goes_on_by_epochs(url, expected, tmp_path):
    fit(loader_of(url), tmp_path, EACH_EPOCH, max_steps=8)
    seen = fit(loader_of(url), tmp_path, EACH_EPOCH, tmp_path / "step=8.ckpt", max_epochs=4).seen
    assert seen == expected[8:18]  # Lightning counts the rest of the second epoch as a third.


@pytest.mark.parametrize("saved_by", ["StatefulDataLoader", "StatefulDataLoader with a worker", "DataLoader"])
@pytest.mark.parametrize(("saving", "step"), [(EACH_STEP, 8), (EACH_STEP, 6), (EACH_EPOCH, 12)])
def test_a_checkpoint_from_before_the_adapter_resumes(url, expected, tmp_path, saved_by, saving, step):
    fit(loader_of(url), tmp_path, saving, max_epochs=3)
    checkpoint = torch.load(tmp_path / f"step={step}.ckpt", weights_only=False)
    loop_state = checkpoint["loops"]["fit_loop"]["state_dict"]
    del loop_state["combined_loader"]
    if saved_by != "DataLoader":
        workers = 1 if saved_by.endswith("worker") else 0
        loader = StatefulDataLoader(StreamDataset(url, 12, 8), batch_size=None, num_workers=workers)
        left = step
        while left:
            left -= len(list(islice(loader, min(left, 6))))
        loop_state["combined_loader"] = [loader.state_dict()]
    torch.save(checkpoint, tmp_path / "old.ckpt")
    assert fit(loader_of(url), tmp_path / "next", saving, tmp_path / "old.ckpt", max_epochs=3).seen == expected[step:18]


@pytest.mark.parametrize("epochs", [None, 1])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: StatefulDataLoader(dataset, batch_size=None),
        lambda dataset: DataLoader(dataset, batch_size=None, num_workers=1),
        lambda dataset: dataset,
    ],
    ids=["StatefulDataLoader", "DataLoader", "no loader"],
)
@pytest.mark.parametrize("kind", [Noting, Scheduled])
def test_training_without_the_adapter_stops_with_the_change_to_make(url, tmp_path, kind, wrap, epochs):
    with pytest.raises(UsageError, match=THE_CHANGE):
        fit(lambda trainer: wrap(StreamDataset(url, 12, 8, epochs=epochs)), tmp_path, {}, kind=kind, max_steps=5)
    assert not saved_steps(tmp_path)


def test_the_package_pytorch_lightning_is_served_alike(url, expected):
    class Module(pytorch_lightning.LightningModule):
        configure_optimizers = Noting.configure_optimizers
        training_step = Noting.training_step

    module = Module()
    module.weight, module.seen = torch.nn.Parameter(torch.ones(1)), []
    trainer = pytorch_lightning.Trainer(max_steps=8, enable_checkpointing=False, **QUIET)
    trainer.fit(module, loader_of(url)(trainer))
    assert module.seen == expected[:8]
    with pytest.raises(UsageError, match=THE_CHANGE):
        pytorch_lightning.Trainer(enable_checkpointing=False, **QUIET).fit(module, StreamDataset(url, 12, 8))


@pytest.mark.parametrize("adapted", [False, True])
def test_validation_on_one_process_needs_no_adapter(url, tmp_path, adapted):
    def validation(trainer):
        dataset = StreamDataset(url, 12, 8, shuffle=False)
        return StreamLoader(dataset, trainer) if adapted else DataLoader(dataset, batch_size=None)

    module = fit(loader_of(url), tmp_path, {}, make_validation=validation, max_epochs=2)
    stored = ids(shardmill.Stream(url, 12, 8, shuffle=False))
    assert module.validated == stored[:2] + stored * 2  # Lightning checks two batches before it trains.


def test_a_dataset_that_a_callback_reads_is_not_moved_by_the_trainers_epoch(url, expected, tmp_path):
    probed = []

    class Probing(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            probe = StreamDataset(url, 12, 8)
            probed.append((len(probe), ids(DataLoader(probe, batch_size=None))))

    options = {"callbacks": [Probing()], "max_epochs": 3}
    assert fit(loader_of(url), tmp_path, {}, **options).seen == expected[:18]
    assert fit(loader_of(url), tmp_path / "next", {}, tmp_path / "step=6.ckpt", **options).seen == expected[6:18]
    assert probed == [(6, expected[:6])] * 5


def test_a_dataset_that_was_sought_starts_there(url, expected, tmp_path):
    dataset = StreamDataset(url, 12, 8, epochs=None)
    dataset.seek(20)
    assert fit(lambda trainer: StreamLoader(dataset, trainer), tmp_path, {}, max_steps=5).seen == expected[20:25]


def test_mistakes_with_the_adapter_are_refused(url):
    dataset, trainer = StreamDataset(url, 12, 8), lightning.Trainer(**QUIET)
    with pytest.raises(UsageError, match="not a Stream"):
        StreamLoader(shardmill.Stream(url), trainer)
    with pytest.raises(UsageError, match=r"self\.trainer"):
        StreamLoader(dataset, None)
    with pytest.raises(UsageError, match="whole batches"):
        StreamLoader(dataset, trainer, batch_size=4)
    with pytest.raises(UsageError, match="isn't running"):
        next(iter(StreamLoader(dataset, trainer)))


@pytest.mark.parametrize("epochs", [None, 1])
def test_two_processes_share_the_stream_and_resume(url, tmp_path, epochs):
    def run(folder, *resume):
        """Return the global batches of training and of validation."""
        done = python(lightning_run.__file__, url, folder, json.dumps(epochs), *resume)
        assert done.returncode == 0, done.stderr
        ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
        assert all(re.search(THE_CHANGE, rank["refusal"]) for rank in ranks)
        return [[a + b for a, b in zip(ranks[0][key], ranks[1][key], strict=True)] for key in ("seen", "validated")]

    expected = ids(islice(shardmill.Stream(url, 8, 8, epochs=None), 30))
    seen, validated = run(tmp_path / "first")
    assert seen == expected
    assert validated == ids(shardmill.Stream(url, 8, 8, shuffle=False, epochs=3))
    seen, _ = run(tmp_path / "next", tmp_path / "first/step=15.ckpt")
    assert seen == expected[15:]
