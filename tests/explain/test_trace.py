"""`explain.trace_step` and `explain.trace_minimize`."""

import copy
import itertools
import pickle
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit

import minigrad as mg
from minigrad import explain, nn, optim
from tests.helpers import ELEMENTWISE_RULES, HeavyBall, assert_same_state, fit_model, make_blobs, make_small_mlp

OPTIMIZER_CONFIGURATIONS = [
    *((name, {}) for name in ELEMENTWISE_RULES),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Momentum", {"average": True}),
    ("NAG", {"average": True}),
    ("Adagrad", {"lr_decay": 0.1, "eps_in_sqrt": True, "eps": 0.01}),
    ("RMSprop", {"momentum": 0.9, "centered": True}),
    ("Adam", {"weight_decay": 0.1, "eps_in_sqrt": True, "lr": optim.schedules.inverse_time(0.1)}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("FTRL", {"lr_power": -0.3, "l1": 0.01, "l2": 0.1}),
    *((name, {"l1": 0.01, "l2": 0.1}) for name in ("ProximalGD", "ProximalAdagrad", "AdagradDA")),
]
FORMULA_FUNCTIONS = {
    "sqrt": np.sqrt,
    "maximum": max,
    "max": max,
    "sign": np.sign,
    "soft_threshold": lambda x, k: np.sign(x) * max(abs(x) - k, 0),
}
X, y = make_blobs(16)


def train_step(model, optimizer):
    optimizer.zero_grad()
    loss = nn.cross_entropy(model(X), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def run_trace_step(model, optimizer=None, **options):
    optimizer = optimizer or optim.Adam(model.parameters())
    return explain.trace_step(model, X, y, **{"loss": nn.cross_entropy, "optimizer": optimizer} | options)


def parse_equations(text):
    """Parse every equation in a printed trace into [name, formula, ..., value]."""
    block = text[text.index("Update of") : text.index("Before and after")].split("\n\n", 1)[1]
    unwrapped_block = re.sub(r"\n +=", " =", block)
    return [re.split(r" += ", re.search(r"\w+ += .*", line)[0]) for line in unwrapped_block.splitlines() if line]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "hyperparameters"), OPTIMIZER_CONFIGURATIONS)
def test_trace_step_is_bitwise_equal_to_next_step(name, hyperparameters, dtype):
    model = make_small_mlp(dropout=0.3, norm="batch", dtype=dtype)
    optimizer = optim.find_rule(name)(model.parameters(), **{"lr": 0.05} | hyperparameters)
    for _ in range(7):  # RAdam switches to its rectified update at step 6
        old_weights = model.state_dict()
        trace = run_trace_step(model, optimizer)
        assert trace.loss == train_step(model, optimizer)
        for key, parameter in model.named_parameters():
            parameter_trace = trace.parameters[key]
            assert parameter_trace.w_next.tobytes() == parameter.data.tobytes()
            actual = {
                "w": parameter_trace.w,
                "g": parameter_trace.g,
                "step": parameter_trace.step,
                "t": parameter_trace.call.t,
            }
            expected = {"w": old_weights[key], "g": parameter.grad, "step": old_weights[key] - parameter.data}
            assert_same_state(actual | parameter_trace.state, expected | optimizer.state[parameter])


@pytest.mark.parametrize("previous_step_count", [0, 7])
@pytest.mark.parametrize(("name", "hyperparameters"), OPTIMIZER_CONFIGURATIONS)
def test_printed_equations_reproduce_actual_step(name, hyperparameters, previous_step_count):
    model = make_small_mlp(activation="tanh")
    optimizer = optim.find_rule(name)(model.parameters(), **{"lr": 0.05} | hyperparameters)
    for _ in range(previous_step_count):
        train_step(model, optimizer)
    equations = parse_equations(str(run_trace_step(model, optimizer, weight="2.weight[1, 5]")))

    def get_weight_state():
        state = optimizer.state[model[2].weight] | {"w": model[2].weight.data}
        return {key: np.asarray(value)[(1, 5) if np.ndim(value) else ()] for key, value in state.items()}

    namespace = (
        FORMULA_FUNCTIONS
        | dict(optimizer.param_groups[0])
        | get_weight_state()
        | {"lr": optimizer.lr, "t": previous_step_count + 1}
    )
    namespace["beta1"], namespace["beta2"] = namespace.get("betas", (None, None))
    train_step(model, optimizer)
    namespace["grad"] = model[2].weight.grad[1, 5] * (-1 if hyperparameters.get("maximize") else 1)

    for target, formula, *numeric_forms in equations:
        namespace[target] = eval(formula, namespace)
        assert eval(numeric_forms[-1] if numeric_forms else formula) == pytest.approx(namespace[target], rel=1e-5)
        for numeric_form in numeric_forms:  # operands have six digits, and a subtraction can cancel some
            assert eval(numeric_form, FORMULA_FUNCTIONS) == pytest.approx(namespace[target], rel=1e-3)
    assert {"g", "rate", "w"} <= {target for target, *_ in equations}
    assert {key: namespace[key] for key in get_weight_state()} == pytest.approx(get_weight_state(), rel=1e-11)


def test_adam_equations_match_paper():
    update = explain.trace_minimize(lambda x: x * x, 1.0, "adam", 1)[0].update()
    assert [f"{equation.name} = {equation.formula}" for equation in update.equations] == [
        "c1 = 1 - beta1 ** t",
        "c2 = 1 - beta2 ** t",
        "g = grad",
        "m = beta1 * m + (1 - beta1) * g",
        "V = beta2 * V + (1 - beta2) * g ** 2",
        "rate = lr / (sqrt(V / c2) + eps)",
        "eta = rate * (m / c1)",
        "w = w - eta",
    ]
    assert re.search(r"effective learning rate +rate", str(update))


class StochasticModel(nn.Module):
    """A model that uses every source of randomness and mutable state available to `forward`."""

    def __init__(self):
        self.mlp = make_small_mlp(dropout=0.5, norm="batch")
        self.call_count = 0
        self.numpy_rng = np.random.default_rng(0)
        self.legacy_rng = np.random.RandomState(0)
        self.python_rng = random.Random(0)

    def forward(self, x):
        self.call_count += 1
        sources = (np.random, random, self.numpy_rng, self.legacy_rng, self.python_rng)
        noise = sum(source.random() for source in sources)
        return self.mlp(nn.Dropout(0.1)(x) + noise / 10 + self.call_count)


def serialize_state(model, optimizer):
    next_sample = copy.deepcopy(mg.seeding.get_generator(None)).random()
    return pickle.dumps([model, optimizer.state_dict(), np.random.get_state(), random.getstate(), next_sample])


@pytest.mark.parametrize("function_name", ["trace_step", "diagnose", "report"])
def test_explain_functions_have_no_side_effects(function_name, tmp_path):
    model = StochasticModel()
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    history = fit_model(model, optimizer=optimizer)
    train_step(model.train(), optimizer)
    model.mlp[1].eval()
    initial_state = serialize_state(model, optimizer)
    options = {"loss": nn.cross_entropy, "optimizer": optimizer}
    if function_name == "report":
        explain.report(tmp_path / "r.html", model, X, y, history=history, **options)
    else:
        getattr(explain, function_name)(model, X, y, **options)
    assert serialize_state(model, optimizer) == initial_state


def test_trace_step_restores_random_state_even_after_error():
    model = StochasticModel()
    optimizer = optim.Adam(model.parameters())
    initial_state = serialize_state(model, optimizer)
    with pytest.raises(ValueError, match="weight must be"):
        run_trace_step(model, optimizer, weight="nothing")
    assert serialize_state(model, optimizer) == initial_state
    assert run_trace_step(model, optimizer).loss == train_step(model, optimizer)


def test_trace_step_with_clip_norm_matches_fit(compile):
    model = make_small_mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    trace = run_trace_step(model, optimizer, clip_norm=0.01)
    fit_model(model, (X, y), optimizer=optimizer, epochs=1, batch_size=None, clip_norm=0.01, compile=compile)
    assert_same_state({name: parameter_trace.w_next for name, parameter_trace in trace.parameters.items()}, model)


def test_trace_graph_contains_op_outputs_and_gradients():
    model = make_small_mlp()
    graph = run_trace_step(model).graph
    weights = model.state_dict()
    activations = np.maximum(X @ weights["0.weight"].T + weights["0.bias"], 0)
    exponentials = np.exp(activations @ weights["2.weight"].T + weights["2.bias"])
    logits_grad = (exponentials / exponentials.sum(axis=1, keepdims=True) - np.eye(3)[y]) / len(y)
    assert [node.definition for node in graph.nodes if node.op] == [
        "z1 = Affine(X, 0.weight, 0.bias)",
        "z2 = Relu(z1)",
        "z3 = Affine(z2, 2.weight, 2.bias)",
        "z4 = CrossEntropy(z3, y)",
        "loss = Mean(z4)",
    ]
    np.testing.assert_allclose(graph["z2"].value, activations, atol=1e-12)
    np.testing.assert_allclose(graph["z3"].grad, logits_grad, atol=1e-12)
    np.testing.assert_allclose(graph["z1"].grad, logits_grad @ weights["2.weight"] * (activations > 0), atol=1e-12)


def test_trace_step_handles_frozen_and_tied_parameters():
    tied_layer = nn.Linear(4, 4, dtype=np.float64)
    model = nn.Sequential(nn.Linear(4, 4, dtype=np.float64), tied_layer, nn.Tanh(), tied_layer)
    for parameter in model[0].parameters():
        parameter.requires_grad = False
    with mg.no_grad():
        trace = run_trace_step(model)
    assert list(trace.parameters) == list(model.state_dict())
    assert not trace.parameters["0.weight"].step.any()
    assert "Affine(X, 0.weight, 0.bias)" in str(trace)
    assert trace.update().weight.startswith("1.weight[")
    assert "no gradient" in str(trace.update("0.bias[-1]"))


@pytest.mark.parametrize("weight", ["1.weight", "0.weight[8, 0]", "0.weight[1]", "0.bias[x]", "0.bias[-]", 3])
def test_trace_step_rejects_invalid_weight(weight):
    with pytest.raises(ValueError, match="weight must be"):
        run_trace_step(make_small_mlp(), weight=weight)


@njit
def update_lion(w, g, m, lr, t):
    m[:] = 0.9 * m + 0.1 * g
    w -= lr * np.sign(m)


@njit
def update_normalized(w, g, m, lr, t):
    grad_norm = np.sqrt((g * g).sum())
    for i in range(w.size):
        m[i] = g[i] / grad_norm
        w[i] -= lr * m[i]


class DoubleStepSGD(optim.SGD):
    def step(self):
        super().step()
        super().step()


def make_kernel_without_source():
    namespace = {"__name__": "notebook"}
    exec("def descend(w, g, m, lr, t):\n    w[0] -= lr * g[0]; m[0] = 1", namespace)
    return namespace["descend"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_optimizer", "last_formula"),
    [
        (HeavyBall, "w - lr * m"),
        (optim.from_kernel(update_lion, "m", lr=0.1), "w - lr * sign(m)"),
        (optim.from_kernel(update_normalized, "m", lr=0.1), None),  # one weight's step depends on the others
        (optim.from_kernel(make_kernel_without_source(), "m", lr=0.1), None),
        (lambda params: DoubleStepSGD(params, momentum=0.5), None),
    ],
)
def test_trace_of_custom_rule_shows_state_and_only_verified_equations(make_optimizer, last_formula):
    model = make_small_mlp()
    optimizer = make_optimizer(model.parameters())
    trace = run_trace_step(model, optimizer, weight="2.bias[0]")
    train_step(model, optimizer)
    assert_same_state({name: parameter_trace.w_next for name, parameter_trace in trace.parameters.items()}, model)
    assert re.search(rf"m +0 +{optimizer.state[model[2].bias]['m'][0]:.6g}", str(trace))
    formulas = [equation.formula for equation in trace.update("2.bias[0]").equations]
    assert formulas[-1:] == ([last_formula] if last_formula else [])


@pytest.mark.slow
@given(st.sampled_from([*optim.rules(), "sam", "averaged+nag"]), st.lists(st.floats(-2, 2), min_size=1, max_size=3))
def test_trace_minimize_matches_minimize(name, start):
    def f(x):
        return (x.cos() + (x - 3) ** 2).sum()

    traces = explain.trace_minimize(f, start, name, 4, lr=0.05)
    path = mg.minimize(f, start, name, lr=0.05, max_steps=4, gtol=0).path
    np.testing.assert_array_equal([trace.parameters["x"].theta_next for trace in traces][: len(path) - 1], path[1:])
    assert str(traces).count("Update of") == 4


def test_nag_trace_shows_iterate_and_look_ahead_point():
    traces = explain.trace_minimize(lambda x: x * x / 2, 1.0, "nag", 2, lr=0.1)
    assert re.search(r"theta +0\.9 +0\.729 ", str(traces))
    assert re.search(r"w +0\.81 +0\.5751 ", str(traces))
    for previous_trace, next_trace in itertools.pairwise(traces):
        assert next_trace.parameters["x"].w == previous_trace.parameters["x"].w_next
