"""Process isolation of checks: spawned workers, as on macOS and Windows, and behavior shared with forks."""

import functools
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import types

import numpy as np
import psutil
import pytest

from minigrad.cli.user_modules import load_namespace
from minigrad.testing import check_function, check_op, isolation, jobs
from minigrad.testing.base import CheckFailure, Subject
from minigrad.testing.isolation import IsolatedRunner
from minigrad.testing.optimizer_harness import RuleUnderTest
from minigrad.testing.runner import run_check
from tests.helpers import run_python
from tests.testing.faulty_kernels import FAULTS

START_METHODS = ["fork", "spawn"] if sys.platform == "linux" else ["spawn"]

# The script has no `__main__` guard, and its `CELL` has no source file, like a notebook cell.
NOTEBOOK_SCRIPT = '''
import linecache
import numpy as np
from numba import njit
from numba.extending import register_jitable
from minigrad import optim
from minigrad.testing import isolation
from minigrad.testing.runner import run_check
from minigrad.testing.optimizer_harness import RuleUnderTest

print("started")
isolation.can_fork = lambda subject: False

@register_jitable
def update_momentum(beta, m, g):
    return beta * m + g

@njit("float64(int64)")
def compute_factorial(n):
    return 1.0 if n < 2 else n * compute_factorial(n - 1)

CELL = """
class HeavyBall(optim.Rule):
    lr: float = 0.01
    slots = (optim.Slot("m"),)

    def update(self, w, g, m):
        m = update_momentum(0.9, m, g) * compute_factorial(1)
        if self.lr < 0:
            m = -m
        return w - self.lr * m, m
"""
linecache.cache["<cell 1>"] = (len(CELL), None, CELL.splitlines(keepends=True), "<cell 1>")
exec(compile(CELL, "<cell 1>", "exec"))
print(run_check(RuleUnderTest.from_rule(HeavyBall, None, {}), "branches")[0].detail)
'''

USER_SOURCE = """
from minigrad import optim

class Normalized(optim.ShapedRule):
    lr: float = 0.01

    def update(self, w, g, state, t):
        return w - self.lr * g / g.norm()
"""

# The child prints its process ID, and then loops forever while it holds the GIL.
INFINITE_LOOP_SCRIPT = """
import itertools, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
import numpy as np
from minigrad.testing import check_function, isolation

class InfiniteLoop:
    def __call__(self, x):
        print(os.getpid(), flush=True)
        sum(itertools.repeat(0))

if sys.argv[1] == "spawn":
    isolation.can_fork = lambda subject: False
check_function(InfiniteLoop(), np.sum, np.ones(1))
"""

PARALLEL_SCRIPT = """
import numba, minigrad as mg
from minigrad.testing.optimizer_harness import RuleUnderTest
from minigrad.testing.runner import run_check

@numba.njit(parallel=True)
def apply_sgd(w, g, lr, t):
    for i in numba.prange(w.size):
        w[i] -= lr * g[i]

rule = mg.optim.from_kernel(apply_sgd, lr=0.1)
for _ in range(2):
    print(run_check(RuleUnderTest.from_rule(rule, None, {}), "every_element")[0].passed)
    mg.minimize(lambda x: x * x, 1.0, rule, max_steps=1)
"""


class StubSubject(Subject):
    name = "stub"
    is_parallel = False
    is_corrupted = False


def get_pid(subject):
    return os.getpid()


def corrupt_subject(subject):
    print("kernel output", flush=True)
    os.write(1, b"native output\n")
    subject.is_corrupted = True
    return os.getpid()


def assert_not_corrupted(subject):
    if subject.is_corrupted:
        raise CheckFailure("corrupted")
    return os.getpid()


def loop_holding_gil(subject):
    sum(itertools.repeat(0))


def sleep_for_seconds(seconds, subject):
    time.sleep(seconds)
    return "finished"


@pytest.fixture
def _spawn(monkeypatch):
    monkeypatch.setattr(isolation, "can_fork", lambda subject: False)


@pytest.fixture(params=START_METHODS)
def start_method(request):
    if request.param == "spawn":
        request.getfixturevalue("_spawn")
    return request.param


@pytest.mark.parametrize(
    ("platform", "is_parallel", "has_openmp", "expected"),
    [
        ("linux", False, True, True),
        ("linux", True, False, True),
        ("linux", True, True, False),
        ("darwin", False, False, False),
        ("win32", False, False, False),
    ],
)
def test_forks_only_on_linux_without_openmp(monkeypatch, platform, is_parallel, has_openmp, expected):
    monkeypatch.setattr(isolation, "sys", types.SimpleNamespace(platform=platform))
    monkeypatch.setattr(isolation, "os", types.SimpleNamespace(fork=None))
    monkeypatch.setattr(isolation, "_has_started_openmp", lambda: has_openmp)
    assert isolation.can_fork(types.SimpleNamespace(is_parallel=is_parallel)) is expected


@pytest.mark.slow
def test_parallel_kernel_passes_before_and_after_thread_pool_starts():
    assert run_python("-c", PARALLEL_SCRIPT).stdout.split() == ["True", "True"]


@pytest.mark.slow
def test_unguarded_script_with_notebook_class_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(NOTEBOOK_SCRIPT, encoding="utf-8")
    process = run_python(tmp_path / "script.py")
    assert process.stdout.splitlines() == ["started", "No check executed line 9 of update, `m = -m`."]
    assert "started" not in process.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("_spawn")
def test_spawned_check_finds_fault_in_command_line_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "rules.py").write_text(USER_SOURCE, encoding="utf-8")
    subject = RuleUnderTest.from_rule(load_namespace(tmp_path / "rules.py")["Normalized"], None, {})
    result, _ = run_check(subject, "zero_gradients")
    assert "Is an eps missing" in result.detail


@pytest.mark.slow
@pytest.mark.usefixtures("_spawn")
def test_worker_is_reused_and_failure_is_repeated_in_new_worker(capfd):
    with IsolatedRunner() as runner:
        first_pid = runner.run_job(get_pid, StubSubject())
        assert runner.run_job(corrupt_subject, StubSubject()) == first_pid
        second_pid = runner.run_job(assert_not_corrupted, StubSubject())
    assert len({os.getpid(), first_pid, second_pid}) == 3
    assert {first_pid, second_pid}.isdisjoint(psutil.pids())
    output = capfd.readouterr()
    assert output.out == ""
    assert output.err.split() == ["kernel", "output", "native", "output"]


@pytest.mark.slow
@pytest.mark.usefixtures("_spawn")
def test_crash_in_worker_names_cause():
    result, is_fatal = run_check(RuleUnderTest.from_rule(FAULTS["crash_process"].rule, None, {}), "runs")
    cause = "STATUS_ACCESS_VIOLATION" if sys.platform == "win32" else "SIG"
    assert f"crashed the process with {cause}" in result.detail
    assert not is_fatal


@pytest.mark.parametrize(
    ("exit_code", "expected"),
    [
        (-signal.SIGSEGV, "SIGSEGV"),
        (3, "exit status 3"),
        (0xC0000005, "STATUS_ACCESS_VIOLATION (0xC0000005)"),
        (0xC0000006, "exception (0xC0000006)"),
    ],
)
def test_describe_exit_code_names_signal_or_exception(exit_code, expected):
    assert jobs.describe_exit_code(exit_code) == expected


@pytest.mark.slow
def test_timeout_counts_cpu_time_only(start_method, monkeypatch):
    monkeypatch.setattr(isolation, "CPU_TIMEOUT_SECONDS", 0.3)
    with IsolatedRunner() as runner:
        assert runner.run_job(functools.partial(sleep_for_seconds, 0.6), StubSubject()) == "finished"
        with pytest.raises(jobs.Timeout, match=r"0\.3 seconds of CPU time"):
            runner.run_job(loop_holding_gil, StubSubject())


@pytest.mark.slow
@pytest.mark.skipif("fork" not in START_METHODS, reason="only a fork prepares the subject in the parent")
def test_op_that_exits_while_recording_fails_only_its_checks():
    assert "exit status 7" in check_op(lambda x: os._exit(7), np.ones(3))["runs"].detail


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", ["SIGTERM"] if sys.platform == "win32" else ["SIGKILL", "SIGINT"])
@pytest.mark.parametrize("method", START_METHODS)
def test_child_exits_with_parent(method, stop_signal):
    command = [sys.executable, "-u", "-c", INFINITE_LOOP_SCRIPT, method]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as parent:
        try:
            assert int(parent.stderr.readline()) != parent.pid
            parent.send_signal(getattr(signal, stop_signal))
            _, stderr = parent.communicate(timeout=30)  # the child holds the pipe open for as long as it runs
        finally:
            parent.kill()
    assert stderr.count(b"KeyboardInterrupt") == (stop_signal == "SIGINT")


@pytest.mark.usefixtures("_spawn")
def test_unpicklable_global_is_named():
    namespace = {"__name__": "__main__", "LOCK": threading.Lock()}
    reference = eval("lambda x: LOCK and x.sum()", namespace)
    with pytest.raises(TypeError, match=r"sum must be pickled .*_thread\.lock.*'LOCK'"):
        check_function(np.sum, reference, np.ones(1))
