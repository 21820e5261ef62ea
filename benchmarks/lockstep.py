"""Tracks one video with several memory policies at once, which share each frame's encodings.

The encoding depends on the window, so a window that is close to an encoded one is snapped to it.
That is the only difference from `Tracker`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from vos_jax import Model, Weights, inference
from vos_jax.inference.views import Views, get_intensity_scale
from vos_jax.networks.base import CoarseToFineNetwork, Network
from vos_jax.ops.precision import use_precision
from vos_jax.ops.target import use_device
from vos_jax.tracking.compiled import compiled_step
from vos_jax.tracking.frame_masks import FrameMasks
from vos_jax.tracking.result import Result
from vos_jax.tracking.stepper import DeviceStepper
from vos_jax.types import Variables

_SNAP_DISTANCE = 0.05  # for each edge of a window, as a fraction of its extent
# The methods of `Network.layers` whose only argument is the view.
_IMAGE_ENCODER, _REFINEMENT_ENCODER = "encode_image", "encode_refinement_features"


class _Encoding(NamedTuple):
    windows: Array  # [1, 2, 2]
    features: dict[str, Any]  # by method name


def track_in_lockstep(
    weights: Weights, models: list[Model], frames: Iterable[np.ndarray], input_mask: np.ndarray
) -> Iterator[list[Result]]:
    """Yields each frame's result for each of `models`.

    Args:
      weights: the variables, and the network that encodes the frames.
      models: they may differ from that of `weights` in settings that do not affect the encoding.
      frames: RGB uint8 [y, x, 3] each.
      input_mask: bool [y, x]; the one object in the first frame.
    """
    network, size = weights.model.network, (input_mask.shape[0], input_mask.shape[1])
    if not isinstance(network, CoarseToFineNetwork):
        raise ValueError(f"the encodings of network.name={network.name} cannot be shared")
    stepper = DeviceStepper(weights.model, weights.variables, jax.local_devices()[0])
    states = [inference.init(model, network.working_size(size), 1) for model in models]
    network_class = _derive_replaying_class(type(network))
    models = [dataclasses.replace(x, network=network_class(**vars(x.network))) for x in models]
    masks: FrameMasks | None = FrameMasks(input_mask.astype(np.uint8)[None], may_overlap=False)
    for image in frames:
        encodings: list[_Encoding] = []
        results = []
        with use_device(stepper.device):
            frame = stepper.upload_frame(image)
            for index, model in enumerate(models):
                views = stepper.prepare_views(states[index], frame, masks)
                encoding = _find_encoding(encodings, views)
                if encoding is None:
                    features = _encode_view(network, stepper.tuned_variables, views.images[0])
                    encodings.append(encoding := _Encoding(views.windows, features))
                variables = stepper.tuned_variables | {"cached_features": encoding.features}
                views = views._replace(windows=encoding.windows)
                states[index], output = compiled_step(model, variables, states[index], views)
                results.append(Result(np.arange(2), size, output))
        masks = None
        yield results


def _find_encoding(encodings: list[_Encoding], views: Views) -> _Encoding | None:
    """Returns the first of `encodings` whose window is close to that of `views`."""
    windows = np.asarray(views.windows)
    tolerance = _SNAP_DISTANCE * np.diff(windows, axis=1)
    return next((x for x in encodings if (abs(windows - x.windows) <= tolerance).all()), None)


@functools.cache  # `compiled_step` would compile again for each new class
def _derive_replaying_class(network_class: Any) -> type[Network]:
    """Returns a subclass whose `run` reads results from `variables["cached_features"]`."""

    class ReplayingNetwork(network_class):
        def run(self, variables: Variables, method: str, *arguments: Any) -> Any:
            if method in variables["cached_features"]:
                return variables["cached_features"][method]
            return super().run(variables, method, *arguments)

    return ReplayingNetwork


@functools.partial(jax.jit, static_argnames="network")
def _encode_view(
    network: CoarseToFineNetwork, variables: Variables, image: Array
) -> dict[str, Any]:
    """Returns the features of a view's `image` [y, x, 3], by method name."""
    methods = [_IMAGE_ENCODER, _REFINEMENT_ENCODER] if network.has_refinement else [_IMAGE_ENCODER]
    with use_precision(network.precision, network.dtype):
        view = image / get_intensity_scale(image)
        return {method: network.run(variables, method, view) for method in methods}
