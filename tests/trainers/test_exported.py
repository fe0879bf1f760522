"""Exported files, opened by the trainers' own readers."""

import shlex
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from datatrove.utils.dataset import DatatroveFolderDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import get_blend_from_list

from tests.support import tokenizers
from tests.support.building import build, column, counting, write
from tests.support.exporting import export

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", params=[65_499, 65_500, 65_536, 65_537])
def built(request, tmp_path_factory):
    """Two datasets of the same texts, which use the highest ids. One has a row for each, and one is packed."""
    folder, size = tmp_path_factory.mktemp("built"), request.param
    tokenizer = tokenizers.numbers(folder, size - 1)
    source = write(folder / "in.jsonl", [*counting([3, 1, 9, 5] * 30, size - 541), "unknown"])
    for name, pack in (("rows", None), ("packed", 16)):
        built = build(source, folder / name, tokenizer, shard_size=2000, validation_fraction=0.2, pack=pack)
        assert built.manifest.tokenizer.vocab_size == size
    return folder, size


@pytest.mark.parametrize("name", ["rows", "packed"])
def test_megatron_reads_each_document(built, tmp_path, name):
    folder, size = built
    settings = export(folder / name, tmp_path / "an export", "megatron").settings
    flags = {flag: paths for flag, *paths in (shlex.split(line.removesuffix("\\")) for line in settings.splitlines())}
    for flag, split in (("--train-data-path", "train"), ("--valid-data-path", "validation")):
        parts = list(map(IndexedDataset, flags[flag][1::2]))
        documents = [part[number].tolist() for part in parts for number in range(len(part))]
        expected = column(folder / "rows", split=split)
        if name == "packed":  # Packing changes the order of the documents.
            documents.sort()
            expected.sort()
        assert documents == expected
        assert [part.document_indices.tolist() for part in parts] == [list(range(len(p) + 1)) for p in parts]
        assert (len(parts) > 1, parts[0].index.dtype) == (True, np.uint16 if size < 65_500 else np.int32)


@pytest.mark.parametrize("validation_fraction", [0, 0.2])
def test_megatron_builds_several_epochs_from_the_printed_flags(tmp_path, numbers, validation_fraction, monkeypatch):
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)  # The builder asks, though it is the only process.
    source = write(tmp_path / "in.jsonl", counting([3] * 100 + [30] * 40))
    build(source, tmp_path / "set", numbers, shard_size=2000, validation_fraction=validation_fraction)
    settings = export(tmp_path / "set", tmp_path / "out", "megatron").settings
    flags = {flag: words for flag, *words in (shlex.split(line.removesuffix("\\")) for line in settings.splitlines())}
    if "--data-path" in flags:
        data = {"blend": get_blend_from_list(flags["--data-path"]), "split": flags["--split"][0]}
    else:
        purposes = ("train", "valid", "test")
        data = {"blend_per_split": [get_blend_from_list(flags.get(f"--{each}-data-path")) for each in purposes]}
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=4,
        tokenizer=SimpleNamespace(eod=0, vocab_size=23_001, unique_identifiers={}, pad=None),
        path_to_cache=str(tmp_path / "cache"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        mid_level_dataset_surplus=0.05,
        **data,
    )
    tokens = [token for document in column(tmp_path / "set") for token in document]
    samples = 5 * len(tokens) // 4
    training, _, _ = BlendedMegatronDatasetBuilder(GPTDataset, [samples, 1, 1], lambda: True, config).build()
    times_seen = Counter(token for number in range(samples) for token in training[number]["tokens"].tolist() if token)
    assert set(times_seen) == set(tokens) - {0}
    assert set(times_seen.values()) <= {4, 5, 6}


def test_datatrove_reads_the_tokens_and_where_documents_end(built, tmp_path):
    folder, size = built
    settings = yaml.safe_load(export(folder / "rows", tmp_path, "nanotron", shuffle=False).settings)
    path, documents = settings["data_stages"][0]["data"]["dataset"]["dataset_folder"], column(folder / "rows")
    name, width = (tmp_path / "train/00000.ds.metadata").read_text().split("\n")[0].split("|")
    assert (name, int(width)) == (settings["tokenizer"]["tokenizer_name_or_path"], 2 if size <= 65_536 else 4)
    pairs = DatatroveFolderDataset(path, 1, token_size=int(width), return_positions=True)
    samples = [pairs[number] for number in range(60)]
    tokens = [token for document in documents for token in document]
    assert [token for sample in samples for token in sample["input_ids"].tolist()] == tokens[:120]
    assert [int(sample["positions"][1]) for sample in samples] == [int(token != 0) for token in tokens[:120:2]]
    singly = DatatroveFolderDataset(path, 0, token_size=int(width))
    assert [int(singly[number]["input_ids"]) for number in range(len(singly))] == tokens


def test_bin_is_the_ids_end_to_end(built, tmp_path):
    folder, size = built
    settings, dtype = export(folder / "rows", tmp_path, "bin").settings, "uint16" if size <= 65_536 else "uint32"
    assert f"np.{dtype}" in settings
    for name, split in (("train.bin", "train"), ("val.bin", "validation")):
        tokens = [token for document in column(folder / "rows", split=split) for token in document]
        assert np.memmap(tmp_path / name, dtype, "r").tolist() == tokens
