"""`SyncReplicas` under `mpiexec`, with three ranks."""

import os
import re
import subprocess
import sys

import pytest

from minigrad import optim
from tests.helpers import PROJECT_ROOT, make_small_mlp, require_program, run_python

pytestmark = pytest.mark.slow

JOBS_SCRIPT = PROJECT_ROOT / "tests" / "distributed" / "mpi_jobs.py"


@pytest.fixture
def mpiexec(tmp_path):
    executable = require_program("mpiexec")

    def run_job(*arguments):
        command = [executable, "-n", "3", sys.executable, *arguments]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(PROJECT_ROOT)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run_job


@pytest.mark.parametrize(
    "job",
    [
        "compare_with_single_process",
        "check_checkpoints",
        "check_backup_workers",
        "check_errors",
        "create_many_communicators",
    ],
)
def test_mpi_job_succeeds(mpiexec, job):
    result = mpiexec(JOBS_SCRIPT, job)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
    assert result.stderr.count("Running eagerly") == (job == "check_checkpoints")  # Only rank 0 prints.


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("raise_in_fit", "ZeroDivisionError"),
        ("diverge_in_fit", "diverged in epoch 1"),
        ("raise_in_manual_loop", "ZeroDivisionError"),
        ("diverge_in_manual_loop", "rank 1 has a gradient that is not finite"),
        ("exit_one_rank", "rank 1 has exited"),
        ("exit_coordinator", "rank 0 has exited"),
        ("exit_workers", "ranks [1, 2] have exited"),
    ],
)
def test_failure_on_one_rank_aborts_job_with_message(mpiexec, job, message):
    result = mpiexec(JOBS_SCRIPT, job)
    assert result.returncode != 0
    assert message in result.stderr
    assert "done" not in result.stdout


def test_sync_replicas_example_reaches_expected_accuracy(mpiexec):
    result = mpiexec(PROJECT_ROOT / "examples" / "sync_replicas.py")
    accuracies = re.findall(r"test accuracy ([\d.]+)%", result.stdout)
    assert (result.returncode, len(accuracies)) == (0, 2), result.stderr
    assert min(map(float, accuracies)) > 90


def test_single_process_frees_communicators():
    script = """
from minigrad import nn, optim
for _ in range(2200):
    optimizer = optim.SyncReplicas(optim.SGD([nn.Parameter(0.0)]))
print(optimizer.size)
"""
    assert run_python("-c", script).stdout == "1\n"


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_mismatched_launcher_error_names_install_command(variable):
    script = "from minigrad import nn, optim; optim.SyncReplicas(optim.SGD([nn.Parameter(0.0)]))"
    assert "install only mpi4py" in run_python("-c", script, status=1, **{variable: 2}).stderr


def test_missing_mpi4py_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"\[mpi\]"):
        optim.SyncReplicas(optim.SGD(make_small_mlp().parameters()))
