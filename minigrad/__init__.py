"""A small reverse-mode autograd engine and MLP layers that feed numba optimizer kernels."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from minigrad import datasets, nn, optim, torch_hints
from minigrad.autograd.custom_ops import Binary, Op, Unary, apply
from minigrad.autograd.finite_differences import gradcheck
from minigrad.autograd.functions import (
    abs,
    broadcast,
    clip,
    concatenate,
    cos,
    exp,
    expand_dims,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    one_hot,
    ones,
    relu,
    sigmoid,
    sign,
    sin,
    softplus,
    split,
    sqrt,
    stack,
    take_along_axis,
    tanh,
    where,
    zeros,
)
from minigrad.autograd.grad_mode import enable_grad, no_grad, reference_mode
from minigrad.autograd.gradients import grad, hessian, hvp, jacobian, value_and_grad
from minigrad.autograd.kernel_ops import launch, launch_numpy, op_from_kernels
from minigrad.autograd.sampling import rand, randint, randn
from minigrad.autograd.tape import tape
from minigrad.autograd.tensor import Tensor, tensor
from minigrad.compiler.function import compile
from minigrad.optim.minimize import MinimizeResult, minimize
from minigrad.runtime.launch import CompileError
from minigrad.seeding import manual_seed
from minigrad.train.fit import fit
from minigrad.train.history import DivergenceError, History
from minigrad.train.serialization import load, save

__all__ = [
    "Binary",
    "CompileError",
    "DivergenceError",
    "History",
    "MinimizeResult",
    "Op",
    "Tensor",
    "Unary",
    "abs",
    "apply",
    "broadcast",
    "clip",
    "compile",
    "concatenate",
    "cos",
    "datasets",
    "enable_grad",
    "exp",
    "expand_dims",
    "expm1",
    "fit",
    "grad",
    "gradcheck",
    "hessian",
    "hvp",
    "jacobian",
    "launch",
    "launch_numpy",
    "load",
    "log",
    "log1p",
    "manual_seed",
    "maximum",
    "minimize",
    "minimum",
    "nn",
    "no_grad",
    "one_hot",
    "ones",
    "op_from_kernels",
    "optim",
    "rand",
    "randint",
    "randn",
    "reference_mode",
    "relu",
    "save",
    "sigmoid",
    "sign",
    "sin",
    "softplus",
    "split",
    "sqrt",
    "stack",
    "take_along_axis",
    "tanh",
    "tape",
    "tensor",
    "value_and_grad",
    "where",
    "zeros",
]


if TYPE_CHECKING:
    from minigrad import estimators as estimators
    from minigrad import explain as explain
    from minigrad import tabular as tabular
    from minigrad import testing as testing
else:

    def __getattr__(name: str) -> ModuleType:
        """Import a subpackage on first use, because Matplotlib, pandas and scikit-learn are slow to load."""
        if name not in ("explain", "tabular", "estimators", "testing"):
            torch_hints.raise_attribute_error("module 'minigrad'", name, torch_hints.FUNCTIONS)
        return importlib.import_module(f"minigrad.{name}")
