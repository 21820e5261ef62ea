"""`FrameCorrector`: refines the tracked masks of the next frame by clicks."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from data_pipelines.prompts import Point, Prompt
from vos_jax.inference import State
from vos_jax.inference.cropping import uncrop_logits
from vos_jax.inference.input_masks import INPUT_MASK_LOGIT
from vos_jax.networks.base import PromptableNetwork
from vos_jax.ops.target import use_device
from vos_jax.slots import ABSENT
from vos_jax.tracking import resizing
from vos_jax.tracking.click_regions import (
    find_certain_pixels,
    find_nearest_pixels,
    find_rival_pixels,
    get_pixel,
    limit_uncertain_edit,
    measure_depth,
    merge_clicked_region,
)
from vos_jax.tracking.prompt_decoding import PromptedView
from vos_jax.tracking.prompter import Prompter
from vos_jax.tracking.result import Result
from vos_jax.tracking.stepper import DeviceStepper
from vos_jax.window import FULL_FRAME_WINDOW

_uncrop_logits = jax.jit(uncrop_logits, static_argnums=2)
# A click that is nearer than these to the boundary asks for a detail, and not for a part.
_MIN_REMOVAL_DEPTH = 0.01  # of the frame's longer side, which sets the precision of a click
_MIN_ADDITION_DEPTH = 0.05  # of the window's; beside the mask, the segment is often a neighbor
_DETAIL_RADIUS_RATIO = 1.5  # to the click's distance from the boundary
_MAX_DETAIL_RADIUS = 0.03  # of the window's longer side
_MAX_PART_FRACTION = 0.8  # of the mask with the part; a larger segment is a whole object
_MIN_CERTAIN_LOGIT = 3.0  # the median margin of a certain edit; a probability of 95%
_BACKGROUND_LOGIT = -4.0  # below it, the memory has learned that a pixel is not the object's
_SMOOTHING_SIGMA = 0.012  # of a view's height; it removes the grid pattern of the decoder's logits

type _Edit = tuple[tuple[Point, ...], np.ndarray]  # clicks of one sign, and the mask after them


@dataclasses.dataclass
class FrameCorrector:
    """Tracks one frame without changing the state, and keeps its features for further clicks.

    Attributes:
      stepper: the tracker's.
      state: the state before the frame.
      ids: [1 + object]: 0, and then the id of each object.
      image: the frame, RGB uint8 [y, x, 3].
    """

    stepper: DeviceStepper
    state: State
    ids: np.ndarray
    image: np.ndarray
    # By the window's bytes, the views without memory; and by that and an id, those with it.
    _plain_views: dict[bytes, PromptedView] = dataclasses.field(default_factory=dict)
    _tracked_views: dict[tuple[bytes, int], PromptedView] = dataclasses.field(default_factory=dict)
    # By id and sign.
    _edits: dict[tuple[int, bool], _Edit] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def result(self) -> Result:
        """The frame's result without any input mask."""
        with use_device(self.stepper.device):
            state = jax.tree.map(jnp.copy, self.state)
            _, output = self.stepper.run_step(state, self.stepper.upload_frame(self.image), None)
            return Result(self.ids, (self.image.shape[0], self.image.shape[1]), output)

    def encode_windows(self, prompter: Prompter) -> None:
        """Computes every view that a click on this frame may need, so that none waits for it."""
        for object_id, window in zip(self.ids[1:].tolist(), self._windows, strict=True):
            self._get_tracked_view(object_id, window, prompter)
            self._get_tracked_view(object_id, FULL_FRAME_WINDOW, prompter)

    def refine_mask(self, object_id: int, prompt: Prompt, prompter: Prompter) -> np.ndarray:
        """Returns bool [y, x]: the tracked mask of `object_id`, after the clicks of `prompt`.

        Each click edits the result of the earlier clicks of its sign, so it never undoes them.
        """
        mask = self.result.get_mask(object_id)
        grown = self._apply_clicks(object_id, prompt.points, True, prompter)
        shrunk = self._apply_clicks(object_id, prompt.exclude, False, prompter)
        result, is_changed = np.where(mask, shrunk, grown), grown & ~shrunk
        for is_positive, clicks in (True, prompt.points), (False, prompt.exclude):
            for click in clicks:
                if get_pixel(result, click) != is_positive:
                    window = self._choose_window(object_id, prompt.points + prompt.exclude)
                    view = self._get_plain_view(window, prompter)  # the memory would revert all
                    result = self._revert_segment(result, is_changed, view, prompt, click)
        return result

    def measure_contradiction(self, object_id: int, mask: np.ndarray) -> float:
        """Returns the fraction of an object in which its refined `mask` contradicts the memory.

        It counts the removed pixels, and the added pixels that were tracked as certain background.
        The memory makes no claim outside the object's window, or if the object was not found.

        Args:
          object_id: a tracked object.
          mask: bool [y, x], from `refine_mask`.
        """
        if not (tracked := self.result.get_mask(object_id)).any():
            return 0.0
        rejected = mask & ~tracked & self._find_background(object_id)
        return float((tracked & ~mask).sum() / tracked.sum() + rejected.sum() / max(mask.sum(), 1))

    @property
    def _windows(self) -> np.ndarray:
        """float32 [object, 2, 2]: the windows in which the objects were tracked."""
        assert self.result.output is not None
        return np.asarray(self.result.output.logits.windows)[: len(self.ids) - 1]

    def _get_index(self, object_id: int) -> int:
        return self.ids.tolist().index(object_id) - 1

    def _find_background(self, object_id: int) -> np.ndarray:
        """Returns bool [y, x]: the pixels that were tracked as certainly not the object's."""
        assert self.result.output is not None
        planes, index = np.asarray(self.result.output.logits.planes), self._get_index(object_id)
        logits = self._uncrop_plane(planes[1 + index] - planes[0], self._windows[index])
        return (logits > ABSENT / 2) & (logits < _BACKGROUND_LOGIT)

    def _choose_window(self, object_id: int, clicks: Sequence[Point]) -> np.ndarray:
        """Returns the object's window if it contains all `clicks`, and else the whole frame."""
        window = self._windows[self._get_index(object_id)]
        positions = np.array(clicks)[:, ::-1] / self.result.size
        is_inside = ((window[0] <= positions) & (positions < window[1])).all()
        return window if is_inside else FULL_FRAME_WINDOW

    def _apply_clicks(
        self, object_id: int, clicks: tuple[Point, ...], is_positive: bool, prompter: Prompter
    ) -> np.ndarray:
        """Returns the tracked mask [y, x] after each of `clicks`, which have one sign, in order."""
        applied, mask = self._edits.get((object_id, is_positive), ((), None))
        if mask is None or clicks[: len(applied)] != applied:
            applied, mask = (), self.result.get_mask(object_id)
        for count, click in enumerate(clicks[len(applied) :], len(applied) + 1):
            if get_pixel(mask, click) != is_positive:
                mask = self._apply_last_click(object_id, mask, clicks[:count], prompter)
        self._edits[object_id, is_positive] = clicks, mask
        return mask

    def _apply_last_click(
        self, object_id: int, mask: np.ndarray, clicks: tuple[Point, ...], prompter: Prompter
    ) -> np.ndarray:
        """Returns `mask` [y, x] after the last of `clicks`. They have one sign."""
        click, window = clicks[-1], self._choose_window(object_id, clicks)
        is_positive = not get_pixel(mask, click)
        plain_view = self._get_plain_view(window, prompter)
        view = self._get_tracked_view(object_id, window, prompter)
        prompt = Prompt(points=clicks) if is_positive else Prompt(exclude=clicks)
        logits = self._predict_logits(view, prompt)
        proposal = logits > 0
        if get_pixel(proposal, click) != is_positive:  # the memory outvoted the click
            view, prompt = plain_view, Prompt(points=click)
            proposal, _ = self._toggle_segment(mask, view, click)
        if is_positive:
            for rival_id, lost in self._iterate_rivals(object_id, proposal & ~mask):
                smoothed = _smooth_logits(view.predict_logits(prompt))
                own_logits = self._uncrop_plane(smoothed, view.window)
                rival_logits = self._compute_coarse_logits(rival_id, prompter)
                proposal = proposal & ~(lost & find_rival_pixels(own_logits, rival_logits, click))
        else:
            tracked_logits = self._compute_coarse_logits(object_id, prompter)
            proposal = proposal | find_certain_pixels(tracked_logits, click)
        edited = merge_clicked_region(mask, proposal, click)
        if np.array_equal(limited := limit_uncertain_edit(mask, edited, click), edited):
            return edited
        # Beyond its limit, an edit needs the support of the segment that is found without the
        # memory. That segment must be a part, unless the decoder is certain with the memory too.
        is_supported = self._predict_logits(plain_view, Prompt(points=click)) > 0
        if np.median(logits[edited != mask]) * (1 if is_positive else -1) >= _MIN_CERTAIN_LOGIT:
            # The segment is often a detail, so it only vetoes changes that contradict the memory.
            is_supported |= ~mask & ~self._find_background(object_id)
        elif not self._toggle_segment(mask, plain_view, click)[1]:
            return limited
        return merge_clicked_region(mask, np.where(is_supported, edited, limited), click)

    def _revert_segment(
        self,
        mask: np.ndarray,
        is_changed: np.ndarray,
        view: PromptedView,
        prompt: Prompt,
        click: Point,
    ) -> np.ndarray:
        """Returns `mask` after a `click` of `prompt` on a pixel that the opposite sign changed.

        Of the pixels that `is_changed` [y, x], it reverts those in its segment that are nearer to
        it than to any opposite click. So no click of `prompt` flips the pixel of another.
        """
        opposite_clicks = prompt.points if get_pixel(mask, click) else prompt.exclude
        is_editable = is_changed & find_nearest_pixels(mask.shape, click, opposite_clicks)
        proposal = np.where(is_editable, self._toggle_segment(mask, view, click)[0], mask)
        edited = merge_clicked_region(mask, proposal, click)
        is_supported = (self._predict_logits(view, prompt) > 0) == edited
        limited = limit_uncertain_edit(mask, edited, click)
        return merge_clicked_region(mask, np.where(is_supported, edited, limited), click)

    def _iterate_rivals(
        self, object_id: int, added: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each object that would lose pixels to `added` [y, x]: its id, and those pixels."""
        assert self.result.output is not None
        may_overlap = np.asarray(self.result.output.logits.overlaps)[self._get_index(object_id)]
        for index, (other_id, mask) in enumerate(self.result.iterate_masks()):
            if not may_overlap[index] and (lost := mask & added).any():
                yield other_id, lost

    def _compute_coarse_logits(self, object_id: int, prompter: Prompter) -> np.ndarray:
        """Returns the logits [y, x] that the object's clicks refine, without a grid pattern."""
        window = self._windows[self._get_index(object_id)]
        view = self._get_tracked_view(object_id, window, prompter)
        assert view.previous_logits is not None
        size = view.image.shape[0], view.image.shape[1]
        logits = resizing.resize_logits(view.previous_logits, size)
        if isinstance(self.stepper.model.network, PromptableNetwork):  # otherwise they are a mask
            logits = _smooth_logits(logits)
        return self._uncrop_plane(logits, view.window)

    def _toggle_segment(
        self, mask: np.ndarray, view: PromptedView, click: Point
    ) -> tuple[np.ndarray, bool]:
        """Adds the segment at `click` to `mask`, or removes it. The clicked pixel always changes.

        Only a part that is clicked far from the boundary of `mask` changes whole. Any other segment
        changes only in a small disk around `click`.

        Returns:
          The edited mask, and whether the segment changed whole.
        """
        is_inside = get_pixel(mask, click)
        is_editable = mask == is_inside
        logits = self._predict_logits(view, Prompt(points=click))
        changed = is_editable & (logits >= min(get_pixel(logits, click), 0))
        window_side = max((view.window[1] - view.window[0]) * mask.shape)
        depth = min(measure_depth(mask, click), window_side)
        is_deep = depth >= (
            _MIN_REMOVAL_DEPTH * max(mask.shape) if is_inside else _MIN_ADDITION_DEPTH * window_side
        )
        is_part = changed.sum() <= _MAX_PART_FRACTION * (changed | mask).sum()
        if get_pixel(logits, click) > 0 and ((is_deep and is_part) or not mask.any()):
            return mask ^ changed, True
        radius = min(_DETAIL_RADIUS_RATIO * depth, _MAX_DETAIL_RADIUS * window_side)
        center = int(click[0]), int(click[1])
        disk = cv2.circle(np.zeros(mask.shape, np.uint8), center, int(radius), (1,), cv2.FILLED)
        return mask ^ (changed & (disk > 0)), False

    def _predict_logits(self, view: PromptedView, prompt: Prompt) -> np.ndarray:
        return self._uncrop_plane(view.predict_logits(prompt), view.window)

    def _uncrop_plane(self, logits: np.ndarray, window: np.ndarray) -> np.ndarray:
        with use_device(self.stepper.device), jax.default_device(self.stepper.device):
            return np.asarray(_uncrop_logits(logits, window, self.result.size))

    def _get_plain_view(self, window: np.ndarray, prompter: Prompter) -> PromptedView:
        """Returns the view that segments what a prompt shows. Objects in one `window` share it."""
        stepper, key = self.stepper, window.tobytes()
        if not isinstance(network := stepper.model.network, PromptableNetwork):
            return prompter.encode_frame(self.image)
        if key not in self._plain_views:
            variables = stepper.tuned_variables
            params = prompter.variables["params"] | variables["params"]  # adds the prompt tensors
            self._plain_views[key] = PromptedView.from_window(
                network, variables | {"params": params}, stepper.device, self.image, window
            )
        return self._plain_views[key]

    def _get_tracked_view(
        self, object_id: int, window: np.ndarray, prompter: Prompter
    ) -> PromptedView:
        """Returns the view of `window` in which a prompt refines the object's tracked mask."""
        if (key := (window.tobytes(), object_id)) in self._tracked_views:
            return self._tracked_views[key]
        model, view = self.stepper.model, self._get_plain_view(window, prompter)
        if isinstance(model.network, PromptableNetwork):
            slot = self._get_index(object_id) + model.network.has_background
            view = view.read_memory(model, self.state, slot)
        else:  # the prompter cannot read another network's memory, so it gets the mask alone
            size = view.image.shape[0] // 4, view.image.shape[1] // 4
            mask = self.result.get_mask(object_id).astype(np.float32)
            logits = INPUT_MASK_LOGIT * (resizing.resize_image(mask, size) - 0.5)
            view = dataclasses.replace(view, previous_logits=logits)
        self._tracked_views[key] = view
        return view


def _smooth_logits(logits: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(logits, (0, 0), _SMOOTHING_SIGMA * len(logits))
