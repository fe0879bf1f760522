from itertools import islice

import pytest

import shardmill
from shardmill.errors import UsageError
from tests.support.building import ROOT, write
from tests.support.launch import torchrun

torch = pytest.importorskip("torch")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|set_vital)")

LOADERS = [
    {},
    {"num_workers": 2},
    {"num_workers": 2, "persistent_workers": True},
    {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
]


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.mark.parametrize("options", LOADERS)
def test_any_loader_gives_the_streams_epochs(make_dataset, s3, options):
    dataset = make_dataset(60, output=s3)
    expected = ids(shardmill.Stream(dataset, 4, 8, epochs=3))
    source = shardmill.torch.StreamDataset(dataset, 4, 8)
    loader = torch.utils.data.DataLoader(source, batch_size=None, **options)
    assert ids(loader) + ids(loader) + ids(loader) == expected
    source.set_epoch(1)
    assert ids(loader) == expected[len(loader) : 2 * len(loader)]
    assert next(iter(loader))["input_ids"].dtype == torch.int64


@pytest.mark.parametrize("options", LOADERS[:3])
@pytest.mark.parametrize("stop", [5, "at the edge", "after the loop"])
def test_a_checkpoint_counts_only_the_batches_received(dataset, options, stop):
    def loader():
        return StatefulDataLoader(shardmill.torch.StreamDataset(dataset, 16, 8), batch_size=None, **options)

    expected = ids(shardmill.Stream(dataset, 16, 8, epochs=3))
    first, second = loader(), loader()
    seen = ids(first) + ids(islice(first, {"at the edge": len(first), "after the loop": None}.get(stop, stop)))
    second.load_state_dict(first.state_dict())
    while len(seen) < len(expected):
        seen += ids(second)
    assert seen == expected


@pytest.mark.parametrize("options", LOADERS[:2])
def test_a_loaders_state_can_be_sought_from_and_continued(dataset, options):
    def loader(size):
        return StatefulDataLoader(shardmill.torch.StreamDataset(dataset, size, 8), batch_size=None, **options)

    first, sought, grown = loader(16), loader(16), loader(32)
    plain, expected = shardmill.Stream(dataset, 16, 8), shardmill.Stream(dataset, 32, 8)
    assert ids(islice(first, 3)) == ids(islice(plain, 3))
    assert grown.dataset.continue_from(first.state_dict()) == expected.continue_from(plain.state_dict())
    assert ids(grown) == ids(expected)
    sought.load_state_dict(first.state_dict())
    sought.dataset.seek(7)
    assert ids(sought) == ids(plain)[4:]


@pytest.mark.parametrize("options", LOADERS[:3])
def test_a_seek_after_a_loop_that_was_left_holds_once(dataset, options):
    source, expected = shardmill.torch.StreamDataset(dataset, 16, 8), ids(shardmill.Stream(dataset, 16, 8, epochs=2))
    loader = torch.utils.data.DataLoader(source, batch_size=None, **options)
    assert ids(islice(loader, 2)) == expected[:2]
    source.seek(6)
    source.set_epoch(0)
    assert ids(loader) + ids(loader) == expected[6:]


def test_a_running_loop_follows_a_seek(dataset):
    source, seen = shardmill.torch.StreamDataset(dataset, 16, 8), []
    for batch in source:
        seen += ids([batch])
        if len(seen) == 2:
            source.seek(6)
    expected = ids(shardmill.Stream(dataset, 16, 8, epochs=2))
    assert seen + ids(source) == expected[:2] + expected[6:]


def test_the_datasets_own_state_is_refused_when_workers_read_ahead(dataset):
    source = shardmill.torch.StreamDataset(dataset, 4, 8)
    next(iter(torch.utils.data.DataLoader(source, batch_size=None, num_workers=1)))
    with pytest.raises(UsageError, match="StatefulDataLoader"):
        source.state_dict()


@pytest.mark.slow
def test_ranks_that_opened_different_versions_get_an_error(make_dataset, tmp_path):
    for documents in (30, 40):
        make_dataset(documents, output=tmp_path / "out")
    code = (
        "import shardmill, torch.distributed as d; d.init_process_group('gloo');"
        f"shardmill.torch.StreamDataset(shardmill.Dataset('{tmp_path}/out', version=d.get_rank() + 1), 1)"
    )
    assert "ranks 0 and 1 opened different data: versions 1 and 2" in torchrun(2, write(tmp_path / "x.py", code)).stderr


@pytest.mark.slow
def test_the_example_resumes_on_one_process_with_the_same_losses(make_dataset, s3, tmp_path):
    make_dataset(300, output=s3)

    def losses(processes, *flags):
        done = torchrun(processes, ROOT / "examples/train_gpt.py", s3, "--seq-len", 8, "--steps", 8, *flags)
        assert done.returncode == 0, done.stderr
        return [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]

    unbroken = losses(2, "--checkpoint", tmp_path / "state.pt", "--save-every", 5)
    assert len(unbroken) == 8
    assert losses(1, "--checkpoint", tmp_path / "state.pt") == pytest.approx(unbroken[5:], abs=2e-4)
