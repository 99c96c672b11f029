"""Measure how often `explain.watch` diagnoses an injected mistake, and its false positive rate on healthy runs.

Each grid cell is a dataset, an activation and an optimizer. A search selects the cell's learning rate, and each
mistake is then injected into the same training loop. --other selects a second grid.

The thresholds of the checks were tuned on seeds 0 to 3, so the default seeds are different ones.
"""

import argparse
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from timing import print_table

import minigrad as mg
from minigrad import explain, nn, optim

# A run is degraded if it loses more than this fraction of the healthy run's improvement over the baseline loss.
DEGRADATION_THRESHOLD = 0.1


class Dataset(NamedTuple):
    """Training and test data, with the loss function and the output size for the task."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    loss_function: Callable[..., mg.Tensor]
    output_size: int

    @property
    def baseline_loss(self) -> float:
        """The test loss of the best constant prediction."""
        if self.loss_function is nn.mse_loss:
            return float(self.y_test.var())
        class_frequencies = np.bincount(self.y_test.astype(int)) / len(self.y_test)
        return float(-class_frequencies @ np.log(class_frequencies))


def split_dataset(X: np.ndarray, y: np.ndarray, loss_function: Callable[..., mg.Tensor], output_size: int) -> Dataset:
    """Use the first 1,100 rows for training, and the rest for testing."""
    return Dataset(X[:1100], y[:1100], X[1100:], y[1100:], loss_function, output_size)


def make_digits(rng: np.random.Generator) -> Dataset:
    """Return a random split of the handwritten digits."""
    training_set, test_set = mg.datasets.split_digits(seed=int(rng.integers(100)))
    return Dataset(*training_set, *test_set, nn.cross_entropy, 10)


def make_moons(rng: np.random.Generator) -> Dataset:
    """Return two interleaved half circles."""
    y = rng.integers(2, size=1500)
    angle = rng.uniform(0, np.pi, 1500)
    X = np.column_stack([np.cos(angle) + y - 0.5, (1 - 2 * y) * (np.sin(angle) - 0.25)])
    return split_dataset(X + rng.normal(0, 0.15, X.shape), y, nn.cross_entropy, 2)


def make_friedman(rng: np.random.Generator) -> Dataset:
    """Return the Friedman #1 regression problem (Friedman, 1991), standardized."""
    X = rng.random((8, 1500))
    y = 10 * np.sin(np.pi * X[0] * X[1]) + 20 * (X[2] - 0.5) ** 2 + 10 * X[3] + 5 * X[4] + rng.normal(size=1500)
    return split_dataset((X.T - 0.5) * 12**0.5, (y - y.mean()) / y.std(), nn.mse_loss, 1)


def make_rings(rng: np.random.Generator) -> Dataset:
    """Return a binary classification problem whose label depends on the distance from the origin."""
    X = rng.normal(size=(1500, 3))
    y = np.linalg.norm(X, axis=1) + rng.normal(0, 0.1, 1500) > 1.5
    return split_dataset(X, y.astype(float), nn.binary_cross_entropy_with_logits, 1)


def make_clusters(rng: np.random.Generator) -> Dataset:
    """Return 15 Gaussian clusters in 5 classes."""
    cluster_indices = rng.integers(15, size=1500)
    centers = rng.normal(size=(15, 12))
    X = centers[cluster_indices] + rng.normal(0, 0.8, (1500, 12))
    return split_dataset(X, cluster_indices % 5, nn.cross_entropy, 5)


def make_wave(rng: np.random.Generator) -> Dataset:
    """Return a regression problem with a sine term and an interaction term."""
    X = rng.uniform(-2, 2, (1500, 2))
    y = np.sin(2 * X[:, 0]) + X[:, 0] * X[:, 1] / 2 + rng.normal(0, 0.2, 1500)
    return split_dataset(X, y, nn.mse_loss, 1)


DATASET_FACTORIES = {
    "digits": make_digits,
    "moons": make_moons,
    "friedman": make_friedman,
    "rings": make_rings,
    "clusters": make_clusters,
    "wave": make_wave,
}
# Each grid is (dataset names, activations, optimizer classes).
MAIN_GRID = ("digits", "moons", "friedman"), ("relu", "tanh", "sigmoid"), (optim.SGD, optim.RMSprop, optim.Adam)
OTHER_GRID = ("rings", "clusters", "wave"), ("gelu", "leaky_relu", "silu"), (optim.NAG, optim.Adagrad, optim.Lion)


@dataclass(frozen=True)
class RunConfig:
    """The configuration of one training run. `mistake` is a key of `MISTAKES`, or empty."""

    dataset: Dataset
    activation: str
    optimizer_class: type[optim.Optimizer]
    lr: float
    seed: int
    epochs: int = 20
    row_count: int | None = None
    dropout: float = 0.0
    accumulation_steps: int = 1
    mistake: str = ""
    is_compiled: bool = False


def train_model(config: RunConfig) -> tuple[explain.Watch, float]:
    """Return the run's `Watch`, and the test loss as the loop computes it, including the effect of its mistake."""
    X, y, X_test, y_test, loss_function, output_size = config.dataset
    X = X[: config.row_count]
    y = y[: config.row_count]
    mistake = config.mistake
    rng = np.random.default_rng(config.seed)
    model = nn.MLP([X.shape[1], 32, 32, output_size], config.activation, config.dropout, seed=config.seed)
    if mistake in ("equal weights", "zero weights"):
        for parameter in model.parameters():
            parameter.data[...] = 0.05 if mistake == "equal weights" else 0.0
    parameters = model.parameters()[-2:] if mistake == "layers not in optimizer" else model.parameters()
    optimizer = config.optimizer_class(parameters, lr=config.lr)
    if mistake == "shuffled labels":
        y = rng.permutation(y)

    def compute_loss(x: np.ndarray, targets: np.ndarray) -> mg.Tensor:
        outputs = model(x)
        if mistake == "softmax twice":
            outputs = outputs.softmax() if output_size > 1 else outputs.sigmoid()
        return loss_function(outputs, targets)

    def accumulate_gradients(x: np.ndarray, targets: np.ndarray) -> mg.Tensor:
        scaled_loss = compute_loss(x, targets) / config.accumulation_steps
        scaled_loss.backward()
        return scaled_loss

    process_batch = mg.compile(accumulate_gradients) if config.is_compiled else accumulate_gradients
    batch_size = 32 // config.accumulation_steps
    batch_count = 0
    with explain.watch(model, optimizer, loss=loss_function, validation=(X_test, y_test)) as watch:
        for _ in range(config.epochs):
            for indices in np.array_split(rng.permutation(len(X)), math.ceil(len(X) / batch_size)):
                process_batch(X[indices], y[indices])
                batch_count += 1
                if batch_count % config.accumulation_steps == 0:
                    if mistake != "no step()":
                        optimizer.step()
                    if mistake != "no zero_grad()":
                        optimizer.zero_grad()
        model.train(mistake == "no eval()")
        with mg.no_grad():
            test_loss = compute_loss(X_test, y_test).item()
    return watch, test_loss if math.isfinite(test_loss) else math.inf


# A function from a healthy configuration to the fields that a variant overrides.
type Overrides = Callable[[RunConfig], dict[str, object]]

# Each value is (expected `Finding.kind`, overrides).
MISTAKES: dict[str, tuple[str, Overrides]] = {
    "no zero_grad()": ("gradients_not_reset", lambda config: {}),
    "lr 100 times too high": ("learning_rate_too_high", lambda config: {"lr": 100 * config.lr}),
    "lr 100 times too low": ("learning_rate_too_low", lambda config: {"lr": config.lr / 100}),
    "lr 10,000 times too low": ("learning_rate_too_low", lambda config: {"lr": config.lr / 10_000}),
    "equal weights": ("identical_units", lambda config: {}),
    "zero weights": ("identical_units", lambda config: {}),
    "softmax twice": ("softmax_twice", lambda config: {}),
    "no step()": ("parameters_not_updated", lambda config: {}),
    "layers not in optimizer": ("parameters_not_updated", lambda config: {}),
    "shuffled labels": ("no_better_than_baseline", lambda config: {}),
    "no eval()": ("evaluated_in_training_mode", lambda config: {"dropout": 0.4}),
    "40 training rows": ("overfitting", lambda config: {"row_count": 40, "epochs": 350}),
}
HEALTHY_VARIANTS: dict[str, Overrides] = {
    "tuned": lambda config: {},
    "a third of the lr": lambda config: {"lr": config.lr / 3},
    "half of the epochs": lambda config: {"epochs": 10},
    "dropout": lambda config: {"dropout": 0.1},
    "accumulating 4 batches": lambda config: {"accumulation_steps": 4},
}


def apply_suggestion(config: RunConfig, healthy_config: RunConfig, finding: explain.Finding) -> RunConfig:
    """Use the learning rate that `finding.remedy` suggests, or remove the mistake if it suggests none.

    The learning rate is read from the text, because the benchmark evaluates the value that a user sees.
    """
    match = re.search(r"learning rate to about ([\d.e+-]*\d)", finding.remedy)
    if match:
        return replace(config, lr=float(match[1]))
    return replace(config, mistake="", row_count=None, epochs=healthy_config.epochs)


def tune_lr(config: RunConfig) -> tuple[RunConfig, float]:
    """Return `config` with the lowest power of √10 as `lr` whose test loss is near the minimum, and that loss."""
    losses = {lr: train_model(replace(config, lr=lr))[1] for lr in np.logspace(-4, 0, 9).tolist()}
    max_loss = min(losses.values()) + 0.02 * config.dataset.baseline_loss
    best_lr = min(lr for lr, loss in losses.items() if loss <= max_loss)
    return replace(config, lr=best_lr), losses[best_lr]


def evaluate_cell(config: RunConfig, label: str, counts: dict[str, Counter[str]], verbose: bool) -> None:
    """Run every healthy variant and every mistake for one grid cell, and add the outcomes to `counts`."""
    healthy_config, healthy_loss = tune_lr(config)
    max_loss = healthy_loss + DEGRADATION_THRESHOLD * (config.dataset.baseline_loss - healthy_loss)
    log_prefix = f"{label} {healthy_config.lr:.1g} {healthy_loss:.3f}"

    for name, get_overrides in HEALTHY_VARIANTS.items():
        watch, loss = train_model(replace(healthy_config, **get_overrides(healthy_config)))
        counts[name].update({"runs": 1, "false positives": int(bool(watch.findings))})
        if watch.findings and verbose:
            print(log_prefix, name, f"{loss:.3f}", watch.findings[0])

    for name, (expected_kind, get_overrides) in MISTAKES.items():
        if name == "softmax twice" and config.dataset.loss_function is nn.mse_loss:
            continue
        faulty_config = replace(healthy_config, mistake=name, **get_overrides(healthy_config))
        watch, loss = train_model(faulty_config)
        is_degraded = loss > max_loss
        is_diagnosed = is_degraded and bool(watch.findings) and watch.findings[0].kind == expected_kind
        fixed_loss = math.inf
        if is_diagnosed:
            _, fixed_loss = train_model(apply_suggestion(faulty_config, healthy_config, watch.findings[0]))
        # A dropout of 0.4 raises the loss even with eval(), so any improvement counts for that mistake.
        is_fixed = fixed_loss <= max_loss or (name == "no eval()" and fixed_loss < loss)
        counts[name].update(runs=1, degraded=int(is_degraded), diagnosed=int(is_diagnosed), fixed=int(is_fixed))
        if is_degraded and not is_fixed and verbose:
            print(log_prefix, name, f"{loss:.3f}, then {fixed_loss:.3f}", *watch.findings[:1])


def print_counts(title: str, counts: dict[str, Counter[str]], columns: list[str]) -> None:
    """Print one row for each entry of `counts`, and their sum."""
    counts = counts | {title: sum(counts.values(), Counter())}
    rows = [[name, *(str(counter[column]) for column in columns)] for name, counter in counts.items()]
    print_table(title, ["", *columns], rows)


def main() -> None:
    """Evaluate every cell of the selected grid, and print the counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6])
    parser.add_argument("--other", action="store_true")
    parser.add_argument("--compiled", action="store_true", help="compile the forward and backward pass")
    parser.add_argument("--verbose", action="store_true", help="list each false positive and each unfixed mistake")
    args = parser.parse_args()

    grid = OTHER_GRID if args.other else MAIN_GRID
    counts = defaultdict(Counter)
    for seed, dataset_name, activation, optimizer_class in itertools.product(args.seeds, *grid):
        dataset = DATASET_FACTORIES[dataset_name](np.random.default_rng(seed))
        config = RunConfig(dataset, activation, optimizer_class, lr=0.0, seed=seed, is_compiled=args.compiled)
        label = f"{seed} {dataset_name} {activation} {optimizer_class.__name__}"
        evaluate_cell(config, label, counts, args.verbose)

    print_counts("All mistakes", {name: counts[name] for name in MISTAKES}, ["runs", "degraded", "diagnosed", "fixed"])
    print_counts("All healthy runs", {name: counts[name] for name in HEALTHY_VARIANTS}, ["runs", "false positives"])


if __name__ == "__main__":
    main()
