"""Selects tensors by the name of their Flax module, such as "decoder.head"."""

from collections.abc import Collection

from vos_jax.settings import make_unknown_name_error

REFINEMENT_MODULE = "refinement"  # by convention, the module that a network's settings may disable


def is_in_modules(path: str, *modules: str) -> bool:
    """Returns whether `path`, joined by dots or slashes, is a parameter of any of `modules`."""
    return f"{path.replace('/', '.')}.".startswith(tuple(f"params.{name}." for name in modules))


def select_module_tensors(modules: Collection[str], paths: Collection[str]) -> set[str]:
    """Returns the `paths` that are parameters of `modules`.

    Raises:
      InputError: if a module has no parameter in `paths`.
    """
    for module in modules:
        if not any(is_in_modules(path, module) for path in paths):
            known_modules = {path.replace("/", ".").split(".")[1] for path in paths}
            raise make_unknown_name_error("part of the network", module, known_modules)
    return {path for path in paths if is_in_modules(path, *modules)}
