import re

from tests.support.building import ROOT, build, write
from tests.support.launch import python


def test_the_examples_of_the_training_page_run(tmp_path, monkeypatch):
    build(ROOT / "examples/sample.jsonl", tmp_path / "demo-output", "openai-community/gpt2")
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/training.md").read_text())
    monkeypatch.chdir(tmp_path)
    done = python(write(tmp_path / "script.py", "\n".join(blocks)))
    assert (len(blocks), done.returncode) == (4, 0), done.stderr
