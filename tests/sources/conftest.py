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


@pytest.fixture
def splits(tmp_path):
    """Write a folder, pass it through untokenized, and give back each split's texts. A text is its file's name."""

    def splits(files, source="", folder=None, **options):
        folder = folder or tmp_path / "in"
        for name, data in (files if isinstance(files, dict) else dict.fromkeys(files)).items():
            building.write(folder / name, data or ([name] if ".json" in name else name))
        options = {"keep": ["text:string"], "replace": True} | options
        built = splits.built = building.build([] if source is None else folder / source, tmp_path / "out", **options)
        return {name: building.column(tmp_path / "out", "text", split=name) for name in built.manifest.splits}

    return splits
