"""The hyperparameters of ensemble members, and `Recipe`, which overrides them.

Some targets are smooth functions of their features, some have discontinuities, and some are so noisy that they need
strong regularization. No single network is best in all of these cases, so the ensemble has several member
configurations, whose blend weights are fitted on out-of-fold predictions. The same defaults apply to every table.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad import optim
from minigrad.introspection import get_signature
from minigrad.nn.mlp import ACTIVATIONS
from minigrad.optim.traits import get_traits
from minigrad.tabular.training.optimizers import is_tuned_optimizer, requires_full_batch
from minigrad.train.objective import Loss
from minigrad.validation import BELOW_ONE, NON_NEGATIVE, POSITIVE, check_integer, get_choice

# The table size at which a member trains for `MemberConfig.steps` steps with `BASE_BATCH_SIZE`.
BASE_ROW_COUNT = 5000
BASE_BATCH_SIZE = 128
LBFGS_ITERATIONS_PER_STEP = 20
MAX_WEIGHTS_PER_NETWORK = 5 * 10**7
# Above this input width, AdamW's learning rate is scaled down.
_MAX_UNSCALED_WIDTH = 600
# These two limits bound the cost of validating after each epoch.
_MIN_STEPS_PER_EPOCH = 16
_MAX_EPOCHS = 40


class MemberConfig(NamedTuple):
    """The architecture and hyperparameters of a group of ensemble members.

    Attributes:
        layers: The widths of the hidden layers.
        bin_count: The maximum number of piecewise-linear bins per numeric feature.
        bin_scale: The factor that multiplies each bin's input.
        is_robust: Whether numeric features get robust scaling instead of standard scaling.
        activation: The name of the activation function.
        dropout: The dropout probability of the hidden units.
        optimizer: The optimizer's class or name.
        lr: The peak learning rate. 0 selects the optimizer's default.
        weight_decay: The weight decay. 0 selects the optimizer's default, except for AdamW and Muon.
        label_smoothing: The label smoothing of the cross-entropy loss.
        has_log_link: Whether the network predicts the logarithm of a non-negative skewed target, which makes the
            effects of the features multiplicative.
        steps: The number of optimizer steps for `BASE_ROW_COUNT` rows.
    """

    layers: Sequence[int]
    bin_count: int = 0
    bin_scale: float = 0.5
    is_robust: bool = True
    activation: str = "silu"
    dropout: float = 0.0
    optimizer: str | type[optim.Optimizer] = optim.AdamW
    lr: float = 0.02
    weight_decay: float = 0.1
    label_smoothing: float = 0.0
    has_log_link: bool = False
    steps: int = 1200

    def compute_layer_sizes(self, input_count: int, output_count: int) -> list[int]:
        """Return the widths of all layers, or raise `ValueError` if they exceed `MAX_WEIGHTS_PER_NETWORK`."""
        layer_sizes = [input_count, *map(int, self.layers), output_count]
        weight_count = sum(fan_in * fan_out for fan_in, fan_out in itertools.pairwise(layer_sizes))
        if weight_count > MAX_WEIGHTS_PER_NETWORK:
            raise ValueError(
                f"layer sizes {layer_sizes} give {weight_count:,} weights, expected at most "
                f"{MAX_WEIGHTS_PER_NETWORK:,} weights"
            )
        return layer_sizes

    def extend_training(self, step_factor: int) -> MemberConfig:
        """Return a copy with more steps and less weight decay, for a low-noise target that is underfitted."""
        return self._replace(steps=step_factor * self.steps, weight_decay=self.weight_decay / 5)

    def scale_lr_for_width(self, input_count: int) -> MemberConfig:
        """Return a copy with a lower AdamW learning rate if the input layer is wide.

        AdamW changes each weight by about `lr` per step, so the change in a unit's output grows with its fan-in.
        """
        if self.optimizer is not optim.AdamW:
            return self
        return self._replace(lr=self.lr * min(1, _MAX_UNSCALED_WIDTH / input_count))


SMOOTH_CONFIG = MemberConfig(
    (64, 64, 64), is_robust=False, optimizer=optim.Muon, label_smoothing=0.05, has_log_link=True
)
DETAILED_CONFIG = MemberConfig(
    (64, 64), bin_count=16, bin_scale=0.25, optimizer=optim.Muon, lr=0.03, weight_decay=0.2, label_smoothing=0.1
)
PIECEWISE_CONFIG = MemberConfig((32, 32, 32), bin_count=24, weight_decay=0.8)
REGULARIZED_CONFIG = MemberConfig((64, 64), bin_count=8, dropout=0.2, lr=0.03, weight_decay=0.8, label_smoothing=0.02)
ADDITIVE_CONFIG = MemberConfig((), bin_count=4, bin_scale=0.25, is_robust=False, steps=400)
CLASSIFICATION_CONFIGS = (SMOOTH_CONFIG, DETAILED_CONFIG, PIECEWISE_CONFIG, REGULARIZED_CONFIG)
REGRESSION_CONFIGS = (SMOOTH_CONFIG, DETAILED_CONFIG, PIECEWISE_CONFIG, ADDITIVE_CONFIG)


class TrainingLength(NamedTuple):
    """The length of one member's training. If `rows_per_epoch` exceeds the training set, rows are repeated."""

    rows_per_epoch: int
    batch_size: int
    epochs: int

    @property
    def step_count(self) -> int:
        """The total number of optimizer steps."""
        return self.epochs * math.ceil(self.rows_per_epoch / self.batch_size)


@dataclass(frozen=True)
class Recipe:
    """Overrides of the ensemble's hyperparameters. `tabular.train` takes each attribute as a keyword.

    A value applies to every member of the ensemble. None keeps each member's default, or a value that is derived from
    the size of the table.

    Attributes:
        layers: The widths of the hidden layers, such as `(64, 64)`. A network may have at most 50 million weights.
        activation: The name of an activation function of `nn.MLP`. The default is `"silu"`.
        dropout: The dropout probability of the hidden units, in [0, 1).
        optimizer: An optimizer's class or name. The defaults are Muon and AdamW. Any other built-in optimizer gets a
            learning rate tuned for it and its own default weight decay. SGD and its momentum variants also get
            gradient clipping, and LBFGS gets all rows in each step.
        lr: The peak learning rate, reached after 5% of the steps and followed by cosine decay.
        weight_decay: The weight decay. With AdamW and Muon it applies only to the weight matrices.
        batch_size: The number of rows per step. The default grows with the table, up to 512.
        epochs: The number of passes over the training rows. Setting it disables the extended training of low-noise
            regressions.
        loss: A function, or `"cross_entropy"`, `"mse"`, `"l1"` or `"huber"`. Setting it disables the log link. With
            a function, a classifier's members get equal blend weights and no calibration.
        folds: The number of cross-validation folds. 1 trains on every row, with no validation.

    Raises:
        ValueError: If a value is out of range, or `weight_decay` is set for an optimizer that has none.
    """

    layers: Sequence[int] | None = None
    activation: str | None = None
    dropout: float | None = None
    optimizer: str | type[optim.Optimizer] | None = None
    lr: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    loss: str | Loss | None = None
    folds: int = 5

    def __post_init__(self) -> None:
        if self.layers is not None:
            if np.ndim(self.layers) != 1:
                raise ValueError(f"layers must be a sequence of hidden widths, such as (64, 64), got {self.layers!r}")
            for width in self.layers:
                check_integer("each width in layers", width, 1)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size, 1)
        if self.epochs is not None:
            check_integer("epochs", self.epochs, 1)
        check_integer("folds", self.folds, 1)
        if self.dropout is not None:
            BELOW_ONE.check("dropout", self.dropout)
        if self.lr is not None:
            POSITIVE.check("lr", self.lr)
        if self.weight_decay is not None:
            NON_NEGATIVE.check("weight_decay", self.weight_decay)
        if self.activation is not None:
            get_choice("activation", self.activation, ACTIVATIONS)
        optimizer_class = optim.find_rule(optim.AdamW if self.optimizer is None else self.optimizer)
        if self.weight_decay and "weight_decay" not in get_signature(optimizer_class).parameters:
            raise ValueError(
                f"{optimizer_class.__name__} has no weight_decay parameter, got weight_decay={self.weight_decay}"
            )


def apply_recipe(recipe: Recipe, config: MemberConfig, has_skewed_target: bool) -> MemberConfig:
    """Return `config` with the overrides of `recipe`. A log link requires a skewed target and the default loss."""
    config = config._replace(has_log_link=config.has_log_link and has_skewed_target and recipe.loss is None)
    if recipe.optimizer is not None:
        optimizer_class = optim.find_rule(recipe.optimizer)
        if not is_tuned_optimizer(optimizer_class):
            # A value of 0 selects the optimizer's own default.
            config = config._replace(lr=get_traits(optimizer_class).tabular_lr or 0.0, weight_decay=0.0)
    overrides: dict[str, Any] = {
        "layers": recipe.layers,
        "activation": recipe.activation,
        "dropout": recipe.dropout,
        "optimizer": recipe.optimizer,
        "lr": recipe.lr,
        "weight_decay": recipe.weight_decay,
    }
    return config._replace(**{name: value for name, value in overrides.items() if value is not None})


def compute_training_length(recipe: Recipe, config: MemberConfig, row_count: int) -> TrainingLength:
    """Return a member's training length. Steps and batch size grow sublinearly with `row_count`, for 5+ epochs."""
    growth_factor = (row_count / BASE_ROW_COUNT) ** 0.38
    step_count = max(config.steps * growth_factor, config.steps / 6)
    if requires_full_batch(optim.find_rule(config.optimizer)) and recipe.batch_size is None:
        epochs = recipe.epochs or math.ceil(min(step_count, config.steps) / LBFGS_ITERATIONS_PER_STEP)
        return TrainingLength(row_count, row_count, epochs)

    max_batch_size = BASE_BATCH_SIZE * min(max(growth_factor, 1), 4)
    min_batch_count = min(4, math.ceil(row_count / 16))
    batch_count = max(math.ceil(row_count / max_batch_size), min_batch_count)
    batch_size = recipe.batch_size or math.ceil(row_count / batch_count)
    batch_count = math.ceil(row_count / batch_size)
    min_steps_per_epoch = max(_MIN_STEPS_PER_EPOCH, step_count / _MAX_EPOCHS)
    passes_per_epoch = 1 if recipe.epochs else math.ceil(min_steps_per_epoch / batch_count)
    epochs = recipe.epochs or max(5, round(step_count / (passes_per_epoch * batch_count)))
    # By default a pass is padded to a multiple of `batch_size`, so that one compiled recording serves every batch.
    rows_per_pass = row_count if recipe.batch_size else batch_count * batch_size
    return TrainingLength(passes_per_epoch * rows_per_pass, batch_size, epochs)
