"""Every attribute that the compiler names in a string exists."""

import pytest

from minigrad import nn, optim
from minigrad.compiler import attribute_names

CONSTANT_NAMES = [name for name in vars(attribute_names) if name.isupper()]


@pytest.fixture(scope="module")
def instances_by_prefix():
    layer = nn.Linear(1, 1)
    optimizer = optim.Adam(layer.parameters())
    group = optimizer.param_groups[0]
    return {
        "TENSOR": layer.weight,
        "COUNTER": group.steps,
        "GROUP": group,
        "MODULE": layer,
        "OPTIMIZER": optimizer,
        "WRAPPER": optim.SAM(optimizer),
        "KERNEL": optim.Adam.kernel,
    }


@pytest.mark.parametrize("constant_name", CONSTANT_NAMES)
def test_attribute_name_exists(constant_name, instances_by_prefix):
    prefix, _, _ = constant_name.partition("_")
    instance = instances_by_prefix[prefix]
    attribute_name = getattr(attribute_names, constant_name)
    assert hasattr(instance, attribute_name)
    if prefix in ("GROUP", "OPTIMIZER", "WRAPPER"):  # the guards read these from the instance's `__dict__`
        assert attribute_name in vars(instance)
