"""The runner against a real one-node Slurm on loopback, with its own key, ports and folders."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from compnets import CompnetsError
from compnets.protocols import Experiment, falsify
from tests import studies

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=5
MaxArraySize=3
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES State=UP
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, what):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline, f"{what} did not start"
        time.sleep(0.2)


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if missing := [
            name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)
        ]:
            pytest.fail(
                f"{missing} not found. On Debian: apt-get install slurmctld slurmd slurm-client munge",
                pytrace=False,
            )
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for the socket's sake
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        (home / "slurm.conf").write_text(
            CONFIG.format(home=home, user=getpass.getuser(), ports=[free_port(), free_port()])
        )
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.terminate)

        start(
            "munged",
            "--foreground",
            "--force",
            f"--socket={home}/munge.socket",
            *(f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")),
        )
        wait_for((home / "munge.socket").exists, "munged")
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_for(
            lambda: (
                subprocess.run(["sinfo", "-h", "-o", "%t"], capture_output=True).stdout.strip() == b"idle"
            ),
            "Slurm",
        )
        yield


def test_slurm_and_the_local_pool_give_the_same_rows():
    """The four cells are more than this cluster's MaxArraySize."""
    on_slurm = falsify(studies.experiment(), "slurm", slurm=True)
    on_slurm.raise_for_failure()
    assert len(list(Path("slurm/slurm").glob("*_log.out"))) == 4
    assert on_slurm.rows == falsify(studies.experiment(), "local").rows


def test_a_job_that_dies_is_a_crashed_cell():
    findings = falsify(replace(studies.experiment(dies=studies.segfault), seeds=1), "out", slurm={"time": 5})
    assert (findings.outcome, [cell["status"] for cell in findings.cells]) == (
        "error",
        ["finished", "finished", "crashed"],
    )


def test_a_preempted_job_is_requeued():
    def preempted_once(cell):
        if not (notice := cell.folder / "preempted").exists():
            notice.touch()
            os.kill(os.getpid(), signal.SIGUSR2)  # Slurm's notice, as submitit asks for it
            time.sleep(60)
        return {"restarts": os.environ["SLURM_RESTART_COUNT"]}

    study = Experiment("study", {"arm": preempted_once}, studies.listing, seeds=1)
    findings = falsify(study, "out", slurm={"time": "10:00:00"})
    assert findings.rows == [{"arm": "arm", "seed": 0, "restarts": "1"}], findings


def test_the_command_submits_and_a_refusal_is_clear(cli):
    assert (
        cli(
            "falsify",
            "held-out-pair",
            "--seeds",
            1,
            "--horizons",
            9,
            "--slurm-option",
            "partition=main",
            "--out",
            "a",
        ).status
        == 0
    )
    with pytest.raises(CompnetsError, match="Slurm refused the job"):
        falsify(studies.experiment(), "b", slurm={"partition": "nowhere"})
