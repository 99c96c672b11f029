"""The dependency scan, which finds the Python state that a step can read and adds guards for it.

Starting from the function, the scan follows the globals and closure variables that its code names, the functions among
those, and the attributes that any scanned code names on any visited object. It does not enter other libraries' code.
"""

import collections
import dis
import functools
import gc
import inspect
import sys
from collections.abc import Container, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from minigrad.autograd.grad_mode import local_training_flags
from minigrad.autograd.tensor import Tensor
from minigrad.compiler import attribute_names
from minigrad.compiler.guards import RANDOM_GENERATOR_TYPES, Guards
from minigrad.introspection import (
    CONTAINER_TYPES,
    DICT_TYPES,
    FROZEN_DICT_TYPES,
    iterate_code_objects,
    resolve_lazy_import,
)
from minigrad.nn import Module
from minigrad.optim import Optimizer, ShapedRule
from minigrad.optim.param_groups import ParamGroup
from minigrad.runtime.code_origin import is_library_code, is_library_file, is_minigrad_function

_ATOMIC_TYPES = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc)
_MUTABLE_COLLECTION_TYPES = (dict, list, set, collections.deque)
_COLLECTION_TYPES: tuple[Any, ...] = (*_MUTABLE_COLLECTION_TYPES, tuple, frozenset, *FROZEN_DICT_TYPES)
# The attributes in which decorators, bound methods, partials and properties store their target.
_WRAPPER_ATTRIBUTES = ("__wrapped__", "__func__", "__self__", "func", "fget")
_CONSTRUCTOR_NAMES = ("__init__", "__post_init__")
# Special methods that a step is assumed not to call on an existing object.
_IGNORED_SPECIAL_METHODS = (*_CONSTRUCTOR_NAMES, "__new__", "__repr__", "__str__", "__init_subclass__")

# Overridable methods that minigrad calls on the step's behalf, so that the step's own code need not name them.
_MODULE_HOOK_NAMES = frozenset([Module.forward.__name__, Module.train.__name__])
_OPTIMIZER_HOOK_NAMES = frozenset([Optimizer.step.__name__, Optimizer.zero_grad.__name__, Optimizer.probe.__name__])
# Methods of the built-in layers that do not run in a step.
_IGNORED_LAYER_METHODS = ("__init__", Module.settings.__name__)


class DependencyScanner:
    """An incremental traversal of the objects that a step can read, which adds guards for them to `guards`."""

    def __init__(
        self, guards: Guards, executed_code: Container[CodeType] | None = None, excluded_objects: Iterable[Any] = ()
    ) -> None:
        """If `executed_code` is given, functions with any other code are not scanned."""
        self.guards = guards
        self.roots: list[Any] = []
        self.visited = {id(value): value for value in excluded_objects}
        self._executed_code = executed_code
        self._pending: list[Any] = []
        self._parents: list[tuple[Any, set[str]]] = []  # objects with attributes, and the names guarded on each
        self._referenced_names: set[str] = set()  # attribute names in all the code scanned so far
        self._optional_names: set[str] = set()  # the subset that is assigned or may be passed to `getattr`
        self._user_packages: set[str] = set()  # installed packages that contain the step's own code

    def add_roots(self, *roots: Any) -> None:
        """Guard `roots` and every object that is reachable from them."""
        self.roots += roots
        self._pending += [root for root in roots if id(root) not in self.visited]
        for root in self._pending:
            if isinstance(root, FunctionType):
                self._user_packages.add(_get_package_name(inspect.unwrap(root)))
        while self._pending:
            parent_count = len(self._parents)
            name_count = len(self._referenced_names)
            while self._pending:
                self._visit_value(self._pending.pop())
            # Newly scanned code may name more attributes of the objects that were visited earlier.
            start = 0 if len(self._referenced_names) > name_count else parent_count
            for parent, guarded_names in self._parents[start:]:
                self._guard_attributes(parent, guarded_names)

    def _visit_value(self, value: Any) -> None:
        if isinstance(value, _ATOMIC_TYPES) or id(value) in self.visited:
            return
        self.visited[id(value)] = value
        if isinstance(value, Tensor):
            self._guard_entry(vars(value), attribute_names.TENSOR_REQUIRES_GRAD)
        elif isinstance(value, np.ndarray):
            self.guards.add_array(value)
        elif isinstance(value, RANDOM_GENERATOR_TYPES):
            self.guards.add_generator(value)
        elif isinstance(value, ParamGroup):
            self._guard_entry(vars(value), attribute_names.GROUP_REVISION)
        else:
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, _MUTABLE_COLLECTION_TYPES):
            self.guards.add_container(value)
        if isinstance(value, MappingProxyType):
            self._pending += gc.get_referents(value)  # the underlying mapping, which is mutable
        if isinstance(value, _COLLECTION_TYPES):
            self._pending += [*value, *value.values()] if isinstance(value, DICT_TYPES) else value
            if type(value).__module__ == "builtins":
                return
        if isinstance(value, FunctionType):
            self._visit_function(value)
        if isinstance(value, functools.partial):
            self._pending += [value.args, value.keywords]
        if isinstance(value, Optimizer):
            self._visit_optimizer(value)
        if isinstance(value, Module):
            self._visit_module(value)
        if isinstance(value, type):
            self._pending += [vars(cls).get(name) for cls in _get_user_classes(value) for name in _CONSTRUCTOR_NAMES]
        elif not isinstance(value, ModuleType):
            self._pending += _iterate_wrapped_objects(value)
        if not _is_library_module(value):
            self._parents.append((value, set()))

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        if self._executed_code is not None and code not in self._executed_code:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and not _is_empty_cell(cell):
                self._pending.append(self.guards.add_attribute(cell, "cell_contents", name))
        is_installed = "-packages" in code.co_filename
        if is_library_code(code) or (is_installed and _get_package_name(function) not in self._user_packages):
            return
        names = _find_code_names(code)
        self._referenced_names |= names.attributes | names.optional_attributes
        self._optional_names |= names.optional_attributes
        for name in names.assigned_globals | (names.loaded_globals & function.__globals__.keys()):
            self._guard_entry(function.__globals__, name)
        self._pending += [function.__defaults__, function.__kwdefaults__, *map(sys.modules.get, names.imports)]

    def _visit_optimizer(self, optimizer: Optimizer) -> None:
        """Guard the parameter groups of `optimizer`, or the inner optimizer of a wrapper."""
        self._user_packages.add(_get_package_name(type(optimizer)))
        if attribute_names.OPTIMIZER_PARAM_GROUPS in vars(optimizer):
            self._guard_entry(vars(optimizer), attribute_names.OPTIMIZER_PARAM_GROUPS)
        else:
            self._guard_entry(vars(optimizer), attribute_names.WRAPPER_OPTIMIZER)

    def _visit_module(self, module: Module) -> None:
        """Guard the training mode of `module`, and every attribute that `parameters()` would traverse."""
        self._user_packages.add(_get_package_name(type(module)))
        self.guards.add_length(vars(module))
        # Reading the dict is faster than the property, and equivalent without thread-local flags. Whether those are
        # active is part of the cache key.
        parent = vars(module) if local_training_flags.get() is None else module
        self.guards.add_attribute(parent, attribute_names.MODULE_TRAINING, attribute_names.MODULE_TRAINING)
        for name, member in vars(module).items():
            if _contains_module_or_parameter(member, set()):
                self._guard_entry(vars(module), name)
        # Random counters are not guarded: `fit` reseeds even an unused layer in each epoch, and only kernels read them.
        for counter in module.get_random_counters():
            self.visited[id(counter)] = counter

    def _guard_attributes(self, parent: Any, guarded_names: set[str]) -> None:
        """Guard the attributes of `parent` that scanned code may read, and add their names to `guarded_names`."""
        is_class = isinstance(parent, type)
        parent_class = parent if is_class else type(parent)
        user_classes = _get_user_classes(parent_class)
        instance_dict = {} if is_class else getattr(parent, "__dict__", {})
        names = self._referenced_names | _find_implicit_names(parent_class, user_classes)
        for name in names - guarded_names:
            is_user_member = any(name in vars(cls) for cls in user_classes)
            may_be_added = name in self._optional_names and not isinstance(parent, FunctionType)
            class_member = _find_class_member(parent_class, name)
            is_class_data = not (class_member is None or callable(class_member) or hasattr(class_member, "__get__"))
            if not (name in instance_dict or is_user_member or may_be_added or is_class_data):
                continue
            guarded_names.add(name)
            if isinstance(class_member, MemberDescriptorType) and not is_class:  # declared in `__slots__`
                self._pending.append(self.guards.add_attribute(parent, name, name))
                continue
            if hasattr(parent, "__dict__") and not is_class:
                self._guard_entry(instance_dict, name)
            if is_user_member or is_class:
                self._pending += [self.guards.add_attribute(cls, name, name) for cls in user_classes]

    def _guard_entry(self, namespace: dict[str, Any], name: str) -> None:
        # An unresolved lazy import would run during the recording, and be reported as a change to `namespace`.
        resolve_lazy_import(namespace, name)
        self._pending.append(self.guards.add_attribute(namespace, name, name))


class _CodeNames(NamedTuple):
    """The names in the bytecode of a function and of its nested functions."""

    loaded_globals: frozenset[str]
    assigned_globals: frozenset[str]
    attributes: frozenset[str]
    optional_attributes: frozenset[str]  # assigned or possibly passed to `getattr`, so they need not exist yet
    imports: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _find_code_names(function_code: CodeType) -> _CodeNames:
    instructions = [
        instruction for code in iterate_code_objects(function_code) for instruction in dis.get_instructions(code)
    ]

    def find_operands(*opnames: str) -> frozenset[str]:
        operands = (instruction.argval for instruction in instructions if instruction.opname in opnames)
        return frozenset(name for name in operands if isinstance(name, str) and name.replace(".", "_").isidentifier())

    optional_attributes = find_operands("STORE_ATTR")
    if find_operands("LOAD_GLOBAL") & {"getattr", "hasattr", "setattr", "vars"}:
        optional_attributes |= find_operands("LOAD_CONST")
    return _CodeNames(
        loaded_globals=find_operands("LOAD_GLOBAL", "LOAD_NAME"),
        assigned_globals=find_operands("STORE_GLOBAL"),
        attributes=find_operands("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "LOAD_CONST"),
        optional_attributes=optional_attributes,
        imports=find_operands("IMPORT_NAME"),
    )


def _find_implicit_names(parent_class: type, user_classes: list[type]) -> set[str]:
    """Return the attribute names that minigrad or an operator may access without the step's code naming them."""
    names = {name for cls in user_classes for name, member in vars(cls).items() if _is_operator(name, member)}
    if issubclass(parent_class, Module):
        names |= _MODULE_HOOK_NAMES | _find_builtin_layer_attributes(parent_class.__mro__)
    if issubclass(parent_class, Optimizer):
        names |= _OPTIMIZER_HOOK_NAMES
    if issubclass(parent_class, ShapedRule):
        names.update(ShapedRule.HOOKS)
    return names


@functools.lru_cache(maxsize=256)
def _find_builtin_layer_attributes(classes: tuple[type, ...]) -> frozenset[str]:
    """Return the attribute names that minigrad's methods in `classes` read, such as `p` of `Dropout`."""
    members = (item for cls in classes if cls is not Module for item in vars(cls).items())
    methods = (
        member for name, member in members if is_minigrad_function(member) and name not in _IGNORED_LAYER_METHODS
    )
    return frozenset().union(*(_find_code_names(method.__code__).attributes for method in methods))


def _get_user_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if not _is_library_module(sys.modules.get(base.__module__))]


def _is_library_module(value: Any) -> bool:
    if not isinstance(value, ModuleType):
        return False
    return is_library_file(vars(value).get("__file__") or "") or value.__name__ in sys.builtin_module_names


def _find_class_member(cls: type, name: str) -> Any:
    """Return the first definition of `name` in the MRO of `cls` without invoking descriptors, or None."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def _is_operator(name: str, member: Any) -> bool:
    return name.startswith("__") and isinstance(member, FunctionType) and name not in _IGNORED_SPECIAL_METHODS


def _iterate_wrapped_objects(value: Any) -> Iterator[Any]:
    """Yield the objects that `value` wraps, without running a user-defined `__getattr__`."""
    for name in _WRAPPER_ATTRIBUTES:
        if name in getattr(value, "__dict__", ()) or inspect.isdatadescriptor(vars(type(value)).get(name)):
            yield getattr(value, name, None)


def _contains_module_or_parameter(value: Any, visited_ids: set[int]) -> bool:
    if isinstance(value, CONTAINER_TYPES) and id(value) not in visited_ids:
        visited_ids.add(id(value))
        items = value.values() if isinstance(value, DICT_TYPES) else value
        return any(_contains_module_or_parameter(item, visited_ids) for item in items)
    if isinstance(value, Tensor):
        return type(value) is not Tensor or (value.requires_grad and value.op is None)
    return isinstance(value, Module)


def _is_empty_cell(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False


def _get_package_name(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]
