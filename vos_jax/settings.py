"""Settings by dotted name, such as `bank.budget`, and the frozen dataclasses that they fill."""

import ast
import dataclasses
import difflib
import json
import math
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from data_pipelines.errors import InputError


class CommandLineValue(str):
    """An unparsed command-line value. The type of its setting determines how it is parsed."""


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Converts `{"bank": {"budget": 1}}` to `{"bank.budget": 1}`, with `prefix` on each name."""
    flat_settings: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat_settings |= flatten_settings(value, f"{prefix}{name}.")
        else:
            flat_settings[prefix + name] = value
    return flat_settings


def split_settings(
    settings: Mapping[str, Any], *sections: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the flat `settings` whose first name component is in `sections`, and the rest."""
    selected = {name: value for name, value in settings.items() if name.split(".")[0] in sections}
    return selected, {name: value for name, value in settings.items() if name not in selected}


def override_settings[T](config: T, settings: Mapping[str, Any], prefix: str = "") -> T:
    """Returns a copy of a frozen dataclass with `settings` applied, each checked against its type.

    Args:
      config: the dataclass. Fields that are dataclasses are sections.
      settings: new values, nested or by dotted name. Each name starts with `prefix`.
      prefix: the dotted name of `config` among all settings, such as "bank.".
    """
    settings = flatten_settings(settings)
    defaults = flatten_settings(dataclasses.asdict(config), prefix)  # type: ignore[call-overload]
    for name in settings:
        if name not in defaults:
            raise make_unknown_name_error("setting", name, defaults)
    changes = {}
    for field, annotation in typing.get_type_hints(type(config)).items():
        name = prefix + field
        if name in settings:
            changes[field] = convert_setting(name, settings[name], annotation)
        elif section := {k: v for k, v in settings.items() if k.startswith(f"{name}.")}:
            changes[field] = override_settings(getattr(config, field), section, f"{name}.")
    return dataclasses.replace(config, **changes)  # type: ignore[type-var]


def get_inherited_fields(cls: Any, base_class: Any) -> set[str]:
    """Returns the dataclass fields that `cls` inherits from `base_class` and does not redeclare."""
    if not (issubclass(cls, base_class) and dataclasses.is_dataclass(base_class)):
        return set()
    # A dataclass shares the `Field` objects of its base classes, unless it declares a field again.
    base_fields = dataclasses.fields(base_class)
    return {field.name for field in dataclasses.fields(cls) if field in base_fields}


def diff_settings(
    stored: Mapping[str, Any], current: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """Returns `{dotted name: (stored value, current value)}` for the settings that differ.

    Values are compared as JSON stores them, so a tuple equals a list. A missing value is None.
    """
    old, new = (flatten_settings(json.loads(json.dumps(x))) for x in (stored, current))
    return {k: (old.get(k), new.get(k)) for k in old | new if old.get(k) != new.get(k)}


def make_unknown_name_error(category: str, name: str, known_names: Iterable[str]) -> InputError:
    """Returns the error for a mistyped name.

    Args:
      category: what the name identifies, such as "setting".
      name: the name as given.
      known_names: the valid names. The message suggests the closest, or else lists all.
    """
    known_names = sorted(known_names)
    if matches := difflib.get_close_matches(name, known_names, n=1):
        return InputError(f"unknown {category} {name!r}; did you mean {matches[0]!r}?")
    return InputError(f"unknown {category} {name!r}; choose from {', '.join(known_names)}")


def check_setting(is_valid: bool, name: str, value: object, expected: str) -> None:
    """Raises InputError unless `is_valid`.

    Args:
      is_valid: whether `value` is in range.
      name: the setting's dotted name, or a command-line option.
      value: its value.
      expected: the valid range, as it follows "must be": "positive".
    """
    if not is_valid:
        raise InputError(f"{name} must be {expected}, not {value!r}")


def convert_setting(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value` as an instance of `annotation`, or raises InputError.

    Args:
      name: the setting's dotted name, for the error message.
      value: a Python value, a NumPy scalar or a `CommandLineValue`.
      annotation: bool, int, float, str, a `Literal`, a dataclass, `tuple[X, ...]` or `X | None`.
    """
    try:
        return _convert_value(value, annotation)
    except (ValueError, SyntaxError):
        is_class = isinstance(annotation, type)
        expected = annotation.__name__ if is_class else str(annotation).replace("typing.", "")
        raise InputError(f"{name} must be {expected}, not {value!r}") from None


def _convert_value(value: Any, annotation: Any) -> Any:
    if isinstance(annotation, typing.TypeAliasType):
        return _convert_value(value, annotation.__value__)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar, as from a sweep
        value = value.item()
    is_unparsed = isinstance(value, CommandLineValue)
    if origin in (types.UnionType, typing.Union):  # only `X | None` occurs
        is_none = value is None or (is_unparsed and value.lower() == "none")
        return None if is_none else _convert_value(value, arguments[0])
    if isinstance(value, str) and (annotation is str or (origin is Literal and value in arguments)):
        return str(value)
    if is_unparsed and annotation == tuple[str, ...] and not value.startswith(("(", "[")):
        return tuple(filter(None, value.split(",")))  # names need no quotes
    if is_unparsed:
        value = ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    if origin is tuple:
        items = value if isinstance(value, (tuple, list)) else [value]
        return tuple(_convert_value(item, arguments[0]) for item in items)
    is_section = dataclasses.is_dataclass(annotation) and isinstance(annotation, type)
    if is_section and isinstance(value, Mapping):
        return override_settings(annotation(), value)
    if annotation is bool and value in (False, True):
        return bool(value)
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    is_finite = is_number and math.isfinite(value)
    if annotation in (int, float) and is_finite and annotation(value) == value:
        return annotation(value)
    raise ValueError(value)
