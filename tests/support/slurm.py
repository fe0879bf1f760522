"""A real Slurm with one node, in a network namespace of its own."""

import os
import shutil
import socket
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.building import write
from tests.support.network import network
from tests.support.servers import wait_for

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={name}({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=3
MinJobAge=3600
NodeName={name} NodeAddr={address} CPUs=32 RealMemory=64000
PartitionName=main Nodes={name} Default=YES State=UP
"""


class Slurm:
    def __init__(self, host, folder):
        self.host = host
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command):
        return self.host.run(*command, env=os.environ | self.env)

    def jobs(self, states="all"):
        """Return the state of each job, by its id."""
        lines = self.run("squeue", "--noheader", f"--states={states}", "--format=%A %T").splitlines()
        return dict(line.split() for line in lines)

    def unfinished_jobs(self):
        return self.jobs("pending,configuring,running,completing")

    def hold_queue(self, is_held):
        self.run("scontrol", "update", "PartitionName=main", f"State={'DOWN' if is_held else 'UP'}")


@contextmanager
def slurm_cluster(folder):
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs Debian's munge, slurmctld, slurmd and slurm-client")
    with network(["node"]) as hosts, ExitStack() as stack:
        host = hosts["node"]
        slurm = Slurm(host, folder)
        name = socket.gethostname().partition(".")[0]
        write(folder / "slurm.conf", _CONFIGURATION.format(name=name, address=host.address, folder=folder))
        write(folder / "cgroup.conf", "CgroupPlugin=cgroup/v1\n")
        write(folder / "munge.key", os.urandom(128)).chmod(0o600)
        files = [f"--{part}-file={folder}/munge.{part}" for part in ("key", "pid", "seed")]
        stack.enter_context(host.running("munged", "-F", "--force", f"--socket={folder}/munge.socket", *files))
        wait_for((folder / "munge.socket").exists)
        stack.enter_context(host.running("slurmctld", "-D", env=slurm.env))
        host.wait_for_port(6817)
        stack.enter_context(host.running("slurmd", "-D", env=slurm.env))
        wait_for(lambda: slurm.run("sinfo", "--noheader", "--format=%T").strip() == "idle", every=0.5)
        yield slurm
