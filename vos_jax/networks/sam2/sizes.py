"""The sizes of SAM 2.1. The published sizes differ only in the image encoder."""

from typing import Literal, NamedTuple

# Not a `type` statement: `settings.override_settings` reads the options from the annotation.
SizeName = Literal["tiny", "small", "base_plus", "large", "toy"]


class Dimensions(NamedTuple):
    """The hyperparameters of one size.

    Attributes:
      encoder_width: the channel count of the image encoder's first stage. Each stage doubles it.
      heads: the attention head count of the first stage. Each stage doubles it.
      blocks: the block count of each stage.
      global_blocks: the indices of the blocks with global attention.
      windows: the attention window's side in each stage.
      position_side: the side of the learned position embedding.
      width: the channel count after the image encoder.
      memory_layers: the layer count of the memory attention.
    """

    encoder_width: int
    heads: int
    blocks: tuple[int, ...]
    global_blocks: tuple[int, ...]
    windows: tuple[int, ...] = (8, 4, 14, 7)
    position_side: int = 7
    width: int = 256
    memory_layers: int = 4


SIZES: dict[SizeName, Dimensions] = {
    "tiny": Dimensions(96, 1, (1, 2, 7, 2), (5, 7, 9)),
    "small": Dimensions(96, 1, (1, 2, 11, 2), (7, 10, 13)),
    "base_plus": Dimensions(112, 2, (2, 3, 16, 3), (12, 16, 20), position_side=14),
    "large": Dimensions(144, 2, (2, 6, 36, 4), (23, 33, 43), (8, 4, 16, 8)),
    # For tests and experiments. It has no published weights.
    "toy": Dimensions(8, 1, (1, 1, 3, 1), (4,), (8, 4, 6, 3), 3, width=128, memory_layers=2),
}
