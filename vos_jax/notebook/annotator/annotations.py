"""The content of a prompts file as immutable values, by frame index in the whole video."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, cast

from data_pipelines.errors import InputError
from data_pipelines.prompts import Prompt
from data_pipelines.prompts_file import ObjectPrompts
from data_pipelines.video.base import Video
from vos_jax.segmentation.frame_names import find_frame
from vos_jax.segmentation.object_inputs import ObjectInputs


@dataclasses.dataclass(frozen=True)
class ObjectAnnotation:
    """One object. Each edit returns a copy.

    Attributes:
      name: the object's name in `tracks.csv` and in exports.
      prompts: by frame index, all of the object's clicks and its box on that frame.
      absences: the intervals of frame indices in which the object is not visible.
      removal_index: the frame from which the object is no longer tracked.
    """

    name: str | None = None
    prompts: Mapping[int, Prompt] = dataclasses.field(default_factory=dict)
    absences: tuple[range, ...] = ()
    removal_index: int | None = None

    def __post_init__(self) -> None:
        first_prompt = self.prompts[min(self.prompts)] if self.prompts else None
        if first_prompt and not first_prompt.box and not first_prompt.points:
            raise InputError("an object needs a box, or a point on it, on its first frame")

    def is_tracked(self, index: int) -> bool:
        """Returns whether frame `index` may show the object."""
        has_started = any(start <= index for start in self.prompts)
        is_absent = any(index in interval for interval in self.absences)
        return has_started and not is_absent and not self._is_removed(index)

    def is_refinement(self, index: int) -> bool:
        """Returns whether the prompt of frame `index` depends on the tracker's state."""
        prompt = self.prompts[index]
        return min(self.prompts) < index and not prompt.box and not prompt.restart

    def add_point(self, index: int, point: tuple[int, int], is_positive: bool) -> Self:
        """Adds a click to frame `index`. The frame's box grows to contain a positive `point`."""
        earlier = self.prompts.get(index)
        box, restart = (earlier.box, earlier.restart) if earlier else (None, False)
        points = [x for x in earlier.points if x != point] if earlier else []
        exclude = [x for x in earlier.exclude if x != point] if earlier else []
        (points if is_positive else exclude).append(point)
        if box and is_positive:
            x, y = point
            box = min(box[0], x), min(box[1], y), max(box[2], x + 1), max(box[3], y + 1)
        return self.set_prompt(index, Prompt(box, points, exclude, restart))

    def set_prompt(self, index: int, prompt: Prompt) -> Self:
        """Replaces the prompt of frame `index`. An absence that contains the frame ends there."""
        if self._is_removed(index):
            raise InputError('the prompts file\'s "remove" ends this object before this frame')
        absences = (range(x.start, index) if index in x else x for x in self.absences)
        prompts = {**self.prompts, index: prompt}
        return dataclasses.replace(self, prompts=prompts, absences=tuple(filter(None, absences)))

    def clear_frame(self, index: int) -> Self:
        """Removes the prompt of frame `index`, and any absence that contains the frame."""
        prompts = {key: prompt for key, prompt in self.prompts.items() if key != index}
        if not prompts:
            return type(self)(self.name)
        absences = tuple(interval for interval in self.absences if index not in interval)
        return dataclasses.replace(self, prompts=prompts, absences=absences)

    def add_absence(self, index: int, frame_count: int) -> Self:
        """Declares the object absent from frame `index` until its next prompt or `frame_count`."""
        if not self.is_tracked(index) or index == min(self.prompts):
            raise InputError("an absence must start on a frame that the object is tracked into")
        cleared = self.clear_frame(index)
        stop = min((key for key in self.prompts if key > index), default=frame_count)
        return dataclasses.replace(cleared, absences=(*cleared.absences, range(index, stop)))

    def _is_removed(self, index: int) -> bool:
        return self.removal_index is not None and self.removal_index <= index


type Annotations = Mapping[int, ObjectAnnotation]  # by object id


class InputEvent(NamedTuple):
    """An input that affects the masks from frame `frame_index` on."""

    frame_index: int
    object_id: int
    value: Prompt | str


def collect_events(annotations: Annotations) -> frozenset[InputEvent]:
    """Returns every input that determines the masks. Names determine none."""
    events = []
    for key, annotation in annotations.items():
        events += [InputEvent(index, key, x) for index, x in annotation.prompts.items()]
        for interval in annotation.absences:
            events.append(InputEvent(interval.start, key, "absence"))
            events.append(InputEvent(interval.stop, key, "return"))
        if annotation.removal_index is not None:
            events.append(InputEvent(annotation.removal_index, key, "removal"))
    return frozenset(events)


def collect_history(annotations: Annotations, index: int) -> frozenset[InputEvent]:
    """Returns the inputs that determine the tracked masks of frame `index`, before its prompts."""
    return frozenset(
        event
        for event in collect_events(annotations)
        if event.frame_index < index or (event.frame_index == index and type(event.value) is str)
    )


def convert_from_file_objects(
    objects: Mapping[int, ObjectPrompts], inputs: ObjectInputs, video: Video
) -> Annotations:
    """Returns the annotations of a prompts file.

    Args:
      objects: the result of `read_prompts_file`.
      inputs: the same file, with its entries validated and merged by frame.
      video: the whole video.
    """
    read_prompts = cast(Callable[[int], dict[int, Prompt]], inputs.read_input)  # it has no masks
    annotations = {}
    for key, entry in objects.items():
        prompts = {index: read_prompts(index)[key] for index in inputs.frame_indices[key]}
        absences = [range(find_frame(video, a), find_frame(video, b) + 1) for a, b in entry.absent]
        removal_index = None if entry.remove is None else find_frame(video, entry.remove)
        annotations[key] = ObjectAnnotation(entry.name, prompts, tuple(absences), removal_index)
    return annotations


def convert_to_file_objects(annotations: Annotations, video: Video) -> dict[int, ObjectPrompts]:
    """Returns the argument of `write_prompts_file`, without the objects that have no prompt."""
    get_name = video.get_frame_name
    return {
        key: ObjectPrompts(
            x.name,
            [(get_name(index), x.prompts[index]) for index in sorted(x.prompts)],
            [(get_name(interval[0]), get_name(interval[-1])) for interval in x.absences],
            None if x.removal_index is None else get_name(x.removal_index),
        )
        for key, x in sorted(annotations.items())
        if x.prompts
    }
