"""A network with only loopback, a real two-node Slurm cluster inside it, and the weights to compare with."""

import ctypes
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

_NAMESPACES = {"net": 0x40000000, "uts": 0x04000000}  # CLONE_NEWNET, CLONE_NEWUTS
_PATIENCE_SECONDS = 400

_SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
MessageTimeout=60
MaxArraySize=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=32 Gres=gpu:8
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=32 Gres=gpu:8
PartitionName=main Nodes=n1,n2 Default=YES GraceTime=600
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
PartitionName=closed Nodes=n1,n2 State=DOWN
"""

_START_DAEMONS = """\
mungekey --create --keyfile=munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -c
slurmd -N n1
slurmd -N n2
read -r || true
"""


def _lacks(what):
    (pytest.fail if os.environ.get("FLOWLM_REQUIRE_ALL") else pytest.skip)(f"needs {what}")


def _require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        _lacks(", ".join(missing))


@pytest.fixture(scope="session")
def require():
    return _require


class Loopback:
    """The calling thread enters it, and the processes that it starts meanwhile stay inside."""

    def __init__(self, cleanup):
        _require("ip")
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._outside = self._current(cleanup)
        if self._libc.unshare(sum(_NAMESPACES.values())):
            _lacks(f"root, to make a network namespace ({os.strerror(ctypes.get_errno())})")
        try:
            self._inside = self._current(cleanup)
            socket.sethostname("localhost")
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            # With 127.0.0.1 alone, getaddrinfo takes IPv4 to be unconfigured.
            subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        finally:
            self._join(self._outside)

    @staticmethod
    def _current(cleanup):
        return [cleanup.enter_context(Path(f"/proc/thread-self/ns/{n}").open("rb")) for n in _NAMESPACES]

    def _join(self, namespaces):
        for namespace in namespaces:
            assert self._libc.setns(namespace.fileno(), 0) == 0

    @contextmanager
    def entered(self):
        self._join(self._inside)
        try:
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            yield
        finally:
            self._join(self._outside)


@pytest.fixture(scope="module")
def _namespace():
    with ExitStack() as cleanup:
        yield Loopback(cleanup)


@pytest.fixture
def loopback(_namespace, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("LOCAL_RANK", "GLOO_SOCKET_IFNAME"):  # left by training in this process
        monkeypatch.delenv(name, raising=False)
    with _namespace.entered():
        yield


class Slurm:
    def call(self, *command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def sbatch(self, *words):
        return self.call("sbatch", "--parsable", *words)

    def field(self, job, name):
        return self.call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:200")

    def queue(self):
        return self.call("squeue", "--noheader", "--format=%i").split()

    def wait_until(self, condition):
        """Meanwhile spares requeued jobs the two minutes that Slurm makes them wait."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            lines = self.call("squeue", "--noheader", "--array", "--format=%i %T %r").splitlines()
            if condition():
                return
            assert lines or condition(), "every job has ended"
            assert time.monotonic() < deadline, lines
            time.sleep(0.2)
            for job in (line.split()[0] for line in lines if line.endswith("PENDING BeginTime")):
                time.sleep(1)  # a credential from the second of the requeue counts as revoked
                subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], capture_output=True)

    def wait(self):
        self.wait_until(lambda: not self.queue())


@pytest.fixture(scope="module")
def _slurm_conf(_namespace):
    _require("unshare", "mungekey", "munged", "slurmctld", "slurmd", "sbatch")
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # a socket's path must be short
        folder = Path(name)
        conf = folder / "slurm.conf"
        conf.write_text(_SLURM_CONF.format(folder=folder))
        for index in range(8):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        env = {**os.environ, "SLURM_CONF": str(conf)}
        # When the shell's input closes, its process namespace ends with every daemon and job in it.
        command = ["unshare", "--pid", "--fork", "--mount-proc", "bash", "-ec", _START_DAEMONS]
        with _namespace.entered():
            daemons = subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.PIPE)
        with daemons:
            with _namespace.entered():
                deadline = time.monotonic() + 60
                idle = ["sinfo", "--noheader", "--partition=main", "--format=%D %T"]
                while subprocess.run(idle, env=env, capture_output=True).stdout.strip() != b"2 idle":
                    assert daemons.poll() is None and time.monotonic() < deadline, "Slurm did not start"
                    time.sleep(0.2)
            yield conf


@pytest.fixture
def slurm(_slurm_conf, loopback, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(_slurm_conf))
    cluster = Slurm()
    yield cluster
    if cluster.queue():
        cluster.call("scancel", "--user=root")
        cluster.wait()


@pytest.fixture(scope="session")
def assert_as_unbroken(unbroken, cache):
    """That an output's final weights are the unbroken run's, within 1e-3 of the update."""
    import torch
    from safetensors.torch import load_file

    import runs
    from flowlm.model_folder import WEIGHTS_FILE, network_weights
    from flowlm.randomness import derive_seed

    experiment = runs.experiment(unbroken, cache)
    torch.manual_seed(derive_seed(experiment.recipe.seed, "init"))
    start = network_weights(experiment.method(experiment.recipe.train.steps).state_dict())

    def check(output):
        actual, expected = (load_file(Path(o) / "model" / WEIGHTS_FILE) for o in (output, unbroken))
        runs.assert_same_update(actual, expected, start)
        steps = [[row["step"] for row in runs.metrics(o)] for o in (output, unbroken)]
        assert steps[0] == steps[1]

    return check
