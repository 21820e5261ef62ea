"""Imports the functions that settings name."""

import pkgutil
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from data_pipelines.errors import InputError
from vos_jax.settings import make_unknown_name_error


def import_function(
    setting: str, name: str, *libraries: ModuleType, other_names: Collection[str] = ()
) -> Callable[..., Any]:
    """Returns the function that a setting names.

    Args:
      setting: the setting's dotted name, for error messages.
      name: its value: "MODULE:FUNCTION", or the name of a function in one of `libraries`.
      *libraries: searched in order.
      other_names: the setting's other valid values, for error messages.
    """
    if libraries and ":" not in name:
        functions = {k: x for library in libraries[::-1] for k, x in vars(library).items()}
        if not callable(function := functions.get(name)):
            raise make_unknown_name_error(setting, name, [*functions, *other_names])
        return function
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {setting}={name}: {error}") from error
    if not callable(function):
        raise InputError(f"{setting} must be MODULE:FUNCTION, not {name!r}")
    return function
