"""Type aliases that all packages share."""

import os
from typing import Any

type Size = tuple[int, int]  # height, width
type Variables = dict[str, Any]  # Flax collections: "params" are trained, and "constants" are not
type PathLike = str | os.PathLike[str]
