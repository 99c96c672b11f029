"""Conversion of a class's annotated fields to hyperparameters: a constructor, validators and properties."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, dataclass_transform

from minigrad.introspection import get_signature
from minigrad.optim.optimizer import Optimizer, make_hyperparameter_property
from minigrad.validation import (
    BELOW_ONE,
    FINITE,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    Integer,
    NoneOr,
    OneOf,
    TupleOf,
    Validator,
)

type LearningRate = Any  # a number or a schedule in the constructor; the current step's number in `update`
Fraction = Annotated[float, FRACTION]
BelowOne = Annotated[float, BELOW_ONE]
Betas = Annotated[tuple[float, float], TupleOf(2, BELOW_ONE)]
PositiveInt = Annotated[int, Integer(1)]

# These keywords select among PyTorch's kernel implementations. minigrad has only one, so it ignores them.
_IGNORED_KEYWORDS = frozenset({"foreach", "fused"})


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
class Dataclass:
    """Marker base class that tells type checkers that its subclasses are dataclasses."""


def build_constructor(
    base_init: Callable[..., None], hyperparameters: Sequence[Parameter], defaults: Mapping[str, Any]
) -> Callable[..., None]:
    """Return an `__init__` that calls `base_init`, with `hyperparameters` in place of its `**` parameter.

    `defaults` determines the order in which the hyperparameters are passed.
    """
    self_parameter, *named_parameters, _ = get_signature(base_init).parameters.values()
    first_parameter, *keyword_parameters = (
        parameter.replace(annotation=Parameter.empty) for parameter in named_parameters
    )
    signature = inspect.Signature(
        [self_parameter.replace(kind=Parameter.POSITIONAL_ONLY), first_parameter, *hyperparameters, *keyword_parameters]
    )

    def __init__(*args: Any, **kwargs: Any) -> None:
        for name in _IGNORED_KEYWORDS - defaults.keys():
            kwargs.pop(name, None)
        base_init(**{**defaults, **signature.bind(*args, **kwargs).arguments})

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__


def get_fields(optimizer_class: type) -> dict[str, dataclasses.Field[Any]]:
    """Return the dataclass fields of `optimizer_class` by name, or an empty dict if it is not a dataclass."""
    if not dataclasses.is_dataclass(optimizer_class):
        return {}
    return {field.name: field for field in dataclasses.fields(optimizer_class)}


def declare_hyperparameters(optimizer_class: Any, base_init: Callable[..., None]) -> None:
    """Make each field of `optimizer_class` a hyperparameter, unless it has no new fields or defines `__init__`."""
    if not inspect.get_annotations(optimizer_class) or "__init__" in vars(optimizer_class):
        return
    fields = get_fields(dataclasses.dataclass(optimizer_class, init=False, repr=False, eq=False))
    annotations = typing.get_type_hints(optimizer_class, include_extras=True)
    defaults = {name: _get_default(field) for name, field in fields.items()}
    validators = {name: _infer_validator(annotations[name], default) for name, default in defaults.items()}
    optimizer_class.limits = {
        **optimizer_class.limits,
        **{name: validator for name, validator in validators.items() if validator},
        **vars(optimizer_class).get("limits", {}),
    }
    parameters = []
    for name, field in fields.items():
        setattr(optimizer_class, name, Optimizer.lr if name == "lr" else make_hyperparameter_property(name))
        if field.init:
            kind = Parameter.KEYWORD_ONLY if field.kw_only is True else Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(Parameter(name, kind, default=defaults[name]))
    parameters.sort(key=lambda parameter: parameter.kind)
    optimizer_class.__init__ = build_constructor(base_init, parameters, defaults)


def _get_default(field: dataclasses.Field[Any]) -> Any:
    # For a field without a default, dataclasses uses an inherited property, such as `Optimizer.lr`.
    if field.default is dataclasses.MISSING or isinstance(field.default, property):
        return Parameter.empty
    return field.default


def _infer_validator(annotation: Any, default: Any) -> Validator | None:
    """Return the validator that `annotation` implies, or None for the default one, which accepts numbers ≥ 0."""
    origin = typing.get_origin(annotation)
    type_arguments = typing.get_args(annotation)
    if origin is Annotated:
        return annotation.__metadata__[0]
    if origin is Literal:
        return OneOf(type_arguments)
    if origin in (UnionType, typing.Union) and NoneType in type_arguments:
        value_type = next(argument for argument in type_arguments if argument is not NoneType)
        return NoneOr(_infer_validator(value_type, default) or NON_NEGATIVE)
    if isinstance(default, tuple):
        return TupleOf(len(default), NoneOr(FINITE) if None in default else FINITE)
    if annotation is bool:
        return FLAG
    if annotation is int:
        return Integer(0)
    return None
