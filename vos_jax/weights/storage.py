"""The weights file: safetensors, with a version, the model's settings and a checksum."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

from data_pipelines.errors import InputError
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.versioning import StoredFormat
from vos_jax.model import Model
from vos_jax.networks.base import Network, PromptableNetwork
from vos_jax.networks.parameters import skip_initializers
from vos_jax.networks.shared_traces import share_traces
from vos_jax.networks.state_dict import Shapes, Tensors, check_shapes
from vos_jax.ops.precision import use_precision
from vos_jax.ops.target import Target, use_target
from vos_jax.types import Variables
from vos_jax.weights import migrations

PROMPT_COLLECTION = "prompts"  # the tensors that only box and point prompts use
_FORMAT = StoredFormat("weights file", (dict,))  # version 2 may hold `PROMPT_COLLECTION`
_HEADER_KEY = "vos-jax-weights"
_DTYPES: dict[str, Any] = {"BOOL": bool, "BF16": jax.numpy.bfloat16} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "FIU" for bits in (8, 16, 32, 64)
}


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """A model together with its variables.

    Attributes:
      model: the network and the memory policy.
      variables: the Flax collections "params" and "constants", and "prompts" if the source had
        the tensors for box and point prompts.
      source: the preset, address or absolute path from which `load_weights` read them, if any.
    """

    model: Model
    variables: Variables = dataclasses.field(repr=False)
    source: str | None = None

    def tensors(self) -> Tensors:
        """Returns the variables by path, such as `params/key/kernel`."""
        flat = traverse_util.flatten_dict(self.variables, sep="/")
        return {name: np.ascontiguousarray(x) for name, x in flat.items()}

    def digest(self) -> str:
        """Returns the SHA-256 of the tensors, which does not depend on the source's format.

        The prompt tensors are excluded: tracking does not use them, and a source may lack them.
        """
        variables = {k: v for k, v in self.variables.items() if k != PROMPT_COLLECTION}
        return compute_digest(Weights(self.model, variables).tensors())


def save_weights(weights: Weights, path: str | os.PathLike[str]) -> None:
    """Writes `weights` to `path`, as a file that `load_weights` opens with no further settings.

    Raises:
      InputError: if the class of the network or of the policy is not registered.
    """
    weights.model.check_registered()
    tensors, settings = weights.tensors(), weights.model.settings()
    header = {
        "settings": settings,
        "sha256": compute_digest(tensors),
        "settings_sha256": compute_digest({}, settings),
    }
    metadata = {_HEADER_KEY: json.dumps(_FORMAT.add_version(header))}
    write_file_atomically(path, safetensors.numpy.save(tensors, metadata))


def read_safetensors(path: epath.Path) -> tuple[Tensors, dict[str, Any] | None]:
    """Returns a file's tensors and, if `save_weights` wrote it, the migrated model settings."""
    tensors, stored_header = unpack_safetensors(path.read_bytes(), _HEADER_KEY)
    if stored_header is None:
        return tensors, None
    header = _FORMAT.migrate_record(stored_header)
    if not isinstance(settings := header.get("settings"), dict):
        raise InputError("the file is damaged: it has no settings")
    network = Model.from_settings(settings).network
    if compute_digest(tensors) != header.get("sha256"):
        # This names a missing or misshapen tensor. It traces the network, so it runs only here.
        check_shapes(tensors, get_expected_shapes(network))
        raise InputError("the file is damaged: its tensors do not match their checksum")
    settings_digest = compute_digest({}, stored_header.get("settings"))
    if stored_header.get("settings_sha256") not in (None, settings_digest):  # it is optional
        raise InputError("the file is damaged: its settings do not match their checksum")
    return tensors, migrations.migrate_settings(settings)


def unpack_safetensors(data: bytes, key: str) -> tuple[Tensors, dict[str, Any] | None]:
    """Returns a safetensors file's tensors, and the JSON object in its metadata, if any.

    Args:
      data: the file's content.
      key: the metadata key. The caller checks the object's version, with its `StoredFormat`.
    """
    try:
        tensors = {  # `safetensors.numpy.load` does not know bfloat16
            name: np.frombuffer(view["data"], _DTYPES[view["dtype"]]).reshape(view["shape"])
            for name, view in safetensors.deserialize(data)
        }
        # The library reads metadata only from local paths. The header follows its 8-byte length.
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__")
        if key not in (metadata or {}):
            return tensors, None
        header = {**json.loads(metadata[key])}
    except KeyError as error:
        raise InputError(f"it has a tensor of the unsupported dtype {error}") from error
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise InputError(f"not a safetensors file, or a damaged one ({error})") from error
    return tensors, header


@functools.cache
def get_expected_shapes(network: Network) -> Shapes:
    """Returns the shape of each of a network's tensors, by path."""
    # In the contexts of a step on a CPU, so that the step reuses the traces of JAX's functions.
    with (
        use_target(Target(is_cpu=True)),
        use_precision(network.precision, network.dtype),
        share_traces(network.get_repeated_modules()),
        skip_initializers(create_zeros=True),
    ):
        variables = jax.eval_shape(lambda: network.initial_variables(jax.random.key(0)))
    return {name: x.shape for name, x in traverse_util.flatten_dict(variables, sep="/").items()}


def get_prompt_shapes(network: Network) -> Shapes:
    """Returns the shape of each optional tensor in `PROMPT_COLLECTION`, by path."""
    shapes = network.get_prompt_shapes() if isinstance(network, PromptableNetwork) else {}
    return {f"{PROMPT_COLLECTION}/{path.partition('/')[2]}": x for path, x in shapes.items()}


def compute_digest(tensors: Tensors, header: Mapping[str, Any] | None = None) -> str:
    """Returns the SHA-256 of `tensors` (names, dtypes, shapes, bytes) and of `header` as JSON."""
    sha256 = hashlib.sha256(json.dumps(header).encode() if header else b"")
    for name, tensor in sorted(tensors.items()):
        sha256.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        sha256.update(tensor.reshape(-1).view(np.uint8).data)
    return sha256.hexdigest()
