"""The presence check: a mask whose colors the object has never had needs a higher object score.

In unrelated footage, SAM 2.1 segments something in about a third of the frames. Color histograms
separate those masks from the object better than its score, its pointers or its features do.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vos_jax.ops.indexing import count_by_bin
from vos_jax.ops.precision import multiply_exactly

_LEVEL_COUNT = 6  # per channel
BIN_COUNT = _LEVEL_COUNT**3
_SAMPLING_NOISE = 2.5 / 128  # the distance that is ignored for a mask that fills the view
_UNIT_DISTANCE = 0.15  # at which the threshold equals `network.caution`
_MAX_DISTANCE = 1.5 * _UNIT_DISTANCE  # so that a high score outlasts a change of lighting


def compute_color_histogram(image: Array, mask: Array) -> Array:
    """Returns the square root of an RGB histogram [bin]. Its squared norm is the pixel count.

    Args:
      image: RGB [y, x, 3] in [0, 1].
      mask: bool [y / 4, x / 4], the pixels to count.
    """
    levels = jnp.clip((image[2::4, 2::4] * _LEVEL_COUNT).astype(jnp.int32), 0, _LEVEL_COUNT - 1)
    bins = (levels * _LEVEL_COUNT ** np.arange(3)).sum(-1)
    return jnp.sqrt(count_by_bin(bins.ravel(), mask.ravel(), BIN_COUNT))


def compute_presence_threshold(
    caution: float, image: Array, references: Array, logits: Array
) -> Array:
    """Returns the object score logit above which a candidate mask is the object.

    Args:
      caution: `network.caution`.
      image: RGB [y, x, 3] in [0, 1].
      references: [row, bin]; the object's histograms in its memorized frames, or zeros.
      logits: the candidate mask, [y / 4, x / 4].
    """
    histogram = compute_color_histogram(image, logits > 0)
    norm, reference_norms = (jnp.linalg.norm(x, axis=-1) for x in (histogram, references))
    cosines = multiply_exactly(references, histogram) / jnp.maximum(norm * reference_norms, 1)
    # A small mask gets no allowance against a large reference: false masks are often fragments.
    allowances = _SAMPLING_NOISE * len(logits) / jnp.maximum(jnp.maximum(norm, reference_norms), 1)
    distance = (1 - cosines - allowances).min(where=reference_norms > 0, initial=1)
    threshold = caution * jnp.clip(distance, 0, _MAX_DISTANCE) / _UNIT_DISTANCE
    return lax.stop_gradient(threshold * references.any())
