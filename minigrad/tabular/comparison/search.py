"""`compare`: tunes each optimizer's learning rate on the validation split, then scores it on the test split."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd

from minigrad import datasets, nn, optim
from minigrad.display.progress import track_progress
from minigrad.introspection import get_signature
from minigrad.optim.registry import HyperparametersOrLr, OptimizerOrName, parse_optimizer_list
from minigrad.optim.traits import get_traits
from minigrad.tabular.comparison.results import Comparison, OptimizerResult
from minigrad.tabular.comparison.significance import compute_p_value
from minigrad.tabular.comparison.task import DEFAULT_BATCH_SIZE, ComparisonTask, RunResult
from minigrad.tabular.io.options import ParseOptions, ensure_list
from minigrad.tabular.io.readers import TableSource
from minigrad.tabular.preprocessing.prepare import prepare_table
from minigrad.tabular.training.config import Recipe
from minigrad.tabular.training.optimizers import requires_full_batch
from minigrad.validation import check_integer

DEFAULT_OPTIMIZERS = ("SGD", "Momentum", "NAG", "Adagrad", "Adadelta", "RMSprop", "Adam", "Adamax", "NAdam", "AMSGrad")
MAX_LR_COUNT = 41
MAX_SEEDS = 1000
SIGNIFICANCE_LEVEL = 0.05


class _Candidate(NamedTuple):
    """An optimizer to compare, with its fixed hyperparameters and the learning rates to search."""

    optimizer_class: type[optim.Optimizer]
    hyperparameters: dict[str, Any]
    lr_grid: list[float]


class _Evaluation(NamedTuple):
    """All runs of one candidate."""

    tuning_runs: list[RunResult]  # one per learning rate
    best_lr_index: int
    test_runs: list[RunResult]  # one per seed, at the best learning rate


def compare(
    table: TableSource,
    target: str | Sequence[str],
    optimizers: Iterable[OptimizerOrName | tuple[OptimizerOrName, HyperparametersOrLr]] | None = None,
    *,
    rates: int = 7,
    seeds: int = 5,
    layers: Sequence[int] | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    epochs: int | None = None,
    seed: int = 0,
    n_jobs: int = -1,
    progress: bool | None = None,
    **table_options: Any,
) -> Comparison:
    """Rank optimizers on a table, each at its own best learning rate.

    1. The rows are split 60/20/20 into training, validation and test rows, with duplicate rows in the same split.
       Numbers are standardized, and categories are one-hot encoded.
    2. Each optimizer trains the same MLP, from the same initial weights and on the same batches, at `rates` learning
       rates. In each run the learning rate warms up and then follows a cosine decay, except for FTRL, AdagradDA,
       ScheduleFreeAdamW and LBFGS. LBFGS uses all training rows in each step.
    3. The learning rate with the best validation score is run with `seeds` new seeds and scored on the test rows.

    A run that diverges gets the score of predicting the majority class or the mean.

    An optimizer is `clearly_behind` the first-ranked one if a paired t-test of their errors is significant. The test
    accounts for the variance over seeds and test rows, but not for the selection of the learning rate. Its
    significance level is 5%, divided by the number of pairs of optimizers.

    Args:
        table: A path, a DataFrame or a dict of columns, with at least 50 distinct rows.
        target: The name of the column to predict. Only one target is supported.
        optimizers: Names or classes, each optionally paired with hyperparameters other than `lr`, as in
            `("sgd", {"momentum": 0.9})`. The default is SGD, Momentum, NAG, Adagrad, Adadelta, RMSprop, Adam, Adamax,
            NAdam and AMSGrad.
        rates: The number of learning rates to search, from 1 to 41. They are a factor of √10 apart, centered on a
            typical value for a built-in optimizer, or on the default `lr` of a user-defined one.
        seeds: The number of runs to score at the best learning rate, from 2 to 1,000.
        layers: The hidden layer widths. The default is `(64,)`.
        batch_size: The number of rows per step.
        epochs: The number of epochs per run. By default a run has about 1,000 steps, in at most 100 epochs. A large
            table gets 20 epochs or 10,000 steps, whichever is less, but at least 5 epochs.
        seed: Determines the split and every run.
        n_jobs: The number of concurrent runs; -1 means one per core. The result does not depend on it. joblib uses
            threads, unless `joblib.parallel_config` selects another backend such as "dask".
        progress: Whether to show a progress bar. None shows it only if standard error is a terminal.
        **table_options: As for `train`: `task`, `ignore`, `numeric`, `categorical`, and the parsing keywords
            `encoding`, `sheet`, `decimal`, `percent`, `date_order`, `first_year`, `zone` and `missing`.

    Returns:
        A `Comparison` with the ranking, best optimizer first.

    Raises:
        ValueError: If an argument is out of range, an optimizer is unknown or has `lr` among its hyperparameters, or
            the table cannot be read or is too small.
    """
    if check_integer("rates", rates, 1) > MAX_LR_COUNT:
        raise ValueError(f"rates must be at most {MAX_LR_COUNT}, got {rates}")
    if check_integer("seeds", seeds, 2) > MAX_SEEDS:
        raise ValueError(f"seeds must be at most {MAX_SEEDS:,}, got {seeds}")
    candidates = []
    for specification, hyperparameters in parse_optimizer_list(
        DEFAULT_OPTIMIZERS if optimizers is None else optimizers
    ):
        optimizer_class = optim.find_rule(specification)
        lr_grid = _build_lr_grid(optimizer_class, hyperparameters, rates)
        candidates.append(_Candidate(optimizer_class, hyperparameters, lr_grid))

    parse_option_names = [field.name for field in dataclasses.fields(ParseOptions) if field.name in table_options]
    parse_options = ParseOptions(**{name: table_options.pop(name) for name in parse_option_names})
    recipe = Recipe(layers, batch_size=batch_size, epochs=epochs)
    if len(ensure_list(target)) != 1:
        raise ValueError(f"target must be one column, got {ensure_list(target)}; pass the others to --ignore")
    prepared_table = prepare_table(table, target, parse_options, **table_options)
    if any(time_key.is_explicit for time_key in prepared_table.time_keys):
        raise ValueError(f"compare splits the rows randomly, so time must be None, got {table_options['time']!r}")
    task = ComparisonTask.from_dataset(prepared_table.make_dataset(), recipe, check_integer("seed", seed, 0))

    evaluations = _evaluate_candidates(task, candidates, seed, seeds, n_jobs, progress)
    ranking = _rank_candidates(task, candidates, evaluations)
    metric = "accuracy" if task.target_scale is None else "RMSE"
    method = " ".join([*prepared_table.notes, _describe_method(task, candidates, rates, seeds)])
    return Comparison(ranking, metric, method)


def load_digits_table() -> pd.DataFrame:
    """Return the handwritten digits dataset as a table, with the label in the column "digit"."""
    X, y = datasets.load_digits()
    return pd.DataFrame(X).add_prefix("pixel ").assign(digit=y)


def _build_lr_grid(optimizer_class: type[optim.Optimizer], hyperparameters: dict[str, Any], size: int) -> list[float]:
    """Return `size` learning rates a factor of √10 apart, rounded to two significant digits."""
    if "lr" in hyperparameters or "lr" not in get_signature(optimizer_class).parameters:
        raise ValueError(
            f"compare searches for the learning rate, so {optimizer_class.__name__} must have an lr parameter, "
            "and its hyperparameters must not set it"
        )
    default_lr = get_signature(optimizer_class).parameters["lr"].default
    if not (isinstance(default_lr, float | int) and default_lr > 0):
        default_lr = 0.01
    center_lr = (get_traits(optimizer_class).tabular_lr or 2 * default_lr) / 2
    optimizer_class([nn.Parameter(0.0)], lr=center_lr, **hyperparameters)  # validates hyperparameters before any run
    return [float(f"{center_lr * 10 ** ((i - (size - 1) / 2) / 2):.2g}") for i in range(size)]


def _evaluate_candidates(
    task: ComparisonTask, candidates: list[_Candidate], seed: int, seed_count: int, n_jobs: int, progress: bool | None
) -> list[_Evaluation]:
    """Select each candidate's learning rate with `seed`, then run it with the next `seed_count` seeds."""
    runners = list(map(_create_runner, candidates))

    def run_trials(description: str, trials: list[list[tuple[float, int]]]) -> list[list[RunResult]]:
        """Run the (lr, seed) pairs in `trials`. It and the result have one list per candidate."""
        jobs = [
            joblib.delayed(runner)(task, lr, trial_seed)
            for runner, candidate_trials in zip(runners, trials, strict=True)
            for lr, trial_seed in candidate_trials
        ]
        results = iter(list(track_progress(_run_in_parallel(jobs, n_jobs), description, len(jobs), progress)))
        return [[next(results) for _ in candidate_trials] for candidate_trials in trials]

    tuning_trials = [[(lr, seed) for lr in candidate.lr_grid] for candidate in candidates]
    tuning_runs = run_trials("Tuning learning rates", tuning_trials)
    best_lr_indices = list(map(_select_best_run, tuning_runs))

    test_seeds = range(seed + 1, seed + 1 + seed_count)
    test_trials = [
        [(candidate.lr_grid[lr_index], test_seed) for test_seed in test_seeds]
        for candidate, lr_index in zip(candidates, best_lr_indices, strict=True)
    ]
    test_runs = run_trials("Scoring with new seeds", test_trials)
    return list(map(_Evaluation, tuning_runs, best_lr_indices, test_runs, strict=True))


def _create_runner(candidate: _Candidate) -> Callable[[ComparisonTask, float, int], RunResult]:
    """Return a function that runs one trial of `candidate`, and that joblib serializes with cloudpickle.

    The standard pickle module cannot serialize a class that was created by `from_kernel` or defined in a notebook.
    """

    def run_trial(task: ComparisonTask, lr: float, seed: int) -> RunResult:
        return task.run_trial(candidate.optimizer_class, candidate.hyperparameters, lr, seed)

    return joblib.wrap_non_picklable_objects(run_trial)


def _run_in_parallel(jobs: list[Any], n_jobs: int) -> Iterable[RunResult]:
    """Run `jobs`, by default in threads: compiled steps release the GIL, and threads have no startup cost."""
    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    # A generator lets the progress bar advance as each job completes.
    return_as = "generator" if getattr(backend, "supports_return_generator", False) else "list"
    return joblib.Parallel(n_jobs, prefer="threads", return_as=return_as)(jobs)


def _select_best_run(runs: list[RunResult]) -> int:
    """Return the index of the run with the lowest validation error, preferring runs that did not diverge.

    Accuracies are often equal, so the final validation loss breaks ties.
    """
    sort_keys = [
        (run.diverged, float(run.validation_errors.mean()), 0 if run.diverged else run.validation_losses[-1])
        for run in runs
    ]
    return min(range(len(runs)), key=sort_keys.__getitem__)


def _rank_candidates(
    task: ComparisonTask, candidates: list[_Candidate], evaluations: list[_Evaluation]
) -> list[OptimizerResult]:
    """Sort the candidates by mean test score, and test each one against the best."""
    test_errors = [np.array([run.test_errors for run in evaluation.test_runs]) for evaluation in evaluations]
    scores = np.array([[task.compute_score(errors) for errors in candidate_errors] for candidate_errors in test_errors])
    sign = -1 if task.target_scale is None else 1  # higher accuracy and lower RMSE rank first
    ranked_indices = np.argsort(scores.mean(axis=1).round(12) * sign, kind="stable")
    best_index = ranked_indices[0]
    names = _format_candidate_names(candidates)

    ranking = []
    for index in ranked_indices:
        clearly_behind = False
        if index != best_index:
            # The best candidate is selected post hoc, so the Bonferroni correction covers all pairs.
            corrected_level = SIGNIFICANCE_LEVEL / math.comb(len(candidates), 2)
            clearly_behind = bool(compute_p_value(test_errors[index] - test_errors[best_index]) < corrected_level)
        lr_grid = candidates[index].lr_grid
        tuning_runs, best_lr_index, test_runs = evaluations[index]
        result = OptimizerResult(
            optimizer=names[index],
            lr=lr_grid[best_lr_index],
            mean=float(scores[index].mean()),
            spread=float(scores[index].std(ddof=1)),
            clearly_behind=clearly_behind,
            at_edge=best_lr_index in (0, len(lr_grid) - 1),
            diverged=sum(run.diverged for run in test_runs),
            scores=scores[index].tolist(),
            rates=lr_grid,
            rate_scores=[None if run.diverged else task.compute_score(run.validation_errors) for run in tuning_runs],
            curves=[run.validation_losses for run in test_runs],
        )
        ranking.append(result)
    return ranking


def _format_candidate_names(candidates: list[_Candidate]) -> list[str]:
    """Return a unique display name for each candidate, such as "SGD, momentum=0.9" or "Adam (2)"."""
    name_counts: Counter[str] = Counter()
    names = []
    for candidate in candidates:
        assignments = [f"{key}={value}" for key, value in candidate.hyperparameters.items()]
        name = ", ".join([candidate.optimizer_class.__name__, *assignments])
        name_counts[name] += 1
        names.append(name if name_counts[name] == 1 else f"{name} ({name_counts[name]})")
    return names


def _describe_method(task: ComparisonTask, candidates: list[_Candidate], lr_count: int, seed_count: int) -> str:
    architecture = "-".join(map(str, task.layer_sizes))
    description = (
        f"A {architecture} MLP, trained for {task.epochs} epochs with batch size {task.batch_size}. Each optimizer "
        f"was tuned over {lr_count} learning rates on {len(task.validation.X):,} validation rows. The best rate was "
        f"then scored on {len(task.test.X):,} test rows, with {seed_count} new seeds."
    )
    if any(requires_full_batch(candidate.optimizer_class) for candidate in candidates):
        description += " LBFGS used all training rows in each step."
    return description
