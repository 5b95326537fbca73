"""The types of config values, with their validators: numbers, choices, references, params and schedules."""

import itertools
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeGuard, get_args

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter, ValidationError

from simmaster.errors import brief, did_you_mean, suggest


class Unquoted(str):
    """An unquoted YAML word such as `no` or `None`: a string in YAML 1.2, but perhaps meant as a bool or null."""

    __slots__ = ()


def _number(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    if isinstance(value, str):
        try:
            return int(value) if value.isdecimal() else float(value)
        except ValueError:
            raise ValueError(f"must be a number such as 0.5, 1e6 or 1_000_000, not {brief(str(value))}") from None
    return value.item() if isinstance(value, np.generic) else value


Integer = Annotated[int, BeforeValidator(_number)]
Natural = Annotated[Integer, Field(ge=0)]
Count = Annotated[Integer, Field(ge=1)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]


Key = tuple[str, ...]
"""The parts of a dotted key."""
Auto = Literal["auto"]
OR_NULL = BeforeValidator(lambda value: None if isinstance(value, Unquoted) and value.lower() == "none" else value)


def auto_or(kind: Any) -> PlainValidator:
    """Make a validator for "auto" or a bool or a number of `kind`, with one error where a union would give two."""
    adapter = TypeAdapter(kind)

    def validate(value: Any) -> Any:
        if isinstance(value, str) and value.lower() == "auto":
            return "auto"
        if isinstance(value, str) and (hint := did_you_mean(value, ["auto"])):
            raise ValueError(f"cannot be {brief(str(value))}. {hint}")
        try:
            return adapter.validate_python(value)
        except ValidationError:
            if isinstance(value, int | float) and kind is not bool:  # The adapter's error names the bound.
                raise
            number = "a number" if get_args(kind)[:1] == (float,) else "a whole number"
            wanted = "auto, true or false" if kind is bool else f"auto or {number}"
            raise ValueError(f"must be {wanted}, not {'empty' if value is None else brief(value)}") from None

    return PlainValidator(validate, json_schema_input_type=kind | Auto)


def one_of(*choices: str) -> BeforeValidator:

    def validate(value: Any) -> str:
        if str(value).lower() not in choices:
            raise ValueError(f"cannot be {brief(value)}. {suggest(str(value), choices)}")
        return str(value).lower()

    return BeforeValidator(validate, json_schema_input_type=Literal[choices])


def is_reference(value: Any) -> TypeGuard[str | Callable[..., Any]]:
    """Whether a value names the user's code, as a callable or as `module:name`."""
    return callable(value) or (isinstance(value, str) and ":" in value)


def shipped_or_reference(*names: str) -> PlainValidator:

    def validate(value: Any) -> Any:
        if not is_reference(value) and str(value).lower() not in names:
            if "." in (text := str(value)) and not text.endswith(".py"):
                raise ValueError(f"cannot be {brief(value)}. Did you mean {brief(':'.join(text.rsplit('.', 1)))}?")
            raise ValueError(f"cannot be {brief(value)}. {suggest(text, names)} Your own is file.py:name")
        return value if is_reference(value) else str(value).lower()

    return PlainValidator(validate, json_schema_input_type=Literal[names] | Annotated[str, Field(pattern=":")])


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


AS_LIST = BeforeValidator(_as_list)
"""A list with every item commented out reads as null, and one item may lack its dash."""


def _text(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("must not be empty")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Text = Annotated[str, BeforeValidator(_text)]


def _pattern(value: Any) -> Any:
    return str(value) if type(value) is int else _text(value)


Patterns = Annotated[list[Annotated[str, BeforeValidator(_pattern)]], AS_LIST]
"""Names of agents or parameters, in which `*` is any text, `?` any character and `[01]` one of those."""


def _name_or_callable(value: Any) -> Any:
    if isinstance(value, str) and value.strip():
        return value.strip()
    if callable(value):
        return value
    raise ValueError(f"must be a name, a reference such as file.py:make or a callable, not {brief(value)}")


NameOrCallable = Annotated[str | Callable[..., Any], PlainValidator(_name_or_callable, json_schema_input_type=str)]


def _refuse_ambiguity(value: Any, path: str = "") -> Any:
    if isinstance(value, Unquoted):
        meant = {"yes": "true", "on": "true", "none": "null"}.get(value.lower(), "false")
        raise ValueError(f"has the ambiguous {path}: {value}. Write {meant}, or '{value}' in quotes for the text")
    if type(value) in (dict, list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_ambiguity(item, f"{path}.{key}".lstrip("."))
    return value


Kwargs = Annotated[dict[str, Any], AfterValidator(_refuse_ambiguity)]
"""Arguments for the user's code. No type says what they mean, so nothing about them is guessed."""


def own_copy(kwargs: Any) -> Any:
    """Deep-copy nested dicts, lists, tuples and sets, but share any other objects that they hold."""
    if type(kwargs) is dict:
        return {name: own_copy(item) for name, item in kwargs.items()}
    return type(kwargs)(map(own_copy, kwargs)) if type(kwargs) in (list, tuple, set) else kwargs


_PAIRS = "!pairs"


def _plain_data(value: Any) -> Any:
    if type(value) is dict and all(type(key) in (str, int, float, bool) for key in value):
        return {key: _plain_data(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_plain_data, value))
    if value is None or isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    raise ValueError(
        f"may hold only numbers, text, lists and dicts, since it is sent to simulators, not {brief(value)}"
    )


Params = Annotated[Kwargs, AfterValidator(_plain_data)]
"""Options for an environment's `reset`. They are read as `Kwargs` are, but must be plain data."""


def params_to_json(value: Any) -> Any:
    """Convert reset options to JSON data. A dict whose keys are not all text becomes {"!pairs": [[key, value]]}."""
    if isinstance(value, list):
        return list(map(params_to_json, value))
    if not isinstance(value, dict):
        return value
    pairs = [(key, params_to_json(item)) for key, item in value.items()]
    return dict(pairs) if all(isinstance(key, str) and key != _PAIRS for key in value) else {_PAIRS: pairs}


def params_from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(params_from_json, value))
    if not isinstance(value, dict):
        return value
    return {key: params_from_json(item) for key, item in value.get(_PAIRS, value.items())}


class Schedule(list[tuple[int, float]]):
    """A piecewise-linear schedule, [[step, value], ...], which is constant before and after its points."""


Scheduled = float | list[tuple[int, float]]
_Point = Annotated[list[float], Field(min_length=2, max_length=2)]


def scheduled(kind: Any) -> PlainValidator:
    """Make a validator for a number of that `kind`, or a schedule of them."""
    constant, step = TypeAdapter(kind).validate_python, TypeAdapter[int](Natural).validate_python

    def validate(value: Any) -> Any:
        if callable(value):
            raise ValueError("cannot be a function. Give a schedule by steps, such as [[0, 3e-4], [1e6, 0]]")
        if not isinstance(value, list | tuple):
            return constant(value)
        try:
            steps = [step(at) for at, _ in value]
        except (TypeError, ValueError):
            steps = []
        if not steps or any(a >= b for a, b in itertools.pairwise(steps)):
            raise ValueError(f"must be a number, or [[step, value], ...] with rising steps, not {brief(value)}")
        return Schedule((at, constant(number)) for at, (_, number) in zip(steps, value, strict=True))

    return PlainValidator(validate, json_schema_input_type=kind | list[_Point])


def value_at(setting: Any, step: int) -> Any:
    """Return a schedule's value at a step, or any other setting as it is."""
    if not isinstance(setting, Schedule):
        return setting
    steps, values = zip(*setting, strict=True)
    return float(np.interp(step, steps, values))
