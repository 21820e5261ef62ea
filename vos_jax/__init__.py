"""Semi-supervised video object segmentation in JAX.

The public names load on first use, so that the command line's `--help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.7.0"

if TYPE_CHECKING:
    from data_pipelines.errors import InputError as InputError
    from data_pipelines.masks import read_mask as read_mask
    from data_pipelines.prompts import Prompt as Prompt
    from data_pipelines.video.frames import read_frame as read_frame
    from vos_jax.inference import init as init
    from vos_jax.inference import step as step
    from vos_jax.model import Model as Model
    from vos_jax.ops.convolution import tune as tune
    from vos_jax.tracking.tracker import Tracker as Tracker
    from vos_jax.weights.loading import load_weights as load_weights
    from vos_jax.weights.storage import Weights as Weights
    from vos_jax.weights.storage import save_weights as save_weights

_MODULE_BY_NAME = {
    "InputError": "data_pipelines.errors",
    "Model": "vos_jax.model",
    "Prompt": "data_pipelines.prompts",
    "Tracker": "vos_jax.tracking.tracker",
    "Weights": "vos_jax.weights.storage",
    "init": "vos_jax.inference",
    "load_weights": "vos_jax.weights.loading",
    "read_frame": "data_pipelines.video.frames",
    "read_mask": "data_pipelines.masks",
    "save_weights": "vos_jax.weights.storage",
    "step": "vos_jax.inference",
    "tune": "vos_jax.ops.convolution",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'vos_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_BY_NAME})
