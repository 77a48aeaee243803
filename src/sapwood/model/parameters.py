"""Hyperparameter ranges, and the validator that reads them from an estimator's annotations."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from numbers import Integral, Real
from operator import attrgetter, is_
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from sapwood.runtime.errors import SapwoodError

TYPE_DESCRIPTIONS: dict[object, str] = {
    int: "an integer",
    float: "a number",
    bool: "True or False",
    str: "a string",
    NoneType: "None",
    Mapping: "a dict",
    Iterable: "a list",
    Callable: "a function",
}
CHECKED_KEY = "_checked_parameters"


@dataclass(frozen=True)
class Range:
    """Bounds on a number, as in `Annotated[float, Range(above=0, at_most=1)]`."""

    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    def __contains__(self, number: float) -> bool:
        return (
            (self.above is None or number > self.above)
            and (self.at_least is None or number >= self.at_least)
            and (self.below is None or number < self.below)
            and (self.at_most is None or number <= self.at_most)
        )

    def __str__(self) -> str:
        bounds = ((name.replace("_", " "), bound) for name, bound in vars(self).items() if bound is not None)
        return " and ".join(f"{name} {bound:,}" for name, bound in bounds)


# Plain assignments, because the validator does not unwrap `type` aliases.
Count = Annotated[int, Range(at_least=1)]
CountFromTwo = Annotated[int, Range(at_least=2)]
BinCount = Annotated[int, Range(at_least=2, at_most=255)]
JobCount = Count | Annotated[int, Range(at_most=-1)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(above=0, at_most=1)]
ProperFraction = Annotated[float, Range(above=0, below=1)]


@cache
def get_parameter_types(estimator_class: type) -> dict[str, object]:
    """Return the annotation of each hyperparameter."""
    annotations = get_type_hints(estimator_class, include_extras=True)
    return {field.name: annotations[field.name] for field in fields(estimator_class) if field.init}


def check_parameters(estimator: object, allow_missing_functions: bool = False) -> None:
    """Reject any parameter value that its annotation does not allow. A model file stores None for a function."""
    estimator_class: Any = type(estimator)
    for name, annotation in get_parameter_types(estimator_class).items():
        if (value := getattr(estimator, name)) is estimator_class.__dataclass_fields__[name].default:
            continue
        is_missing_function = value is None and allow_missing_functions and _matches_type(print, annotation)
        if not (is_missing_function or _matches_type(value, annotation)):
            raise SapwoodError(f"{name} must be {_describe_type(annotation)}, not {value!r}.")


def check_changed_parameters(estimator: object) -> bool:
    """Run `check_parameters`, which costs more than a one-row update, only if a parameter changed. Return if so."""
    estimator_class: type = type(estimator)
    values = _create_parameter_getter(estimator_class)(estimator)
    if all(map(is_, values, estimator.__dict__.get(CHECKED_KEY, [estimator]))):  # noqa: B912 (A keyword is slow.)
        return False
    check_parameters(estimator)
    estimator.__dict__[CHECKED_KEY] = values
    return True


@cache
def _create_parameter_getter(estimator_class: type) -> Callable[[object], tuple[object, ...]]:
    return attrgetter(*get_parameter_types(estimator_class))


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Validate an integer argument of a method."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < minimum:
        raise SapwoodError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def _matches_type(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return any(_matches_type(value, option) for option in arguments)
    if origin is Annotated:
        return _matches_type(value, arguments[0]) and value in arguments[1]
    if origin is Literal:
        return isinstance(value, str | bool) and value in arguments
    if annotation in (int, float):
        is_number = isinstance(value, Integral if annotation is int else Real) and not isinstance(value, bool)
        return is_number and abs(value) < (2**63 if annotation is int else np.inf)
    if annotation is bool:
        return isinstance(value, bool | np.bool_)
    return annotation is Any or isinstance(value, origin or annotation)


def _describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return ", or ".join(map(_describe_type, arguments))
    if origin is Annotated:
        bounds = str(arguments[1])
        return f"{_describe_type(arguments[0])} {'of ' * bounds.startswith('at ')}{bounds}"
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    return TYPE_DESCRIPTIONS.get(origin or annotation) or f"a {(origin or annotation).__name__}"
