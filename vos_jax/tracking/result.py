"""One frame's result, from the step's logits to masks with the frame's size and ids."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.errors import InputError
from vos_jax.inference.pasting import ViewLogits
from vos_jax.ops.target import dispatch_by_platform
from vos_jax.policies import BankStatistics
from vos_jax.slots import ABSENT
from vos_jax.tracking.compiled import StepOutput
from vos_jax.tracking.frame_masks import FrameMasks
from vos_jax.types import Size


@dataclasses.dataclass
class Result:
    """One frame's result. The device may still be computing it; reading it blocks until then.

    Only the labels are copied to the host before they are read.

    Attributes:
      ids: [1 + object]: 0, and then the id of each object number.
      size: the height and width of the input frame.
      output: the step's output, or None if no object is tracked. Objects past `ids` are padding.
      input_masks: the frame's input masks, if it had any.
    """

    ids: np.ndarray
    size: Size
    output: StepOutput | None = None
    input_masks: FrameMasks | None = None

    def __post_init__(self) -> None:
        if self.output is not None:
            self._device_numbers = _compute_numbers(self.output.logits, self.size)
            self._device_numbers.copy_to_host_async()

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """[y, x]: each pixel's object id, or 0. Where objects overlap, it is the smaller's."""
        if self.ids.dtype == np.uint8 and np.array_equal(self.ids, range(len(self.ids))):
            return self._numbers.copy()
        return self.ids.take(self._numbers)

    @property
    def bank(self) -> dict[str, int]:
        """The bank's `size`, and how many entries were `merged`, `evicted` and `expired`."""
        if self.output is None:
            return dict.fromkeys(BankStatistics._fields, 0)
        return dict(zip(BankStatistics._fields, self.output.bank.tolist(), strict=True))

    @functools.cached_property
    def presence(self) -> dict[int, float]:
        """By id, the probability that the object is in the frame."""
        return self._read_scores(0)

    @functools.cached_property
    def confidence(self) -> dict[int, float]:
        """By id, the estimated quality of the mask, from 0 to 1; 0 if it is empty."""
        return self._read_scores(1)

    def get_masks(self) -> dict[int, np.ndarray]:
        """Returns each tracked object's bool mask [y, x] by id. They may overlap."""
        return dict(self.iterate_masks())

    def iterate_masks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the items of `get_masks`, in memory that does not grow with the objects."""
        return ((object_id, self.get_mask(object_id)) for object_id in self.ids[1:].tolist())

    def get_mask(self, object_id: int) -> np.ndarray:
        """Returns one value of `get_masks`."""
        if object_id not in (ids := self.ids.tolist()):
            raise InputError(f"object {object_id!r} is not in this result; its ids are {ids[1:]}")
        number = ids.index(object_id)
        if (mask := self._get_input_mask(number)) is None:
            mask = self._numbers == number
            if self._overlaps[number].any():
                mask |= self._overlaps[number][self._numbers] & (self._paste_logits(number) > 0)
        return mask

    def probabilities(self) -> dict[int, np.ndarray]:
        """Returns soft masks by id, 0 being the background: float32 [y, x].

        They sum to 1, except that objects that overlap do not lower each other's probability.
        """
        return dict(self._iterate_softmax(functools.cache(self._get_logits)))

    def iterate_probabilities(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the items of `probabilities`, in memory that does not grow with the objects."""
        return self._iterate_softmax(self._get_logits)

    @functools.cached_property
    def _numbers(self) -> np.ndarray:
        """uint8 [y, x]: indices into `ids`. Each object with an input mask is exactly as given."""
        if self.output is None:
            return np.zeros(self.size, np.uint8)
        numbers = np.asarray(self._device_numbers)
        if self.input_masks is None:
            return numbers
        given = self.input_masks.flatten_layers()
        # A tracked part stays on top of the input mask of its whole.
        is_on_top = self._overlaps & (self._areas[:, None] < self._areas)
        return np.where((given == 0) | is_on_top[numbers, given], numbers, given)

    @functools.cached_property
    def _overlaps(self) -> np.ndarray:
        """bool [number, number]."""
        if self.output is None:
            return np.zeros((1, 1), bool)
        return np.pad(np.asarray(self.output.logits.overlaps), (1, 0))

    @functools.cached_property
    def _areas(self) -> np.ndarray:
        """float32 [number]."""
        assert self.output is not None
        return np.pad(np.asarray(self.output.logits.areas), (1, 0))

    def _read_scores(self, row: int) -> dict[int, float]:
        scores = [] if self.output is None else np.asarray(self.output.scores)[row].tolist()
        return dict(zip(self.ids[1:].tolist(), scores, strict=False))

    def _get_input_mask(self, number: int) -> np.ndarray | None:
        mask = self.input_masks.get_mask(number) if self.input_masks and number else None
        return mask if mask is not None and mask.any() else None

    def _paste_logits(self, number: int) -> np.ndarray:
        if self.output is None or not number:
            return np.zeros(self.size, np.float32)
        return np.asarray(_paste_object(self.output.logits, np.int32(number - 1), self.size))

    def _get_logits(self, number: int) -> np.ndarray:
        """Returns float32 [y, x]. The input masks override the prediction."""
        if (mask := self._get_input_mask(number)) is not None:
            return np.where(mask, np.float32(1e4), np.float32(-np.inf))
        return self._paste_logits(number)

    def _iterate_softmax(
        self, get_logits: Callable[[int], np.ndarray]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each id and its softmax over the objects that it does not overlap."""

        @functools.lru_cache(maxsize=2)
        def compute_normalizer(numbers: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
            max_logit = functools.reduce(np.maximum, map(get_logits, numbers))
            terms = (np.exp(get_logits(number) - max_logit) for number in numbers)
            return max_logit, functools.reduce(np.add, terms)

        for number, object_id in enumerate(self.ids.tolist()):
            rivals = np.flatnonzero(~self._overlaps[number, : len(self.ids)])
            max_logit, denominator = compute_normalizer(tuple(rivals.tolist()))
            yield object_id, np.exp(get_logits(number) - max_logit) / denominator


_paste_object = jax.jit(ViewLogits.paste_object, static_argnames="size")


@functools.partial(jax.jit, static_argnames="size")
def _compute_numbers(logits: ViewLogits, size: Size) -> Array:
    """Leaves out the objects with an input mask, whose blurred logits would erode the others."""

    def paste_object(index: Array) -> Array:
        return jnp.where(logits.given[index], ABSENT, logits.paste_object(index, size))

    return dispatch_by_platform(lambda: logits.compute_labels(size, paste_object))
