"""The basic layers: linear, embedding, activations and dropout."""

import copy
import math
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array, check_float_dtype
from minigrad.autograd.elementwise import define_op
from minigrad.autograd.functions import as_integer_tensor, check_indices
from minigrad.autograd.hooks import step_hooks
from minigrad.autograd.ops import Take
from minigrad.autograd.tape import Fused, Gradients
from minigrad.autograd.tensor import Operand, Tensor, as_float_tensor, as_tensor
from minigrad.kernels.matmul import AffineKernels
from minigrad.kernels.random import fill_dropout_mask
from minigrad.nn import activation_ops
from minigrad.nn.module import Module, Parameter
from minigrad.runtime.launch import allocate_buffer, launch
from minigrad.seeding import Seed, get_generator
from minigrad.validation import FINITE, FLAG, FRACTION, NON_NEGATIVE, check_integer

RELU_GAIN = math.sqrt(2)


class Affine(AffineKernels, Fused):
    """x @ weight.T + bias, the op behind `Linear`."""

    def compose(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = x @ weight.T  # (rows, in_features) @ (in_features, out_features)
        return y if bias is None else y + bias

    def backward(self, grad: Tensor, *inputs: Tensor) -> Gradients:
        x, weight = inputs[:2]
        x_grad = grad @ weight if self.needs_grad[0] else None  # (rows, in_features)
        weight_grad = grad.T @ x if self.needs_grad[1] else None  # (out_features, in_features)
        if len(inputs) == 2:
            return x_grad, weight_grad
        bias_grad = grad.sum(0) if self.needs_grad[2] else None  # (out_features,)
        return x_grad, weight_grad, bias_grad


class Linear(Module):
    """A fully connected layer, which maps `(..., in_features)` to `(..., out_features)`.

    Weights are initialized uniformly, with variance gain²/in_features. The default gain of √2 compensates for the half
    of the signal that a ReLU removes (He initialization), which PyTorch's smaller default does not.

    Args:
        in_features: The size of the last axis of the input.
        out_features: The size of the last axis of the output.
        bias: Whether to add a learned bias.
        gain: The scale of the initial weights.
        seed: The seed of the initial weights. None uses `mg.manual_seed`.
        dtype: float32 or float64. Inputs are cast to it.

    Attributes:
        weight: A parameter of shape `(out_features, in_features)`.
        bias: A parameter of shape `(out_features,)`, or None.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gain: float = RELU_GAIN,
        seed: Seed = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.in_features = check_integer("in_features", in_features, 1)
        self.out_features = check_integer("out_features", out_features, 1)
        rng = get_generator(seed)
        dtype = check_float_dtype(dtype)
        bias_bound = 1 / math.sqrt(in_features)
        weight_bound = NON_NEGATIVE.check("gain", gain) * math.sqrt(3) * bias_bound
        self.weight = Parameter(rng.uniform(-weight_bound, weight_bound, (out_features, in_features)), dtype=dtype)
        self.bias = Parameter(rng.uniform(-bias_bound, bias_bound, out_features), dtype=dtype) if bias else None

    def forward(self, x: Operand) -> Tensor:
        weight = self.weight
        bias = self.bias
        weight_shape = weight.shape
        dtype = weight.dtype
        x = as_tensor(x, dtype)
        x_shape = x.shape
        if len(weight_shape) != 2 or x_shape[-1:] != weight_shape[1:]:
            raise ValueError(
                f"a Linear layer with a weight of shape {weight_shape} requires inputs of "
                f"shape (rows, {weight_shape[-1]}), got {x_shape}"
            )
        if len(x_shape) != 2:
            rows = x.reshape(math.prod(x_shape[:-1]), weight_shape[1])
            return Linear.forward(self, rows).reshape(*x_shape[:-1], weight_shape[0])
        if bias is None:
            return Affine().apply(x, weight)
        if bias.shape != weight_shape[:1]:
            raise ValueError(f"a weight of shape {weight_shape} does not match a bias of shape {bias.shape}")
        return Affine().apply(x, weight, as_tensor(bias, dtype))

    def settings(self) -> str:
        return f"{self.in_features}, {self.out_features}" + (", bias=False" if self.bias is None else "")


class Embedding(Module):
    """A lookup table, which maps integer indices of any shape to `(..., embedding_dim)`.

    Args:
        num_embeddings: The number of rows. An index outside [0, num_embeddings) raises `IndexError`.
        embedding_dim: The size of each row.
        seed: The seed of the initial weights, which are standard normal. None uses `mg.manual_seed`.
        dtype: float32 or float64.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, seed: Seed = None, dtype: DTypeLike = np.float32
    ) -> None:
        self.num_embeddings = check_integer("num_embeddings", num_embeddings, 1)
        self.embedding_dim = check_integer("embedding_dim", embedding_dim, 1)
        initial_weight = get_generator(seed).normal(size=(num_embeddings, embedding_dim))
        self.weight = Parameter(initial_weight, dtype=check_float_dtype(dtype))

    def forward(self, x: Operand) -> Tensor:
        indices = as_integer_tensor(x, "the input of Embedding")
        check_indices(indices, len(self.weight), IndexError, "each index of Embedding")  # −1 must not wrap around
        return Take().apply(self.weight, indices)

    def settings(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class Scale(Module):
    """Multiplies each feature of `(..., num_features)` by a learned weight, initialized to 1.

    Before a `Linear` it adds no capacity, but it speeds up feature selection: one weight can suppress an irrelevant
    input, which would otherwise require an entire weight column to shrink.

    Args:
        num_features: The size of the last axis of the input.
        dtype: float32 or float64. Inputs are cast to it.
    """

    def __init__(self, num_features: int, *, dtype: DTypeLike = np.float32) -> None:
        self.num_features = check_integer("num_features", num_features, 1)
        self.weight = Parameter(np.ones(num_features), dtype=check_float_dtype(dtype))

    def forward(self, x: Operand) -> Tensor:
        x = as_tensor(x, self.weight.dtype)
        if x.shape[-1:] != self.weight.shape:
            raise ValueError(f"Scale requires inputs of shape (rows, {len(self.weight)}), got {x.shape}")
        return x * self.weight

    def settings(self) -> str:
        return f"{self.num_features}"


class Flatten(Module):
    """Flattens all axes but the first, from `(rows, ...)` to `(rows, features)`."""

    def forward(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        if x.ndim < 2:
            raise ValueError(f"Flatten requires inputs of shape (rows, ...), got {x.shape}")
        return x.reshape(len(x), math.prod(x.shape[1:]))


# Activations


class _InplaceActivation(Module):
    def __init__(self, inplace: bool = False) -> None:
        """Accept PyTorch's `inplace`, which has no effect: the input is never modified."""
        FLAG.check("inplace", inplace)


class ReLU(_InplaceActivation):
    """Applies max(x, 0) to each element."""

    def forward(self, x: Operand) -> Tensor:
        return as_tensor(x).relu()


class Tanh(Module):
    """Applies tanh(x) to each element, giving values between −1 and 1."""

    def forward(self, x: Operand) -> Tensor:
        return as_tensor(x).tanh()


class Sigmoid(Module):
    """Applies σ(x) = 1/(1 + exp(−x)) to each element, giving values between 0 and 1."""

    def forward(self, x: Operand) -> Tensor:
        return as_tensor(x).sigmoid()


class LeakyReLU(_InplaceActivation):
    """Keeps each positive element, and multiplies the others by `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = FINITE.check("negative_slope", negative_slope)

    def forward(self, x: Operand) -> Tensor:
        return activation_ops.leaky_relu(as_tensor(x), self.negative_slope)

    def settings(self) -> str:
        return f"{self.negative_slope}"


class SiLU(_InplaceActivation):
    """Applies x·σ(x) to each element, where σ is the sigmoid."""

    def forward(self, x: Operand) -> Tensor:
        return activation_ops.silu(as_tensor(x))


class GELU(Module):
    """Applies x·Φ(x) to each element, where Φ is the standard normal distribution function.

    Args:
        approximate: `"none"` for the exact Φ, or `"tanh"` for its usual approximation.
    """

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
        self.approximate = approximate

    def forward(self, x: Operand) -> Tensor:
        activation = activation_ops.tanh_gelu if self.approximate == "tanh" else activation_ops.gelu
        return activation(as_tensor(x))


# Dropout

# A multiplication, defined as a separate op so that traces and diagnoses can identify it.
apply_dropout_mask = define_op("DropoutMask", lambda x, mask: x * mask, lambda x, mask, y: mask, 0)


class Dropout(Module):
    """In training mode, zeroes each element with probability `p`, and scales the others by 1/(1 − p).

    Eager and compiled runs sample the same masks. A `copy.deepcopy` samples different masks from the original, which
    are also determined by `seed`. A pickle continues the original's sequence.

    Args:
        p: The probability of zeroing an element.
        inplace: Accepted as in PyTorch. It has no effect.
        seed: The seed of the masks. None uses `mg.manual_seed`.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False, *, seed: Seed = None) -> None:
        FLAG.check("inplace", inplace)
        self.p = FRACTION.check("p", p)
        self.counter = np.zeros(1, np.uint64)
        self.reseed(seed)
        self._copy_seeds = np.random.SeedSequence(int(self.counter[0]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = copy.copy(self)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        (clone._copy_seeds,) = self._copy_seeds.spawn(1)
        clone.counter ^= clone._copy_seeds.generate_state(1, np.uint64)
        return clone

    def get_random_counters(self) -> list[Array]:
        return [self.counter]

    def forward(self, x: Operand) -> Tensor:
        x = as_float_tensor(x)
        if not self.training or self.p == 0:
            return x
        mask = allocate_buffer(x.shape, x.dtype)
        launch(fill_dropout_mask, (mask.ravel(), self.counter, FRACTION.check("p", self.p)), writes=2)
        y = apply_dropout_mask(x, Tensor.from_array(mask))
        for hook in step_hooks.get():
            hook.on_training_mode(self, y)
        return y

    def settings(self) -> str:
        return f"{self.p}"
