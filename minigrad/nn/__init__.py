"""Layers and losses."""

from typing import TYPE_CHECKING, NoReturn

from minigrad import torch_hints
from minigrad.nn.layers import GELU, Dropout, Embedding, Flatten, LeakyReLU, Linear, ReLU, Scale, Sigmoid, SiLU, Tanh
from minigrad.nn.losses import binary_cross_entropy_with_logits, cross_entropy, huber_loss, l1_loss, mse_loss
from minigrad.nn.mlp import MLP
from minigrad.nn.module import Module, Parameter, Sequential
from minigrad.nn.normalization import BatchNorm1d, LayerNorm

__all__ = [
    "GELU",
    "MLP",
    "BatchNorm1d",
    "Dropout",
    "Embedding",
    "Flatten",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "Module",
    "Parameter",
    "ReLU",
    "Scale",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "l1_loss",
    "mse_loss",
]


if not TYPE_CHECKING:  # a type checker must report unknown names

    def __getattr__(name: str) -> NoReturn:
        torch_hints.raise_attribute_error("module 'minigrad.nn'", name, torch_hints.LAYERS)
