"""Cross-validated training of an ensemble: one member for each configuration and fold."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from minigrad import seeding
from minigrad.arrays import Array
from minigrad.autograd.grad_mode import no_grad
from minigrad.autograd.tensor import Tensor
from minigrad.tabular.ensemble import Ensemble, Member
from minigrad.tabular.preprocessing.columns import Features
from minigrad.tabular.preprocessing.dataset import Dataset, compute_mean_and_std, sample_indices, split_into_chunks
from minigrad.tabular.preprocessing.encoder import fit_encoder
from minigrad.tabular.preprocessing.splitting import NO_FOLD, assign_validation_folds, compute_split_groups
from minigrad.tabular.training.blending import fit_classification_blend, fit_regression_blend
from minigrad.tabular.training.config import (
    CLASSIFICATION_CONFIGS,
    REGRESSION_CONFIGS,
    SMOOTH_CONFIG,
    MemberConfig,
    Recipe,
    apply_recipe,
)
from minigrad.tabular.training.members import MemberJob, MemberResult
from minigrad.tabular.training.parallel import run_in_threads

# Thresholds on the out-of-fold RMSE relative to the target's standard deviation. Each of the first two enables a round
# of extended training, unless the error is already below the third.
LOW_NOISE_ERROR = 0.1
VERY_LOW_NOISE_ERROR = 0.03
NEGLIGIBLE_ERROR = 0.002
# With fewer rows, a member's stop epoch is selected from the validation losses of the other folds.
MIN_ROWS_FOR_EARLY_STOPPING = 300
_MIN_ROWS_FOR_SECOND_EXTENSION = 1000
# The limit on rows × classes for fitting the blend weights.
_MAX_BLENDING_ELEMENTS = 10**6


class FoldModels(NamedTuple):
    """The members that were trained with one configuration.

    Attributes:
        config: The configuration, with the recipe's overrides applied.
        members: For each fold, the member that held it out.
        fold_indices: Each row's fold index, or `NO_FOLD`.
        first_result: The training result of the first member, for the HTML report.
    """

    config: MemberConfig
    members: list[Member]
    fold_indices: Array
    first_result: MemberResult

    @no_grad()
    def predict_out_of_fold(self, row_indices: Array, features: Features) -> Array:
        """Return the raw output for each row of `features`, from the member that held out the matching row index."""
        outputs = np.empty((len(row_indices), self.members[0].layer_sizes[-1]))
        # Rows with NO_FOLD use the first member.
        member_indices = np.maximum(self.fold_indices[row_indices], 0)
        for index, member in enumerate(self.members):
            for chunk in split_into_chunks(np.flatnonzero(member_indices == index), max(member.layer_sizes)):
                outputs[chunk] = member(Tensor.from_array(member.encoder(features.take(chunk)))).data
        return outputs


@dataclass
class CrossValidationResult:
    """A trained ensemble with its fold assignments.

    Attributes:
        dataset: The training rows.
        fold_models: The members of each configuration.
        blend_weights: The weight of each of `fold_models`.
        best_config: The configuration with the largest blend weight before any extended training.
        ensemble: The members with nonzero weights.
    """

    dataset: Dataset
    fold_models: list[FoldModels]
    blend_weights: Array
    best_config: MemberConfig
    ensemble: Ensemble

    @property
    def validation_indices(self) -> Array:
        """The indices of the rows that were held out in some fold."""
        return np.flatnonzero(self.fold_models[0].fold_indices != NO_FOLD)

    def predict_out_of_fold(self, row_indices: Array, features: Features | None = None) -> Array:
        """Return the blended outputs of the members that held out each row. `features` replaces the rows' features."""
        if features is None:
            features = self.dataset.features.take(row_indices)
        weighted_sum = sum(
            weight * models.predict_out_of_fold(row_indices, features)
            for weight, models in zip(self.blend_weights, self.fold_models, strict=True)
            if weight
        )
        return self.ensemble.postprocess_outputs(Tensor(weighted_sum)).data

    def compute_relative_error(self) -> float:
        """Return the out-of-fold RMSE divided by the target's standard deviation, or infinity without validation."""
        row_indices = sample_indices(self.validation_indices, 10_000)
        if not row_indices.size:
            return np.inf
        _, std = compute_mean_and_std(self.dataset.y)
        errors = self.predict_out_of_fold(row_indices) / std - self.dataset.y[row_indices] / std
        return float(np.sqrt(np.mean(errors**2)))


@dataclass(frozen=True)
class EnsembleTrainer:
    """Trains ensembles with a fixed recipe, seed and progress-bar option."""

    recipe: Recipe
    seed: int
    progress: bool | None = False

    def train_ensemble(self, dataset: Dataset, configs: Sequence[MemberConfig] = ()) -> CrossValidationResult:
        """Train and blend `configs`, or by default the task's configurations with extended training if it helps."""
        rng = seeding.get_generator(self.seed)
        split_groups = compute_split_groups(dataset)
        default_configs = CLASSIFICATION_CONFIGS if dataset.class_count else REGRESSION_CONFIGS
        fold_models = self._train_fold_models(dataset, configs or default_configs, split_groups, rng)
        result = self._blend_fold_models(dataset, fold_models)
        if configs or self.recipe.epochs or dataset.class_count:
            return result

        def add_config(previous_result: CrossValidationResult, config: MemberConfig) -> CrossValidationResult:
            new_models = self._train_fold_models(dataset, [config], split_groups, rng)
            new_result = self._blend_fold_models(dataset, previous_result.fold_models + new_models)
            return replace(new_result, best_config=previous_result.best_config)

        if NEGLIGIBLE_ERROR < result.compute_relative_error() < LOW_NOISE_ERROR:
            result = add_config(result, result.best_config.extend_training(step_factor=3))
            has_enough_rows = len(dataset) >= _MIN_ROWS_FOR_SECOND_EXTENSION
            if has_enough_rows and NEGLIGIBLE_ERROR < result.compute_relative_error() < VERY_LOW_NOISE_ERROR:
                result = add_config(result, SMOOTH_CONFIG.extend_training(step_factor=12))
        return result

    def _train_fold_models(
        self, dataset: Dataset, configs: Sequence[MemberConfig], split_groups: Array, rng: np.random.Generator
    ) -> list[FoldModels]:
        configs = [apply_recipe(self.recipe, config, dataset.has_skewed_target) for config in configs]
        fold_assignments = []
        jobs = []
        for config in configs:
            encoder = fit_encoder(
                dataset.features.numeric, dataset.category_counts, config.bin_count, config.bin_scale, config.is_robust
            )
            fold_indices = assign_validation_folds(dataset, split_groups, self.recipe.folds, rng)
            fold_assignments.append(fold_indices)
            for fold in range(max(1, fold_indices.max() + 1)):
                seed = int(rng.integers(2**63))
                jobs.append(MemberJob(dataset, fold_indices == fold, encoder, config, self.recipe, seed))

        results = run_in_threads(jobs, f"Training {len(jobs)} networks", self.progress)
        fold_count = len(jobs) // len(configs)
        if fold_count > 1 and len(dataset) < MIN_ROWS_FOR_EARLY_STOPPING:
            results = self._retrain_with_pooled_stop_epochs(jobs, results, fold_count)
        results_by_config = itertools.batched(results, fold_count, strict=True)
        return [
            FoldModels(config, [result.member for result in config_results], fold_indices, config_results[0])
            for config, fold_indices, config_results in zip(configs, fold_assignments, results_by_config, strict=True)
        ]

    def _retrain_with_pooled_stop_epochs(
        self, jobs: list[MemberJob], results: list[MemberResult], fold_count: int
    ) -> list[MemberResult]:
        """Retrain each member up to the epoch that minimizes the validation loss of its configuration's other folds.

        On a small fold, the member's own best epoch is mostly noise, and selecting it would bias the score.
        """
        retraining_jobs: dict[int, MemberJob] = {}
        for index, result in enumerate(results):
            first_index = index - index % fold_count
            # Epoch counts can differ between folds, so losses are interpolated by the fraction of training completed.
            epoch_fractions = _compute_epoch_fractions(len(result.history.loss))
            other_losses = [
                np.interp(
                    epoch_fractions, _compute_epoch_fractions(len(other.history.val_loss)), other.history.val_loss
                )
                for other in results[first_index : first_index + fold_count]
                if other is not result
            ]
            stop_epoch = int(np.sum(other_losses, axis=0).argmin()) + 1
            if stop_epoch != result.history.best_epoch:
                retraining_jobs[index] = replace(jobs[index], stop_epoch=stop_epoch)

        new_results = run_in_threads(list(retraining_jobs.values()), "Selecting epochs", self.progress)
        final_results = list(results)
        for index, new_result in zip(retraining_jobs, new_results, strict=True):
            # The report plots the history of the full-length run.
            final_results[index] = new_result._replace(history=results[index].history)
        return final_results

    def _blend_fold_models(self, dataset: Dataset, fold_models: list[FoldModels]) -> CrossValidationResult:
        center, scale = dataset.compute_target_scaling()
        class_count = dataset.class_count
        blend_weights = np.full(len(fold_models), 1 / len(fold_models))
        logit_offsets = np.zeros(class_count or 0)
        validation_indices = np.flatnonzero(fold_models[0].fold_indices != NO_FOLD)
        row_indices = sample_indices(validation_indices, _MAX_BLENDING_ELEMENTS // (class_count or 1))
        # A custom loss may bias the probabilities on purpose, which calibration would undo.
        has_custom_class_loss = class_count and callable(self.recipe.loss)
        if row_indices.size and not has_custom_class_loss:
            sample = dataset.take(row_indices)
            outputs = np.array([models.predict_out_of_fold(row_indices, sample.features) for models in fold_models])
            y = sample.encode_targets(center, scale)
            if sample.sample_weights is None:
                sample_weights = np.ones(len(sample))
            else:
                sample_weights = sample.sample_weights / sample.sample_weights.max()
            sample_weights = sample_weights / sample_weights.mean()
            if class_count:
                blend_weights, logit_offsets = fit_classification_blend(outputs, y, sample_weights)
            else:
                blend_weights = fit_regression_blend(outputs[..., 0], y, sample_weights)

        members = [
            member._replace(blend_weight=weight / len(models.members))
            for weight, models in zip(blend_weights.tolist(), fold_models, strict=True)
            for member in models.members
            if weight
        ]
        ensemble = Ensemble(
            members=members,
            target_center=center,
            target_scale=scale,
            min_prediction=float(dataset.y.min() / 2) if dataset.has_skewed_target else None,
            logit_offsets=logit_offsets.tolist() if class_count else None,
        )
        best_config = fold_models[blend_weights.argmax()].config
        return CrossValidationResult(dataset, fold_models, blend_weights, best_config, ensemble)


def _compute_epoch_fractions(epoch_count: int) -> Array:
    """Return the fraction of training that is complete after each epoch."""
    return np.arange(1, epoch_count + 1) / epoch_count
