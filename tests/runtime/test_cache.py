"""Kernels are compiled once, and recompiled only after a change to the code that they use."""

import ast
import os
import shutil
import time
from pathlib import Path

import pytest

import minigrad
from minigrad.runtime.cache import MAX_UNUSED_DAYS
from tests.helpers import run_python

COUNT_COMPILATIONS_SCRIPT = """
from numba.core import event
import minigrad as mg
from minigrad import nn, optim

def count_compilations(function):
    with event.install_recorder("numba:compile") as recorder:
        function()
    return len(recorder.buffer)
"""
# Prints whether a kernel was compiled, and sigmoid(0).
SIGMOID_SCRIPT = f"""{COUNT_COMPILATIONS_SCRIPT}
x = mg.tensor(0.0)
print(count_compilations(x.sigmoid) > 0, x.sigmoid().item())
"""
# Prints the compilation counts of two fits that differ in architecture, schedule and batch size.
TWO_FITS_SCRIPT = f"""{COUNT_COMPILATIONS_SCRIPT}
X, y = mg.datasets.load_digits()

def fit_model(sizes, lr, batch_size):
    model = nn.MLP(sizes)
    optimizer = optim.Adam(model.parameters(), lr=lr)
    mg.fit(model, X, y, loss=nn.cross_entropy, optimizer=optimizer, epochs=1, batch_size=batch_size)

print(count_compilations(lambda: fit_model([64, 8, 10], 0.01, 32)))
print(count_compilations(lambda: fit_model([64, 33, 17, 5, 10], lambda t: 1 / t, 7)))
"""
SIGMOID_SOURCE = "return ONE / (ONE + exp(-x))"
DOUBLED_SIGMOID_SOURCE = "return TWO / (ONE + exp(-x))"


@pytest.fixture
def package_copy(tmp_path):
    """An editable copy of the `minigrad` package, with an empty cache."""
    return copy_package(tmp_path)


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    """A copy of the package that has run `TWO_FITS_SCRIPT` once, and the compilation counts of that run."""
    package_directory = copy_package(tmp_path_factory.mktemp("warm_cache"))
    return package_directory, [int(count) for count in run_script(package_directory, TWO_FITS_SCRIPT).split()]


def copy_package(parent_directory):
    source_directory = Path(minigrad.__file__).parent
    return shutil.copytree(
        source_directory, parent_directory / "minigrad", ignore=shutil.ignore_patterns("__pycache__")
    )


def run_script(package_directory, script=SIGMOID_SCRIPT):
    """Run `script` with the package at `package_directory` and its in-tree cache, and return stdout."""
    return run_python("-B", "-c", script, cwd=package_directory.parent, NUMBA_CACHE_DIR="").stdout


def replace_in_file(path, old_text, new_text):
    source = path.read_text("utf-8")
    assert old_text in source
    path.write_text(source.replace(old_text, new_text), "utf-8")


def add_statement_to_functions(path):
    """Change the bytecode of every function in the module at `path`, without changing its behavior."""
    tree = ast.parse(path.read_text("utf-8"))
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    assert functions
    for function in functions:
        function.body[:0] = ast.parse("unused_variable = 1").body
    path.write_text(ast.unparse(tree), "utf-8")


@pytest.mark.slow
def test_cache_is_used_until_callee_in_another_file_is_edited(package_copy):
    assert run_script(package_copy) == "True 0.5\n"
    assert run_script(package_copy) == "False 0.5\n"
    replace_in_file(package_copy / "kernels" / "scalar_math.py", SIGMOID_SOURCE, DOUBLED_SIGMOID_SOURCE)
    assert run_script(package_copy) == "True 1.0\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("initial_line", "edited_line", "expected"),
    [
        (SIGMOID_SOURCE, DOUBLED_SIGMOID_SOURCE, ["True 0.5\n", "True 1.0\n"]),
        (DOUBLED_SIGMOID_SOURCE, SIGMOID_SOURCE, ["True 1.0\n", "True 0.5\n"]),
    ],
    ids=["edit", "revert"],
)
def test_edit_after_import_does_not_leave_stale_entry(package_copy, initial_line, edited_line, expected):
    """The first process compiles the source that it imported. The second must use the edited source."""
    module_path = package_copy / "kernels" / "scalar_math.py"
    source = module_path.read_text("utf-8")
    module_path.write_text(source.replace(SIGMOID_SOURCE, initial_line), "utf-8")
    (package_copy.parent / "edited").write_text(source.replace(SIGMOID_SOURCE, edited_line), "utf-8")
    edit_script = f"import minigrad, shutil; shutil.copy('edited', {str(module_path)!r})\n"
    assert [run_script(package_copy, edit_script + SIGMOID_SCRIPT), run_script(package_copy)] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt_data",
    [lambda data: data[: len(data) // 2], lambda data: data[:2000] + bytes(500) + data[2500:]],
    ids=["truncated", "overwritten"],
)
def test_corrupt_entry_is_recompiled_and_replaced(corrupt_data, tmp_path):
    run_python("-c", SIGMOID_SCRIPT, NUMBA_CACHE_DIR=tmp_path)
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(corrupt_data(path.read_bytes()))
    outputs = [run_python("-c", SIGMOID_SCRIPT, NUMBA_CACHE_DIR=tmp_path).stdout for _ in range(2)]
    assert outputs == ["True 0.5\n", "False 0.5\n"]


@pytest.mark.slow
def test_sigint_during_llvm_callback_raises_keyboard_interrupt(tmp_path):
    script = """
import signal, sys
import minigrad as mg

def send_sigint(frame, event, _):
    if event == "call" and frame.f_code.co_name == "_raw_object_cache_notify":
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
x = mg.tensor(0.0)
sys.setprofile(send_sigint)
try:
    x.sigmoid()
except KeyboardInterrupt:
    sys.setprofile(None)
    print(x.sigmoid().item())
"""
    process = run_python("-c", script, NUMBA_CACHE_DIR=tmp_path)
    assert (process.stdout, process.stderr) == ("0.5\n", "")


@pytest.mark.slow
def test_installed_package_writes_no_cache_to_site_packages(package_copy, tmp_path):
    site_packages = tmp_path / "site-packages"
    site_packages.mkdir()
    package_copy.rename(site_packages / "minigrad")
    environment = {"HOME": tmp_path, "XDG_CACHE_HOME": tmp_path, "NUMBA_CACHE_DIR": ""}
    outputs = [run_python("-B", "-c", SIGMOID_SCRIPT, cwd=site_packages, **environment).stdout for _ in range(2)]
    assert outputs == ["True 0.5\n", "False 0.5\n"]
    assert not list(site_packages.rglob("__pycache__"))


@pytest.mark.slow
def test_kernels_run_without_writable_cache_directory(package_copy, tmp_path):
    # Block every cache directory with a file of the same name. Unlike permissions, that also works for root.
    for directory in [package_copy, *filter(Path.is_dir, package_copy.iterdir())]:
        (directory / "__pycache__").touch()
    environment = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
    for _ in range(2):
        assert run_python("-c", SIGMOID_SCRIPT, cwd=tmp_path, **environment).stdout == "True 0.5\n"


@pytest.mark.slow
def test_new_architecture_or_schedule_needs_no_compilation(warm_cache):
    _, compilation_counts = warm_cache
    assert compilation_counts[0] > 0
    assert compilation_counts[1] == 0


@pytest.mark.slow
def test_edit_outside_kernel_code_needs_no_compilation(warm_cache):
    package_copy, compilation_counts = warm_cache
    assert compilation_counts[0] > 0
    for path in package_copy.rglob("*.py"):  # change every line number and timestamp, in the kernel modules too
        path.write_text("# A comment.\n" + path.read_text("utf-8") + "\nUNUSED = 1\n", "utf-8")
        os.utime(path, (1e9, 1e9))
    add_statement_to_functions(package_copy / "autograd" / "tape.py")
    assert run_script(package_copy, TWO_FITS_SCRIPT) == "0\n0\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("relative_path", "old_text", "new_text", "expected"),
    [
        ("kernels/scalar_math.py", "ONE: Real = np.float32(1)", "ONE: Real = np.float32(3)", "0.75"),
        ("kernels/elementwise_loop.py", "out[i] = {result}", "out[i] = -{result}", "-0.5"),
        ("runtime/jit.py", '"forceinline": True', '"forceinline": False', "0.5"),
    ],
)
def test_edited_constant_template_or_flag_is_recompiled(package_copy, relative_path, old_text, new_text, expected):
    assert run_script(package_copy) == "True 0.5\n"
    replace_in_file(package_copy / relative_path, old_text, new_text)
    assert run_script(package_copy) == f"True {expected}\n"


@pytest.mark.slow
def test_old_entries_are_replaced_or_pruned(package_copy):
    run_script(package_copy)
    entries = set(package_copy.rglob("*.nbc"))
    (sigmoid_entry,) = (path for path in entries if "sigmoid" in path.name)
    unused_entry = sigmoid_entry.with_name("renamed_kernel.nbc")
    recent_entry = sigmoid_entry.with_name("other_kernel.nbc")
    unused_entry.touch()
    expired_time = time.time() - (MAX_UNUSED_DAYS + 1) * 24 * 3600
    for path in package_copy.rglob("*.nbc"):
        os.utime(path, (expired_time, expired_time))
    recent_entry.touch()
    assert run_script(package_copy) == "False 0.5\n"
    assert sigmoid_entry.stat().st_mtime > expired_time + 1

    module_path = package_copy / "kernels" / "scalar_math.py"
    replace_in_file(module_path, SIGMOID_SOURCE, f"x += ONE\n    {SIGMOID_SOURCE}")
    replace_in_file(module_path, "from typing", "\nfrom typing")
    assert run_script(package_copy).startswith("True ")
    assert set(package_copy.rglob("*.nbc")) == entries | {recent_entry}
