"""Several hosts on this machine, as network namespaces that reach each other and nothing else. This needs root."""

import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.support.servers import running, wait_for


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Host:
    """One namespace, which is plugged into the network's switch."""

    def __init__(self, name, switch, address, hidden):
        self.name = name
        self.address = address
        self._switch = switch
        self._namespace = f"{switch}-{name}"
        self._hidden = hidden

    def create(self):
        _ip("netns", "add", self._namespace)
        _ip("-n", self._switch, "link", "add", self.name, "type", "veth", "peer", "eth0", "netns", self._namespace)
        _ip("-n", self._switch, "link", "set", self.name, "up")
        _ip("-n", self._namespace, "address", "add", f"{self.address}/24", "dev", "eth0")
        _ip("-n", self._namespace, "link", "set", "eth0", "up")
        _ip("-n", self._namespace, "link", "set", "lo", "up")
        _ip("-n", self._namespace, "route", "add", "default", "dev", "eth0")  # Dask finds its address by this.
        self.plug_in()

    def command(self, *arguments):
        """Return a command line that runs this one on the host."""
        prefix = ["ip", "netns", "exec", self._namespace]
        if self._hidden:  # `ip` gives the command mounts of its own.
            script = 'mount -t tmpfs none "$0" && cd "$0" && export HOME="$0" TMPDIR="$0" && exec "$@"'
            prefix += ["sh", "-c", script, self._hidden]
        return [*map(str, [*prefix, *arguments])]

    def run(self, *arguments, **options):
        """Run a command on the host, and return its output."""
        done = subprocess.run(self.command(*arguments), capture_output=True, text=True, timeout=200, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def running(self, *arguments, **options):
        return running(self.command(*arguments), **options)

    def wait_for_port(self, port):
        wait_for(lambda: self.run("ss", "--no-header", "--listening", "--tcp", f"sport = :{port}"), every=0.5)

    def unplug(self):
        """Have its packets vanish, in both directions. No connection is told."""
        _ip("-n", self._switch, "link", "set", self.name, "nomaster")

    def plug_in(self):
        _ip("-n", self._switch, "link", "set", self.name, "master", "switch")

    def processes(self):
        found = []
        for pid in _ip("netns", "pids", self._namespace).split():
            with suppress(psutil.Error):
                found.append(psutil.Process(int(pid)))
        return found

    def switch_off(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def remove(self):
        self.switch_off()
        _ip("netns", "delete", self._namespace)


@contextmanager
def network(names, hide=None):
    """Yield a host for each name, or skip the test if they can't be made.

    `hide` maps the name of a host to a folder in whose place it has an empty one. That is also its working folder,
    its home and its place for temporary files.
    """
    if sys.platform != "linux" or not shutil.which("ip"):
        pytest.skip("network namespaces need Linux and iproute2")
    switch = f"shardmill-{secrets.token_hex(3)}"
    try:
        _ip("netns", "add", switch)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"making network namespaces needs root: {error.stderr.strip()}")
    with ExitStack() as stack:
        stack.callback(_ip, "netns", "delete", switch)
        _ip("-n", switch, "link", "add", "name", "switch", "up", "type", "bridge")
        hosts = {}
        for number, name in enumerate(names, start=1):
            hosts[name] = Host(name, switch, f"10.77.0.{number}", (hide or {}).get(name))
            hosts[name].create()
            stack.callback(hosts[name].remove)
        yield hosts
