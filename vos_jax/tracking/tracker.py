"""`Tracker`: the stateful shell around `inference`, for any frame size and any object ids."""

import copy
import dataclasses
import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from data_pipelines.errors import InputError
from data_pipelines.prompts import Prompt
from vos_jax.inference import State
from vos_jax.model import Model
from vos_jax.ops.target import use_device
from vos_jax.settings import check_setting, diff_settings
from vos_jax.tracking import inputs, limits, saved_tracker
from vos_jax.tracking.batching import StepBatcher
from vos_jax.tracking.corrections import FrameCorrector
from vos_jax.tracking.frame_masks import FrameMasks
from vos_jax.tracking.inputs import FrameLike, MaskLike, ObjectIds
from vos_jax.tracking.precompile import start_step_compilation
from vos_jax.tracking.prompter import Prompter, load_prompter
from vos_jax.tracking.result import Result
from vos_jax.tracking.saved_tracker import SavedTracker
from vos_jax.tracking.slot_layout import SlotLayout
from vos_jax.tracking.stepper import DeviceStepper
from vos_jax.types import PathLike, Size
from vos_jax.weights.loading import load_weights
from vos_jax.weights.storage import Weights

type ObjectMasks = Mapping[int, Prompt | MaskLike]
type InputMask = MaskLike | ObjectMasks | None
# The arguments of one `Tracker.step`.
type Step = tuple[FrameLike, InputMask] | tuple[FrameLike, InputMask, ObjectIds]


class Tracker:
    """Tracks objects through one video, frame by frame, in fixed memory.

    ```
    tracker = Tracker.load()
    labels = tracker.step(frame, mask)
    labels = tracker.step(next_frame)
    ```

    Attributes:
      model: the network and the memory policy.
      state: the recurrent state, or None while no object is tracked. The next step takes over its
        buffers.
      frame_count: the number of frames taken so far, which is the index of the next.
    """

    def __init__(self, weights: Weights | PathLike | None = None, device: Any = None) -> None:
        """Puts the weights on the device.

        Args:
          weights: a `Weights`, or a source for `load_weights`.
          device: a `jax.Device`, or a name such as "cpu" or "gpu:1". By default, JAX's first.
        """
        device = inputs.resolve_device(device)
        if not isinstance(weights, Weights | str | os.PathLike | None):
            raise InputError(
                f"weights must be a Weights, a preset or a path, not a {type(weights).__name__}; "
                'for settings, call Tracker.load("sam2", {"bank.recent": 2})'
            )
        weights = weights if isinstance(weights, Weights) else load_weights(weights)
        self.model = weights.model
        self._stepper = DeviceStepper(weights.model, weights.variables, device)
        self._weights = dataclasses.replace(weights, variables=self._stepper.variables)
        self._reserved_slots = 0
        self.reset()

    @classmethod
    def load(
        cls,
        source: Weights | PathLike | None = None,
        settings: Mapping[str, Any] | None = None,
        device: Any = None,
    ) -> Self:
        """Returns a tracker on `device`, with `load_weights(source, settings)`."""
        if not isinstance(settings, Mapping | None):
            raise InputError(
                f"settings must be a dict, not {settings!r}; "
                'call Tracker.load("sam2", {"bank.recent": 2}, device="cpu")'
            )
        if isinstance(source, str | os.PathLike | None):
            return cls(load_weights(source, settings), device)
        if settings and isinstance(source, Weights):
            source = dataclasses.replace(source, model=source.model.override(settings))
        return cls(source, device)

    @classmethod
    def restore(
        cls, path: PathLike, weights: Weights | PathLike | None = None, device: Any = None
    ) -> Self:
        """Returns the tracker that `save` wrote, with its settings.

        Args:
          path: the file.
          weights: needed only if the weights that the file names have moved, or came from no file.
          device: as for the constructor.
        """
        with saved_tracker.prefix_restore_errors(path):
            saved = saved_tracker.read_tracker(path)
            weights = weights or saved.weights
            if weights is None:
                raise InputError("its weights came from no file, so pass them too")
            if not isinstance(weights, Weights):
                weights = load_weights(weights, saved.settings)
            model = Model.from_settings(saved.settings)
            tracker = cls(dataclasses.replace(weights, model=model), device)
            tracker.resume(saved)
        return tracker

    @property
    def object_ids(self) -> list[int]:
        """The tracked objects, in the order in which they were added."""
        return list(self._ids)

    @functools.cached_property
    def prompter(self) -> Prompter:
        """Converts boxes and points to masks. Its weights are loaded on first use."""
        return load_prompter(self._weights, self._stepper.device)

    def reset(self) -> None:
        """Discards the video and its objects. Reserved slots stay reserved."""
        self.state: State | None = None
        self.frame_count = 0
        self._ids: list[int] = []  # of objects 1, 2, 3... of the state
        self._absent_ids: set[int] = set()  # of the latest frame; their slots are inactive
        self._size: Size | None = None
        self._latest_result: Result | None = None
        self._corrector: FrameCorrector | None = None  # for the next frame
        self._mask_converter = inputs.MaskConverter()

    def step(self, frame: FrameLike, mask: InputMask = None, absent: ObjectIds = ()) -> np.ndarray:
        """Segments the next frame. A refused argument leaves the tracker unchanged.

        Args:
          frame: RGB uint8 [y, x, 3], a PIL image, a path or a torch tensor.
          mask: adds or corrects the objects in it. An array of ids [y, x], with 0 for none; a
            path, a PIL image or the result of `read_mask`; or, by id, a bool mask or a `Prompt`.
            Those may overlap. Points without a box refine a tracked object's mask, and an empty
            mask declares it absent.
          absent: tracked objects that are not in this frame. They are neither searched for nor
            memorized here, and are searched for again in the next frame.

        Returns:
          Object ids [y, x], in the smallest unsigned dtype that holds them.
        """
        return self._dispatch_step(frame, mask, absent).labels

    def track(self, pairs: Iterable[Step]) -> Iterator[Result]:
        """Takes one step for each `(frame, mask or None)` or `(frame, mask, absent)`.

        Each result is yielded as soon as its step is dispatched. The device works while the caller
        does, until the caller reads the result. Once an object is tracked, bare frames do too.
        """
        example = "as in track(zip(frames, itertools.chain([mask], itertools.repeat(None))))"
        if isinstance(pairs, str | os.PathLike) or not isinstance(pairs, Iterable):
            raise InputError(f"track takes (frame, mask or None) pairs, {example}, not {pairs!r}")
        for item in pairs:
            if isinstance(item, tuple | list) and 1 <= len(item) <= 3:
                yield self._dispatch_step(*item)
            elif self._ids and not isinstance(item, tuple):
                yield self._dispatch_step(item)
            else:
                raise InputError(f"track takes (frame, mask or None) pairs, {example}")

    def preview(
        self, frame: FrameLike, masks: ObjectMasks | None = None, absent: ObjectIds = ()
    ) -> dict[int, np.ndarray]:
        """Returns bool masks [y, x] by id for the next frame, and leaves the tracker unchanged.

        The first click on a tracked object encodes the frame for all further clicks.

        Args:
          frame: as for `step`.
          masks: by id, a mask or a `Prompt`. These objects get the masks that `step` would give
            them, and the others their tracked masks.
          absent: as for `step`.
        """
        image = inputs.validate_frame(frame, self._size)
        absent_ids = self._parse_tracked_ids(absent, "preview(frame, absent=[1, 2])")
        if not isinstance(masks, Mapping | None):
            raise InputError("preview takes masks by id, as in preview(frame, {1: Prompt(...)})")
        input_masks, refined = self._compute_object_masks(image, masks or {}, absent_ids)
        if self.state is None:
            return input_masks
        corrector = self._get_corrector(image, absent_ids)
        if refined:
            corrector.encode_windows(self.prompter)
        return corrector.result.get_masks() | input_masks

    def get_masks(self) -> dict[int, np.ndarray]:
        """Returns the latest frame's bool masks [y, x] by id. They may overlap."""
        return self._get_latest_result().get_masks()

    def probabilities(self) -> dict[int, np.ndarray]:
        """Returns the latest frame's soft masks by id, 0 being the background: float32 [y, x]."""
        return self._get_latest_result().probabilities()

    def remove(self, object_id: int) -> None:
        """Stops tracking an object, and frees its memory. The others keep theirs."""
        removed_ids = self._parse_tracked_ids(object_id, "remove(1)")
        if not removed_ids or self._size is None:
            raise InputError(f"remove needs an object id, as in remove(1), not {object_id!r}")
        self._assign_slots([i for i in self._ids if i not in removed_ids], self._size)

    def reserve(self, size: Size, objects: int) -> None:
        """Allocates slots and compiles now, so that no later step with these limits compiles.

        Args:
          size: the height and width of the frames.
          objects: the most objects that will be tracked at a time. On an accelerator, an unused
            slot costs as much time as a used one.
        """
        size = self._validate_layout_arguments(size, objects)
        warmup = copy.copy(self)
        warmup.reset()
        warmup._reserved_slots = objects
        frame, mask = np.zeros((*size, 3), np.uint8), np.ones(size, np.uint8)
        # Every program: a first object, a second one, an absence and a return.
        for step_mask, absent in (mask, ()), (min(objects, 2) * mask, ()), (None, 1), (None, ()):
            warmup.step(frame, step_mask, absent)
        self._reserved_slots = objects
        if self._size is not None:
            self._assign_slots(self._ids, self._size)

    def start_compilation(self, size: Size, objects: int) -> None:
        """Starts a thread that compiles the step with an input mask. That step waits for it.

        Args:
          size: the height and width of the frames.
          objects: the number of objects in the first mask.
        """
        size = self._validate_layout_arguments(size, objects)
        start_step_compilation(self._stepper, self._get_layout(size, objects))

    def check_room(self, size: Size, objects: int) -> None:
        """Raises InputError if frames of `size` (height, width) with `objects` exceed a limit."""
        size = size[0], size[1]
        limits.check_limits(size, objects)
        self.model.get_capacity(self.model.network.working_size(size), objects)
        bank_shapes = self._get_layout(size, objects).get_state_shapes().bank
        limits.check_memory(bank_shapes, self._stepper.device)

    def use_batcher(self, batcher: StepBatcher | None) -> None:
        """Sends the steps without an input mask through `batcher`, which other trackers share."""
        self._stepper.batcher = batcher

    def save(self, path: PathLike) -> None:
        """Writes all that `restore` needs to continue after the latest frame."""
        self.model.check_registered()
        saved_tracker.write_tracker(path, self.snapshot())

    def snapshot(self) -> SavedTracker:
        """Returns what `save` writes, in host memory."""
        return SavedTracker(
            weights=self._weights.source,
            weights_sha256=self._weights_sha256,
            settings=self.model.settings(),
            ids=self.object_ids,
            size=list(self._size) if self._size else None,
            frames=self.frame_count,
            reserved_slots=self._reserved_slots,
            tensors={} if self.state is None else saved_tracker.serialize_state(self.state),
        )

    def resume(self, saved: SavedTracker) -> None:
        """Continues from a `snapshot` of a tracker with the same weights and settings."""
        if saved.weights_sha256 != self._weights_sha256:
            raise InputError(f"it needs other weights, with the SHA-256 {saved.weights_sha256}")
        stored_settings = Model.from_settings(saved.settings).settings()
        for name, (old, new) in diff_settings(stored_settings, self.model.settings()).items():
            raise InputError(f"{name} is {old!r} in the snapshot and {new!r} in this tracker")
        size, state = (saved.size[0], saved.size[1]) if saved.size else None, None
        if size and saved.ids:
            limits.check_limits(size, max(len(saved.ids), saved.reserved_slots))
            layout = SlotLayout.from_object_count(
                self.model, size, len(saved.ids), saved.reserved_slots
            )
            limits.check_memory(layout.get_state_shapes().bank, self._stepper.device)
            state = saved_tracker.deserialize_state(
                saved.tensors, layout.get_state_shapes(), self.model.network
            )
        self.reset()
        self.state = jax.device_put(state, self._stepper.device)
        self._ids, self._size, self.frame_count = list(saved.ids), size, saved.frames
        self._reserved_slots = saved.reserved_slots
        self._absent_ids = {i for i in self._ids if state and not state.active[self._get_slot(i)]}

    @functools.cached_property
    def _weights_sha256(self) -> str:
        return self._weights.digest()

    def _dispatch_step(
        self, frame: FrameLike, mask: InputMask = None, absent: ObjectIds = ()
    ) -> Result:
        """Validates the arguments of `step`, and starts the device on them."""
        image = inputs.validate_frame(frame, self._size)
        size = image.shape[0], image.shape[1]
        absent_ids = self._parse_tracked_ids(absent, "step(frame, absent=[1, 2])")
        if isinstance(mask, Mapping):
            object_masks, fractions = self._compute_object_masks(image, mask, absent_ids)
            masks = None
            if mask:
                masks = self._register_object_masks(object_masks, fractions, size, absent_ids)
            absent_ids |= {i for i in self._ids if i in object_masks and not object_masks[i].any()}
        else:
            masks = None if mask is None else self._register_id_map(mask, size, absent_ids)
        self.frame_count += 1
        self._size = size
        self._corrector = None
        ids = self._get_id_table()
        if self.state is None:
            self._latest_result = Result(ids, size)
            return self._latest_result
        stepper, state = self._stepper, self._apply_absences(self.state, absent_ids)
        with use_device(stepper.device):
            self.state, output = stepper.run_step(state, stepper.upload_frame(image), masks)
            self._absent_ids = absent_ids
            self._latest_result = Result(ids, size, output, masks)
        return self._latest_result

    def _apply_absences(self, state: State, absent_ids: set[int]) -> State:
        """Returns `state` with the slots of exactly the `absent_ids` inactive."""
        if absent_ids == self._absent_ids:
            return state
        active = state.active | self._get_slot_mask(state, self._absent_ids)
        return state.replace(active=active & ~self._get_slot_mask(state, absent_ids))

    def _get_corrector(self, image: np.ndarray, absent_ids: set[int]) -> FrameCorrector:
        assert self.state is not None
        corrector, state = self._corrector, self._apply_absences(self.state, absent_ids)
        if not (
            corrector
            and np.array_equal(corrector.state.active, state.active)
            and np.array_equal(corrector.image, image)
        ):
            corrector = FrameCorrector(self._stepper, state, self._get_id_table(), image.copy())
        self._corrector = corrector
        return corrector

    def _get_id_table(self) -> np.ndarray:
        """Returns 0 and the tracked ids, in the smallest unsigned dtype."""
        return np.array([0, *self._ids], np.min_scalar_type(max(self._ids, default=0)))

    def _get_latest_result(self) -> Result:
        if self._latest_result is None:
            raise InputError("there are no masks until a frame has been segmented")
        return self._latest_result

    def _register_id_map(
        self, mask: MaskLike, size: Size, absent_ids: set[int]
    ) -> FrameMasks | None:
        """Assigns slots to the new ids of `mask`. Returns None if it is empty."""
        ids, converter = self._mask_converter.convert_mask(mask, size, self._ids)
        mask_ids = [int(value) for value in np.unique(ids[ids > 0])]
        self._register_ids(mask_ids, size, absent_ids)
        self._mask_converter = converter
        numbers = np.zeros(size, np.uint8)
        for object_id in mask_ids:
            numbers[ids == object_id] = self._ids.index(object_id) + 1
        return FrameMasks(numbers[None], may_overlap=False) if mask_ids else None

    def _compute_object_masks(
        self, image: np.ndarray, sources: ObjectMasks, absent_ids: set[int]
    ) -> tuple[dict[int, np.ndarray], dict[int, float]]:
        """Returns, by id, the bool masks [y, x] and `FrameMasks.contradicted_fractions`."""
        fractions = {}
        masks, prompts = inputs.parse_object_masks(sources, (image.shape[0], image.shape[1]))
        for object_id, prompt in prompts.items():
            if object_id in self._ids and not prompt.box and not prompt.restart:
                corrector = self._get_corrector(image, absent_ids - {object_id})
                masks[object_id] = mask = corrector.refine_mask(object_id, prompt, self.prompter)
                fractions[object_id] = corrector.measure_contradiction(object_id, mask)
            else:
                masks |= self.prompter.get_masks(image, {object_id: prompt})
        return masks, fractions

    def _register_object_masks(
        self,
        masks: dict[int, np.ndarray],
        contradicted_fractions: dict[int, float],
        size: Size,
        absent_ids: set[int],
    ) -> FrameMasks | None:
        """Assigns slots to the new ids of the non-empty `masks`. Returns the step's input."""
        mask_ids = sorted(i for i, mask in masks.items() if mask.any())
        self._register_ids(mask_ids, size, absent_ids)
        numbers = {i: self._ids.index(i) + 1 for i in (*mask_ids, *contradicted_fractions)}
        if not numbers:
            return None
        return dataclasses.replace(
            FrameMasks.from_object_masks({number: masks[i] for i, number in numbers.items()}),
            contradicted_fractions={numbers[i]: x for i, x in contradicted_fractions.items()},
        )

    def _register_ids(self, mask_ids: list[int], size: Size, absent_ids: set[int]) -> None:
        if not mask_ids and self._size is None:
            raise InputError("the first mask is empty: every pixel is 0")
        if conflicts := absent_ids.intersection(mask_ids):
            raise InputError(f"object {min(conflicts)} is listed in absent, but the mask shows it")
        if new_ids := [object_id for object_id in mask_ids if object_id not in self._ids]:
            self._assign_slots(self._ids + new_ids, size)

    def _assign_slots(self, ids: list[int], size: Size) -> None:
        """Makes `ids` the tracked objects. Those that were tracked before keep their memory."""
        state, device = None, self._stepper.device
        if ids:
            self.check_room(size, len(ids))
            layout = self._get_layout(size, len(ids))
            numbers = [self._ids.index(i) + 1 if i in self._ids else 0 for i in ids]
            with use_device(device):
                if self.state is None:
                    state = layout.create_state(device)
                else:
                    state = layout.remap_state(self.state, numbers, device)
        self.state, self._ids, self._corrector = state, ids, None
        self._absent_ids = self._absent_ids.intersection(ids)

    def _validate_layout_arguments(self, size: Size, objects: int) -> Size:
        """Returns the height and width in `size`, which may be `frame.shape`."""
        check_setting(np.shape(size) in ((2,), (3,)), "size", size, "(height, width)")
        check_setting(objects >= 1, "objects", objects, "at least 1")
        self.check_room(size, objects)
        return size[0], size[1]

    def _get_layout(self, size: Size, object_count: int) -> SlotLayout:
        return SlotLayout.from_object_count(self.model, size, object_count, self._reserved_slots)

    def _parse_tracked_ids(self, ids: ObjectIds, example: str) -> set[int]:
        parsed_ids = set(inputs.parse_object_ids(ids, example))
        if unknown_ids := parsed_ids - set(self._ids):
            raise InputError(
                f"object {min(unknown_ids)} is not being tracked; the tracked ids are {self._ids}"
            )
        return parsed_ids

    def _get_slot(self, object_id: int) -> int:
        return self._ids.index(object_id) + self.model.network.has_background

    def _get_slot_mask(self, state: State, ids: Collection[int]) -> np.ndarray:
        """Returns bool [slot]: the slots of `ids`."""
        return np.isin(np.arange(len(state.active)), [self._get_slot(i) for i in ids])
