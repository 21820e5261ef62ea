"""Selects the tensors that do not train."""

import fnmatch
from collections.abc import Collection, Sequence

from vos_jax.settings import make_unknown_name_error


def select_frozen_tensors(patterns: Sequence[str], paths: Collection[str]) -> set[str]:
    """Returns the `paths` that the setting `frozen` selects.

    Args:
      patterns: shell-style patterns of a module or a tensor, such as "decoder.head" or "*norm*".
        One that starts with "!" unfreezes. The last pattern that matches a tensor decides.
      paths: dotted, starting with the collection, as "params.decoder.head.conv.bias".

    Raises:
      InputError: if a pattern matches no tensor.
    """
    names = {path: path.partition(".")[2] for path in paths}
    frozen: set[str] = set()
    for pattern in patterns:
        glob = pattern.removeprefix("!")
        matches = {
            path
            for path, name in names.items()
            if fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(name, f"{glob}.*")
        }
        if not matches:
            modules = {name.partition(".")[0] for name in names.values()}
            raise make_unknown_name_error("part of the network", glob, modules)
        frozen = frozen | matches if glob == pattern else frozen - matches
    return frozen
