"""Adam, Adagrad and momentum kernels with one fault each, and the check that must detect each fault."""

import ctypes
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import njit, objmode

from minigrad import optim
from minigrad.optim import flush


class Fault(NamedTuple):
    """A faulty optimizer class, its correct reference, and the expected failure."""

    rule: type[optim.Optimizer]
    reference: Callable[..., None]
    check_name: str
    message_pattern: str


FAULTS = {}


def apply_adam_reference(w, g, m, V, lr, t):
    m[:] = 0.9 * m + 0.1 * g
    V[:] = 0.999 * V + 0.001 * g**2
    w -= lr * m / (1 - 0.9**t) / (np.sqrt(V / (1 - 0.999**t)) + 1e-8)


def apply_adagrad_reference(w, g, V, lr, t):
    V += g**2
    w -= lr * g / (np.sqrt(V) + 1e-10)


def apply_momentum_reference(w, g, m, lr, beta, t):
    m[:] = beta * m + g
    w -= lr * m


def make_momentum_rule(kernel):
    return optim.from_kernel(kernel, "m", lr=0.01, beta=0.9)


def make_rule_from_source(source, hyperparameters, replacements=()):
    """Return a rule whose kernel is `update_weights` in `source`. It stays uncompiled, so that it is cheap to create.

    `replacements` alternates between a substring of `source` and its replacement.
    """
    for old_text, new_text in itertools.batched(replacements, 2, strict=True):
        assert old_text in source
        source = source.replace(old_text, new_text)
    namespace = {"np": np}
    exec(source, namespace)
    rule = optim.from_kernel(namespace["update_weights"], ("m", "V"), **hyperparameters)
    rule.kernel = staticmethod(namespace["update_weights"])
    return rule


def register_fault(check_name, message_pattern, reference=apply_momentum_reference):
    """Return a decorator that compiles a kernel, and adds its optimizer class to `FAULTS`."""

    def register_kernel(function):
        kernel = njit(function, error_model="numpy")
        slot_names = {apply_adam_reference: ("m", "V"), apply_adagrad_reference: ("V",)}.get(reference)
        rule = make_momentum_rule(kernel) if slot_names is None else optim.from_kernel(kernel, slot_names, lr=0.01)
        FAULTS[function.__name__] = Fault(rule, reference, check_name, message_pattern)
        return kernel

    return register_kernel


@njit
def update_moments(g, m, V):
    for i in range(g.size):
        m[i] = 0.9 * m[i] + 0.1 * g[i]
        V[i] = 0.999 * V[i] + 0.001 * g[i] ** 2


@njit
def update_range(w, g, m, lr, beta, start, stop):
    """Apply a correct momentum step to the elements from `start` to `stop`."""
    for i in range(start, stop):
        m[i] = beta * m[i] + g[i]
        m[i] = flush(m[i])
        w[i] -= lr * m[i]


@register_fault("reference", "step 1, element 0 .* differ in w", apply_adam_reference)
def omit_sqrt(w, g, m, V, lr, t):
    update_moments(g, m, V)
    for i in range(w.size):
        w[i] -= lr * m[i] / (1 - 0.9**t) / (V[i] / (1 - 0.999**t) + 1e-8)


@register_fault("reference", "step 1,", apply_adam_reference)
def omit_bias_correction(w, g, m, V, lr, t):
    update_moments(g, m, V)
    for i in range(w.size):
        w[i] -= lr * m[i] / (np.sqrt(V[i]) + 1e-8)


@register_fault("reference", "step 1,", apply_adam_reference)
def add_eps_inside_sqrt(w, g, m, V, lr, t):
    update_moments(g, m, V)
    for i in range(w.size):
        w[i] -= lr * m[i] / (1 - 0.9**t) / np.sqrt(V[i] / (1 - 0.999**t) + 1e-8)


@register_fault("reference", "step 1,", apply_adagrad_reference)
def use_stale_accumulator(w, g, V, lr, t):
    for i in range(w.size):
        w[i] -= lr * g[i] / (np.sqrt(V[i]) + 1e-10)
        V[i] += g[i] ** 2


@register_fault("reference", "step 1,", apply_adagrad_reference)
def take_sqrt_of_lr(w, g, V, lr, t):
    for i in range(w.size):
        V[i] += g[i] ** 2
        w[i] -= lr * g[i] / np.sqrt(lr + 1e-10)


@register_fault("reference", r"(?s)step 2,.*beta=0.675")
def ignore_beta(w, g, m, lr, beta, t):
    update_range(w, g, m, lr, 0.9, 0, w.size)


@register_fault("reference", "step 5000,")
def halve_lr_after_step_1000(w, g, m, lr, beta, t):
    update_range(w, g, m, lr if t < 1000 else lr / 2, beta, 0, w.size)


@register_fault("reference", "float64")
def round_lr_to_float32(w, g, m, lr, beta, t):
    update_range(w, g, m, np.float32(lr), beta, 0, w.size)


@register_fault("identity", "Adam, with V in place of √V", apply_adam_reference)
def omit_sqrt_in_callee(w, g, m, V, lr, t):
    omit_sqrt(w, g, m, V, lr, t)


@register_fault("step_count", "reference's next step", apply_adam_reference)
def count_steps_from_zero(w, g, m, V, lr, t):
    update_moments(g, m, V)
    w -= lr * m / (1 - 0.9 ** (t + 1)) / (np.sqrt(V / (1 - 0.999 ** (t + 1))) + 1e-8)


@register_fault("finite", "is nan after step 1", apply_adagrad_reference)
def omit_square(w, g, V, lr, t):
    V += g
    w -= lr * g / (np.sqrt(V) + 1e-10)


@register_fault("zero_gradients", "eps", apply_adagrad_reference)
def omit_eps(w, g, V, lr, t):
    for i in range(w.size):
        V[i] += g[i] ** 2
        w[i] -= lr * g[i] / np.sqrt(V[i])


@register_fault("tiny_gradients", "float32", apply_adagrad_reference)
def guard_only_exact_zero(w, g, V, lr, t):
    for i in range(w.size):
        V[i] += g[i] ** 2
        w[i] -= 0 if g[i] == 0 else lr * g[i] / np.sqrt(V[i])


@register_fault("huge_gradients", "float32", apply_adagrad_reference)
def overflow_product(w, g, V, lr, t):
    for i in range(w.size):
        V[i] += g[i] ** 2
        w[i] -= lr * (g[i] * V[i]) / (V[i] * np.sqrt(V[i]) + 1e-30)


@register_fault("sparse_gradients", "g was 0")
def divide_by_gradient(w, g, m, lr, beta, t):
    for i in range(w.size):
        m[i] = beta * m[i] + g[i]
        w[i] -= 0 if m[i] == 0 else lr * m[i] / abs(g[i])


@register_fault("nan", "was NaN")
def discard_nan(w, g, m, lr, beta, t):
    for i in range(w.size):
        m[i] = beta * m[i] + g[i]
        w[i] -= lr * (1 if m[i] > 0 else -1)


@register_fault("gradient_unchanged", r"g\[0\] changed")
def modify_gradient(w, g, m, lr, beta, t):
    update_range(w, g, m, lr, beta, 0, w.size)
    g *= 0.5


@register_fault("lengths", r"with 9 equal float32 elements, w\[8\]")
def omit_remainder_loop(w, g, m, lr, beta, t):
    update_range(w, g, m, lr, beta, 0, w.size // 8 * 8)


@register_fault("every_element", r"w\[0\] of 1000 never changed. The loop starts at index 1")
def skip_first_element(w, g, m, lr, beta, t):
    update_range(w, g, m, lr, beta, 1, w.size)


@register_fault("every_state", "rebinds")
def rebind_state(w, g, m, lr, beta, t):
    m = beta * m + g
    w -= lr * m


@register_fault("bounds", "wrote to index 1 of w")
def write_out_of_bounds(w, g, m, lr, beta, t):
    update_range(w, g, m, lr, beta, 0, w.size + 1)


@register_fault("bounds", "index is out of bounds")
def read_out_of_bounds(w, g, m, lr, beta, t):
    update_range(w, g, m, lr + 0 * g[g.size], beta, 0, w.size)


@njit
def read_past_end(g):
    return g[g.size]


@register_fault("bounds", "memory adjacent to|index is out of bounds")
def read_out_of_bounds_in_callee(w, g, m, lr, beta, t):
    update_range(w, g, m, lr * read_past_end(g), beta, 0, w.size)


@register_fault("subnormals", r"optim\.flush")
def omit_flush(w, g, m, lr, beta, t):
    for i in range(w.size):
        m[i] = beta * m[i] + g[i]
        w[i] -= lr * m[i]


CALL_COUNTER = itertools.count(1)


def increment_call_count():
    return next(CALL_COUNTER)


@register_fault("resume", "not in its declared state")
def use_global_counter(w, g, m, lr, beta, t):
    with objmode(call_count="int64"):
        call_count = increment_call_count()
    update_range(w, g, m, lr / call_count, beta, 0, w.size)


@register_fault("compiled", "different weights")
def use_random_lr(w, g, m, lr, beta, t):
    update_range(w, g, m, lr * np.random.random(), beta, 0, w.size)


@register_fault("float_types", "in float32")
def scale_lr_by_itemsize(w, g, m, lr, beta, t):
    update_range(w, g, m, lr * w.itemsize / 8, beta, 0, w.size)


@register_fault("descent", "sign")
def negate_lr(w, g, m, lr, beta, t):
    update_range(w, g, m, -lr, beta, 0, w.size)


@register_fault("runs", "TypingError")
def call_unsupported_function(w, g, m, lr, beta, t):
    w[0] = ctypes.string_at(0)


@register_fault("runs", "returns a value")
def return_weights(w, g, m, lr, beta, t):
    return w - lr * g


@register_fault("runs", "crashed the process with (SIG|STATUS_ACCESS_VIOLATION)")
def crash_process(w, g, m, lr, beta, t):
    w[2**45] = 0
