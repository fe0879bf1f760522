"""The program of the process that `child.py` starts. It answers one call after another, until its parent goes."""

import pickle
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle

_SECONDS_OF_GRACE = 10
_LONGEST_ALARM = 2**31 - 1


def serve(pipe: Connection) -> None:
    # A terminal sends Ctrl-C here too, but it is the parent that must stop this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            _answer(pipe)


def _answer(pipe: Connection) -> None:
    function, timeout = pickle.loads(pipe.recv_bytes())
    pipe.send_bytes(b"")  # This says that the function begins.
    # If the parent is killed, the alarm still ends a function that is stuck. It needs no GIL for that.
    signal.alarm(int(min(timeout + _SECONDS_OF_GRACE, _LONGEST_ALARM)))
    try:
        answer = cloudpickle.dumps((True, function()))
    except Exception as error:
        answer = cloudpickle.dumps((False, error))
    signal.alarm(0)
    sys.stdout.flush()
    pipe.send_bytes(answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
