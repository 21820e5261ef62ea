"""The first stage of a step: crops a frame and its input masks to the network's input size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from vos_jax import window
from vos_jax.inference.cropping import crop_image, crop_mask
from vos_jax.inference.state import State
from vos_jax.networks.base import Network
from vos_jax.ops.indexing import count_by_bin
from vos_jax.slots import Slots, select_by_slot

_MIN_OVERLAP_FRACTION = 0.05  # of the smaller mask; less is an imprecise common boundary
_MAX_OUTSIDE_FRACTION = 0.01  # of a box that counts as inside a window, despite rounding to pixels


class Refinements(NamedTuple):
    """The input masks that are tracked masks, edited by clicks. Only the edits are the user's.

    Attributes:
      is_refined: bool [object].
      contradicted_fractions: float32 [object]; the fraction of the tracked mask that the clicks
        removed, plus the fraction of the edited mask that was tracked as certain background.
    """

    is_refined: Array
    contradicted_fractions: Array


class InputMasks(NamedTuple):
    """One frame's input masks.

    Attributes:
      layers: integers [layer, y, x]; object numbers, or 0. Masks that overlap are in different
        layers.
      may_overlap: a bool scalar; false if the masks came from an id map, which assigns each of its
        pixels to one object.
      refinements: None if no mask came from clicks.
    """

    layers: Array
    may_overlap: Array
    refinements: Refinements | None = None

    def get_mask(self, index: Array) -> Array:
        """Returns bool [y, x]: the mask of the object with the number `index + 1`."""
        return (self.layers == index + 1).any(0)

    def get_union(self, is_selected: Array) -> Array:
        """Returns bool [y, x]: the union of the masks that `is_selected` (bool [object])."""
        return jnp.append(False, is_selected)[self.layers].any(0)

    def update_overlaps(self, overlaps: Array, objects: Slots) -> Array:
        """Returns bool `overlaps` [object, object], redefined for the pairs of given `objects`."""

        def compute_covered_fractions(index: Array) -> Array:
            mask = self.get_mask(index)
            is_counted = jnp.broadcast_to(mask, self.layers.shape).ravel()
            counts = count_by_bin(
                self.layers.ravel().astype(jnp.int32), is_counted, len(overlaps) + 1
            )
            return counts[1:] / jnp.maximum(mask.sum(), 1)

        is_pair = objects.active & objects.active[:, None] & self.may_overlap
        if self.refinements:  # clicks on two objects can leave an overlap that nobody intended
            is_pair &= ~(self.refinements.is_refined & self.refinements.is_refined[:, None])
        if len(self.layers) == 1:
            return overlaps & ~is_pair
        fractions = objects.map(compute_covered_fractions, objects.indices)
        is_overlap = jnp.maximum(fractions, fractions.T) > _MIN_OVERLAP_FRACTION
        return jnp.where(is_pair, is_overlap & ~jnp.eye(len(overlaps), dtype=bool), overlaps)


class Views(NamedTuple):
    """What the network sees of one frame. The shapes do not depend on the frame's size.

    Attributes:
      images: RGB [view, y, x, 3]: uint8, or float in [0, 1]. There is one view for each object, or
        one for all.
      sources: int32 [object]; the index of the object's view. No other view is filled.
      windows: float32 [object, 2, 2]; the window of the object's view.
      frame_size: float32 [2]; the frame's height and width.
      min_extent: float32 [2]; the height and width of the smallest window, in pixels.
      masks: bool [object, y, x]; the input masks, each in its object's view. None if there is none.
      rival_masks: like `masks`, the union of the input masks that the object may not overlap.
      overlaps: bool [object, object]; `State.overlaps` after the input masks.
      may_overlap: as in `InputMasks`.
      refinements: as in `InputMasks`, but never None.
      is_recentered: bool [object]; whether its window was chosen around its input mask.
    """

    images: Array
    sources: Array
    windows: Array
    frame_size: Array
    min_extent: Array
    masks: Array | None
    rival_masks: Array | None
    overlaps: Array
    may_overlap: Array
    refinements: Refinements
    is_recentered: Array


def prepare_views(network: Network, state: State, frame: Array, inputs: InputMasks | None) -> Views:
    """Returns the views of `frame` [y, x, 3], which has the working size, as do `inputs`."""
    size, active = (frame.shape[0], frame.shape[1]), state.active_objects
    objects = Slots.for_target(jnp.ones_like(active))
    no_refinements = Refinements(jnp.zeros_like(active), jnp.zeros(len(active)))
    views = Views(
        images=frame[None],
        sources=jnp.zeros_like(objects.indices),
        windows=jnp.tile(window.FULL_FRAME_WINDOW, (len(active), 1, 1)),
        frame_size=jnp.array(size, jnp.float32),
        min_extent=jnp.array(network.get_min_window_size(size), jnp.float32),
        masks=None,
        rival_masks=None,
        overlaps=state.overlaps,
        may_overlap=jnp.array(False) if inputs is None else inputs.may_overlap,
        refinements=(inputs and inputs.refinements) or no_refinements,
        is_recentered=jnp.zeros_like(active),
    )
    given, boxes = objects, None
    if inputs is not None:
        given = objects.select_slots(inputs.layers.any())
        boxes = given.map(lambda i: window.compute_box(inputs.get_mask(i)), objects.indices)
        given = given.select_slots(window.compute_area(boxes) > 0)
    if network.has_window(size):
        views = _crop_images(network, views, state, frame, boxes)
    if inputs is None:
        return views

    def crop_to_view(mask: Array, index: Array) -> Array:
        if not network.has_window(size):
            return mask
        return crop_mask(mask, views.windows[index], network.view_size(size))

    masks = given.map(lambda i: crop_to_view(inputs.get_mask(i), i), objects.indices)
    if not network.has_independent_objects:
        return views._replace(masks=masks)
    overlaps = inputs.update_overlaps(state.overlaps, given)
    others = objects.select_slots(active & ~given.active & given.active.any())
    rival_masks = others.map(
        lambda i: crop_to_view(inputs.get_union(~overlaps[i]), i), objects.indices
    )
    return views._replace(masks=masks, rival_masks=rival_masks, overlaps=overlaps)


def _crop_images(
    network: Network, views: Views, state: State, frame: Array, boxes: Array | None
) -> Views:
    """Fills in the windows and the images. `boxes` [object, 2, 2] enclose the input masks."""
    geometry, active = window.Geometry(views.frame_size, views.min_extent), state.active_objects
    windows = geometry.choose_windows(state.window, state.missed_frames)
    if boxes is not None:
        has_mask = window.compute_area(boxes) > 0
        # Clicks keep the window, so that the objects that share it keep their previewed masks.
        is_inside = window.compute_outside_fraction(boxes, windows) <= _MAX_OUTSIDE_FRACTION
        is_kept = views.refinements.is_refined & is_inside & (state.missed_frames == 0)
        views = views._replace(is_recentered=has_mask & ~is_kept)
        windows = select_by_slot(views.is_recentered, geometry.enclose_boxes(boxes), windows)
        active |= has_mask
    if network.has_independent_objects:
        windows, sources = window.group_windows(windows, active)
        used_views = Slots.for_target(active & (sources == jnp.arange(len(active))))
    else:
        windows, sources = window.merge_windows(windows, active), views.sources
        used_views = Slots(jnp.ones(1, bool))
    size, scale = network.view_size((frame.shape[0], frame.shape[1])), get_intensity_scale(frame)
    images = used_views.map(
        lambda x: crop_image(frame, x, size) / scale, windows[: len(used_views.active)]
    )
    return views._replace(images=images, sources=sources, windows=windows)


def get_intensity_scale(image: Array) -> Array:
    """Returns the value of white in the dtype of `image`, as a float32 scalar."""
    return jnp.float32(1 if jnp.issubdtype(image.dtype, jnp.floating) else 255)
