"""With --text-unit file a repository gives its text files, and any source can --keep path."""

import random
import subprocess

import pyarrow as pa
import pytest

from shardmill.sources.repositories import choose_content
from tests.support.building import build, column, jsonl, rejects, rows, write
from tests.support.files import parquet
from tests.support.media import png, tar, write_folder, zipped

TEXTS = {
    "Makefile": "all:\n\tcc a.c\n",
    "LICENSE": "Take it.\n",
    "README.md": "# A mill\n",
    "data/rows.csv": "id,text\n1,one\n",
    "data/rows.jsonl": '{"text": "one"}\n{"text": "two"}\n',
    "package.json": '{"name": "mill"}\n',
    "src/a.c": "int a;\n",
    "src/a.h": "extern int a;\n",
    "src/secrets.py": 'HEADER = "-----BEGIN PRIVATE KEY-----"\n',
    "test/test_a.py": "assert True\n",
    "train.py": "[1, 2]\n",
}
BINARIES = {
    "logo.png": png(0),
    "data/a.zip": zipped({"a.txt": "a"}),
    "paper.pdf": "%PDF-1.4\n",
    "blob": b"\x02\xfe\xff",
}
PRIVATE = {
    ".git/config": "[remote]\n",
    ".gitattributes": "* text=auto\n",
    ".gitignore": "local_*\nnode_modules/\n",
    ".env": "TOKEN=1\n",
    "deploy/prod.env": "TOKEN=1\n",
    "deploy/id_rsa": "key\n",
    "deploy/account.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\n' + "A" * 64 + '"}',
    "credentials.json": "{}",
    "src/local_settings.py": "TOKEN = 1\n",
    "node_modules/a/index.js": "1\n",
}
CONTAINERS = {
    "folder": lambda folder, files: write_folder(folder / "repo", files),
    "zip": lambda folder, files: write(folder / "repo.zip", zipped(files)),
    "tar": lambda folder, files: write(folder / "repo.tar.gz", tar(files, "w:gz")),
}


def texts_by_path(source, output, **options):
    built = build(source, output, text_unit="file", keep=["text,path"], **options)
    assert list(built.manifest.splits) == ["train"]
    return {row["path"]: row["text"] for row in rows(output)}, built


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_repository_gives_its_text_files_and_no_secret(tmp_path, container):
    source = CONTAINERS[container](tmp_path, BINARIES | PRIVATE | TEXTS)
    texts, built = texts_by_path(source, tmp_path / "out")
    assert texts == TEXTS
    [line] = [line for line in built.summary.splitlines() if "they are binary" in line]
    assert f"{len(BINARIES)} files" in line


@pytest.mark.parametrize("container", CONTAINERS)
def test_code_is_a_repository_without_git_too(tmp_path, container):
    assert texts_by_path(CONTAINERS[container](tmp_path, TEXTS | BINARIES), tmp_path / "out")[0] == TEXTS


def test_a_repository_may_start_with_many_binary_files_and_have_a_damaged_one(tmp_path):
    files = {f"assets/{number}.png": png(number) for number in range(30)} | {"bad.gz": b"\x1f\x8b" + bytes(30)}
    build(write_folder(tmp_path / "repo", files | {"main.py": "pass"}), tmp_path / "out", text_unit="file")
    assert rows(tmp_path / "out") == [{"text": "pass"}]


def test_a_link_in_a_working_copy_is_not_followed(tmp_path):
    folder = write_folder(tmp_path / "repo", TEXTS | PRIVATE)
    (folder / "notes.txt").symlink_to(write(tmp_path / "diary.txt", "private"))
    assert texts_by_path(folder, tmp_path / "out")[0] == TEXTS


def test_text_in_a_legacy_encoding_is_rejected_and_not_taken_for_binary(tmp_path):
    folder = write_folder(tmp_path / "repo", {"a.py": "é".encode("cp1252"), "b.py": "é".encode("utf-16")})
    assert texts_by_path(folder, tmp_path / "out", max_rejected=1)[0] == {"b.py": "é"}
    assert ["--encoding" in reject.reason for reject in rejects(tmp_path / "out")] == [True]


def test_a_corpus_with_a_readme_and_a_script_is_no_repository(tmp_path):
    books = {f"{number}.txt": "A book." for number in range(11)}
    folder = write_folder(tmp_path / "books", books | {"README.md": "About", "fetch.py": "pass"})
    assert texts_by_path(folder, tmp_path / "out")[0] == books


def test_code_in_folders_for_splits_keeps_them(splits):
    assert splits(["train/a.py", "test/b.py"], text_unit="file") == {"train": ["train/a.py"], "test": ["test/b.py"]}


def test_a_table_is_read_again_when_its_folder_becomes_a_repository(tmp_path):
    folder = write_folder(tmp_path / "in", {"a.json": jsonl(["one"])})
    assert texts_by_path(folder, tmp_path / "out", shard_size=16)[0] == {"a.json": "one"}
    write(folder / "b.py", "pass")
    assert texts_by_path(folder, tmp_path / "out", shard_size=16)[0] == {"a.json": '{"text": "one"}\n', "b.py": "pass"}


@pytest.mark.parametrize("seed", range(30))
def test_the_files_that_are_ignored_are_those_that_git_ignores(tmp_path, seed):
    generator = random.Random(seed)
    folders = ["", "a/", "b/", "a/b/", "b/a/c/"]
    names = sorted({generator.choice(folders) + generator.choice(["x.py", "y.py", "x.log", "z"]) for _ in range(30)})
    patterns = ["*.log", "!x.log", "/x.py", "b/", "!b/", "a/b", "**/c", "a/*.py", "!y.py", "# z", "z", "[xy].py", "!"]
    patterns += ["*", "!*/", "a/**", "a/**/z", "**.py", "[^x].py", "z/", "\\z ", "?.log"]
    ignore_files = {f"{folder}.gitignore": "\n".join(generator.sample(patterns, 3)).encode() for folder in folders[:3]}
    write_folder(tmp_path, dict.fromkeys(names, "1") | ignore_files)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    by_git = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
    assert choose_content(names, ignore_files) == sorted(set(by_git) - ignore_files.keys())


# --keep path


def test_the_path_starts_at_the_source_and_a_files_own_column_comes_first(tmp_path):
    files = {
        "a/lines.jsonl": ["1"],
        "b.csv": "text\n2\n",
        "c.parquet": parquet(pa.table({"text": ["3"]})),
        "d/more.zip": zipped({"e/f.jsonl": jsonl(["4"]), "g.tar": tar({"./h.jsonl": jsonl(["5"])})}),
        "own1.jsonl": [{"text": "6", "path": "own"}, {"text": "7"}],
        "own2.parquet": parquet(pa.table({"text": ["8", "9"], "path": [None, "own"]})),
    }
    folder = write_folder(tmp_path / "in", files)
    build(folder, tmp_path / "out", keep=["text,path"])
    in_archive = ["e/f.jsonl", "g.tar/h.jsonl"]
    paths = ["a/lines.jsonl", "b.csv", "c.parquet", *(f"d/more.zip/{path}" for path in in_archive)]
    assert column(tmp_path / "out", "path") == [*paths, "own", None, None, "own"]
    build([folder / "a/lines.jsonl", folder / "d/more.zip"], tmp_path / "named", keep=["text,path"])
    assert column(tmp_path / "named", "path") == ["lines.jsonl", *in_archive]


def test_a_path_is_right_after_a_rename_and_from_another_source_but_a_move_rebuilds_nothing(tmp_path, numbers):
    def paths(source):
        paths.built = build(tmp_path / source, tmp_path / "out", numbers, keep=["path"], replace=True).built
        return column(tmp_path / "out", "path")

    write(tmp_path / "in/sub/a.zip", zipped({"b.txt": "1 2"}))
    assert paths("in") == ["sub/a.zip/b.txt"]
    assert paths("in/sub") == ["a.zip/b.txt"]
    assert paths("in/sub/a.zip") == ["b.txt"]
    (tmp_path / "in/sub/a.zip").rename(tmp_path / "in/sub/c.zip")
    assert paths("in") == ["sub/c.zip/b.txt"]
    (tmp_path / "in").rename(tmp_path / "moved")
    assert (paths("moved"), paths.built) == (["sub/c.zip/b.txt"], 0)


def test_a_transform_gets_the_path(tmp_path):
    code = write(tmp_path / "t.py", "f = lambda batch: {'text': [path.upper() for path in batch['path']]}")
    build(write(tmp_path / "in/a.txt", "1").parent, tmp_path / "out", keep=["text,path"], transform=f"{code}:f")
    assert rows(tmp_path / "out") == [{"text": "A.TXT", "path": "a.txt"}]
