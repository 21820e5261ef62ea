"""Inputs for the `segment` tests, and readers of its outputs in the current directory."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image

import vos_jax
from data_pipelines.masks import encode_mask
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.video.frames import open_video
from tests.helpers.media import encode_image, make_square_video

FRAMES = make_square_video(6)
LEFT, RIGHT = np.zeros((2, 48, 64), np.uint8)
LEFT[4:30, 4:28], RIGHT[20:44, 36:60] = 7, 200


def write_mask(path, ids):
    write_file_atomically(path, encode_mask(ids))


def write_json(path, content):
    write_file_atomically(path, json.dumps(content).encode())


def write_object_masks(directory, masks_by_name):
    """Writes a 0/255 PNG for each name, such as "1/00000"."""
    for name, mask in masks_by_name.items():
        write_file_atomically(f"{directory}/{name}.png", encode_image((mask > 0) * np.uint8(255)))


def fill_prompt(prompt):
    if not isinstance(prompt, vos_jax.Prompt):
        return prompt
    mask = np.zeros(LEFT.shape, bool)
    x0, y0, x1, y1 = map(int, prompt.box or (0, 0, 0, 0))
    mask[y0:y1, x0:x1] = True
    for x, y in (*prompt.points, *prompt.exclude):
        mask[int(y), int(x)] = True
    return mask


def read_tracks(path="out/tracks.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def track_frames(weights_path, frames, masks_by_index):
    tracker = vos_jax.Tracker.load(weights_path)
    return np.array([tracker.step(frame, masks_by_index.get(i)) for i, frame in enumerate(frames)])


def read_labels(directory="out/masks"):
    return np.array([Image.open(file) for file in sorted(Path(directory).glob("*.png"))])


def read_overlay_frames():
    return np.array(list(open_video("out/overlay.mp4").iterate_frames()), int)


def list_names(directory):
    return sorted(file.name for file in Path(directory).iterdir())


def read_tree(directory="."):
    """Returns each file's content, and False for each subdirectory, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes()
        for path in Path(directory).rglob("*")
    }
