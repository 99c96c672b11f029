"""The data splits and model that all optimizers in a comparison use, and a single training run on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad import nn, optim, seeding
from minigrad.arrays import Array
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.preprocessing.holdout import make_holdout_split
from minigrad.tabular.training.config import MemberConfig, Recipe
from minigrad.tabular.training.optimizers import apply_lr_schedule, requires_full_batch
from minigrad.train.data import ArrayDataset
from minigrad.train.fit import fit
from minigrad.train.history import DivergenceError

MIN_DISTINCT_ROWS = 50
DEFAULT_BATCH_SIZE = 32
DEFAULT_MODEL_CONFIG = MemberConfig(layers=(64,), bin_count=0, activation="relu", steps=1000)


class RunResult(NamedTuple):
    """The result of one training run.

    A row's error is 0 or 1 for classification, and the squared standardized residual for regression. A diverged run
    gets the errors of the baseline, which predicts the majority class or the mean.
    """

    validation_errors: Array
    test_errors: Array
    validation_losses: list[float]  # one per epoch
    diverged: bool


@dataclass(frozen=True)
class ComparisonTask:
    """Encoded data splits, and the model and training length that are the same for every run."""

    training: ArrayDataset
    validation: ArrayDataset
    test: ArrayDataset
    layer_sizes: list[int]
    batch_size: int
    epochs: int
    target_scale: float | None  # None for classification

    @staticmethod
    def from_dataset(dataset: Dataset, recipe: Recipe, seed: int) -> ComparisonTask:
        """Split `dataset` 60/20/20, and encode all splits with statistics of the training split.

        The split is stratified by class, and duplicate rows are assigned to the same split.
        """
        holdout = make_holdout_split(dataset, (3, 1, 1), seeding.get_generator(seed), min_row_count=MIN_DISTINCT_ROWS)
        encoder = holdout.encoder
        encoder.check_size(len(dataset))
        training_split = holdout.subsets[0]
        target_center, target_scale = training_split.compute_target_scaling()
        training, validation, test = (
            ArrayDataset(holdout.encode_inputs(split), split.encode_targets(target_center, target_scale))
            for split in holdout.subsets
        )

        model_config = DEFAULT_MODEL_CONFIG
        if recipe.layers is not None:
            model_config = model_config._replace(layers=recipe.layers)
        batch_size = recipe.batch_size or DEFAULT_BATCH_SIZE
        steps_per_epoch = math.ceil(len(training_split) / batch_size)
        return ComparisonTask(
            training=training,
            validation=validation,
            test=test,
            layer_sizes=model_config.compute_layer_sizes(encoder.width, dataset.class_count or 1),
            batch_size=batch_size,
            epochs=recipe.epochs or _compute_default_epochs(model_config.steps, steps_per_epoch),
            target_scale=None if dataset.class_count else target_scale,
        )

    @property
    def step_count(self) -> int:
        """The number of minibatch steps in one run."""
        return self.epochs * math.ceil(len(self.training.X) / self.batch_size)

    def run_trial(
        self, optimizer_class: type[optim.Optimizer], hyperparameters: Mapping[str, Any], lr: float, seed: int
    ) -> RunResult:
        """Train and evaluate one model. The initial weights and the batch order depend only on `seed`."""
        model = nn.MLP(self.layer_sizes, DEFAULT_MODEL_CONFIG.activation, seed=seed)
        optimizer = apply_lr_schedule(optimizer_class(model.parameters(), lr=lr, **hyperparameters), self.step_count)
        fit_options: dict[str, Any] = {
            "loss": nn.cross_entropy if self.target_scale is None else nn.mse_loss,
            "epochs": self.epochs,
            "batch_size": None if requires_full_batch(optimizer_class) else self.batch_size,
            "validation": self.validation,
            "seed": seed,
            "progress": False,
        }
        diverged = False
        try:
            history = fit(model, self.training.X, self.training.y, optimizer=optimizer, **fit_options)
        except DivergenceError as error:
            history = error.history
            diverged = True
        validation_errors = self._compute_errors(model, self.validation, diverged)
        test_errors = self._compute_errors(model, self.test, diverged)
        return RunResult(validation_errors, test_errors, history.val_loss, diverged)

    def compute_score(self, errors: Array) -> float:
        """Convert per-row `errors` to accuracy, or to the root mean square error in the target's units."""
        if self.target_scale is None:
            return float(1 - errors.mean())
        return float(math.sqrt(errors.mean()) * self.target_scale)

    def _compute_errors(self, model: nn.MLP, split: ArrayDataset, diverged: bool) -> Array:
        if self.target_scale is None:
            labels = np.bincount(self.training.y).argmax() if diverged else model.predict(split.X).argmax(axis=1)
            return (labels != split.y).astype(float)
        predictions = 0 if diverged else model.predict(split.X)[:, 0].astype(float)
        return np.nan_to_num(predictions - split.y, nan=1e30).clip(-1e30, 1e30) ** 2


def _compute_default_epochs(target_step_count: int, steps_per_epoch: int) -> int:
    """Return the number of epochs for a run, which is at least 5.

    A small table trains for `target_step_count` steps, limited to 100 epochs. A large table trains for 20 epochs,
    limited to 10 times `target_step_count` steps.
    """
    target_epochs = target_step_count / steps_per_epoch
    return math.ceil(max(min(target_epochs, 100), min(10 * target_epochs, 20), 5))
