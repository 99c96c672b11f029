"""Inference with a weighted ensemble of small MLPs."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd.grad_mode import no_grad
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.function import CompiledFunction
from minigrad.tabular.preprocessing.columns import Features
from minigrad.tabular.preprocessing.encoder import Encode, Encoder

# The upper limit of a log-link output. No table has enough rows to contain a value of e¹⁰ standard deviations.
MAX_LOG_OUTPUT = 10.0
# The limit on rows × widest layer per inference batch, chosen so that the activations stay in the CPU cache.
_MAX_BATCH_ELEMENTS = 2**16


class Member(NamedTuple):
    """One network of an ensemble.

    Attributes:
        encoder: The input encoder. Members with the same configuration use the same object.
        network: The trained MLP.
        layer_sizes: The widths of the input, hidden and output layers.
        activation: The name of the activation function.
        has_log_link: Whether the network outputs the logarithm of the prediction.
        blend_weight: The member's weight in the ensemble's weighted sum.
    """

    encoder: Encoder
    network: nn.MLP
    layer_sizes: list[int]
    activation: str
    has_log_link: bool = False
    blend_weight: float = 1.0

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return each row's logits or, for regression, its standardized prediction, in float64."""
        outputs = self.network(inputs).astype(np.float64)
        return outputs.clip(max=MAX_LOG_OUTPUT).exp() if self.has_log_link else outputs


@dataclass
class Ensemble:
    """A weighted sum of networks.

    Attributes:
        members: The networks and their weights.
        target_center: The offset that converts a standardized regression output to the target's units.
        target_scale: The factor of that conversion.
        min_prediction: The lower bound of the predictions, for a non-negative skewed target.
        logit_offsets: The bias of each class, added to the weighted sum of logits. If it is None, a classifier
            averages probabilities instead of logits.
    """

    members: list[Member]
    target_center: float = 0.0
    target_scale: float = 1.0
    min_prediction: float | None = None
    logit_offsets: list[float] | None = None

    @property
    def output_count(self) -> int:
        """The number of classes, or 1 for regression."""
        return self.members[0].layer_sizes[-1]

    @property
    def is_classifier(self) -> bool:
        """Whether the outputs are class probabilities."""
        return self.output_count > 1

    @property
    def encoders(self) -> list[Encoder]:
        """The distinct encoder objects of the members."""
        return list({id(member.encoder): member.encoder for member in self.members}.values())

    def __call__(self, numeric: Tensor, category_codes: Tensor) -> Tensor:
        """Return the probabilities or predictions for one batch of features."""
        inputs = {id(encoder): Encode(encoder).apply(numeric, category_codes) for encoder in self.encoders}

        def compute_term(member: Member) -> Tensor:
            outputs = member(inputs[id(member.encoder)])
            if self.is_classifier and self.logit_offsets is None:
                outputs = outputs.softmax()
            return member.blend_weight * outputs

        first_term, *other_terms = map(compute_term, self.members)
        return self.postprocess_outputs(sum(other_terms, first_term))

    def postprocess_outputs(self, weighted_sum: Tensor) -> Tensor:
        """Convert the weighted sum of the members' outputs to probabilities, or to predictions in target units."""
        if self.is_classifier:
            if self.logit_offsets is None:
                return weighted_sum
            return (weighted_sum + np.array(self.logit_offsets)).softmax()
        predictions = weighted_sum[:, 0] * self.target_scale + self.target_center
        return predictions if self.min_prediction is None else predictions.clip(self.min_prediction)

    @no_grad()
    def predict(self, features: Features) -> Array:
        """Return probabilities with shape (rows, classes), or regression predictions with shape (rows,)."""
        row_count = len(features.numeric)
        max_width = max(max(member.layer_sizes) for member in self.members)
        # A batch of one row would use a different kernel, and so round differently from the same row in a larger batch.
        batch_size = 2 if row_count <= 8 else max(2, min(128, _MAX_BATCH_ELEMENTS // max_width))
        batch_count = max(1, math.ceil(row_count / batch_size))
        batches = (np.resize(array, (batch_count, batch_size, array.shape[1])) for array in features.to_kernel_layout())
        outputs = self._compiled_forward.scan(*batches).data
        return outputs.reshape(batch_count * batch_size, *outputs.shape[2:])[:row_count]

    @cached_property
    def _compiled_forward(self) -> CompiledFunction[..., Tensor]:
        """The compiled `__call__`, which runs all members in one native call and releases the GIL."""
        return CompiledFunction(self.__call__, guard_roots=None)

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without the cached `_compiled_forward`, which is rebuilt after unpickling."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def build_network(state_dict: dict[str, Array], layer_sizes: Sequence[int], activation: str) -> nn.MLP:
    """Return an MLP in evaluation mode with the weights of `state_dict`."""
    network = nn.MLP(layer_sizes, activation, seed=0).eval()
    network.load_state_dict(state_dict)
    return network
