"""The same two videos and imperfect results, in the layout of each benchmark."""

import json

import numpy as np

from data_pipelines.storage.atomic import write_file_atomically
from tests.helpers.fake_datasets import write_masks
from tests.helpers.media import encode_image

FRAME_COUNT, SIZE = 14, (240, 320)
# By id: the radius, and the frames without the object. Object 2 is small enough for MOSEv2's
# adaptive radius. Object 3 starts late in the benchmarks that allow it.
OBJECTS = {
    "a": {1: (50, (4, 5, 9)), 2: (8, ())},
    "b": {1: (40, ()), 2: (12, (1, 2, 11, 12, 13)), 3: (25, (8,))},
}
LATE_START = 5
_FRAME_BYTES = encode_image(np.zeros((*SIZE, 3), np.uint8), "JPEG")


def draw_objects(name, is_result=False, has_late_object=False):
    """Returns bool [frame, H, W] by id. A result is shifted, resized, lost or a false positive."""
    y, x = np.ogrid[: SIZE[0], : SIZE[1]]
    masks = {}
    for object_id, (radius, absences) in OBJECTS[name].items():
        masks[object_id] = np.zeros((FRAME_COUNT, *SIZE), bool)
        for index in range(LATE_START * (has_late_object and object_id == 3), FRAME_COUNT):
            error = (index * (2 + object_id)) % 7 - 2 if is_result else 0
            if (index in absences) == (is_result and index in (5, 7)):
                distances = (y - 30 - 45 * object_id - error) ** 2 + (x - 40 - 9 * index) ** 2
                masks[object_id][index] = distances <= (radius + error / 2) ** 2
    return masks


def draw_labels(name, **options):
    masks = draw_objects(name, **options)
    return np.max([np.uint8(object_id) * mask for object_id, mask in masks.items()], axis=0)


def write_video(root, results, name, names, frames="JPEGImages", only=None, **options):
    for frame in names:
        write_file_atomically(root / frames / name / f"{frame}.jpg", _FRAME_BYTES)
    write_masks(root / "Annotations" / name, draw_labels(name, **options), names, only)
    write_masks(results / name, draw_labels(name, is_result=True, **options), names, only)


def write_meta(path, videos):
    write_file_atomically(path, json.dumps({"videos": videos}).encode())


def list_visible_frames(name):
    masks = draw_objects(name, has_late_object=True)
    return {i: np.flatnonzero(mask.any(axis=(1, 2))).tolist() for i, mask in masks.items()}


def write_mosev2(root, results):
    for name in OBJECTS:
        write_video(root / "train", results, name, [f"{i:05d}" for i in range(FRAME_COUNT)])


def write_vost(root, results):
    """Every second frame is annotated, and the last frame is not."""
    write_file_atomically(root / "ImageSets/val.txt", "\n".join(OBJECTS).encode())
    names = [f"frame{6 * index:05d}" for index in range(FRAME_COUNT)]
    for name in OBJECTS:
        write_video(root, results, name, names, "JPEGImages_10fps", range(0, FRAME_COUNT, 2))


def write_lvos(root, results):
    """Each `end` is two frames after the object's last annotated frame."""
    write_file_atomically(root / "unseen_videos.txt", b"b\n")
    videos = {}
    for name in OBJECTS:
        names = [f"{1 + 5 * index:08d}" for index in range(FRAME_COUNT)]
        write_video(root / "val", results, name, names, has_late_object=True)
        ranges = {
            i: {"start": 1 + 5 * first, "end": 3 + 5 * last, "frame_nums": last - first + 1}
            for i, (first, *_, last) in list_visible_frames(name).items()
        }
        videos[name] = {"objects": {i: {"frame_range": x} for i, x in ranges.items()}}
    write_meta(root / "val/valid_meta.json", videos)


def write_youtube_vos(root, results):
    """There is no training split. The category of each object 2 is unseen."""
    videos = {}
    for name in OBJECTS:
        names = [f"{5 * index:05d}" for index in range(FRAME_COUNT)]
        write_video(root / "valid", results, name, names, has_late_object=True)
        objects = {
            i: {"category": "okapi" if i == 2 else "dog", "frames": [names[x] for x in indices]}
            for i, indices in list_visible_frames(name).items()
        }
        videos[name] = {"objects": objects}
    write_meta(root / "valid/meta.json", videos)


def write_sav_masks(directory, masks, step=1):
    """Writes bool [frame, H, W] by id, as 0 and 255. The directory of the id 1 is 000."""
    for object_id, frames in masks.items():
        for index in range(0, len(frames), step):
            path = directory / f"{object_id - 1:03d}/{index:05d}.png"
            write_file_atomically(path, encode_image(np.uint8(255) * frames[index]))


def write_sav(root, results):
    """Neighboring objects overlap, and the late object's directory starts with empty masks."""
    root /= "sav_val"
    write_file_atomically(root / "sav_val.txt", "\n".join(OBJECTS).encode())
    for name in OBJECTS:
        for index in range(FRAME_COUNT):
            write_file_atomically(root / f"JPEGImages_24fps/{name}/{index:05d}.jpg", _FRAME_BYTES)
        write_sav_masks(root / "Annotations_6fps" / name, draw_objects(name, False, True), 2)
        write_sav_masks(results / name, draw_objects(name, True, True), 2)
