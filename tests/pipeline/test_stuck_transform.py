"""Planning, previews and estimates run a transform where it can be stopped."""

import signal
import subprocess
import sys

import psutil
import pytest

from shardmill.errors import ShardmillError, Stalled, UsageError
from shardmill.tasks.plan.planner import make_plan
from tests.support.building import cli, job, write
from tests.support.servers import running, wait_for

LOOP = "re.match(r'(a+)+$', 'a' * 60 + '!')"  # It holds the GIL for ever.


@pytest.fixture
def flags(tmp_path):
    """Return a function that gives the flags for a transform with this body, and with this line above it."""

    def flags(body="pass", above=""):
        code = write(tmp_path / "t.py", f"import os, re\n{above}\ndef f(batch):\n    {body}\n    return batch\n")
        source = write(tmp_path / "in.jsonl", ["a"])
        return [source, "--output", tmp_path / "out", "--no-tokenize", "--transform", f"{code}:f"]

    return flags


def plan(flags, **options):
    return make_plan(job(flags[0], flags[2], transform=flags[-1], **options))


@pytest.mark.parametrize("where", ["body", "above"])
def test_one_that_holds_the_gil_is_given_up(flags, where):
    with pytest.raises(Stalled, match="the transform made no progress for 1 s"):
        plan(flags(**{where: LOOP}), stall_timeout=1)


@pytest.mark.parametrize("command", [["preview"], ["build", "--dry-run"]])
@pytest.mark.slow
def test_also_where_only_a_trial_runs_it(flags, command):
    arguments = [*command, *flags(LOOP), "--keep", "text:string", "--stall-timeout", 2]
    assert "made no progress for 2 s" in cli(*arguments, status=1).stderr


@pytest.mark.parametrize("command", [["preview"], ["build", "--dry-run"]])
@pytest.mark.slow
def test_a_chat_template_that_loops_is_given_up_too(tmp_path, small_smol, command):
    template = write(
        tmp_path / "t.jinja", "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    )
    source = write(tmp_path / "in.jsonl", [{"messages": [{"role": "assistant", "content": "Hello"}]}])
    chat = ["--tokenizer", small_smol, "--messages-column", "messages", "--chat-template", template]
    done = cli(*command, source, "--output", tmp_path / "out", *chat, "--stall-timeout", 2, status=1)
    assert "made no progress for 2 s" in done.stderr


def test_sigterm_ends_the_command_and_the_transform(flags, tmp_path):
    mark = tmp_path / "pid"
    command = [sys.executable, "-m", "shardmill", "build", *flags(f"os.symlink(str(os.getpid()), '{mark}'); {LOOP}")]
    with running(command, stderr=subprocess.DEVNULL) as process:
        wait_for(mark.is_symlink, 60)
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert not psutil.pid_exists(int(str(mark.readlink())))


def test_one_that_outgrows_the_memory_is_refused(flags):
    with pytest.raises(UsageError, match="the transform needs more than --worker-memory, which is 400"):
        plan(flags("held = [b'x' * 2**20 + bytes([n % 9]) for n in range(3000)]"), worker_memory="400MiB")


def test_one_that_crashes_takes_nothing_else_with_it(flags):
    with pytest.raises(ShardmillError, match="the transform ended its process, with the status 7"):
        plan(flags("os._exit(7)"))
    assert plan(flags()).recipe.kept_names == ["text"]


def test_what_it_prints_stays_out_of_json_and_its_own_classes_come_back(flags):
    done = cli("preview", *flags("print('hello'); batch['text'] = [Text('b')]", above="class Text(str): ..."), "--json")
    assert (done.stdout, "hello" in done.stderr) == ('{"text": "b"}\n', True)
