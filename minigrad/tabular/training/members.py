"""Training of one ensemble member, with early stopping on its held-out fold."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from minigrad import nn, optim
from minigrad.arrays import Array
from minigrad.tabular.ensemble import Member, build_network
from minigrad.tabular.preprocessing.dataset import Dataset, sample_indices
from minigrad.tabular.preprocessing.encoder import Encoder
from minigrad.tabular.training.config import MemberConfig, Recipe, compute_training_length
from minigrad.tabular.training.losses import select_loss
from minigrad.tabular.training.optimizers import build_optimizer, get_clip_norm
from minigrad.train.data import ArrayDataset
from minigrad.train.fit import fit
from minigrad.train.history import DivergenceError, History
from minigrad.train.objective import Objective

# The limit on validation rows × outputs for selecting the best epoch.
_MAX_VALIDATION_ELEMENTS = 5 * 10**6


class MemberFit(NamedTuple):
    """A trained member with the training state that the HTML report inspects."""

    member: Member
    objective: Objective
    optimizer: optim.Optimizer
    history: History


class MemberResult(NamedTuple):
    """A trained member, its history, and a job that reproduces its weights by stopping at the selected epoch."""

    member: Member
    history: History
    job: MemberJob


@dataclass(frozen=True, eq=False)
class MemberJob:
    """The inputs that determine the training of one member.

    Attributes:
        dataset: All rows, including the held-out fold.
        is_held_out: A mask of the rows in the held-out fold.
        encoder: The fitted input encoder.
        config: The hyperparameters, with the overrides of `recipe` applied.
        recipe: The user's overrides.
        seed: The seed of the initial weights and the batch order.
        stop_epoch: The epoch at which to stop, regardless of the validation loss. None selects the best epoch.
    """

    dataset: Dataset
    is_held_out: Array
    encoder: Encoder
    config: MemberConfig
    recipe: Recipe
    seed: int
    stop_epoch: int | None = None

    def __call__(self) -> MemberResult:
        """Train the member, and discard the optimizer and the encoded data."""
        try:
            member, _, _, history = self.fit_member(monitor=False)
        except DivergenceError as error:
            # The message of `fit` suggests data scaling and options that `tabular.train` does not expose.
            raise DivergenceError(f"{error.symptom}. Lower the learning rate.", error.history, error.symptom) from None
        stop_epoch = self.stop_epoch or history.best_epoch or len(history.loss)
        return MemberResult(member, history, replace(self, stop_epoch=stop_epoch))

    def fit_member(self, monitor: bool) -> MemberFit:
        """Train the member, and return it with its training state. `monitor` is passed to `fit`."""
        dataset = self.dataset
        encoder = self.encoder
        config = self.config if self.recipe.lr else self.config.scale_lr_for_width(encoder.width)
        y = dataset.encode_targets(*dataset.compute_target_scaling())
        layer_sizes = config.compute_layer_sizes(encoder.width, dataset.class_count or 1)
        network = nn.Sequential(
            nn.Scale(encoder.width), *nn.MLP(layer_sizes, config.activation, config.dropout, seed=self.seed)
        )
        if not dataset.class_count:
            # Initialize the output bias so that the first predictions are near the target's mean.
            network.parameters()[-1].data[:] = np.log(y.mean()) if config.has_log_link else y.mean()

        def encode_rows(indices: Array) -> ArrayDataset:
            sample_weights = None if dataset.sample_weights is None else dataset.sample_weights[indices]
            return ArrayDataset(encoder(dataset.features.take(indices)), y[indices], sample_weights)

        training_indices = np.random.default_rng(self.seed).permutation(np.flatnonzero(~self.is_held_out))
        max_validation_rows = _MAX_VALIDATION_ELEMENTS // layer_sizes[-1]
        validation_indices = sample_indices(np.flatnonzero(self.is_held_out), max_validation_rows)
        training_length = compute_training_length(self.recipe, config, len(training_indices))
        loss = select_loss(self.recipe.loss, config, bool(dataset.class_count))
        training_data = encode_rows(np.resize(training_indices, training_length.rows_per_epoch))
        validation_data = encode_rows(validation_indices) if validation_indices.size else None
        optimizer_class = optim.find_rule(config.optimizer)
        optimizer = build_optimizer(
            network, optimizer_class, config.lr, config.weight_decay, training_length.step_count
        )
        # A patience of all epochs never stops early, but makes `fit` restore the weights of the best epoch.
        restore_best_epoch = validation_data is not None and self.stop_epoch is None
        history = fit(
            network,
            training_data.X,
            training_data.y,
            loss=loss,
            optimizer=optimizer,
            epochs=self.stop_epoch or training_length.epochs,
            batch_size=training_length.batch_size,
            seed=self.seed,
            sample_weight=training_data.weights,
            validation=validation_data,
            patience=training_length.epochs if restore_best_epoch else None,
            clip_norm=get_clip_norm(optimizer),
            progress=False,
            monitor=monitor,
        )
        inference_network = _build_inference_network(network, layer_sizes, config.activation)
        member = Member(encoder, inference_network, layer_sizes, config.activation, config.has_log_link)
        return MemberFit(member, Objective(network, loss, training_data, validation_data), optimizer, history)


def _build_inference_network(network: nn.Sequential, layer_sizes: list[int], activation: str) -> nn.MLP:
    """Return an equivalent `nn.MLP` without dropout, with the input scales multiplied into the first weight matrix."""
    scale_layer, *layers = (layer for layer in network if not isinstance(layer, nn.Dropout))
    state_dict = nn.Sequential(*layers).state_dict()
    state_dict["0.weight"] *= scale_layer.state_dict()["weight"]
    return build_network(state_dict, layer_sizes, activation)
