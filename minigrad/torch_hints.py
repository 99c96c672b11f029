"""Error messages that give the minigrad equivalent of a PyTorch name or keyword."""

import functools
from collections.abc import Iterable, Mapping
from typing import NoReturn

KEYWORDS = {
    "dim": "axis=",
    "keepdim": "keepdims=",
    "unbiased": "ddof=1",
    "correction": "ddof=",
    "p": "x.norm(axis=axis) for the Euclidean norm, and x.abs().sum() for p=1",
    "start_dim": "x.reshape(len(x), -1) or nn.Flatten()",
    "gradient": "grad=",
    "grad_outputs": "grad=",
    "retain_graph": "nothing, as the tape is always kept",
    "create_graph": "mg.grad(y, x), whose result can always be differentiated",
    "allow_unused": "nothing, as an unused input gets zeros",
}
_METHODS_AND_FUNCTIONS = {
    "unsqueeze": "mg.expand_dims(x, axis) or x[:, None]",
    "gather": "mg.take_along_axis(x, indices, axis)",
    "index_select": "x[indices]",
    "clamp": "x.clip(min, max)",
    "permute": "x.transpose(order)",
    "chunk": "mg.split(x, sections, axis)",
    "pow": "x ** y",
    "square": "x ** 2",
    "matmul": "a @ b",
    "mm": "a @ b",
    "bmm": "a @ b",
    "dot": "a @ b",
    "numel": "x.size",
    "clone": "x.detach() for a copy, or x * 1 to stay on the tape",
    "amax": "x.max(axis)",
    "amin": "x.min(axis)",
    "tril": "x * np.tri(n)",
}
METHODS = _METHODS_AND_FUNCTIONS | {
    "view": "x.reshape(shape)",
    "masked_fill": "mg.where(mask, value, x)",
    "split": "mg.split(x, sections, axis)",
    "expand": "mg.broadcast(x, other), or let an operator broadcast",
    "t": "x.T",
    "dim": "x.ndim",
    "to": "x.astype(dtype)",
    "float": "x.astype(np.float32)",
    "double": "x.astype(np.float64)",
    "long": "x.astype(np.int64)",
    "tolist": "x.data.tolist()",
    "contiguous": "x alone",
    "cpu": "x alone",
    "requires_grad_": "x.requires_grad = True",
    "copy_": "x.data = value",
    "zero_": "x.data = 0",
    "add_": "x.data += y",
    "mul_": "x.data *= y",
}
FUNCTIONS = _METHODS_AND_FUNCTIONS | {
    "cat": "mg.concatenate(tensors, axis)",
    "from_numpy": "mg.tensor(array)",
    "as_tensor": "mg.tensor(array)",
    "arange": "np.arange(n)",
    "linspace": "np.linspace(a, b, n)",
    "eye": "np.eye(n)",
    "zeros_like": "mg.zeros(x.shape, dtype=x.dtype)",
    "ones_like": "mg.ones(x.shape, dtype=x.dtype)",
    "randn_like": "mg.randn(x.shape, dtype=x.dtype)",
    "rand_like": "mg.rand(x.shape, dtype=x.dtype)",
    "jit": "mg.compile",
    **{name: f"np.{name}" for name in ("float32", "float64", "int64")},
    **{name: f"x.{name}(axis)" for name in ("sum", "mean", "max", "min", "argmax", "softmax", "log_softmax")},
}
LAYERS = {
    "CrossEntropyLoss": "the function nn.cross_entropy(logits, labels)",
    "NLLLoss": "the function nn.cross_entropy(logits, labels)",
    "MSELoss": "the function nn.mse_loss(prediction, target)",
    "L1Loss": "the function nn.l1_loss(prediction, target)",
    "HuberLoss": "the function nn.huber_loss(prediction, target)",
    "SmoothL1Loss": "the function nn.huber_loss(prediction, target)",
    "BCEWithLogitsLoss": "the function nn.binary_cross_entropy_with_logits(logits, target)",
    "BCELoss": "the function nn.binary_cross_entropy_with_logits(logits, target)",
    "Softmax": "x.softmax(axis)",
    "LogSoftmax": "x.log_softmax(axis)",
    "Softplus": "x.softplus()",
    "ModuleList": "a Python list",
    "ModuleDict": "a Python dict",
    "ParameterList": "a Python list",
    "functional": "a tensor's own methods, such as x.relu(), and the losses in nn",
    "utils": "optim.clip_grad_norm(params, max_norm) for clipping",
}
# For these methods, PyTorch's first positional argument has no counterpart here.
POSITIONAL_KEYWORDS = {"flatten": "start_dim", "norm": "p"}


def raise_attribute_error(owner: str, name: str, hints: Mapping[str, str]) -> NoReturn:
    """Raise an `AttributeError` for `name` on `owner`, with the minigrad equivalent if `hints` has one."""
    hint = f". That is PyTorch's spelling: write {hints[name]}" if name in hints else ""
    raise AttributeError(f"{owner} has no attribute {name!r}{hint}")


def raise_keyword_error(function_name: str, keywords: Iterable[str]) -> NoReturn:
    """Raise a `TypeError` that gives the minigrad equivalent of each PyTorch keyword in `keywords`."""
    hints = "; ".join(f"for {name}=, write {KEYWORDS[name]}" for name in keywords if name in KEYWORDS)
    raise TypeError(f"{function_name}() does not take PyTorch's keywords: {hints}")


def add_method_hints[TensorClass: type](tensor_class: TensorClass) -> TensorClass:
    """Add a property that raises a hint for each name in `METHODS`. A `__getattr__` would slow every attribute."""

    def raise_method_hint(name: str, _: object) -> NoReturn:
        raise_attribute_error("Tensor", name, METHODS)

    for name in METHODS:
        setattr(tensor_class, name, property(functools.partial(raise_method_hint, name)))
    return tensor_class
