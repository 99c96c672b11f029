"""The fingerprint of a kernel changes with the code and constants that it uses, and with nothing else."""

import pytest

from minigrad.runtime.fingerprint import compute_fingerprint
from tests.helpers import run_python

KERNEL_MODULE = """
import functools
import numpy as np

SCALE = 2.0
TABLE = np.arange(3)

class Emitter:
    width = 4

    @property
    def size(self):
        return 5

@functools.cache
def add_offset(x, offset=6):
    return x + offset

def make_closure(factor):
    return lambda x: factor * x

closure = make_closure(7)

def get_unused_value():
    return 8

def kernel(x):
    return SCALE * TABLE[0] + Emitter().size + add_offset(x) + closure(x) + (lambda: 9)()
"""


def compute_kernel_fingerprint(source):
    namespace = {"__name__": "kernel_module"}
    exec(source, namespace)
    return compute_fingerprint(namespace["kernel"])


@pytest.mark.parametrize("old_text", ["2.0", "(3)", "= 4", "return 5", "=6", "(7)", ": 9"])
def test_fingerprint_changes_with_each_dependency(old_text):
    new_text = old_text.replace(max(old_text, key=str.isdigit), "1")
    assert compute_kernel_fingerprint(KERNEL_MODULE.replace(old_text, new_text)) != compute_kernel_fingerprint(
        KERNEL_MODULE
    )


def test_fingerprint_ignores_unused_code_and_line_numbers():
    edited_source = KERNEL_MODULE.replace("return 8", "return 1").replace("\n", "  # comment\n\n")
    assert compute_kernel_fingerprint(edited_source) == compute_kernel_fingerprint(KERNEL_MODULE)


@pytest.mark.slow
def test_fingerprint_covers_all_code_that_runs_during_compilation(tmp_path):
    """numba's compile events and `sys.monitoring` report which functions contribute to each kernel."""
    script = """
import sys
from types import FunctionType
from numba.core import event
import minigrad as mg
from minigrad import nn, optim
from minigrad.introspection import iterate_code_objects
from minigrad.runtime import cache, code_origin, fingerprint

fingerprinted_code = set()
executed_code = set()
depth = 0
kernel_count = 0

class Listener(event.Listener):
    def on_start(self, compile_event):
        global depth
        dispatcher = compile_event.data["dispatcher"]
        if depth == 0 and isinstance(dispatcher._cache, cache.PackageCache):
            visited = {}
            list(fingerprint._tokenize(dispatcher._cache._dependencies, visited))
            functions = [value for _, value in visited.values() if isinstance(value, FunctionType)]
            for function in functions:
                fingerprinted_code.update(iterate_code_objects(function.__code__))
            monitoring.restart_events()
        depth += 1
        executed_code.add(dispatcher.py_func.__code__)

    def on_end(self, compile_event):
        global depth, kernel_count
        depth -= 1
        if depth == 0:
            kernel_count += 1
            for code in executed_code - fingerprinted_code:
                if code.co_filename.startswith(code_origin.PACKAGE_PREFIX) and code.co_name != "__annotate__":
                    print(code.co_qualname)
            executed_code.clear()
            fingerprinted_code.clear()

def record_call(code, offset):
    if depth:
        executed_code.add(code)
    return monitoring.DISABLE

monitoring = sys.monitoring
monitoring.use_tool_id(4, "test")
monitoring.register_callback(4, monitoring.events.PY_START, record_call)
monitoring.set_events(4, monitoring.events.PY_START)
event.register("numba:compile", Listener())
model = nn.MLP([64, 8, 10], "gelu", dropout=0.1, norm="layer")
optimizer = optim.Adam(model.parameters())
mg.fit(model, *mg.datasets.load_digits(), loss=nn.cross_entropy, optimizer=optimizer, epochs=1)
print(kernel_count > 10)
"""
    assert run_python("-c", script, NUMBA_CACHE_DIR=tmp_path).stdout == "True\n"
