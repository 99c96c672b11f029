"""Generate the kernel of an elementwise update rule.

The generated loop casts the hyperparameters, flushes subnormal state and skips disabled slots. To see its source, run
`print(inspect.getsource(optim.Adam.kernel))`.
"""

import collections
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minigrad.introspection import get_signature
from minigrad.kernels.scalar_math import ZERO, flush, flush_weights
from minigrad.runtime import jit
from minigrad.runtime.code_origin import is_minigrad_function

_KERNEL_TEMPLATE = """\
def {name}({parameters}):
    real = w.dtype.type  # a Python float would promote float32 arithmetic to float64
    float64_hyperparameters = Hyperparameters({float64_values})
    hyperparameters = Hyperparameters({cast_values})
    step_constants = constants({constants_arguments})
{constant_casts}
{loop}
    flush_weights(w, t)
"""
_LOOP_TEMPLATE = """\
for i in range(w.size):
    {results} = update(hyperparameters, {update_arguments})
    w[i] = w_next
{state_stores}"""


def build_optimizer_kernel(
    name: str,
    update: Callable[..., Any],
    constants: Callable[..., Any],
    slot_kinds: Mapping[str, str],
    hyperparameters: Mapping[str, Any],
    switches: Mapping[str, str],
) -> Callable[..., None]:
    """Return the kernel `name(w, grad, *slots, *hyperparameters, t)`.

    Args:
        name: The function name of the kernel.
        update: The rule's per-element function, `(self, w, grad, *array_slots, *step_constants)`.
        constants: The rule's per-step function, `(self, t, *scalar_slots)`, which returns the step constants.
        slot_kinds: For every slot, `"always"` for an array, `"optional"` for an array that may be None, or `"scalar"`
            for a single value that `constants` updates.
        hyperparameters: An example value of every hyperparameter. Booleans and integers are passed unchanged, and
            other numbers are cast to the dtype of `w`.
        switches: Flags that are not kernel parameters, with the source expressions that compute them.
    """
    array_slots = {slot: kind for slot, kind in slot_kinds.items() if kind != "scalar"}
    scalar_slots = [slot for slot, kind in slot_kinds.items() if kind == "scalar"]
    constant_parameters = list(get_signature(update).parameters.values())[3 + len(array_slots) :]
    constant_names = [f"{parameter.name}_" for parameter in constant_parameters]
    loop = _generate_loop(array_slots, constant_names)
    for parameter in constant_parameters:
        if parameter.annotation in (bool, "bool"):
            # Unswitch the loop explicitly. Otherwise LLVM may evaluate both branches for every element.
            loop = f"if {parameter.name}_:\n{_indent_lines(loop)}\nelse:\n{_indent_lines(loop)}"
    cast_values = [_generate_cast(key, example) for key, example in hyperparameters.items()]
    constant_casts = [f"{constant} = real(step_constants[{index}])" for index, constant in enumerate(constant_names)]
    source = _KERNEL_TEMPLATE.format(
        name=name,
        parameters=", ".join(["w", "grad", *slot_kinds, *hyperparameters, "t"]),
        float64_values=", ".join([*hyperparameters, *switches.values()]),
        cast_values=", ".join([*cast_values, *switches.values()]),
        constants_arguments=", ".join(["float64_hyperparameters", "t", *scalar_slots]),
        constant_casts=_indent_lines("\n".join(constant_casts)),
        loop=_indent_lines(loop),
    )
    source = "".join(line for line in source.splitlines(keepends=True) if line.strip())
    namespace: dict[str, Any] = {
        "Hyperparameters": collections.namedtuple(f"{name}_hyperparameters", [*hyperparameters, *switches]),
        "update": jit.register_jitable(update),
        "constants": jit.register_jitable(constants),
        "ZERO": ZERO,
        "flush": flush,
        "flush_weights": flush_weights,
    }
    # If either function is user-defined, pass that one, so that the kernel is not cached.
    formula = update if is_minigrad_function(constants) else constants
    kernel: Any = jit.define_kernel(source, namespace, formula)
    kernel.preserves_grad = True  # read by the compiler: a kernel passed to `from_kernel` may write to `grad`
    return kernel


def _generate_loop(array_slots: Mapping[str, str], constant_names: Sequence[str]) -> str:
    """Return the source of the loop over the elements. `array_slots` maps slot names to their kinds."""
    state_loads = []
    state_stores = []
    for slot, kind in array_slots.items():
        store = f"{slot}[i] = flush(real({slot}_next))"
        if kind == "optional":
            state_loads.append(f"ZERO if {slot} is None else {slot}[i]")
            state_stores.append(f"if {slot} is not None: {store}")
        else:
            state_loads.append(f"{slot}[i]")
            state_stores.append(store)
    return _LOOP_TEMPLATE.format(
        results=", ".join(f"{name}_next" for name in ["w", *array_slots]) if array_slots else "w_next,",
        update_arguments=", ".join(["w[i]", "grad[i]", *state_loads, *constant_names]),
        state_stores=_indent_lines("\n".join(state_stores)),
    )


def _generate_cast(name: str, example: Any) -> str:
    """Return the source expression that casts the hyperparameter `name` to the dtype of `w`."""
    if isinstance(example, tuple):
        members = " ".join(f"real({name}[{index}])," for index in range(len(example)))
        return f"({members})"
    return name if isinstance(example, int) else f"real({name})"


def _indent_lines(source: str) -> str:
    return textwrap.indent(source, "    ")
