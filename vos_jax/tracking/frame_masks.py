"""`FrameMasks`: one frame's input masks on the host, which may overlap."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class FrameMasks:
    """Masks packed into as few maps of object numbers as their overlaps allow.

    Attributes:
      layers: uint8 [layer, y, x]; object numbers, or 0. A mask lies on top of every mask that it
        overlaps in an earlier layer.
      may_overlap: false if the masks came from an id map, which assigns each pixel to one object.
      contradicted_fractions: by the number of each object whose tracked mask was refined by clicks,
        the fraction of it in which they contradict the memory: see `measure_contradiction`.
    """

    layers: np.ndarray
    may_overlap: bool
    contradicted_fractions: Mapping[int, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_object_masks(cls, masks: Mapping[int, np.ndarray]) -> Self:
        """Packs bool `masks` [y, x], by object number. The smaller lies on top."""
        layers: list[np.ndarray] = []
        for number in sorted(masks, key=lambda number: (-np.count_nonzero(masks[number]), number)):
            mask = masks[number]
            index = max((i + 1 for i, layer in enumerate(layers) if layer[mask].any()), default=0)
            if index == len(layers):
                layers.append(np.zeros(mask.shape, np.uint8))
            layers[index][mask] = number
        return cls(np.stack(layers), may_overlap=True)

    def get_mask(self, number: int) -> np.ndarray:
        """Returns bool [y, x], which is empty if the object has no input mask."""
        return np.any(self.layers == number, axis=0)

    def flatten_layers(self) -> np.ndarray:
        """Returns uint8 [y, x]: the number of the top mask at each pixel, or 0."""
        numbers = self.layers[0]
        for layer in self.layers[1:]:
            numbers = np.where(layer > 0, layer, numbers)
        return numbers
