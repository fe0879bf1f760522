import pytest

from shardmill.errors import ShardmillError, UsageError
from tests.support.building import build, column, rows, write

RECORDS = [{"id": number, "a": str(number), "b": "7"} for number in range(1, 2501)]


@pytest.fixture
def run(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", RECORDS)

    def run(body, tokenizer=numbers, **options):
        code = write(tmp_path / "clean.py", f"import numpy as np\n\ndef clean(batch):\n    {body}\n")
        return build(source, tmp_path / "out", tokenizer, transform=f"{code}:clean", **options)

    return run


def test_joining_columns_keeps_the_others(run, tmp_path):
    run('return {"text": [f"{a} {b}" for a, b in zip(batch["a"], batch["b"])]}', keep=["id"])
    assert rows(tmp_path / "out") == [{"input_ids": [n, 7, 0], "id": n} for n in range(1, 2501)]


def test_filtering_is_accounted_for(run):
    c = run('return {"text": [a for a in batch["a"] if int(a) % 2] + ["", 5]}', max_rejected=1).counts
    assert (c.read, c.accepted, c.transform_in, c.transform_out) == (2500, 2500, 2500, 1256)
    assert (c.documents, c.transform_skipped, c.transform_rejected, c.rows) == (1250, 3, 3, 1250)


@pytest.mark.parametrize("memory", ["512MiB", "8GiB"])
def test_batches_do_not_depend_on_memory(run, tmp_path, memory):
    run('return {"size": [len(batch["a"])]}', tokenizer=None, worker_memory=memory)
    assert column(tmp_path / "out", "size") == [1000, 1000, 500]


def test_computed_tensors(run, tmp_path):
    run('return {"x": np.ones((len(batch["a"]), 2, 2)) * 3}', tokenizer=None, keep=["id"], tensor=["x:int16:2,2"])
    assert rows(tmp_path / "out")[1] == {"id": 2, "x": [3, 3, 3, 3]}


def test_its_code_and_version_are_part_of_the_key(run, tmp_path):
    assert [run('return {"text": batch["a"]}').built for _ in range(2)] == [1, 0]
    assert run('return {"text": batch["a"]}', transform_version="2").built == 1
    assert run('return {"text": batch["b"]}').built == 1
    assert column(tmp_path / "out")[0] == [7, 0]


def test_an_exception_shows_the_users_traceback_and_the_place(run):
    with pytest.raises(ShardmillError) as raised:
        run('return {"text": [str(1 // (1500 - n)) for n in batch["id"]]}')
    for part in ("in.jsonl, line 1001 to 2000", 'clean.py", line 4', "1 // (1500 - n)", "ZeroDivisionError"):
        assert part in str(raised.value)
    assert "shardmill/" not in str(raised.value)


@pytest.mark.parametrize(("body", "message"), [("return None", "dict of lists"), ("return (", "SyntaxError")])
def test_a_broken_transform_is_explained(run, body, message):
    with pytest.raises(ShardmillError, match=message):
        run(body)


def test_a_module_is_found_from_the_working_folder(tmp_path, monkeypatch):
    write(tmp_path / "my_steps/__init__.py", "SUFFIX = '!'")
    write(
        tmp_path / "my_steps/shout.py", "from . import SUFFIX\nf = lambda b: {'text': [t + SUFFIX for t in b['text']]}"
    )
    monkeypatch.chdir(tmp_path)
    build(write(tmp_path / "in.jsonl", ["a"]), "out", transform="my_steps.shout:f")
    assert column("out", "text") == ["a!"]
    with pytest.raises(UsageError, match="can't find"):
        build("in.jsonl", "out", transform="my_steps.absent:f")


def test_the_batch_size_can_be_set(run, tmp_path):
    run('return {"size": [len(batch["a"])]}', tokenizer=None, transform_batch_size=700)
    assert column(tmp_path / "out", "size") == [700, 700, 700, 400]


@pytest.mark.parametrize("indent", ["", "    "], ids=["at the top", "when called"])
def test_an_edited_helper_rebuilds_even_in_a_process_that_lives_on(tmp_path, indent):
    outer, inner = f"outer{len(indent)}", f"inner{len(indent)}"
    write(tmp_path / f"{outer}.py", f"from {inner} import MARK")
    lines = ["def f(batch):", "    return {'text': [MARK]}"]
    lines.insert(bool(indent), f"{indent}from {outer} import MARK")
    code, source = write(tmp_path / "t.py", "\n".join(lines)), write(tmp_path / "in.jsonl", ["a"])
    for version in "12":
        write(tmp_path / f"{inner}.py", f"MARK = '{version}'")
        build(source, tmp_path / "out", transform=f"{code}:f")
        assert column(tmp_path / "out", "text") == [version]
    write(tmp_path / "unrelated.py", "MARK = 3")
    assert build(source, tmp_path / "out", transform=f"{code}:f").built == 0


def test_a_helper_that_a_package_imports_relatively_is_tracked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "tidying/__init__.py", "")
    write(tmp_path / "tidying/main.py", "from . import marks\ndef f(batch): return {'text': [marks.MARK]}")
    source = write(tmp_path / "in.jsonl", ["a"])
    for mark in "12":
        write(tmp_path / "tidying/marks.py", f"MARK = '{mark}'")
        build(source, tmp_path / "out", transform="tidying.main:f")
        assert column(tmp_path / "out", "text") == [mark]


def test_the_helpers_of_a_function_that_is_passed_from_python_are_tracked(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = write(tmp_path / "in.jsonl", ["a"])

    def mark_all(batch):
        from marks_of_passed import MARK

        return {"text": [MARK]}

    for mark in "12":
        write(tmp_path / "marks_of_passed.py", f"MARK = '{mark}'")
        build(source, tmp_path / "out", transform=mark_all)
        assert column(tmp_path / "out", "text") == [mark]
    assert build(source, tmp_path / "out", transform=mark_all).built == 0
