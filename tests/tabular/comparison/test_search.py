"""`tabular.compare` and the `minigrad compare` command."""

import json

import joblib
import numpy as np
import pytest
from numba import njit

from minigrad import optim, tabular
from minigrad.tabular.comparison.task import ComparisonTask
from tests.helpers import PROJECT_ROOT, make_bird_table, run_python

TABLE = make_bird_table(300)


def run_comparison(optimizers, target="mass", **options):
    return tabular.compare(TABLE, target, optimizers, **{"rates": 3, "seeds": 3, "epochs": 10} | options)


@njit
def set_weights_to_inf(w, g, lr, t):
    for i in range(w.size):
        w[i] = np.inf


DivergingOptimizer = optim.from_kernel(set_weights_to_inf, lr=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["kind", "mass"])
def test_compare_identical_optimizers_has_no_winner(target):
    result = run_comparison(["adam", optim.Adam], target)
    first_entry, second_entry = result.ranking
    assert first_entry.optimizer == "Adam"
    assert second_entry.optimizer == "Adam (2)"
    assert first_entry.scores == second_entry.scores
    assert result.winner is None
    assert "no clear winner" in str(result)


@pytest.mark.slow
def test_compare_ranks_slow_and_diverging_optimizers_last(tmp_path):
    result = run_comparison([DivergingOptimizer, ("adam", {"eps": 1e4}), "adam"], seeds=5)
    best_entry, *other_entries = result.ranking
    diverged_entry, slow_entry = sorted(other_entries, key=lambda entry: -entry.diverged)
    assert result.winner == "Adam"
    assert best_entry.diverged == 0
    assert diverged_entry.diverged == 5
    assert diverged_entry.rate_scores == [None] * 3
    assert diverged_entry.mean == pytest.approx(TABLE.mass.std(), rel=0.2)
    assert (slow_entry.at_edge, slow_entry.lr) == (True, max(slow_entry.rates))
    assert "edge of the range" in str(result)
    assert best_entry.mean == pytest.approx(np.mean(best_entry.scores))
    assert best_entry.spread == pytest.approx(np.std(best_entry.scores, ddof=1))
    result.save(tmp_path / "plot.png")


def test_compare_tunes_on_validation_split_and_scores_on_test_split_with_new_seeds(monkeypatch):
    calls = []
    original_run_trial = ComparisonTask.run_trial

    def record_trial(*arguments):
        calls.append(arguments)
        return original_run_trial(*arguments)

    monkeypatch.setattr(ComparisonTask, "run_trial", record_trial)
    ranking = run_comparison(["sgd", "rmsprop"], rates=5, n_jobs=1).ranking
    assert [seed for *_, seed in calls] == [0] * 10 + [1, 2, 3] * 2
    task = calls[0][0]
    split_rows = [set(map(bytes, split.X)) for split in (task.training, task.validation, task.test)]
    assert (list(map(len, split_rows)), len(set.union(*split_rows))) == ([180, 60, 60], 300)
    for entry in ranking:
        assert entry.lr == entry.rates[np.nanargmin(np.array(entry.rate_scores, float))]
        assert np.diff(np.log10(entry.rates)) == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
def test_compare_result_is_independent_of_worker_count():
    expected = run_comparison(["sgd", "adam", DivergingOptimizer], n_jobs=1)
    assert run_comparison(["sgd", "adam", DivergingOptimizer], n_jobs=3) == expected
    with joblib.parallel_config(backend="threading", n_jobs=2):
        assert run_comparison(["sgd", "adam", DivergingOptimizer]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["multiprocessing", "loky"])
def test_compare_result_is_identical_on_process_backends(backend, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import joblib
from tests.helpers import HeavyBall, make_bird_table
from minigrad import tabular

if __name__ == "__main__":
    options = dict(rates=2, seeds=2, epochs=2, n_jobs=2)
    run_comparison = lambda: tabular.compare(make_bird_table(), "mass", ["adam", HeavyBall], **options)
    expected = run_comparison()
    with joblib.parallel_config(backend="{backend}"):
        print(run_comparison() == expected)
""")
    assert run_python("script.py", cwd=tmp_path, PYTHONPATH=PROJECT_ROOT).stdout == "True\n"


@pytest.mark.slow
def test_compare_result_is_identical_on_dask_backend(tmp_path):
    (tmp_path / "on_dask.py").write_text("""
import joblib
from distributed import Client, LocalCluster
from tests.helpers import make_bird_table
from minigrad import optim, tabular

def sgd_update(w, g, lr, t):
    for i in range(w.size):
        w[i] -= lr * g[i]

if __name__ == "__main__":
    optimizers = ["nag", "adam", optim.from_kernel(sgd_update, lr=0.1)]
    run_comparison = lambda: tabular.compare(make_bird_table(300), "mass", optimizers, rates=3, seeds=3, epochs=10)
    expected = run_comparison()
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        with Client(cluster) as client, joblib.parallel_config(backend="dask"):
            result = run_comparison()
            task_count = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    print(result == expected, task_count > 0)
""")
    assert run_python("on_dask.py", cwd=tmp_path, PYTHONPATH=PROJECT_ROOT).stdout.split() == ["True", "True"]


@pytest.mark.slow
def test_compare_command_runs_on_digits_and_with_user_optimizer(run_cli, tmp_path, monkeypatch):
    flags = ("--rates", 3, "--seeds", 2, "--epochs", 3, "-o", "sgd:momentum=0.5")
    run_cli("compare", *flags, "--json")
    (entry,) = json.loads(run_cli.last_result.stdout)["ranking"]
    assert (entry["optimizer"], entry["lr"] in entry["rates"]) == ("SGD, momentum=0.5", True)
    assert entry["mean"] > 0.9 > entry["spread"] >= 0
    TABLE.to_csv("t.csv", sep=";", decimal=",")
    monkeypatch.syspath_prepend(tmp_path)  # makes monkeypatch restore sys.path, which --with modifies
    output = run_cli(
        "compare", "t.csv", "--target", "mass", *flags, "--with", PROJECT_ROOT / "examples" / "custom_optimizer.py"
    )
    assert all(text in output for text in ("Lion", "RMSE", "winner"))
    assert (tmp_path / "compare.png").stat().st_size
    assert "--target" in run_cli("compare", "t.csv", status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": ["adma"]}, "adma"),
        ({"optimizers": [("sgd", 0.1)]}, "searches for the learning rate"),
        ({"optimizers": [("sgd", {"momentum": -1})]}, "momentum"),
        ({"seeds": 1}, "at least 2"),
        ({"rates": 10**6}, "at most"),
        ({"table": TABLE[:20]}, "at least 50 distinct rows"),
    ],
)
def test_compare_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        tabular.compare(**{"table": TABLE, "target": "mass"} | options)
