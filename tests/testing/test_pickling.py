"""Serialization for a spawned worker preserves object identity, and the attributes that minigrad sets on kernels."""

from minigrad import optim
from minigrad.runtime import jit
from minigrad.testing.optimizer_harness import RuleUnderTest
from minigrad.testing.pickling import deserialize_object, serialize_object


def halve_value(x):
    return x / 2


def test_pickling_preserves_identity_of_builtin_and_wrapped_rules():
    for name in ("adam", "sam+sgd"):
        subject = RuleUnderTest.from_rule(name, None, {})
        loaded_subject = deserialize_object(serialize_object(subject))
        assert loaded_subject.rule == subject.rule
        assert loaded_subject.kernel == subject.kernel
        assert loaded_subject.reference == subject.reference


def test_pickling_preserves_attributes_of_generated_kernel():
    class GradientDescent(optim.Rule):
        lr: float = 0.1

        def update(self, w, g):
            return (w - self.lr * g,)

    kernel = GradientDescent.kernel
    attribute_names = set(vars(kernel)) - {"compile"}  # a wrapper that defers Ctrl-C, which a worker ignores
    payload = serialize_object(kernel)
    type(kernel)._memo.pop(kernel._uuid)  # otherwise numba returns the original dispatcher
    loaded_kernel = deserialize_object(payload)
    assert loaded_kernel is not kernel
    assert attribute_names <= set(vars(loaded_kernel))


def test_unpickling_registers_importable_formula():
    payload = serialize_object(jit.register_jitable(halve_value))
    attribute_names = set(vars(halve_value))
    vars(halve_value).clear()  # as after a new import
    assert deserialize_object(payload) is halve_value
    assert set(vars(halve_value)) == attribute_names != set()
