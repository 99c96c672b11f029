"""The types that user code sees. `make lint` checks this file with mypy, and reports an unused `type: ignore`."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import minigrad as mg
from minigrad import nn


class Encoder(nn.Module):
    def forward(self, x: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        return x, x


def train_step(x: mg.Tensor) -> mg.Tensor:
    return x.sum()


x = mg.randn(2, 3)
assert_type(x.softmax(), mg.Tensor)
assert_type(mg.exp(x) + 1, mg.Tensor)
assert_type(x.grad, NDArray[Any] | None)
assert_type(nn.MLP([3, 2])(x), mg.Tensor)
assert_type(nn.MLP([3, 2]).predict(np.ones((1, 3))), NDArray[Any])
assert_type(Encoder()(x), tuple[mg.Tensor, mg.Tensor])
assert_type(mg.compile(train_step)(x), mg.Tensor)
x.sum(dim=0)  # type: ignore[call-arg]
mg.compile(train_step)()  # type: ignore[call-arg]
