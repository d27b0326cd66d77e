"""A two-node SLURM cluster in a temporary folder, on the loopback address."""

import getpass
import os
import random
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from megasel.config.launch import FIRST_PORT, PORTS
from tests.ranks import ROOT

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "scancel", "squeue")
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
TIMEOUT_SECONDS = 150
# So many jobs can be submitted, each with a free rendezvous port.
JOBS = 20
# The first node's name is a host name, as on a real cluster, where plain srun relies on that.
NODES = ("localhost", "second")
SETTINGS = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=5
FirstJobId={first_job}
GresTypes=gpu
NodeName=DEFAULT CPUs=4 Gres=gpu:2
# Declared first, localhost would be taken to mean every node.
NodeName={nodes[1]} NodeAddr=127.0.0.1 NodeHostname={host} Port={ports[2]}
NodeName={nodes[0]} NodeAddr=127.0.0.1 NodeHostname={host} Port={ports[1]}
PartitionName=usual Nodes=ALL Default=YES
PartitionName=special Nodes=ALL
"""


def reason_to_skip():
    """Return why no cluster can run here, or None if one can."""
    missing = [name for name in PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]
    if missing:
        return f"SLURM is not installed (no {missing[0]}); on Debian: apt install slurm-wlm munge"
    return "slurmd needs root to start jobs" if os.geteuid() else None


def _free_ports(count):
    """Return the first of `count` consecutive ports that are free."""
    for _ in range(100):
        first = FIRST_PORT + random.randrange(1, PORTS - count)
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise AssertionError("no free ports")


@dataclass
class Cluster:
    """A running cluster, and SLURM's commands pointed at it."""

    folder: Path
    environment: dict
    daemons: list = field(default_factory=list)

    def run(self, *command, cwd=None, check=True, **environment):
        """Run a command with these extra variables. With `check`, it must succeed."""
        done = subprocess.run(
            list(map(str, command)),
            cwd=cwd or self.folder,
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert not (check and done.returncode), done.stdout + done.stderr + self.logs()
        return done

    def submit(self, *arguments, **options):
        """Run sbatch, and return the job's id."""
        return self.run("sbatch", "--parsable", *arguments, **options).stdout.strip()

    def job(self, job):
        """Return scontrol's fields for a job, such as "JobState", by name."""
        words = self.run("scontrol", "--oneliner", "show", "job", job).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def has_ended(self, job):
        return self.job(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING", "REQUEUED")

    def wait_for(self, condition, pause=0.3, timeout=TIMEOUT_SECONDS):
        """Poll until `condition()` holds. Fail at the timeout, or if a daemon ends."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert all(d.poll() is None for d in self.daemons), "a daemon ended\n" + self.logs()
            assert time.monotonic() < deadline, "timed out\n" + self.logs()
            time.sleep(pause)

    def logs(self):
        """Return the end of each daemon's log."""
        return "".join(f"\n{f.name}:\n{f.read_text()[-2000:]}" for f in self.folder.glob("*.log"))


@contextmanager
def _daemon(cluster, name, *command):
    """Keep a daemon running inside the `with` block."""
    with (cluster.folder / f"{name}-output.log").open("w") as log:
        process = subprocess.Popen(
            command, env=cluster.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    cluster.daemons.append(process)
    try:
        yield
    finally:
        process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


def _configure(folder):
    """Write the files that SLURM and munge need.

    The jobs get the first free ports, and the three daemons the rest. A job's rendezvous port
    follows from its id, so the ids are made to match.
    """
    first = _free_ports(JOBS + 3)
    settings = SETTINGS.format(
        folder=folder,
        host=socket.gethostname().partition(".")[0],
        user=getpass.getuser(),
        ports=range(first + JOBS, first + JOBS + 3),
        first_job=first - FIRST_PORT,
        nodes=NODES,
    )
    (folder / "slurm.conf").write_text(settings)
    # Files stand in for GPUs: SLURM counts them, and the trainer stays on the CPU.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for name in ("gpu0", "gpu1"):
        (folder / name).touch()
    (folder / "state").mkdir()
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))


@contextmanager
def running_cluster():
    """Start a cluster, and stop it and its jobs after the `with` block."""
    # pytest's own folder would not do, since its path can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as daemons:
        folder = Path(name)
        _configure(folder)
        # Inside a real job, these would point the commands at the real cluster.
        foreign = ("SLURM", "SBATCH", "SRUN", "SQUEUE", "SCANCEL", "MASTER_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        environment |= {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": SEARCH_PATH,
            "PYTHON": sys.executable,
            "PYTHONPATH": str(ROOT),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        cluster = Cluster(folder, environment)
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munged = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        daemons.enter_context(_daemon(cluster, "munge", "munged", "-F", "--force", *munged))
        cluster.wait_for((folder / "munge.socket").exists, pause=0.05)
        daemons.enter_context(_daemon(cluster, "slurmctld", "slurmctld", "-D"))
        for node in NODES:
            daemons.enter_context(_daemon(cluster, node, "slurmd", "-D", "-N", node))
        states = ("scontrol", "show", "nodes")
        cluster.wait_for(lambda: cluster.run(*states, check=False).stdout.count("=IDLE ") == 2)
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--user", getpass.getuser(), check=False)
            cluster.wait_for(lambda: not cluster.run("squeue", "--noheader").stdout)
