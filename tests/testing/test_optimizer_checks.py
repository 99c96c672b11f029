"""The optimizer checks detect each fault, report the root cause first, and pass correct rules."""

import re
import runpy

import numpy as np
import pytest
from numba import njit

import minigrad as mg
from minigrad import explain, optim
from minigrad.optim import flush
from minigrad.testing import bench_kernel, check_kernel, isolation
from minigrad.testing.optimizer_checks import OPTIMIZER_CHECKS
from minigrad.testing.optimizer_harness import RuleUnderTest
from minigrad.testing.runner import run_check
from tests.helpers import PROJECT_ROOT, HeavyBall, assert_same_state, fit_model, make_small_mlp
from tests.testing.faulty_kernels import (
    FAULTS,
    apply_adam_reference,
    apply_momentum_reference,
    make_momentum_rule,
    make_rule_from_source,
    update_range,
)

EXAMPLE_PATH = PROJECT_ROOT / "examples" / "custom_optimizer.py"


def run_reference_check(rule, reference):
    result, _ = run_check(RuleUnderTest.from_rule(rule, reference, {}), "reference")
    return result


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_expected_check_detects_fault(name):
    fault = FAULTS[name]
    result, _ = run_check(RuleUnderTest.from_rule(fault.rule, fault.reference, {}), fault.check_name)
    assert not result.passed
    assert re.search(fault.message_pattern, result.detail), result.detail


def test_faults_cover_every_check():
    # `branches` never fails.
    assert {fault.check_name for fault in FAULTS.values()} == set(OPTIMIZER_CHECKS) - {"branches"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["write_out_of_bounds", "omit_flush", "modify_gradient", "ignore_beta"])
def test_fault_fails_only_expected_check(name):
    fault = FAULTS[name]
    report = check_kernel(fault.rule, fault.reference)
    assert [failure.name for failure in report.failures] == [fault.check_name]
    assert (report.passed, bool(report), len(report.checks)) == (False, False, len(OPTIMIZER_CHECKS))
    assert re.search(f"{fault.check_name} +FAILED", str(report))


def test_reference_check_reports_first_mismatch_with_values():
    def apply_wrong_reference(w, g, m, lr, beta, t):
        apply_momentum_reference(w, g, m, lr, beta, t)
        if t == 3:
            w[20:] += 1

    detail = run_reference_check(make_momentum_rule(update_with_widening), apply_wrong_reference).detail
    header, *rows, _ = detail.splitlines()
    inputs, actual, expected = (
        {name: float(value) for name, value in re.findall(r"(\w+)=([^,]+)", row)} for row in rows
    )
    assert header.startswith("step 3, element 20 of 37")
    assert actual["m"] == pytest.approx(0.9 * inputs["m"] + inputs["g"]) == expected["m"]
    assert actual["w"] == pytest.approx(inputs["w"] - 0.01 * actual["m"]) == expected["w"] - 1


@pytest.mark.parametrize(("lr_factor", "should_pass"), [(1 + 1e-12, True), (1 + 1e-9, False)])
def test_reference_check_tolerance_is_between_nine_and_twelve_digits(lr_factor, should_pass):
    def apply_scaled_reference(w, g, m, lr, beta, t):
        apply_momentum_reference(w, g, m, lr * lr_factor, beta, t)

    assert run_reference_check(HeavyBall, apply_scaled_reference).passed == should_pass


@pytest.mark.slow
def test_crash_and_timeout_are_reported_as_failed_checks(monkeypatch):
    @njit
    def loop_forever(w, g, m, lr, beta, t):
        while lr > 0:
            w[0] += np.random.random()

    crashing_rule = FAULTS["crash_process"].rule
    assert not check_kernel(crashing_rule)["bounds"].passed
    with pytest.raises(RuntimeError, match="crashed"):
        bench_kernel(crashing_rule, sizes=[10])
    monkeypatch.setattr(isolation, "CPU_TIMEOUT_SECONDS", 0.5)
    report = check_kernel(make_momentum_rule(loop_forever))
    assert "did not finish" in report["runs"].detail
    assert report["descent"].skipped


def test_invalid_arguments_are_rejected():
    with pytest.raises(TypeError, match="from_kernel"):
        check_kernel(update_with_widening)
    with pytest.raises(ValueError, match="lr must be"):
        check_kernel(optim.SGD, lr=-1)
    with pytest.raises(ValueError, match="sizes"):
        bench_kernel(optim.SGD, sizes=[10**12])
    assert "in place" in run_reference_check(make_momentum_rule(update_with_widening), lambda w, *_: w).detail


# Correct kernels with a performance problem


@njit
def update_with_widening(w, g, m, lr, beta, t):
    update_range(w, g, m, lr, beta, 0, w.size)


@njit
def update_with_allocation(w, g, m, lr, beta, t):
    float_type = w.dtype.type
    next_m = float_type(beta) * m + g
    for i in range(w.size):
        m[i] = flush(next_m[i])
        w[i] -= float_type(lr) * m[i]


@njit
def update_with_checked_division(w, g, m, lr, beta, t):
    float_type = w.dtype.type
    for i in range(w.size):
        m[i] = flush(float_type(beta) * m[i] + g[i])
        scale = abs(m[i]) + float_type(1)
        w[i] -= float_type(lr) * (m[i] / scale) * scale


@njit(error_model="numpy")
def update_with_math_calls(w, g, m, lr, beta, t):
    float_type = w.dtype.type
    for i in range(w.size):
        m[i] = flush(float_type(beta) * m[i] + g[i])
        w[i] -= float_type(lr) * m[i] * (np.sin(m[i]) ** 2 + np.cos(m[i]) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "expected_flags", "expected_hint"),
    [
        (update_with_widening, (True, True, False), "w.dtype.type"),
        (update_with_allocation, (True, False, True), "one loop"),
        (update_with_checked_division, (False, False, False), 'error_model="numpy"'),
        (update_with_math_calls, (False, False, False), "before the loop"),
    ],
)
def test_slow_kernel_passes_checks_and_gets_benchmark_hint(kernel, expected_flags, expected_hint):
    report = check_kernel(make_momentum_rule(kernel), apply_momentum_reference)
    speed = bench_kernel(make_momentum_rule(kernel), sizes=[100])
    assert report, report
    assert (speed.vectorised, speed.widens, speed.allocates) == expected_flags
    (hint,) = speed.hints
    assert expected_hint in hint


# Faults that the default hyperparameters and the first steps do not expose


def apply_weight_decay_reference(w, g, lr, weight_decay, t):
    w -= lr * (g + weight_decay * w)


@pytest.mark.slow
def test_reference_check_varies_integer_zero_default():
    def negate_weight_decay(w, g, lr, weight_decay, t):
        w -= lr * (g - weight_decay * w)

    report = check_kernel(optim.from_kernel(negate_weight_decay, lr=0.1, weight_decay=0), apply_weight_decay_reference)
    assert "weight_decay=0.02" in report["reference"].detail


@pytest.mark.slow
def test_reference_check_varies_hyperparameters_jointly():
    def scale_by_product(w, g, lr, a, b, t):
        w -= lr * (1 + a * b) * g

    def apply_sgd_reference(w, g, lr, a, b, t):
        apply_weight_decay_reference(w, g, lr, 0, t)

    rule = optim.from_kernel(scale_by_product, lr=0.1, a=0.0, b=0.0)
    assert not check_kernel(rule, apply_sgd_reference)["reference"].passed


@pytest.mark.slow
@pytest.mark.parametrize("period", ["k", "16", "150", "255", "300", "100_000"])
def test_reference_check_detects_fault_in_periodic_branch(period):
    lookahead_source = f"""
def update_weights(w, g, m, V, lr, k, t):
    w -= lr * g
    if t % {period} == 0:
        m += (w - m) / 2
        w[:] = m
"""
    hyperparameters = {"lr": 0.1, "k": 16}
    correct_rule = make_rule_from_source(lookahead_source, hyperparameters)
    faulty_rule = make_rule_from_source(lookahead_source, hyperparameters, ("w[:] = m", "pass"))
    assert run_reference_check(correct_rule, correct_rule.kernel).passed
    assert not run_reference_check(faulty_rule, correct_rule.kernel).passed


@njit
def reset_if_large_lr(w, lr):
    if lr > 5.5:
        w[0] = 0


@pytest.mark.slow
def test_branches_check_reports_uncovered_statement():
    def update_with_branch(w, g, m, lr, beta, t):
        update_range(w, g, m, lr, beta, 0, w.size)
        reset_if_large_lr(w, lr)

    report = check_kernel(make_momentum_rule(update_with_branch), apply_momentum_reference)
    assert report
    assert report["branches"].detail.endswith("of reset_if_large_lr, `w[0] = 0`.")


@pytest.mark.slow
def test_resume_check_detects_unserializable_attribute():
    class CountingSGD(optim.SGD):
        def __init__(self, params):
            super().__init__(params, lr=0.1)
            self.counter = pytest.Stash()

        def step(self):
            self.counter[0] = self.counter.get(0, 0) + 1
            super().step()

    assert "self.counter, which cannot be saved" in check_kernel(CountingSGD)["resume"].detail


# Correct rules with an unusual structure


@pytest.mark.slow
def test_rule_with_global_norm_or_custom_step_passes():
    @njit(error_model="numpy")
    def apply_normalized_gradient(w, g, lr, t):
        w -= lr * g / (np.sqrt(np.sum(g.astype(np.float64) ** 2)) + 1e-8)

    class DoubleStepSGD(optim.SGD):
        def step(self):
            super().step()
            super().step()

    for rule in (optim.from_kernel(apply_normalized_gradient, lr=0.1), DoubleStepSGD):
        report = check_kernel(rule)
        assert report, report
        assert report["reference"].skipped
    assert report["compiled"].skipped


def apply_centered_gradient(w, g, m, lr, beta, t):
    update_range(w, g - g.mean(), m, lr, beta, 0, w.size)


def accumulate_gradients(w, g, gradient_sum, lr, period, t):
    for i in range(w.size):
        gradient_sum[i] = flush(gradient_sum[i] + g[i])
        if t % period == 0:
            w[i] -= lr * gradient_sum[i] / period
            gradient_sum[i] = 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        make_momentum_rule(apply_centered_gradient),
        optim.from_kernel(accumulate_gradients, "gradient_sum", lr=0.1, period=32),
        optim.from_kernel(accumulate_gradients, "gradient_sum", lr=0.1, period=200),
    ],
)
def test_rule_with_gradient_centering_or_accumulation_passes(rule):
    report = check_kernel(rule)
    assert report, report


# Root causes


def make_faulty_adam(step_offset, omitted_count, jit_options):
    """Return Adam with `t - step_offset` as its step number, and a loop that omits the last elements."""

    @njit(**jit_options)
    def apply_adam(w, g, m, V, lr, t):
        c1 = 1 - 0.9 ** (t - step_offset)
        c2 = 1 - 0.999 ** (t - step_offset)
        for i in range(w.size - omitted_count):
            m[i] = 0.9 * m[i] + 0.1 * g[i]
            V[i] = 0.999 * V[i] + 0.001 * g[i] ** 2
            w[i] -= lr * m[i] / c1 / (np.sqrt(V[i] / c2) + 1e-8)

    return optim.from_kernel(apply_adam, ("m", "V"), lr=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("reference", [None, apply_adam_reference])
@pytest.mark.parametrize(
    ("step_offset", "omitted_count", "jit_options", "expected_message"),
    [
        (1, 0, {"error_model": "numpy"}, "counts t from 0"),
        (1, 0, {}, "counts t from 0"),
        (-1, 0, {}, "from 0"),
        (0, 1, {}, "The loop omits the last index"),
    ],
)
def test_report_lists_root_cause_first_without_other_hints(
    step_offset, omitted_count, jit_options, expected_message, reference
):
    report = check_kernel(make_faulty_adam(step_offset, omitted_count, jit_options), reference)
    text = str(report)
    assert expected_message in report.failures[0].detail
    assert text.index("FAILED") == text.index("FAILED", text.index(report.cause))
    assert not any(hint in text for hint in ("eps missing", "sign wrong", "rebinds", "overflow"))


# The example optimizer


def test_example_lion_supports_minimize_race_trace_and_resume(tmp_path):
    Lion = runpy.run_path(EXAMPLE_PATH)["Lion"]
    assert np.abs(mg.minimize(lambda x: (x * x).sum(), [1, -2], Lion, lr=0.01, max_steps=900).x).max() < 0.2
    assert explain.race("valley", optimizers=[Lion], steps=30).runs[0].values[-1] < 10
    assert "sign(beta1 * m + (1 - beta1) * g)" in str(explain.trace_minimize(lambda x: x * x, 1.0, Lion))
    uninterrupted_model = make_small_mlp()
    resumed_model = make_small_mlp()
    assert fit_model(uninterrupted_model, optimizer=Lion(uninterrupted_model.parameters()), epochs=4).compiled
    for epoch_count in (2, 4):
        optimizer = Lion(resumed_model.parameters())
        fit_model(resumed_model, optimizer=optimizer, epochs=epoch_count, checkpoint=tmp_path / "run", resume=True)
    assert_same_state(resumed_model, uninterrupted_model)


@pytest.mark.slow
def test_check_kernel_accepts_class_from_notebook_cell():
    namespace = {"__name__": "__main__"}
    exec(compile(EXAMPLE_PATH.read_text("utf-8").split("if __name__")[0], "<cell 1>", "exec"), namespace)
    check_count = len(OPTIMIZER_CHECKS)
    assert check_kernel(namespace["Lion"], namespace["lion_reference"]).tally == f"{check_count} of {check_count}"
    assert bench_kernel(namespace["Lion"], sizes=[100]).vectorised
