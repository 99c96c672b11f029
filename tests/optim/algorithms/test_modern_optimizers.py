"""The optimizers newer than RAdam, against recorded runs of optax and PyTorch and against NumPy references."""

import json
import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import optim
from tests.helpers import DATA_DIRECTORY, PROJECT_ROOT, make_leaf

REFERENCE_RUNS = json.loads((DATA_DIRECTORY / "modern_rules.json").read_text())
X = np.array(REFERENCE_RUNS["X"])
TARGET = np.array(REFERENCE_RUNS["target"])
EXAMPLE_NAMESPACE = runpy.run_path(PROJECT_ROOT / "examples" / "shaped_rules.py")


def build_step_function(optimizer, compile, loss_function):
    def closure():
        optimizer.zero_grad()
        loss = loss_function(*optimizer.parameters())
        loss.backward()
        return loss

    if compile and not optimizer.compiles:
        compiled_closure = mg.compile(closure)
        return lambda: optimizer.step(compiled_closure)

    def run_step():
        return optimizer.step(closure)

    return mg.compile(run_step) if compile else run_step


def compute_network_loss(W1, bias, W2, W3):
    return (((X @ W1.T + bias).tanh() @ W2.T @ W3 - TARGET) ** 2).mean()


def flatten_parameters(optimizer):
    return np.concatenate([w.data.ravel() for w in optimizer.parameters()])


@pytest.mark.parametrize("reference_run", REFERENCE_RUNS["runs"], ids=lambda reference_run: reference_run["rule"])
def test_optimizer_matches_recorded_reference_run(reference_run, compile):
    optimizer_class = EXAMPLE_NAMESPACE.get(reference_run["rule"]) or optim.find_rule(reference_run["rule"])
    optimizer = optimizer_class(list(map(make_leaf, REFERENCE_RUNS["start"])), **reference_run["settings"])
    run_step = build_step_function(optimizer, compile, compute_network_loss)
    initial_weights = flatten_parameters(optimizer)
    for t, expected in reference_run["weights"].items():
        while optimizer.steps < int(t):
            run_step()
        assert_allclose(
            flatten_parameters(optimizer) - initial_weights,
            expected - initial_weights,
            rtol=0,
            atol=1e-8 * np.abs(expected - initial_weights).max(),
        )
    optimizer.eval()
    assert_allclose(flatten_parameters(optimizer), reference_run["for_evaluation"] or expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_muon_step_is_within_five_percent_of_pytorch_bfloat16(dtype):
    optimizer = optim.Muon([make_leaf(w, dtype) for w in REFERENCE_RUNS["start"]], lr=0.02, weight_decay=0)
    initial_weights = flatten_parameters(optimizer)
    split_indices = np.cumsum([w.size for w in optimizer.parameters()])[:-1]
    build_step_function(optimizer, False, compute_network_loss)()
    steps = (
        np.split(weights - initial_weights, split_indices)
        for weights in (flatten_parameters(optimizer), REFERENCE_RUNS["muon_in_bfloat16"])
    )
    for actual, expected in zip(*steps, strict=True):
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def compute_final_weights(optimizer_class, initial_weights, grads, compile=False, **hyperparameters):
    w = make_leaf(initial_weights)
    optimizer = optimizer_class([w], **hyperparameters)

    def apply_gradient(g):
        w.grad = g
        optimizer.step()

    if compile:
        mg.compile(apply_gradient).scan(grads)
    else:
        for g in grads:
            apply_gradient(g)
    return w.data


SHAPES = st.tuples(st.integers(1, 9), st.integers(1, 9))


@given(SHAPES, st.integers(0, 99))
def test_muon_matches_numpy_reference(shape, seed):
    initial_weights, *grads = np.random.default_rng(seed).normal(size=(6, *shape))
    w = initial_weights
    m = 0
    for g in grads:
        m = 0.95 * m + 0.05 * g
        x = (0.95 * m + 0.05 * g) / np.linalg.norm(0.95 * m + 0.05 * g)
        for _ in range(5):
            x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
        w = (1 - 0.02 * 0.1) * w - 0.02 * max(1, shape[0] / shape[1]) ** 0.5 * x
    assert_allclose(compute_final_weights(optim.Muon, initial_weights, grads, lr=0.02), w, atol=1e-11)


@pytest.mark.parametrize("shape", [(), (4,), (2, 3, 2)])
def test_muon_uses_adamw_for_non_matrix_parameters(shape, rng, compile):
    initial_weights = rng.normal(size=shape)
    grads = rng.normal(size=(9, *shape))
    assert_array_equal(
        compute_final_weights(optim.Muon, initial_weights, grads, compile),
        compute_final_weights(optim.AdamW, initial_weights, grads, weight_decay=0.1),
    )


def compute_soap_reference(w, grads, lr=3e-3, beta=0.95, frequency=10):
    """Return the final weights by the paper's algorithm: m is not rotated, and the initial bases come from eigh."""
    g0, *grads = grads
    L = (1 - beta) * g0 @ g0.T
    R = (1 - beta) * g0.T @ g0
    m = 0
    V = 0
    QL, QR = (np.linalg.eigh(preconditioner)[1][:, ::-1] for preconditioner in (L, R))
    for t, g in enumerate(grads, start=1):
        m = beta * m + (1 - beta) * g
        V = beta * V + (1 - beta) * (QL.T @ g @ QR) ** 2
        step = QL @ (QL.T @ m @ QR / (V**0.5 + 1e-8)) @ QR.T * (1 - beta**t) ** 0.5 / (1 - beta**t)
        w = (1 - lr * 0.01) * (w - lr * step)
        L = beta * L + (1 - beta) * g @ g.T
        R = beta * R + (1 - beta) * g.T @ g
        if t % frequency == 0:
            row_order = np.argsort(-np.diag(QL.T @ L @ QL))
            column_order = np.argsort(-np.diag(QR.T @ R @ QR))
            QL = np.linalg.qr(L @ QL[:, row_order])[0]
            QR = np.linalg.qr(R @ QR[:, column_order])[0]
            V = V[row_order][:, column_order]
    return w


@pytest.mark.parametrize("shape", [(6, 6), (5, 4), (4, 5), (1, 2)])
@pytest.mark.parametrize("frequency", [1, 10])
def test_soap_matches_numpy_reference(shape, frequency, rng, compile):
    initial_weights = rng.normal(size=shape)
    grads = rng.normal(size=(35, *shape))
    actual = compute_final_weights(optim.SOAP, initial_weights, grads, compile, precondition_frequency=frequency)
    assert_allclose(actual, compute_soap_reference(initial_weights, grads, frequency=frequency), atol=1e-11)


def test_soap_is_rotation_equivariant(rng):
    left, right = (np.linalg.qr(rng.normal(size=(5, 5)))[0] for _ in range(2))
    initial_weights = rng.normal(size=(5, 5))
    grads = rng.normal(size=(25, 5, 5))
    rotated_weights = compute_final_weights(optim.SOAP, left @ initial_weights @ right, left @ grads @ right)
    assert_allclose(
        rotated_weights, left @ compute_final_weights(optim.SOAP, initial_weights, grads) @ right, atol=1e-10
    )


def test_soap_allocates_no_preconditioner_for_long_axis(rng):
    w = make_leaf(rng.normal(size=(20_000, 3)))
    optimizer = optim.SOAP([w])
    for w.grad in rng.normal(size=(12, 20_000, 3)):
        optimizer.step()
    assert {name: np.shape(array) for name, array in optimizer.state[w].items() if name[-1] in "LR"} == {
        "R": (3, 3),
        "QR": (3, 3),
    }


@pytest.mark.parametrize("maximize", [False, True])
def test_sam_and_averaged_match_numpy_reference(maximize, rng, compile):
    A = rng.normal(size=(6, 6))
    initial_weights = rng.normal(size=6)
    a = make_leaf(initial_weights[:4].reshape(2, 2))
    b = make_leaf(initial_weights[4:])
    optimizer = optim.Averaged(optim.SAM(optim.SGD([a, b], lr=0.02, maximize=maximize), 0.2), 0.9, True)
    sign = -1 if maximize else 1
    run_step = build_step_function(
        optimizer, compile, lambda a, b: sign * ((A @ mg.concatenate([a.flatten(), b])) ** 2).sum() / 2
    )
    path = [initial_weights]
    for _ in range(12):
        w = path[-1]
        g = A.T @ A @ path[-1]
        assert run_step().item() == pytest.approx(sign * w @ g / 2)
        path.append(w - 0.02 * A.T @ A @ (w + 0.2 * g / np.linalg.norm(g)))
    assert_allclose(flatten_parameters(optimizer), path[-1], atol=1e-11)
    optimizer.eval()
    assert_allclose(
        flatten_parameters(optimizer), np.average(path[1:], axis=0, weights=0.9 ** -np.arange(12.0)), atol=1e-11
    )


def test_sam_restores_weights_if_second_closure_call_raises():
    w = make_leaf([1.0, 2.0])
    optimizer = optim.SAM(optim.SGD([w], lr=0.1))
    loss_factors = iter([1])

    def closure():
        (w * w * next(loss_factors)).sum().backward()

    with pytest.raises(StopIteration):
        optimizer.step(closure)
    assert w.data.tolist() == [1, 2]


def test_prodigy_adapts_to_scale_and_ignores_zero_gradients():
    for distance in (1e-2, 1e3):
        result = mg.minimize(
            lambda x, optimum=distance: ((x - optimum) ** 2).sum(), [0, 0], "prodigy", gtol=1e-3 * distance
        )
        assert result.success
    assert compute_final_weights(optim.Prodigy, [1.0], np.zeros((3, 1))) == 1


def compute_rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_lbfgs_solves_rosenbrock_in_few_iterations():
    result = mg.minimize(compute_rosenbrock, [-1.2, 1], "lbfgs")
    assert (result.success, result.nit < 50) == (True, True)
    assert_allclose(result.x, 1, atol=1e-6)
    assert "no lower point" in mg.minimize(lambda x: x.abs().sum() + 1e9, [0.3], "lbfgs", gtol=0).message


def test_lbfgs_backtracks_from_nan_loss():
    w = make_leaf([3.0])
    optimizer = optim.LBFGS([w], lr=100)
    build_step_function(optimizer, False, lambda w: (w - w.log()).sum())()
    assert w.data == pytest.approx(1, abs=1e-4)


def test_lbfgs_maximizes_with_frozen_and_mixed_dtype_parameters():
    a = make_leaf([0.0], np.float32)
    b = make_leaf([[0.0]])
    frozen_parameter = mg.tensor([5.0])
    optimizer = optim.LBFGS([a, b, frozen_parameter], maximize=True)
    build_step_function(optimizer, False, lambda a, b, c: -((a - 1) ** 2 + 9 * (b - c) ** 2).sum())()
    assert_allclose(flatten_parameters(optimizer), [1, 5, 5], atol=1e-4)
    assert a.dtype == np.float32


@pytest.mark.parametrize(
    ("call_with_parameter", "error", "message"),
    [
        (lambda w: optim.LBFGS([w]).step(), TypeError, r"LBFGS requires step\(closure\)"),
        (lambda w: optim.Averaged(optim.SAM(optim.Adam([w]))).step(), TypeError, r"Averaged\(SAM\(Adam\)\) requires"),
        (lambda w: optim.LBFGS([w]).step(lambda: None), TypeError, "closure returned None"),
        (lambda w: mg.compile(optim.LBFGS([w]).step)(w.sum), mg.CompileError, "compile its closure"),
        (lambda w: optim.LBFGS([{"params": [w]}, {"params": [make_leaf(1.0)]}]), ValueError, "one group"),
        (lambda w: optim.LBFGS([w], line_search_fn="wolfe"), ValueError, "one of 'strong_wolfe', None"),
        (lambda w: optim.SAM([w]), TypeError, "must be an instance"),
        (lambda w: optim.Averaged(optim.Adam([w]), decay=1), ValueError, r"decay .*\[0, 1\)"),
        (lambda w: optim.SOAP([w], precondition_frequency=0), ValueError, "at least 1"),
        (lambda w: optim.Muon([w], ns_steps=100), ValueError, "below 100"),
        (lambda w: optim.ScheduleFreeAdamW([w], betas=(0, 0.9)), ValueError, r"betas\[0\]"),
        (lambda w: optim.find_rule("adam+sgd"), ValueError, "only a wrapper"),
    ],
)
def test_optimizer_rejects_invalid_use(call_with_parameter, error, message):
    with pytest.raises(error, match=message):
        call_with_parameter(make_leaf([1.0, 2.0]))
