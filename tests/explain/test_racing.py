"""`explain.race`."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import explain, optim
from minigrad.explain.surfaces import SURFACES
from tests.helpers import HeavyBall


def evaluate_quadratic(x):
    return (x[0] ** 2 + 4 * x[1] ** 2) / 2


def test_race_with_explicit_lr_matches_closed_form():
    (run,) = explain.race(evaluate_quadratic, [1, 1], {"sgd": 0.1}, steps=10).runs
    np.testing.assert_allclose(run.path, np.array([0.9, 0.6]) ** np.arange(11)[:, None])
    np.testing.assert_allclose(run.values, run.path**2 @ [0.5, 2])
    assert (run.lr, run.tuned, run.diverged) == (0.1, False, False)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_race_tunes_lr_at_any_scale(scale):
    (run,) = explain.race(lambda x: scale * evaluate_quadratic(x), [1, 1], ["sgd"], steps=20).runs
    assert run.tuned
    assert run.lr * scale == pytest.approx(2 / (1 + 4), rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("lr", "diverged"), [(0.49, False), (0.5, False), (0.51, True), (1e3, True), (1e200, True)])
def test_race_marks_run_above_stability_limit_as_diverged(lr, diverged, tmp_path):
    race = explain.race(evaluate_quadratic, [1, 1], [("sgd", lr), ("adam", {"lr": 5.0})])
    assert [run.diverged for run in race.runs] == [diverged, False]
    for output in (str(race), race.render_page().html, race.figure().legends[0].get_texts()[0].get_text()):
        assert ("(diverged)" in output) == diverged
    race.save(tmp_path / "race.png")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "minima"),
    [
        ("valley", [(0, 0)]),
        ("saddle", [(0, 1), (0, -1)]),
        ("rosenbrock", [(1, 1)]),
        ("minima", [(3, 2), (-2.805, 3.131), (-3.779, -3.283), (3.584, -1.848)]),
    ],
)
def test_tuned_run_converges_on_built_in_surface(name, minima):
    (run,) = explain.race(name, optimizers=["NAG"]).runs
    lower_bounds, upper_bounds = np.transpose(SURFACES[name].bounds)
    assert ((lower_bounds <= run.path) & (run.path <= upper_bounds)).all()
    assert np.linalg.norm(run.path[-1] - minima, axis=1).min() < 0.2


@pytest.mark.slow
def test_race_accepts_all_optimizers_and_line_searches():
    race = explain.race(evaluate_quadratic, [1, 1], [*optim.rules(), HeavyBall, "armijo"], steps=6)
    assert [run.name for run in race.runs] == [*optim.rules(), "HeavyBall", "armijo"]
    assert all(run.values[-1] < run.values[0] for run in race.runs)
    assert len({line.get_color() for line in race.figure().legends[0].get_lines()}) == len(race.runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "x0"),
    [
        (lambda x: (x[0] ** 2 - x[1] ** 2) / 2, [1, 1e-6]),  # unbounded below
        (lambda x: (x - x.log()).sum(), [3, 0.1]),  # undefined for negative inputs
        (evaluate_quadratic, [0, 0]),  # starts at the minimum
        (lambda x: mg.tensor(1.0), [0, 0]),  # constant
    ],
)
def test_race_plots_degenerate_functions(f, x0, tmp_path):
    race = explain.race(f, x0, ["sgd", "adam"], steps=15, title=r"$\nothing$")
    race.save(tmp_path / "race.png")
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")
    assert not any(run.diverged for run in race.runs)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"f": "vally"}, "valley, saddle"),
        ({"x0": None}, "x0 must be two numbers"),
        ({"x0": [1, 2, 3]}, "x0 must be two numbers"),
        ({"x0": [1, np.nan]}, "finite"),
        ({"optimizers": []}, "at least one"),
        ({"optimizers": ["adma"]}, "adma"),
        ({"optimizers": {"sgd": -1}}, "lr must be"),
        ({"steps": 10**9}, "at most 10,000"),
        ({"bounds": ((1, 0), (0, 1))}, "bounds must be"),
    ],
)
def test_race_rejects_invalid_arguments(arguments, pattern):
    with pytest.raises(ValueError, match=pattern):
        explain.race(**{"f": evaluate_quadratic, "x0": [1, 1]} | arguments)
