"""Test-time augmentation: one tracker per scale and flip, whose probabilities are averaged."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from vos_jax.evaluation.protocol import InputMask
from vos_jax.tracking.batching import StepBatcher
from vos_jax.tracking.resizing import overlay_input_mask, resize_image, resize_mask
from vos_jax.tracking.result import Result
from vos_jax.tracking.tracker import Tracker
from vos_jax.types import Size
from vos_jax.weights.storage import Weights

# RGB uint8 [H, W, 3], and the masks of the objects that start on that frame.
type TrackerInput = tuple[np.ndarray, InputMask | None]


class EnsembleTracker:
    """Tracks each augmented view of a video with a separate tracker and bank."""

    def __init__(
        self,
        weights: Weights,
        device: jax.Device | None = None,
        flip: bool = False,
        scales: tuple[float, ...] = (1.0,),
    ):
        """Creates one tracker per view.

        Args:
          weights: the model and its variables.
          device: where all views run; by default the first device.
          flip: whether to add a horizontally flipped view at each scale.
          scales: the multiples of the network's working size to track at.
        """
        flips = (False, True) if flip else (False,)
        self._views = [
            _ViewTracker(weights, device, *view) for view in itertools.product(scales, flips)
        ]

    def use_batcher(self, batcher: StepBatcher | None) -> None:
        """Calls `Tracker.use_batcher` for every view."""
        for view in self._views:
            view.tracker.use_batcher(batcher)

    def track_frames(self, inputs: Iterator[TrackerInput]) -> Iterator["Result | EnsembleResult"]:
        """Tracks a new video. A result waits for the device only when it is read."""
        inputs = ((frame, _drop_empty_mask(mask)) for frame, mask in inputs)
        if len(self._views) == 1 and self._views[0].scale == 1:
            yield from self._views[0].track_frames(inputs)
            return
        originals, *copies = itertools.tee(inputs, 1 + len(self._views))
        streams = [view.track_frames(copy) for view, copy in zip(self._views, copies, strict=True)]
        for *results, (frame, mask) in zip(*streams, originals, strict=True):
            yield EnsembleResult(self._views, results, (frame.shape[0], frame.shape[1]), mask)


@dataclasses.dataclass(frozen=True)
class EnsembleResult:
    """One frame's results from all views, combined on first access."""

    views: Sequence["_ViewTracker"]
    results: Sequence[Result]
    size: Size
    input_mask: InputMask | None

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Object ids [H, W] with the highest mean probability."""
        labels = self.results[0].ids[self._compute_mean_probabilities().argmax(axis=0)]
        if isinstance(self.input_mask, np.ndarray):
            return overlay_input_mask(labels, self.input_mask)
        return labels

    def get_masks(self) -> dict[int, np.ndarray]:
        """Returns bool [H, W] by id: an object's labels, and where its mean probability is high."""
        probabilities, ids = self._compute_mean_probabilities(), self.results[0].ids.tolist()
        numbers = probabilities.argmax(axis=0)
        masks = {i: (numbers == n) | (probabilities[n] > 0.5) for n, i in enumerate(ids) if n}
        return masks | self.input_mask if isinstance(self.input_mask, dict) else masks

    @property
    def bank(self) -> dict[str, int]:
        """The bank statistics of the first view."""
        return self.results[0].bank

    def _compute_mean_probabilities(self) -> np.ndarray:
        """Returns float32 [1 + object, H, W]."""
        pairs = zip(self.views, self.results, strict=True)
        planes = (view.restore_probabilities(result, self.size) for view, result in pairs)
        return functools.reduce(np.add, planes) / len(self.views)


class _ViewTracker:
    """A tracker whose input is scaled, flipped horizontally, or both."""

    def __init__(
        self, weights: Weights, device: jax.Device | None, scale: float, is_flipped: bool
    ) -> None:
        self.scale, self._x_step = scale, -1 if is_flipped else 1
        if scale != 1:
            model = dataclasses.replace(weights.model, network=weights.model.network.resized(scale))
            weights = Weights(model, weights.variables)
        self.tracker = Tracker(weights, device)

    def track_frames(self, inputs: Iterator[TrackerInput]) -> Iterator[Result]:
        self.tracker.reset()
        return self.tracker.track(itertools.starmap(self._augment_input, inputs))

    def restore_probabilities(self, result: Result, size: Size) -> np.ndarray:
        """Returns float32 [1 + object, H, W] at the original frame's size and orientation."""
        planes = [resize_image(plane, size) for plane in result.probabilities().values()]
        return np.stack(planes)[..., :: self._x_step]

    def _augment_input(self, frame: np.ndarray, mask: InputMask | None) -> TrackerInput:
        size = frame.shape[0], frame.shape[1]
        scaled_size = max(1, round(size[0] * self.scale)), max(1, round(size[1] * self.scale))
        network = self.tracker.model.network
        # A network that never upsamples its input would otherwise ignore a scale above 1.
        if network.working_size(scaled_size) != network.working_size(size):
            frame = resize_image(frame, scaled_size)
            mask = _map_mask(
                lambda x: resize_mask(x.astype(np.int32), scaled_size).astype(x.dtype), mask
            )
        return frame[:, :: self._x_step], _map_mask(lambda x: x[:, :: self._x_step], mask)


def _map_mask(
    function: Callable[[np.ndarray], np.ndarray], mask: InputMask | None
) -> InputMask | None:
    if isinstance(mask, dict):
        return {object_id: function(x) for object_id, x in mask.items()}
    return None if mask is None else function(mask)


def _drop_empty_mask(mask: InputMask | None) -> InputMask | None:
    # A meta file may list an object that its mask lacks, and a box may yield no pixels. `Tracker`
    # rejects an empty first mask; here the object scores 0 and the run continues.
    if isinstance(mask, dict):
        return {object_id: x for object_id, x in mask.items() if x.any()} or None
    return mask if mask is not None and mask.any() else None
