"""A run's fingerprint: stored masks may be reused only by a run that has the same one."""

import hashlib
import json
from collections.abc import Collection
from typing import Any

import numpy as np

from vos_jax.model import Model
from vos_jax.runtime.source_hash import compute_source_hash


def describe_model(
    model: Model, weights_sha256: str | None, exclude_modules: Collection[str] = ()
) -> dict[str, Any]:
    """Returns what determines a model's masks, under the keys that `run.json` stores.

    Args:
      model: the network and the memory policy.
      weights_sha256: `Weights.digest()`, or None if the caller verifies the weights separately.
      exclude_modules: dotted names of modules whose edits must not change the description.
    """
    return {
        "config": model.settings(),
        "weights_sha256": weights_sha256,
        "code_sha256": compute_source_hash(model, exclude_modules),
    }


def compute_fingerprint(*values: object) -> str:
    """Returns the SHA-256, in hexadecimal, of a model's description and a run's inputs.

    ```
    description = describe_model(weights.model, weights.digest())
    fingerprint = compute_fingerprint(description, options, frames)
    ```

    Args:
      *values: each is `bytes`, a NumPy array, or a value that JSON can encode. The order of a
        dict's keys does not matter.
    """
    sha256 = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            kind, data = f"{value.dtype.str}{value.shape}", value.tobytes()
        elif isinstance(value, bytes):
            kind, data = "bytes", value
        else:
            kind, data = "json", json.dumps(value, sort_keys=True).encode()
        sha256.update(f"{kind}:{len(data)}:".encode())
        sha256.update(data)
    return sha256.hexdigest()
