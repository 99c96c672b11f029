"""Stochastic gradient descent, and its momentum variants in their textbook forms."""

from collections.abc import Mapping
from typing import Any

from minigrad.arrays import Array
from minigrad.optim.rule import BelowOne, Fraction, LearningRate, Real, Reals, Rule, Slot
from minigrad.optim.traits import Traits, compute_momentum_limit


class SGD(Rule):
    """Stochastic gradient descent: Robbins and Monro, "A Stochastic Approximation Method", 1951.

        η = lr·g
        w ← w − η

    Batch gradient descent reads every row for each step. The gradient of a sample is unbiased, and far cheaper.

    With `momentum` μ, the step follows a running sum of gradients, in PyTorch's form:

        m ← μ·m + (1 − dampening)·g, except that m = g at t = 1
        η = lr·m, or lr·(g + μ·m) with `nesterov`

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        momentum: The decay μ of m, or 0 for no momentum.
        dampening: The fraction of g that is withheld from m, in [0, 1].
        weight_decay: The L2 coefficient: weight_decay·w is added to g first.
        nesterov: Whether to use Nesterov momentum, which requires `momentum` > 0 and `dampening` = 0.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1e-3
    momentum: float = 0
    dampening: Fraction = 0
    weight_decay: float = 0
    nesterov: bool = False

    slots = (Slot("m", when="momentum"),)
    traits = Traits(tabular_lr=0.4, playground_lr=0.1, needs_clipping=True)

    def constants(self, t: int) -> Reals:
        """Return the coefficient of g in m."""
        return (1.0 if t == 1 else 1 - self.dampening,)

    def update(self, w: Real, grad: Real, m: Real, gradient_scale: Real) -> Reals:
        """Return the new w and m."""
        g = grad + self.weight_decay * w
        rate = self.lr
        if self.momentum:
            m = self.momentum * m + gradient_scale * g
            eta = rate * (g + self.momentum * m if self.nesterov else m)
        else:
            eta = rate * g
        return w - eta, m

    def check_together(self, group: Mapping[str, Any]) -> None:
        """Raise a ValueError if `nesterov` is set without momentum or with dampening."""
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError(
                "nesterov requires momentum > 0 and dampening = 0, "
                f"got momentum={group['momentum']} and dampening={group['dampening']}"
            )

    def compute_stability_limit(self, group: Mapping[str, Any]) -> float | None:
        """Return the limit on lr·L, which is 2 without momentum."""
        if not group["momentum"]:
            return 2.0
        return compute_momentum_limit(group["momentum"], 1 - group["dampening"], group["nesterov"])


class Momentum(Rule):
    """Heavy-ball momentum: Polyak, "Some methods of speeding up the convergence of iteration methods", 1964.

        v ← γ·v − lr·g
        w ← w + v

    On an ill-conditioned loss, SGD oscillates in directions of high curvature and is slow in the others. In the
    velocity v, gradients of alternating sign cancel and consistent ones accumulate. This equals `SGD(momentum=γ)` at a
    constant learning rate, but not under a schedule.

    `average` uses an exponential moving average of the gradients instead, as Adam does. Unlike `SGD(dampening=γ)`, it
    also scales the first gradient:

        m ← γ·m + (1 − γ)·g
        η = lr·m

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        gamma: The momentum coefficient γ, in [0, 1).
        average: Whether to use the moving average m instead of the velocity v.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate
    gamma: BelowOne = 0.9
    average: bool = False

    slots = (Slot("v", unless="average"), Slot("m", when="average"))
    traits = Traits(tabular_lr=0.08, playground_lr=0.03, needs_clipping=True)

    def constants(self, t: int) -> Reals:
        """Return 1 − γ."""
        return (1 - self.gamma,)

    def update(self, w: Real, g: Real, v: Real, m: Real, one_minus_gamma: Real) -> Reals:
        """Return the new w, v and m."""
        rate = self.lr
        if self.average:
            m = self.gamma * m + one_minus_gamma * g
            eta = rate * m
        else:
            v = self.gamma * v - rate * g
            eta = -v
        return w - eta, v, m

    def compute_stability_limit(self, group: Mapping[str, Any]) -> float | None:
        """Return the limit on lr·L, which is 2 + 2γ without `average`."""
        gradient_scale = 1 - group["gamma"] if group["average"] else 1
        return compute_momentum_limit(group["gamma"], gradient_scale, nesterov=False)


class NAG(Rule):
    """Nesterov's accelerated gradient (1983), as formulated by Sutskever, Martens, Dahl and Hinton, 2013.

        v ← γ·v − lr·∇f(θ + γ·v)
        θ ← θ + v

    Momentum overshoots, because it evaluates the gradient at θ and not at the point that the velocity leads to. NAG
    evaluates it at the look-ahead point w = θ + γ·v. The parameters, and therefore saved models, hold w, so an ordinary
    backward pass gives the required gradient:

        v ← γ·v − lr·g
        η = lr·g − γ·v

    `iterates()` returns θ.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        gamma: The momentum coefficient γ, in [0, 1).
        average: Whether to replace lr with lr·(1 − γ).
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate
    gamma: BelowOne = 0.9
    average: bool = False

    slots = (Slot("v"),)
    traits = Traits(tabular_lr=0.08, playground_lr=0.03, needs_clipping=True)

    def constants(self, t: int) -> Reals:
        """Return the factor on lr."""
        return (1 - self.gamma if self.average else 1.0,)

    def update(self, w: Real, g: Real, v: Real, lr_scale: Real) -> Reals:
        """Return the new w and v."""
        rate = self.lr * lr_scale
        v = self.gamma * v - rate * g
        eta = rate * g - self.gamma * v
        return w - eta, v

    def iterates(self) -> list[Array]:
        """Return θ = w − γ·v for each parameter."""
        thetas = super().iterates()
        offsets = (
            group["gamma"] * group.get_named_state(parameter)["v"]
            for group in self.param_groups
            for parameter in group["params"]
        )
        for theta, offset in zip(thetas, offsets, strict=True):
            theta -= offset
        return thetas

    def compute_stability_limit(self, group: Mapping[str, Any]) -> float | None:
        """Return the limit on lr·L, which is (2 + 2γ)/(1 + 2γ) without `average`."""
        gradient_scale = 1 - group["gamma"] if group["average"] else 1
        return compute_momentum_limit(group["gamma"], gradient_scale, nesterov=True)
