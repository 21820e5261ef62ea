"""A synthetic data set of moving discs, rendered on demand, for runs that need no files."""

import dataclasses
import functools
import zlib

import cv2
import numpy as np

from data_pipelines.datasets import Dataset, Sequence
from data_pipelines.masks import encode_mask

# _SHAPE is the clip size of the smoke config, whose network does not generalize to other sizes.
_SEQUENCE_COUNT, _FRAME_COUNT, _SHAPE = 6, 6, (32, 32)


def make_shapes_dataset(split: str) -> Dataset:
    """Returns sequences of one or two discs. `split` may be any name, and seeds the discs."""
    names = [f"{split}-{number}" for number in range(_SEQUENCE_COUNT)]
    return Dataset("shapes", "", split, tuple(map(_make_sequence, names)))


def _make_sequence(name: str) -> Sequence:
    indices = range(_FRAME_COUNT)
    return Sequence(
        name,
        frame_names=tuple(f"{index:05d}" for index in indices),
        frames=tuple(_RenderedImage(name, index, is_mask=False) for index in indices),
        masks={index: _RenderedImage(name, index, is_mask=True) for index in indices},
    )


@dataclasses.dataclass(frozen=True)
class _RenderedImage:
    """A `ByteSource` that renders a frame or a mask."""

    sequence: str
    index: int
    is_mask: bool

    @functools.cache  # noqa: B019 (equal instances share an entry, and there are few)
    def read_bytes(self) -> bytes:
        rng = np.random.default_rng(zlib.crc32(self.sequence.encode()))
        frame = rng.integers(0, 96, (*_SHAPE, 3), np.uint8)
        ids = np.zeros(_SHAPE, np.uint8)
        for object_id in range(1, rng.integers(2, 4)):
            start = np.array([14 * object_id - 5, rng.uniform(10, 22)])
            x, y = (start + self.index * rng.uniform(-0.5, 0.5, 2)).astype(int).tolist()
            cv2.circle(ids, (x, y), int(rng.integers(5, 8)), (object_id,), cv2.FILLED)
            frame[ids == object_id] += rng.integers(64, 160, 3, np.uint8)
        return encode_mask(ids) if self.is_mask else cv2.imencode(".png", frame)[1].tobytes()

    def is_file(self) -> bool:
        return True
