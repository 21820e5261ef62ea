"""The last stage of a step: pastes the views' logits into a frame of any size."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from vos_jax.inference.cropping import uncrop_logits
from vos_jax.ops.target import compute_if, get_scan_unroll
from vos_jax.slots import prepend_background
from vos_jax.types import Size


class ViewLogits(NamedTuple):
    """The masks of one frame, at the network's size.

    Attributes:
      planes: float32 [1 + object, y, x]; the background's logits, and each object's in its window.
      windows: float32 [object, 2, 2].
      overlaps: bool [object, object]; the pairs of objects that may share pixels.
      areas: float32 [object]; each mask's fraction of the frame.
      given: bool [object]; whether it has an input mask.
    """

    planes: Array
    windows: Array
    overlaps: Array
    areas: Array
    given: Array

    def paste_object(self, index: Array | int, size: Size) -> Array:
        """Returns float32 `size`: one object's logits, less the background's."""
        return uncrop_logits(self.planes[1 + index] - self.planes[0], self.windows[index], size)

    def paste_objects(self, size: Size) -> Array:
        """Returns float32 [1 + object, *size], with a background of 0."""
        paste = jax.vmap(lambda index: self.paste_object(index, size))
        return prepend_background(paste(jnp.arange(len(self.areas))))

    def compute_labels(self, size: Size, get_logits: Callable[[Array], Array]) -> Array:
        """Returns uint8 `size`: each pixel's object number, or 0.

        A pixel goes to the highest logit. Of two objects that may overlap, it goes to the smaller.

        Args:
          size: the frame's height and width.
          get_logits: maps an object's index to its logits `size`, as `paste_object` does.
        """
        is_on_top = self.overlaps & (self.areas[:, None] <= self.areas)
        is_on_top = jnp.pad(is_on_top, ((0, 0), (1, 0)))  # [object, number]
        is_beneath = jnp.pad(self.overlaps, ((0, 0), (1, 0))) & ~is_on_top

        def add_object(carry: tuple[Array, Array], index: Array) -> tuple[tuple, None]:
            (labels, max_logit), logits = carry, get_logits(index)
            is_higher = logits > max_logit

            def order_by_area() -> Array:
                is_selected = is_higher & ~is_beneath[index][labels]
                return is_selected | (is_on_top[index][labels] & (logits > 0))

            is_selected = compute_if(self.overlaps[index].any(), order_by_area, is_higher)
            labels = jnp.where(is_selected, (index + 1).astype(jnp.uint8), labels)
            return (labels, jnp.where(is_selected, logits, max_logit)), None

        # One plane at a time, so memory does not grow with the objects.
        initial = jnp.zeros(size, jnp.uint8), jnp.zeros(size, jnp.float32)
        indices = jnp.arange(len(self.areas))
        return lax.scan(add_object, initial, indices, unroll=get_scan_unroll())[0][0]
