import os
import re
import subprocess
import sys

import pytest

import shardmill
from tests.docs import options_page
from tests.support.building import ROOT, build, write
from tests.support.walkthrough import follow

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_options_page_is_current():
    assert options_page.PAGE.read_text() == options_page.render(), "run: python -m tests.docs.options_page"


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text()) if anchor else [""]
            assert anchor in [anchor_of(heading) for heading in headings], f"{page}: {anchor}"


def test_the_source_files_that_the_manual_names_exist():
    for page in PAGES:
        for path in re.findall(r"`((?:shardmill|tasks|flows|tests)/[\w/.]*)`", page.read_text()):
            assert (ROOT / path).exists(), f"{page}: {path}"


def test_nothing_says_to_install_shardmill_by_its_name():
    """No package index has it, and that name there could be a stranger's."""
    sources = [file for folder in ("shardmill", "tasks", "flows", "examples") for file in (ROOT / folder).rglob("*.py")]
    for file in PAGES + sources:
        assert not re.search(r"pip install ['\"]?shardmill", file.read_text()), file


@pytest.mark.slow
def test_the_nightly_walkthrough_prints_what_it_shows(tmp_path):
    follow(ROOT / "docs/walkthroughs/nightly.md", tmp_path)
    first, second = (shardmill.Dataset(tmp_path / f"tour/sets/web@{version}").files for version in (1, 2))
    assert second[:-1] == first


@pytest.mark.parametrize("with_torch", [False, True])
@pytest.mark.slow
def test_the_python_examples_run(tmp_path, prefect_api, with_torch):
    """In the order of the pages, in a folder that is as `make demo` leaves the checkout."""
    if with_torch:
        pytest.importorskip("torchdata")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    build(ROOT / "examples/sample.jsonl", tmp_path / "demo-output", "openai-community/gpt2")
    # Those that are left out are run where the trainers are installed.
    pages = [page for page in PAGES if page.name != "training.md" and page.parent.name != "walkthroughs"]
    blocks = [block for page in pages for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text())]
    blocks = [block for block in blocks if ("torch" in block) == with_torch]
    assert blocks
    script = write(tmp_path / "script.py", f"for block in {blocks!r}:\n    exec(block, {{}})")
    env = os.environ | {"PREFECT_API_URL": prefect_api}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
