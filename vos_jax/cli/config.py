"""Reads `--config` and its overrides, and prints resolved settings."""

import argparse
import ast
import contextlib
import dataclasses
import json
import runpy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from vos_jax.cli.user_modules import add_parent_to_import_path
from vos_jax.settings import (
    CommandLineValue,
    convert_setting,
    flatten_settings,
    get_inherited_fields,
)
from vos_jax.weights.migrations import get_default_settings

_OVERRIDE_PREFIX = "--config."


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, CommandLineValue]]:
    """Separates `--config.a.b=v` and `--config.a.b v` from the other arguments.

    Returns:
      The other arguments, and the overrides by dotted name.
    """
    arguments, overrides = [], {}
    tokens = iter(argv)
    for token in tokens:
        if not token.startswith(_OVERRIDE_PREFIX):
            arguments.append(token)
            continue
        name, separator, inline_value = token.removeprefix(_OVERRIDE_PREFIX).partition("=")
        value = inline_value if separator else next(tokens, "--")
        if not separator and value.startswith("--"):
            raise InputError(f"{token} needs a value, as in {token}=VALUE")
        overrides[name] = CommandLineValue(value)
    return arguments, overrides


def add_print_config_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--print-config`. If `args.print_config` is set, call `print_settings` and return."""
    parser.add_argument(
        "--print-config",
        action="store_true",
        help="print the resolved settings as JSON, and exit",
    )


def print_settings(settings: Mapping[str, Any]) -> None:
    """Prints nested or flat `settings` as a JSON object, one dotted name per line, sorted."""
    items = sorted(flatten_settings(settings).items())
    lines = (f"  {json.dumps(name)}: {json.dumps(value, default=str)}" for name, value in items)
    print("{\n" + ",\n".join(lines) + "\n}")


def read_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the settings of `args.config`, if any, and of `args.overrides`, by dotted name."""
    return read_config(args.config, args.overrides) if args.config else dict(args.overrides)


def read_config(spec: str, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns a config's settings by dotted name.

    Args:
      spec: `FILE.py[:VARIANT]`, a file on disk or a packaged config. Its `get_config` returns a
        `ConfigDict` or a dict.
      overrides: values by dotted name. They are assigned before references are resolved, so values
        derived with `get_ref` follow them. They may name settings that the config omits.
    """
    from ml_collections import FieldReference

    overrides = dict(overrides or {})
    fields = dict(_iterate_fields(_call_get_config(spec)))
    for name in _find_replaced_settings(fields, overrides):
        del fields[name]
    for name, value in overrides.items():
        if isinstance(reference := fields.get(name), FieldReference):
            reference.set(_parse_override(name, value, reference.get_type()), type_safe=False)
    return {name: _resolve_field(name, field) for name, field in (fields | overrides).items()}


def _call_get_config(spec: str) -> Any:
    stem, _, variant = spec.partition(".py:")
    path = Path(f"{stem}.py" if variant else spec)
    if not path.is_file() and path.parent in (Path(), Path("configs")):
        # `configs/` is inside the package in a wheel, and beside it in a checkout.
        candidates = [root / "configs" / path.name for root in Path(__file__).parents[1:3]]
        path = next(filter(Path.is_file, candidates), path)
    if not path.is_file():
        raise InputError(f"no such config file: {path}")
    add_parent_to_import_path(path)
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise InputError(f"{path} does not define get_config()")
    if variant and not get_config.__code__.co_argcount:
        raise InputError(f"{path} has no variants, but {variant!r} was requested")
    config = get_config(variant) if variant else get_config()
    if not hasattr(config, "items"):
        raise InputError(f"get_config() in {path} must return a ConfigDict or dict, not {config!r}")
    return config


def _iterate_fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields `(dotted name, value or FieldReference)` for each leaf of `config`."""
    from ml_collections import ConfigDict, FieldReference

    is_config_dict = isinstance(config, ConfigDict)
    items = config.items(preserve_field_references=True) if is_config_dict else config.items()
    for name, field in items:
        if isinstance(field, FieldReference) and field.get_type() in (ConfigDict, dict):
            field = _resolve_field(f"{prefix}{name}", field)
        if isinstance(field, (ConfigDict, Mapping)):
            yield from _iterate_fields(field, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field


def _resolve_field(name: str, field: Any) -> Any:
    from ml_collections import FieldReference, config_dict

    try:
        return field.get() if isinstance(field, FieldReference) else field
    except config_dict.RequiredValueError:
        raise InputError(f"the config requires a value: pass --config.{name}=VALUE") from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise InputError(f"cannot derive {name} from the settings it refers to: {error}") from None


def _parse_override(name: str, value: Any, field_type: Any) -> Any:
    """Returns the value from which the references to setting `name` are computed.

    `field_type` is inferred from the config's value, and may be narrower than the setting's type:
    `0` for a float. The setting itself is type-checked later, against its dataclass.
    """
    if not isinstance(value, CommandLineValue):
        return value
    if field_type in (str, bool, int, float):
        for annotation in (field_type, field_type | None):
            with contextlib.suppress(InputError):
                return convert_setting(name, value, annotation)
        with contextlib.suppress(InputError):
            return convert_setting(name, value, float)
        return convert_setting(name, value, field_type)  # raises the error that names the type
    is_sequence = field_type in (tuple, list)
    try:
        literal = ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return convert_setting(name, value, tuple[str, ...] if is_sequence else str)
    return (literal,) if is_sequence and not isinstance(literal, (tuple, list)) else literal


def _find_replaced_settings(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> set[str]:
    """Returns the names in `fields` that configure a policy or network that `overrides` replaces.

    These are the settings that the new class lacks, or whose default it redefines: with
    `bank.recent=1`, `first` would behave as `first_and_latest`. `bank.budget` is a memory limit
    under every policy, and is kept. So is a name that no class has, to be reported as unknown.
    """
    if not overrides.keys() & {"bank.policy", "network.name"}:
        return set()
    from vos_jax.networks import NETWORKS
    from vos_jax.policies import POLICIES

    replaced_names: set[str] = set()
    for registry in (NETWORKS, POLICIES):
        if registry.setting not in overrides:
            continue
        prefix = registry.setting.partition(".")[0] + "."
        new_class = type(registry.create(overrides[registry.setting]))
        new_defaults = get_default_settings(new_class, prefix)
        if old_name := _resolve_field(registry.setting, fields.get(registry.setting)):
            old_class = type(registry.create(old_name))
            old_defaults = get_default_settings(old_class, prefix)
            if issubclass(new_class, old_class):  # also a default that is redeclared unchanged
                inherited = get_inherited_fields(new_class, old_class)
                replaced_names |= {x for x in old_defaults if x.split(".")[1] not in inherited}
        else:  # the weights select the class that the config's settings are for
            old_defaults = {}
            for cls in (*registry, new_class):
                old_defaults |= get_default_settings(cls, prefix)
            if dataclasses.is_dataclass(base_class := new_class.__mro__[1]):
                old_defaults |= get_default_settings(base_class, prefix)
        replaced_names |= {
            name
            for name, default in old_defaults.items()
            if name not in new_defaults or new_defaults[name] != default
        }
    return (replaced_names & fields.keys()) - {"bank.budget"}
