import random
from unittest.mock import patch

import pytest

import shardmill
from tests.support.building import build, counting, write


@pytest.fixture(scope="session")
def make_dataset(tmp_path_factory, numbers):
    """A dataset in which every token but the end token is unique, with uneven shards and tiny row groups."""

    def make(documents, start=1, output=None, **options):
        folder = tmp_path_factory.mktemp("dataset")
        texts = counting(random.Random(documents).choices([1, 2, 5, 9, 30], k=documents), start)
        source = write(folder / "in.jsonl", [{"text": text, "id": start + n} for n, text in enumerate(texts)])
        with patch("shardmill.format.writer.GROUP_WEIGHT", 700):
            build(source, output or folder / "out", numbers, shard_size=3000, replace=True, **options)
        return shardmill.Dataset(str(output or folder / "out"))

    return make


@pytest.fixture(scope="session")
def dataset(make_dataset):
    return make_dataset(300, keep=["id"])
