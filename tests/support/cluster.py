"""A real two-node SLURM cluster on loopback.

It has its own ports, MUNGE key and state directory, so it reaches neither the machine's cluster nor another
test run's.
"""

import getpass
import os
import re
import shutil
from contextlib import ExitStack, contextmanager

from helpers import find_free_port, run_process, start_process, wait_until

PATH = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
IS_SLURM_INSTALLED = all(shutil.which(name, path=PATH) for name in ("slurmctld", "slurmd", "munged"))

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
# A requeued job waits until its credential has expired.
AuthInfo=socket={directory}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/%n
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MinJobAge=3600
GresTypes=gpu
SlurmdParameters=config_overrides
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=200000
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=200000
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Cluster:
    def __init__(self, config_path):
        self.environment = {"SLURM_CONF": str(config_path), "PATH": PATH}

    def run_command(self, *command, **options):
        """Run `command` against this cluster, and return its stdout. `options` are those of `run`."""
        return run_process(list(map(str, command)), **self.environment | options).stdout.strip()

    def get_job(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run_command("scontrol", "show", "job", job_id)))

    def is_idle(self):
        return self.run_command("sinfo", "-h", "-p", "normal", "-o", "%t %D", check=False) == "idle 2"

    def wait_until_queue_is_empty(self):
        wait_until(lambda: not self.run_command("squeue", "--noheader"), 400, poll_interval=0.5)

    def cancel_all_jobs(self):
        self.run_command("scancel", "--me", "--signal=KILL", "--full", check=False)
        self.run_command("scancel", "--me")
        self.wait_until_queue_is_empty()


@contextmanager
def start_cluster(directory):
    ports = set()
    while len(ports) < 3:
        ports.add(find_free_port())
    config_path = directory / "slurm.conf"
    config_path.write_text(CONFIG.format(directory=directory, user=getpass.getuser(), ports=list(ports)))
    cluster = Cluster(config_path)
    cluster.run_command("mungekey", "--create", f"--keyfile={directory}/munge.key")
    munge_flags = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as daemons:

        def start_daemon(*command):
            daemons.enter_context(start_process(command, **cluster.environment))

        start_daemon("munged", "--foreground", "--force", f"--socket={directory}/munge.sock", *munge_flags)
        wait_until((directory / "munge.sock").exists, 30)
        start_daemon("slurmctld", "-D")
        for node in ("n1", "n2"):
            start_daemon("slurmd", "-D", "-N", node)
        wait_until(cluster.is_idle, 60, 0.5)
        try:
            yield cluster
        finally:
            cluster.cancel_all_jobs()
