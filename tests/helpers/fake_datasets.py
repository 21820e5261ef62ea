"""Small data sets on disk, in the layouts of the real ones."""

import csv
import json

import numpy as np
from PIL import Image

from data_pipelines.masks import encode_mask
from data_pipelines.masks.palette import DEFAULT_PALETTE
from data_pipelines.storage.atomic import write_file_atomically
from tests.helpers.media import encode_image


def make_box_labels(count, starts, size=(48, 64)):
    """Returns ids [count, H, W]: one box per `{id: first frame}`, each moving in a separate row."""
    labels = np.zeros((count, *size), np.uint8)
    for row, (label, first) in enumerate(starts.items()):
        for index in range(first, count):
            left = 4 + 2 * index % 36
            labels[index, 3 + 15 * row : 15 + 15 * row, left : left + 20] = label
    return labels


def write_masks(directory, labels, names=None, only=None):
    for index, ids in enumerate(labels):
        if only is None or index in only:
            name = names[index] if names else f"{index:05d}"
            write_file_atomically(directory / f"{name}.png", encode_mask(ids, has_void=True))


def write_frames(directory, labels, names=None):
    """Draws each object in its color, over noise that is seeded by the directory's name."""
    noise = np.random.default_rng(list(directory.name.encode())).integers(0, 120, labels.shape[1:])
    for index, ids in enumerate(labels):
        frame = (DEFAULT_PALETTE[ids] // 2 + noise[..., None]).astype(np.uint8)
        name = names[index] if names else f"{index:05d}"
        write_file_atomically(directory / f"{name}.jpg", encode_image(frame, "JPEG"))


def write_videos(root, videos, subdirectory="", only=None, names=None):
    """Writes `{name: ids [T, H, W]}` as frames, and as masks for the indices in `only`."""
    for name, labels in videos.items():
        write_frames(root / "JPEGImages" / subdirectory / name, labels, names)
        write_masks(root / "Annotations" / subdirectory / name, labels, names, only)
    return root


def write_davis(root, videos, split="val", only=None):
    write_file_atomically(root / f"ImageSets/2017/{split}.txt", "\n".join(videos).encode())
    return write_videos(root, videos, "480p", only)


def write_youtube_vos(root, split, videos, categories=None, step=2, start=10):
    """Lists every `step`-th frame. "train" has their masks; other splits have all frames too."""
    meta = {}
    for name, labels in videos.items():
        names = [f"{start + index:05d}" for index in range(len(labels))]
        objects, first_masks = {}, np.zeros_like(labels)
        for label in np.unique(labels)[1:].tolist():
            visible_indices = [i for i in range(0, len(labels), step) if (labels[i] == label).any()]
            category = (categories or {}).get((name, label), "person")
            objects[label] = {"category": category, "frames": [names[i] for i in visible_indices]}
            first_masks[visible_indices[0]][labels[visible_indices[0]] == label] = label
        meta[name] = {"objects": objects}
        write_frames(root / split / "JPEGImages" / name, labels[::step], names[::step])
        masks = root / split / "Annotations" / name
        if split == "train":
            write_masks(masks, labels[::step], names[::step])
        else:
            write_masks(
                masks, first_masks, names, only=np.flatnonzero(first_masks.any(axis=(1, 2)))
            )
            write_frames(root / f"{split}_all_frames" / "JPEGImages" / name, labels, names)
    write_file_atomically(root / split / "meta.json", json.dumps({"videos": meta}).encode())
    return root


def write_lvos(root, labels, spans):
    """Writes one video "v" of "valid"; `spans` has each id's first and last frame index."""
    names = [f"{1 + 5 * index:08d}" for index in range(len(labels))]
    objects = {
        label: {"frame_range": {"start": names[first], "end": names[last]}}
        for label, (first, last) in spans.items()
    }
    meta = json.dumps({"videos": {"v": {"objects": objects}}})
    write_file_atomically(root / "valid" / "valid_meta.json", meta.encode())
    write_videos(root / "valid", {"v": labels}, names=names)
    return names


def read_results(directory):
    """Returns `{"sequence/frame": ids}` of a directory of masks."""
    files = sorted(directory.glob("*/*.png"))
    return {f"{file.parent.name}/{file.stem}": np.asarray(Image.open(file)) for file in files}


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
