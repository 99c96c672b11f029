"""Attributes of other packages that the compiler names in strings: in generated source, guards and `__dict__` keys.

An editor's rename does not follow these, so `tests/compiler/test_attribute_names.py` checks that each one exists. The
prefix of a constant identifies the type that has the attribute.
"""

TENSOR_ARRAY = "_array"
TENSOR_GRAD = "_grad"
TENSOR_IS_ALIASED = "_is_aliased"
TENSOR_OP = "op"
TENSOR_REQUIRES_GRAD = "requires_grad"

COUNTER_VALUE = "value"
GROUP_REVISION = "revision"
MODULE_TRAINING = "training"
OPTIMIZER_PARAM_GROUPS = "param_groups"
WRAPPER_OPTIMIZER = "optimizer"

# Set only on the kernel that is generated for a `Rule`, which does not write to its gradient argument.
KERNEL_PRESERVES_GRAD = "preserves_grad"
