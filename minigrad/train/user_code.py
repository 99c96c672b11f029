"""Detection of user-defined code in a model, a loss or an optimizer.

Built-in code has no side effects other than tensor ops, so it is safe to compile and needs no guards.
"""

from minigrad import nn, optim
from minigrad.autograd.tensor import Tensor
from minigrad.optim import Optimizer, ShapedRule
from minigrad.runtime.code_origin import is_minigrad_function
from minigrad.train.objective import Objective, get_loss_name, unwrap_loss

_BUILTIN_TYPES = {Tensor, *(member for member in vars(nn).values() if isinstance(member, type))}


def find_user_code(objective: Objective) -> str | None:
    """Describe the first user-defined part of the model or the loss, or return None if all are built in."""
    modules = objective.model.modules()
    for module in modules:
        if not is_minigrad_function(module.forward):
            return f"{type(module).__name__} has a user-defined forward method"
    tensors = [value for module in modules for value in vars(module).values() if isinstance(value, Tensor)]
    for component in (*modules, *tensors):
        if type(component) not in _BUILTIN_TYPES:
            return f"{type(component).__name__} is a user-defined class"
    if not is_minigrad_function(unwrap_loss(objective.loss)):
        return f"the loss {get_loss_name(objective.loss)} is user-defined"
    return None


def find_user_step(optimizer: Optimizer) -> str | None:
    """Describe the first user-defined `step` of `optimizer` or an optimizer that it wraps, or return None."""
    for chain_member in (optimizer, *optimizer.unwrap_chain()):
        if not is_minigrad_function(chain_member.step):
            return f"{type(chain_member).__name__} has a user-defined step method"
    return None


def has_user_methods(optimizer: Optimizer) -> bool:
    """Return whether `optimizer.step()` runs any user-defined Python code."""
    if find_user_step(optimizer) is not None:
        return True
    for chain_member in optimizer.unwrap_chain():
        if not is_minigrad_function(chain_member.probe):
            return True
        if isinstance(chain_member, ShapedRule) and type(chain_member) not in vars(optim).values():
            return True
    return False
