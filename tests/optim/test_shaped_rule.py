"""User-defined subclasses of `optim.ShapedRule`, and the saving of state that is stored outside slots."""

import random
import re
from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import explain, optim
from minigrad.testing import check_kernel
from tests.helpers import PROJECT_ROOT, assert_same_run, assert_same_state, fit_model, make_leaf, make_small_mlp

SCALE = 1.0


def build_step_function(optimizer, compile):
    def apply_gradients(*grads):
        for w, g in zip(optimizer.parameters(), grads, strict=True):
            w.grad = g
        optimizer.step()

    return mg.compile(apply_gradients) if compile else apply_gradients


class CumulativeNormalization(optim.ShapedRule):
    """Divide each gradient by the cumulative L1 norm of all gradients.

    total ← total + Σ power·|g|
    """

    lr: float = 1.0
    power: float = 1.0

    slots = (optim.Slot("total", scalar=True, shared=True), optim.Slot("sizes", shape=(2,), shared=True))

    def sums(self, w, g, state, t):
        return self.power * g.abs().sum(), w.size

    def constants(self, t, grad_norm, size):
        self.shared.total += grad_norm
        self.shared.sizes += size * t
        return self.shared.total

    def update(self, w, g, state, t, total):
        step = SCALE * self.lr * g / total
        return w - step


def test_sums_cover_all_groups_with_their_hyperparameters(compile, monkeypatch):
    a = make_leaf([0.0])
    b = make_leaf([[0.0, 0.0]])
    unused_parameter = make_leaf(0.0)
    optimizer = CumulativeNormalization(
        [{"params": [unused_parameter, a]}, {"params": [b], "power": 2, "lr": lambda t: 10 * t}]
    )
    apply_gradients = build_step_function(optimizer, compile)
    grads = (None, np.array([2.0]), np.array([[1.0, -3.0]]))
    apply_gradients(*grads)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    apply_gradients(*grads)
    assert_allclose([*a.data, *b.data[0]], [-2 / 10 - 3 * 2 / 20, -1 - 3, 3 + 9])
    assert_same_state(
        dict(optimizer.state[unused_parameter]), {"t": 0, "total": np.array(20.0), "sizes": np.array([9.0, 9.0])}
    )
    assert dict(optimizer.state[b]) == {"t": 2}


def test_slots_follow_python_assignment_semantics(compile):
    class SlotSwapper(optim.ShapedRule):
        slots = (optim.Slot("a", 1.0), optim.Slot("b", 2.0), optim.Slot("previous_w"))

        def update(self, w, g, state, t):
            previous_a = state.a
            state.a, state.b = state.b, state.a
            state.previous_w = w
            alias = state.b
            alias *= 10
            g += 1
            w -= previous_a + g
            return w

    w = make_leaf([5.0])
    optimizer = SlotSwapper([w])
    grad = np.zeros(1)
    for _ in range(2):
        build_step_function(optimizer, compile)(grad)
    assert {name: np.ravel(value)[0] for name, value in optimizer.state[w].items()} == {
        "t": 2,
        "a": 10,
        "b": 20,
        "previous_w": 3,
    }
    assert (w.data, w.grad, grad) == (0, 0, 0)


def add_t(w, t):
    w += t


def test_launch_numpy_respects_when_with_two_steps_per_call():
    class EveryThirdStep(optim.ShapedRule):
        def update(self, w, g, state, t):
            mg.launch_numpy(add_t, w, t, when=t % 3 == 0)
            return 2 * w

    w = make_leaf(0.0)
    optimizer = EveryThirdStep([w])
    expected = 0
    w.grad = np.zeros(())
    mg.compile(lambda _: [optimizer.step(), optimizer.step()]).scan(np.zeros(5))
    for t in range(1, 11):
        expected = 2 * (expected + t * (t % 3 == 0))
    assert (w.data, optimizer.steps) == (expected, 10)


def raise_at_step_three(t):
    if t == 3:
        raise np.linalg.LinAlgError


def test_launch_numpy_error_stops_scan_at_failing_step():
    class FailingRule(optim.ShapedRule):
        def update(self, w, g, state, t):
            mg.launch_numpy(raise_at_step_three, t, writes=0)
            return w + 1

    w = make_leaf(0.0)
    optimizer = FailingRule([w])
    with pytest.raises(np.linalg.LinAlgError):
        mg.compile(build_step_function(optimizer, False)).scan(np.zeros(5))
    assert (w.data, optimizer.steps) == (2, 2)


class BranchingRule(optim.ShapedRule):
    lr: float = 0.1

    def update(self, w, g, state, t):
        return w - self.lr * g if t > 2 else w


@pytest.mark.slow
def test_unrecordable_rule_runs_eagerly_and_check_reports_line():
    model = make_small_mlp()
    history = fit_model(model, optimizer=BranchingRule(model.parameters()))
    assert (history.compiled, history.loss[-1] < history.loss[0]) == (False, True)
    assert history.eager_reason.startswith("in BranchingRule, Python reads a number")
    with pytest.raises(mg.CompileError, match="if t > 2 else w"):
        fit_model(model, optimizer=BranchingRule(model.parameters()), compile=True)
    (failure,) = check_kernel(BranchingRule).failures
    assert (failure.name, "if t > 2 else w" in failure.detail) == ("compiled", True)


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda self, w, g, state, t: None, ValueError, "must return the new weights, of shape .2, 3., got None"),
        (optim.ShapedRule.update, NotImplementedError, "InvalidRule requires a method update"),
        (lambda self, w, g, state, t: w.T, ValueError, r"got shape \(3, 2\)"),
        (lambda self, w, g, state, t: state.V, AttributeError, "unknown slot V; declared slots: m"),
        (
            lambda self, w, g, state, t: setattr(state, "m", g.sum(0)),
            ValueError,
            "got .3,.; declare the Slot with shape=",
        ),
    ],
)
def test_step_reports_invalid_update_method(update, error, message):
    optimizer_class = type("InvalidRule", (optim.ShapedRule,), {"slots": (optim.Slot("m"),), "update": update})
    with pytest.raises(error, match=message):
        build_step_function(optimizer_class([make_leaf(np.ones((2, 3)))]), False)(np.ones((2, 3)))


def test_elementwise_rule_rejects_shared_slot():
    class SGDWithSharedSlot(optim.SGD):
        slots = (optim.Slot("m", shared=True),)

    with pytest.raises(TypeError, match="requires a ShapedRule"):
        SGDWithSharedSlot([make_leaf(1.0)])


def test_trace_shows_equations_and_statement_values():
    text = str(explain.trace_minimize(lambda x: (x * x).sum(), [1.0, 3.0], CumulativeNormalization, 1))
    assert "total ← total + Σ power·|g|" in text
    assert re.search(r"step = SCALE \* self.lr \* g / total +step = 0.75\n", text)
    assert re.search(r"total +0 +8 +8", text)


class StatefulSGD(optim.SGD):
    """SGD with an attribute of every type that is saved, and a function that is not."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, lr=lr)
        self.step_count = 0
        self.recent_samples = deque(maxlen=3)
        self.blend_factor = None
        self.log = print
        self.slow_weights = {p: p.data.copy() for p in self.parameters()}
        self.offsets_by_id = {id(p): mg.tensor(0.0) for p in self.parameters()}
        self.generators = (np.random.default_rng(0), random.Random(0))

    def step(self):
        super().step()
        self.step_count += 1
        self.recent_samples.append(np.float32(sum(generator.random() for generator in self.generators)))
        self.blend_factor = np.array(self.recent_samples).mean() * (
            1 if self.blend_factor is None else 0.5 + self.blend_factor / 9
        )
        for p, slow_weights in self.slow_weights.items():
            self.offsets_by_id[id(p)] = self.offsets_by_id[id(p)] + 0.01
            slow_weights += (p.data - slow_weights) * self.blend_factor / (3 + self.offsets_by_id[id(p)].item())
            if self.step_count % 5 == 0:
                p.data[...] = slow_weights


@pytest.mark.slow
def test_user_attributes_are_saved_and_resumed(tmp_path):
    models = [make_small_mlp() for _ in range(4)]
    uninterrupted_run, partial_run, loaded_run, resumed_run = [
        (model, StatefulSGD(model.parameters())) for model in models
    ]
    fit_model(uninterrupted_run[0], optimizer=uninterrupted_run[1], epochs=4)
    fit_model(partial_run[0], optimizer=partial_run[1], epochs=2, checkpoint=tmp_path / "run")
    mg.save(tmp_path / "saved", *partial_run)
    mg.load(tmp_path / "saved", *loaded_run)
    fit_model(loaded_run[0], optimizer=loaded_run[1], epochs=2)
    fit_model(resumed_run[0], optimizer=resumed_run[1], epochs=4, checkpoint=tmp_path / "run", resume=True)
    assert_same_run(loaded_run, uninterrupted_run)
    assert_same_run(resumed_run, uninterrupted_run)
    assert (loaded_run[1].step_count, loaded_run[1].recent_samples.maxlen) == (16, 3)
    assert check_kernel(StatefulSGD)["resume"].passed


@pytest.mark.slow
def test_lamb_and_adafactor_examples_pass_kernel_checks(run_cli, monkeypatch):
    monkeypatch.syspath_prepend(
        PROJECT_ROOT / "examples"
    )  # monkeypatch then also reverts the command's change to sys.path
    text = run_cli("kernels", PROJECT_ROOT / "examples" / "shaped_rules.py", "--no-timing")
    assert re.findall(r"(\w+) +ok 21/21", text) == ["LAMB", "Adafactor"]
    assert "not checked" not in text


@pytest.mark.slow
def test_manual_examples_pass_kernel_checks():
    for page_name, expected_count in (("how-to/write-an-optimizer.md", 7), ("how-to/check-a-kernel.md", 1)):
        source = "\n".join(
            re.findall(r"```python\n(.*?)```", (PROJECT_ROOT / "docs" / page_name).read_text("utf-8"), re.DOTALL)
        )
        namespace = {"__name__": "__main__"}
        exec(re.sub(r"(?m)^(print|report|speed)\b.*", "", source), namespace)
        optimizer_classes = [value for value in namespace.values() if isinstance(value, type)]
        assert len(optimizer_classes) == expected_count
        for optimizer_class in optimizer_classes:
            report = check_kernel(optimizer_class)
            assert report, report
