"""`PromptedView`: the encoded window of a frame, which answers any number of prompts."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.prompts import Point, Prompt
from vos_jax.inference import State
from vos_jax.inference.cropping import crop_image
from vos_jax.model import Model
from vos_jax.networks.base import Memory, PointLabel, PromptableNetwork
from vos_jax.ops.compiler_options import INFERENCE_OPTIONS
from vos_jax.ops.precision import use_precision
from vos_jax.ops.target import use_device
from vos_jax.slots import Slots
from vos_jax.tracking import resizing
from vos_jax.tracking.tiled_refinement import refine_boundary_tiles
from vos_jax.types import Size, Variables
from vos_jax.window import FULL_FRAME_WINDOW

_POINT_BUCKET_SIZE = 32  # prompts are padded to a multiple, so that a further click never compiles


@dataclasses.dataclass(frozen=True)
class PromptedView:
    """One window's features on the device.

    Attributes:
      network: decodes the prompts.
      variables: its weights, with the prompt tensors.
      device: where they are.
      frame_size: the height and width of the frame.
      window: float32 [2, 2], as `vos_jax.window` defines.
      image: RGB [y, x, 3] in [0, 1]; the window, at the network's size.
      features: for `PromptableNetwork.decode_prompt`.
      previous_logits: [y / 4, x / 4]; the mask that the prompts refine, or None.
    """

    network: PromptableNetwork
    variables: Variables
    device: Any
    frame_size: Size
    window: np.ndarray
    image: Array | np.ndarray
    features: Any
    previous_logits: np.ndarray | None = None
    _logits: dict[Prompt, np.ndarray] = dataclasses.field(default_factory=dict, init=False)
    _first_logits: dict[Point, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def from_frame(
        cls, network: PromptableNetwork, variables: Variables, device: Any, frame: np.ndarray
    ) -> Self:
        """Encodes all of RGB uint8 `frame` [y, x, 3], without any memory."""
        size = frame.shape[0], frame.shape[1]
        image = resizing.resize_image(frame, network.view_size(size)) / np.float32(255)
        with _use_full_precision(network, device):
            features = _encode_image(network, variables, image)
        return cls(network, variables, device, size, FULL_FRAME_WINDOW, image, features)

    @classmethod
    def from_window(
        cls,
        network: PromptableNetwork,
        variables: Variables,
        device: Any,
        frame: np.ndarray,
        window: np.ndarray,
    ) -> Self:
        """Encodes `window` [2, 2] of RGB uint8 `frame` [y, x, 3], as tracking does."""
        size = frame.shape[0], frame.shape[1]
        with _use_full_precision(network, device):
            image = _crop_image(frame, window, network.view_size(size)) / np.float32(255)
            features = _encode_image(network, variables, image)
        return cls(network, variables, device, size, window, image, features)

    def read_memory(self, model: Model, state: State, slot: int) -> Self:
        """Returns the view in which prompts refine the mask that `model` tracks for `slot`."""
        with _use_full_precision(self.network, self.device):
            features, logits = _read_memory(
                model, self.variables, self.features, state, np.int32(slot)
            )
        return dataclasses.replace(self, features=features, previous_logits=np.asarray(logits))

    def predict_logits(self, prompt: Prompt) -> np.ndarray:
        """Returns float32 [y, x] in the window, for a `prompt` in pixels of the frame."""
        if prompt not in self._logits:
            with _use_full_precision(self.network, self.device):
                coarse_logits = self._predict_coarse_logits(prompt)
                refine = functools.partial(_refine_logits, self.network, self.variables)
                logits = refine_boundary_tiles(refine, np.asarray(self.image), coarse_logits)
            if len(self._logits) == _POINT_BUCKET_SIZE:  # bounds the memory of a long series
                del self._logits[next(iter(self._logits))]
            self._logits[prompt] = logits
        return self._logits[prompt]

    def _predict_coarse_logits(self, prompt: Prompt) -> np.ndarray:
        """Returns float32 [y / 4, x / 4]. Several clicks refine the mask of the first one.

        SAM 2 is trained to see each further click together with the mask before it. The first
        click's mask serves as well as that of all earlier clicks, at a constant cost.
        """
        if prompt.box or self.previous_logits is not None:
            return self._decode_points(prompt, self.previous_logits)
        if (point := prompt.points[0]) not in self._first_logits:
            self._first_logits.clear()
            self._first_logits[point] = self._decode_points(Prompt(points=point), None)
        if len(prompt.points) + len(prompt.exclude) == 1:
            return self._first_logits[point]
        return self._decode_points(prompt, self._first_logits[point])

    def _decode_points(self, prompt: Prompt, previous_logits: np.ndarray | None) -> np.ndarray:
        arguments = self.features, *self._encode_points(prompt)
        has_previous = previous_logits is not None
        if previous_logits is None:
            previous_logits = np.zeros([x // 4 for x in self.image.shape[:2]], np.float32)
        return np.asarray(
            _decode_prompt(self.network, self.variables, arguments, previous_logits, has_previous)
        )

    def _encode_points(self, prompt: Prompt) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `points` and `labels` of `PromptableNetwork.decode_prompt`."""
        corners = np.reshape(prompt.box or (), (-1, 2))
        pixel_centers = np.reshape([*prompt.points, *prompt.exclude], (-1, 2)) + 0.5
        start, stop = self.window[:, ::-1] * self.frame_size[::-1]
        points = (np.concatenate([corners, pixel_centers]) - start) / (stop - start)
        labels = [PointLabel.TOP_LEFT, PointLabel.BOTTOM_RIGHT][: len(corners)]
        labels += [PointLabel.POSITIVE] * len(prompt.points)
        labels += [PointLabel.NEGATIVE] * len(prompt.exclude)
        padding = -len(labels) % _POINT_BUCKET_SIZE
        return (
            np.pad(points, ((0, padding), (0, 0))).astype(np.float32),
            np.array(labels + [PointLabel.PADDING] * padding, np.int32),
        )


@contextlib.contextmanager
def _use_full_precision(network: PromptableNetwork, device: Any) -> Iterator[None]:
    """Prompts are rare, and all later masks depend on them."""
    with use_device(device), jax.default_device(device), use_precision("highest", network.dtype):
        yield


_crop_image = jax.jit(crop_image, static_argnums=2)


@functools.partial(jax.jit, static_argnums=0, compiler_options=INFERENCE_OPTIONS)
def _encode_image(network: PromptableNetwork, variables: Variables, image: Array) -> Any:
    return network.encode(variables, image)


@functools.partial(jax.jit, static_argnums=0, compiler_options=INFERENCE_OPTIONS)
def _read_memory(
    model: Model, variables: Variables, features: Any, state: State, slot: Array
) -> tuple[Any, Array]:
    assert isinstance(model.network, PromptableNetwork)
    memory = Memory(state.bank, state.network, state.frame, model.bank)
    return model.network.condition_features(variables, features, memory, slot)


@functools.partial(jax.jit, static_argnums=0)
def _decode_prompt(
    network: PromptableNetwork,
    variables: Variables,
    arguments: tuple[Any, Array, Array],
    previous_logits: Array,
    has_previous: Array,
) -> Array:
    """One program decodes every kind of prompt, so that only the first prompt compiles."""
    features, points, labels = arguments
    decode = functools.partial(network.decode_prompt, variables, features, points, labels)
    return jax.lax.cond(has_previous, lambda: decode(previous_logits), lambda: decode(None))


@functools.partial(jax.jit, static_argnums=0)
def _refine_logits(
    network: PromptableNetwork, variables: Variables, image: Array, coarse_logits: Array
) -> Array:
    slots = Slots.for_target(jnp.ones(1, bool))
    return network.upsample_and_refine_logits(variables, image, coarse_logits[None], slots)[0][1]
