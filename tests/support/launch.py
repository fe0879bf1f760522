"""Run a script on several processes, on CPU with gloo."""

import os
import subprocess
import sys

from tests.support.servers import free_port

ENV = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


def torchrun(processes, *arguments):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", processes]
    return python("-m", "torch.distributed.run", *place, *arguments)


def python(*arguments):
    command = list(map(str, [sys.executable, *arguments]))
    return subprocess.run(command, capture_output=True, text=True, timeout=400, env=os.environ | ENV)
