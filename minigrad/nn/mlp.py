"""The multilayer perceptron."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from minigrad.nn.layers import GELU, RELU_GAIN, Dropout, LeakyReLU, Linear, ReLU, Sigmoid, SiLU, Tanh
from minigrad.nn.module import Module, Sequential
from minigrad.nn.normalization import BatchNorm1d, LayerNorm
from minigrad.seeding import Seed, get_generator
from minigrad.validation import BELOW_ONE, check_integer, get_choice

# Each activation, with the initialization gain that preserves the signal's variance from layer to layer.
ACTIVATIONS: dict[str, tuple[Callable[[], Module], float]] = {
    "relu": (ReLU, RELU_GAIN),
    "leaky_relu": (LeakyReLU, RELU_GAIN),
    "gelu": (GELU, RELU_GAIN),
    "silu": (SiLU, RELU_GAIN),
    "tanh": (Tanh, 1.0),
    "sigmoid": (Sigmoid, 4.0),  # its derivative at 0 is a quarter of that of tanh
}
NORMS: dict[str, Callable[..., Module]] = {"batch": BatchNorm1d, "layer": LayerNorm}


class MLP(Sequential):
    """A multilayer perceptron: Linear, normalization, activation and dropout per hidden layer, then a final Linear.

    A normalization or dropout that is off has no index in the `Sequential`.

    Args:
        sizes: The widths of the input, the hidden layers and the output.
        activation: `"relu"`, `"leaky_relu"`, `"gelu"`, `"silu"`, `"tanh"` or `"sigmoid"`. It also selects the gain of
            the initial weights.
        dropout: The dropout probability, in [0, 1).
        norm: `"batch"`, `"layer"` or None.
        seed: The seed of the initial weights and the dropout masks. None uses `mg.manual_seed`.
        dtype: float32 or float64.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str = "relu",
        dropout: float = 0.0,
        norm: str | None = None,
        seed: Seed = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if np.ndim(sizes) != 1 or len(sizes) < 2:
            raise ValueError(f"sizes must list at least an input and an output width, got {sizes!r}")
        sizes = [check_integer("each of sizes", size, 1) for size in sizes]
        activation_class, gain = get_choice("activation", activation, ACTIVATIONS)
        norm_class = None if norm is None else get_choice("norm", norm, NORMS)
        BELOW_ONE.check("dropout", dropout)
        # Separate generators, so that enabling dropout does not change the initial weights.
        weight_rng, mask_rng = get_generator(seed).spawn(2)

        layers: list[Module] = []
        for in_features, out_features in itertools.pairwise(sizes[:-1]):
            layers.append(Linear(in_features, out_features, gain=gain, seed=weight_rng, dtype=dtype))
            if norm_class is not None:
                layers.append(norm_class(out_features, dtype=dtype))
            layers.append(activation_class())
            if dropout > 0:
                layers.append(Dropout(dropout, seed=mask_rng))
        layers.append(Linear(sizes[-2], sizes[-1], gain=1.0, seed=weight_rng, dtype=dtype))
        super().__init__(*layers)
