"""Fixtures and settings for all tests."""

import gc

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

import minigrad as mg
from minigrad.cli import app
from tests.helpers import require_program

pytest_plugins = ["minigrad.testing.plugin"]

# Seeded, and without deadlines, since a first call may compile a kernel.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# With the default thresholds, repeated garbage collection over the libraries' objects slows the suite.
gc.set_threshold(20_000, 20, 20)

# Kernel checks fork once per check. A fork is four times slower once earlier tests have grown the process to 1 GB.
FORKING_TEST_PREFIXES = (
    "tests/testing/",
    "tests/autograd/test_kernel_ops.py",
    "tests/optim/algorithms/test_common_behavior.py",
    "tests/optim/test_shaped_rule.py",
)


def pytest_collection_modifyitems(items):
    """Run the tests that fork first, while the process is small."""
    items.sort(key=lambda item: not item.nodeid.startswith(FORKING_TEST_PREFIXES))


@pytest.fixture(autouse=True)
def _seed_global_generator():
    mg.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compile(request):
    return request.param


@pytest.fixture(scope="module")
def browser():
    executable = require_program("chromium", "chromium-browser", "google-chrome")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """A function that runs a CLI command in an empty directory and returns its output. It also sets `last_result`."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        run_command.last_result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert run_command.last_result.exit_code == status, run_command.last_result.output
        return run_command.last_result.output

    return run_command
