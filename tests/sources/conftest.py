from types import SimpleNamespace

import pytest

from tests.support import building


@pytest.fixture
def read(tmp_path):
    """Write a file, pass it through untokenized, and give back what was stored."""

    def read(name, data, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        options = {"keep": ["text:string"], "max_rejected": 1} | options
        built = building.build(building.write(folder / name, data), folder / "out", **options)
        rows = building.rows(folder / "out")
        texts = [row.get("text") for row in rows]
        return SimpleNamespace(
            rows=rows, texts=texts, rejects=building.rejects(folder / "out"), output=folder / "out", **vars(built)
        )

    return read
