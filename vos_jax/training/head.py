"""The input of refinement-only training (`head.clips`): the frozen network's coarse logits.

The network tracks each clip once. Its logits are cached under a hash of the code, the weights, the
settings and the clip.
"""

import functools
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import Array
from tqdm import trange

from data_pipelines.errors import InputError
from data_pipelines.sampling.clips import Clip
from data_pipelines.sampling.patches import Example, Patch, find_examples
from data_pipelines.storage.atomic import write_file_atomically
from vos_jax import inference
from vos_jax.model import Model
from vos_jax.networks.base import CoarseToFineNetwork
from vos_jax.ops.target import use_device
from vos_jax.runtime.fingerprint import compute_fingerprint, describe_model
from vos_jax.training.config import TrainConfig
from vos_jax.training.objective import require_refinement
from vos_jax.types import Variables
from vos_jax.weights.parts import REFINEMENT_MODULE
from vos_jax.weights.storage import Weights

_CACHE_SUFFIX = ".coarse.safetensors"


def track_clips(
    config: TrainConfig, weights: Weights, clips: grain.MapDataset[tuple[Clip, str]], cache: Path
) -> list[Example]:
    """Returns the frames of the first `head.clips` clips, each with its coarse logits.

    Args:
      config: the training settings.
      weights: those of the refinement are ignored.
      clips: clips with their names.
      cache: the cache directory. Cached logits that these clips do not use are deleted.
    """
    assert config.clip.size is not None  # resolved before training starts
    network = require_refinement(weights.model.network)
    model = weights.model.override(
        network.get_coarse_tracking_settings(config.clip.size) | {"network.remat": False}
    )
    params = {
        name: x for name, x in weights.variables["params"].items() if name != REFINEMENT_MODULE
    }
    frozen = Weights(model, weights.variables | {"params": params})
    excluded_module = network.refinement_python_module
    description = describe_model(
        model, frozen.digest(), [excluded_module] if excluded_module else []
    )
    variables = jax.device_put(frozen.variables)

    examples, used_paths = [], set()
    for index in trange(config.head.clips, desc="tracking clips", leave=False, disable=None):
        clip, name = clips[index]
        key = compute_fingerprint(description, config.clip.max_objects, clip.frames, clip.labels[0])
        used_paths.add(path := cache / f"{key}{_CACHE_SUFFIX}")
        if path.exists():
            outputs = _read_cached_logits(path)
        else:
            outputs = _track_clip(model, variables, clip, config.clip.max_objects)
            write_file_atomically(path, safetensors.numpy.save(outputs))
        tracked_frames = (
            clip.frames[1:, None],
            clip.labels[1:, None],
            outputs["present"],
            outputs["coarse"],
        )
        for full_frame in map(Patch, *tracked_frames):
            examples += find_examples(full_frame, name)
    for stale_path in set(cache.glob(f"*{_CACHE_SUFFIX}")) - used_paths:
        stale_path.unlink(missing_ok=True)
    if not examples:
        raise InputError(
            f"the network tracked no object in any of the head.clips={config.head.clips} clips"
        )
    return examples


def _read_cached_logits(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError:
        raise InputError(f"{path} is damaged; delete it, and it is computed again") from None


def _track_clip(
    model: Model, variables: Variables, clip: Clip, object_count: int
) -> dict[str, np.ndarray]:
    """Returns the `Patch` fields "coarse" and "present" of each frame after the first."""
    state = inference.init(model, clip.labels.shape[1:], object_count)
    frames, no_mask = [], np.zeros_like(clip.labels[0])
    with use_device(state.frame.device):
        state, _ = _track_frame(model, variables, state, clip.frames[0], clip.labels[0])
        for frame in clip.frames[1:]:
            state, outputs = _track_frame(model, variables, state, frame, no_mask)
            frames.append(outputs)
    return jax.tree.map(lambda *arrays: np.stack(arrays), *frames)


@functools.partial(jax.jit, static_argnums=0)
def _track_frame(
    model: Model, variables: Variables, state: inference.State, frame: Array, mask: Array
) -> tuple[inference.State, dict[str, Array]]:
    state, output = inference.step(model, variables, state, frame, mask)
    assert isinstance(model.network, CoarseToFineNetwork)
    coarse_logits, is_present = model.network.get_coarse_logits(output.details)
    return state, {"coarse": coarse_logits.astype(jnp.float16), "present": is_present}
