"""The built-in wrappers: sharpness-aware minimization and weight averaging."""

from typing import Any

from minigrad.arrays import Array
from minigrad.autograd.functions import stack
from minigrad.autograd.kernel_ops import launch
from minigrad.autograd.tensor import Tensor, as_tensor
from minigrad.kernels.scalar_math import flush
from minigrad.optim.optimizer import Closure
from minigrad.optim.rule import BelowOne, Slot
from minigrad.optim.state import Slots
from minigrad.optim.wrapper import Wrapper
from minigrad.runtime import jit


class SAM(Wrapper):
    """Foret, Kleiner, Mobahi and Neyshabur, "Sharpness-Aware Minimization", 2021.

        ε = ρ·∇f(w)/‖∇f(w)‖,  with the norm over all parameters
        g = ∇f(w + ε),  which the wrapped optimizer then applies at w

    An optimizer may converge to a sharp minimum, where the loss is sensitive to new data. w + ε approximately maximizes
    the loss within distance ρ, so SAM seeks weights whose entire neighborhood has a low loss. It evaluates two
    gradients per step, and therefore needs `step(closure)`. It follows optax.

    Args:
        optimizer: The optimizer instance to wrap.
        rho: The radius ρ of the neighborhood.
    """

    rho: float = 0.05

    def probe(self, closure: Closure) -> Any:
        """Leave the gradient at w + ε in `.grad`, and return the loss at w."""
        loss = closure()
        perturbations = {
            w: (-self.rho if group["maximize"] else self.rho, as_tensor(w.grad, w.dtype))
            for group in self.param_groups
            for w in group["params"]
            if w.grad is not None
        }
        if not perturbations:
            return loss
        norm = stack([g.norm() for _, g in perturbations.values()]).norm() + 1e-12
        original_weights = {w: w.detach() for w in perturbations}
        try:
            for w, (rho, g) in perturbations.items():
                w += rho / norm * g
            closure()
        finally:  # subtracting ε would not restore the weights bit for bit
            for w, weights in original_weights.items():
                w.data[...] = weights.data
        return loss


class Averaged(Wrapper):
    """Weight averaging: Polyak and Juditsky, "Acceleration of stochastic approximation by averaging", 1992.

        average ← decay·average + (1 − decay)·w,  after each step, and average = w after the first

    At a constant learning rate, gradient noise makes the weights fluctuate around the minimum. Their exponential moving
    average is closer to it, and `eval()` copies that into the parameters. It follows PyTorch's `AveragedModel`.

    Args:
        optimizer: The optimizer instance to wrap.
        decay: The decay rate, in [0, 1). The average spans about 1/(1 − decay) steps.
        bias_correction: Whether to divide 1 − decay by 1 − decayᵗ, as Adam does. Without it, the first step's weights
            dominate the average of a run that is not much longer than that span.
    """

    decay: BelowOne = 0.99
    bias_correction: bool = False

    slots = (Slot("average"),)

    def update(self, w: Tensor, g: Tensor, state: Slots, t: int) -> Tensor:
        """Update the average, and return w unchanged."""
        decay = (t > 1) * self.decay  # a compiled step cannot branch on t
        if self.bias_correction:
            decay = 1 - (1 - self.decay) / (1 - self.decay**t)
        launch(_update_average, state.average, w, decay, flat=True)
        return w

    def evaluation_weights(self, w: Tensor, state: Slots) -> Tensor:
        """Return the average."""
        return state.average


@jit.kernel
def _update_average(average: Array, w: Array, decay: float) -> None:
    average_coefficient = w.dtype.type(decay)
    w_coefficient = w.dtype.type(1 - decay)
    for i in range(w.size):
        average[i] = flush(average_coefficient * average[i] + w_coefficient * w[i])
