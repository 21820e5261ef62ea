"""The second stage of a step: predicts the masks in a frame's views, and memorizes them."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vos_jax import matching, window
from vos_jax.bank import Bank
from vos_jax.inference.independent import IndependentRunner
from vos_jax.inference.input_masks import measure_corrections
from vos_jax.inference.joint import Assignment, JointRunner
from vos_jax.inference.pasting import ViewLogits
from vos_jax.inference.state import State
from vos_jax.inference.views import Views
from vos_jax.model import Model
from vos_jax.networks.base import Memory, Prediction
from vos_jax.ops.precision import use_precision
from vos_jax.ops.target import compute_if
from vos_jax.policies import BankStatistics, Observation
from vos_jax.slots import Slots
from vos_jax.types import Variables

_MAX_ERROR_FRACTION = 0.2  # of a mask; clicks that contradict more of it redefine the object


class ViewOutput(NamedTuple):
    """One frame's result, before it is pasted into the frame.

    Attributes:
      logits: the masks.
      bank: the bank's counts.
      observation: each slot's scores.
      prediction: the network's output, before the input masks were applied.
    """

    logits: ViewLogits
    bank: BankStatistics
    observation: Observation
    prediction: Prediction


def segment_views(
    model: Model, variables: Variables, state: State, views: Views
) -> tuple[State, ViewOutput]:
    """Returns the next state and the frame's result. `views` come from `prepare_views`."""
    with use_precision(model.network.precision, model.network.dtype):
        return _segment_views(model, variables, state, views)


def _segment_views(
    model: Model, variables: Variables, state: State, views: Views
) -> tuple[State, ViewOutput]:
    network, policy, masks = model.network, model.bank, views.masks
    grid = network.grid((views.images.shape[1], views.images.shape[2]))

    def pad_to_slots(x: Array, background: Array | bool | float) -> Array:
        return jnp.append(background, x) if network.has_background else x

    has_mask = jnp.zeros_like(state.active_objects) if masks is None else masks.any((1, 2))
    given = pad_to_slots(has_mask, has_mask.any())  # any input mask constrains the background
    tracked, active = Slots.for_target(state.active), Slots.for_target(state.active | given)
    limit = _compute_limit(model, math.prod(grid), state.active_objects | has_mask, state.bank)
    # A new object lowers the limit of the others.
    bank = state.bank if masks is None else policy.shrink(state.bank, state.frame, limit)

    memory = Memory(bank, state.network, state.frame, policy, masks is not None)
    runner_class = IndependentRunner if network.has_independent_objects else JointRunner
    runner = runner_class(network, variables, views, memory)
    features = runner.encode_views(active)
    prediction = runner.predict_masks(features, tracked)
    predicted = runner.assign_pixels(prediction.logits, state.overlaps, tracked)
    if network.min_retained_fraction:
        prediction, predicted = _suppress_displaced_objects(
            prediction, predicted, network.min_retained_fraction
        )
    result = predicted
    is_contradicted = jnp.zeros_like(given)
    is_refined, contradicted_fractions = views.refinements
    has_only_clicks = is_refined.any() & (is_refined | ~has_mask).all()
    if masks is not None:
        is_new = has_mask & ~state.bank.valid[-len(masks) :].any(1)
        apply_masks = functools.partial(runner.apply_masks, predicted, masks, is_new, active)
        result = compute_if(has_mask.any(), apply_masks, predicted)
        if policy.correction_tolerance is not None:
            changes = _measure_changes(state, views.windows, has_mask, predicted, result)
            # What clicks take from another object may be their own error, unless it is large.
            changes = jnp.where(has_only_clicks & (changes <= _MAX_ERROR_FRACTION), 0, changes)
            # Of an object's own clicks, only the edits that contradict its memory count.
            changes = jnp.where(is_refined, contradicted_fractions, changes)
            is_contradicted = pad_to_slots(changes > policy.correction_tolerance, False)
    is_visible = result.masks.any((1, 2))
    # What an input mask leaves of another object is that object's correction, but the user has
    # not specified what a click leaves.
    is_anchored = given | (is_contradicted & pad_to_slots(is_visible & ~has_only_clicks, False))
    entries, network_state, is_kept = runner.memorize_masks(
        features, prediction, result, active, is_anchored
    )

    probabilities = runner.compute_probabilities(result)
    areas = result.masks.mean((1, 2)) * window.compute_area(views.windows)
    observation = _observe_slots(prediction, probabilities, pad_to_slots(areas, 1.0), given)
    new = Bank.from_frame(entries, state.frame, active.active, is_anchored)
    margins = jax.image.resize(jnp.abs(2 * probabilities - 1), (len(given), *grid), "linear")
    confidence = margins.reshape(len(given), -1) * jnp.where(given, 1, prediction.trust)[:, None]
    new = new.replace(valid=new.valid & (new.given | is_kept), notes=policy.notes(new, confidence))

    # An earlier input mask yields only to a later one that redefines the same object. Clicks
    # do so if they narrow or widen it by more than `_MAX_ERROR_FRACTION`.
    is_redefined = has_mask & (~is_refined | (contradicted_fractions > _MAX_ERROR_FRACTION))
    is_redefined = pad_to_slots(is_redefined, False)
    is_forgotten = is_contradicted[:, None] & (is_redefined[:, None] | ~bank.given)
    retained = bank.replace(
        notes=policy.observe(bank, prediction.hits), valid=bank.valid & ~is_forgotten
    )
    next_bank, statistics = _write_entries(
        model, retained, new, observation, tracked, state.frame, limit
    )
    statistics = statistics._replace(
        evicted=statistics.evicted + state.bank.size - bank.size,
        expired=statistics.expired + bank.size - retained.size,
    )
    next_state = _advance_windows(state, views, result.masks, is_visible).replace(
        bank=next_bank,
        network=network.prune_state(
            memory.replace(bank=next_bank, state=network_state), is_contradicted
        ),
        active=active.active,
        frame=state.frame + 1,
        areas=areas,
        overlaps=result.overlaps,
    )
    logits = ViewLogits(result.logits, views.windows, result.overlaps, areas, has_mask)
    return next_state, ViewOutput(logits, statistics, observation, prediction)


def _measure_changes(
    state: State, windows: Array, has_mask: Array, predicted: Assignment, result: Assignment
) -> Array:
    """Returns `measure_corrections` [object], or zeros unless some object `has_mask` [object]."""
    previous_areas = has_mask * state.areas / window.compute_area(windows)
    outside_fractions = window.compute_outside_fraction(state.boxes, windows)
    measure = functools.partial(
        measure_corrections, predicted.masks, result.masks, previous_areas, outside_fractions
    )
    return compute_if(has_mask.any(), measure, jnp.zeros(len(has_mask)))


def _suppress_displaced_objects(
    prediction: Prediction, assignment: Assignment, min_fraction: float
) -> tuple[Prediction, Assignment]:
    """Marks as absent each object that loses most of its mask to other objects.

    A hidden object's mask often moves onto its occluder, and what remains of it would mislead the
    window and the memory.
    """
    logits, presence = assignment.logits, prediction.presence
    assert presence is not None
    predicted_areas = (logits[1:] > logits[0]).sum((1, 2))
    fractions = assignment.masks.sum((1, 2)) / jnp.maximum(predicted_areas, 1)
    is_displaced = (predicted_areas > 0) & (presence * fractions < min_fraction)
    logits = logits.at[1:].set(Slots(~is_displaced).mask(logits[1:]))
    prediction = prediction._replace(
        presence=jnp.where(is_displaced, presence * fractions, presence),
        trust=prediction.trust * ~is_displaced,
    )
    return prediction, assignment._replace(logits=logits)


def _compute_limit(model: Model, frame_entries: int, active_objects: Array, bank: Bank) -> Array:
    """Returns an int32 scalar: the maximum entry count per slot for `active_objects` [object]."""
    limits = [
        model.bank.limit(frame_entries, max(count, 1), model.network.has_background)
        for count in range(len(active_objects) + 1)
    ]
    return jnp.minimum(jnp.array(limits)[active_objects.sum()], bank.capacity)


def _observe_slots(
    prediction: Prediction, probabilities: Array, areas: Array, given: Array
) -> Observation:
    """Takes `probabilities` [slot, y, x], and `areas` and `given` [slot]."""
    is_inside = probabilities > 0.5
    certainty = probabilities.sum((1, 2), where=is_inside) / jnp.maximum(is_inside.sum((1, 2)), 1)
    presence = probabilities.max((1, 2)) if prediction.presence is None else prediction.presence
    return Observation(
        presence=jnp.where(given, 1, presence),
        predicted_iou=jnp.where(given, 1, prediction.trust),
        confidence=jnp.where(given, 1, prediction.trust * certainty),
        area=areas,
        candidates=prediction.candidates,
    )


def _write_entries(
    model: Model,
    bank: Bank,
    new: Bank,
    observation: Observation,
    slots: Slots,
    frame: Array,
    limit: Array,
) -> tuple[Bank, BankStatistics]:
    """Lets the policy review and write the `new` entries. Only `slots` can merge them."""
    search = functools.partial(
        matching.find_nearest_entries,
        on=model.network.merge_on,
        same_position=model.network.merge_in_place,
        chunk=model.bank.chunk,
    )

    def find_nearest(bank: Bank, new: Bank) -> tuple[Array, Array]:
        return slots.map(lambda slot: search(bank, slot, new), slots.indices)

    reviewed = model.bank.review(bank, new, observation)
    new = reviewed.replace(valid=new.valid & (new.given | reviewed.valid))
    return model.bank.write(bank, new, frame, limit, find_nearest)


def _advance_windows(state: State, views: Views, masks: Array, is_visible: Array) -> State:
    """Returns `state` with the windows, boxes and missed frames that follow from this frame.

    Args:
      state: before this frame.
      views: of this frame.
      masks: bool [object, y, x]; the results, each in its view.
      is_visible: bool [object]; whether its mask has a pixel.
    """
    boxes = window.locate_masks(masks, views.windows)
    windows = window.Geometry(views.frame_size, views.min_extent).update_windows(
        state.window, boxes, ~views.is_recentered & (state.missed_frames == 0)
    )
    # An inactive object may return anywhere, so its next search covers the whole frame.
    missed_frames = jnp.where(state.active_objects, state.missed_frames + 1, window.SEARCH_PERIOD)
    missed_frames = jnp.where(is_visible, 0, missed_frames)
    return state.replace(window=windows, boxes=boxes, missed_frames=missed_frames)
