"""Draws clips as one image: a row for each clip, with its labels overlaid on its frames."""

from collections.abc import Sequence

import cv2
import numpy as np

from data_pipelines.video.overlay import draw_overlay

_MARGIN, _CAPTION_HEIGHT = 2, 18  # pixels


def draw_contact_sheet(
    frames: np.ndarray, labels: np.ndarray, captions: Sequence[str]
) -> np.ndarray:
    """Returns the sheet as RGB uint8 [y, x, 3].

    Args:
      frames: uint8 [clip, frame, y, x, 3].
      labels: uint8 [clip, frame, y, x].
      captions: the text above each clip.
    """
    rows = []
    for images, ids, caption in zip(frames, labels, captions, strict=True):
        tiles = np.stack(list(map(draw_overlay, images, ids)))
        row = np.hstack(
            list(np.pad(tiles, [(0, 0), (_CAPTION_HEIGHT, 0), (_MARGIN, _MARGIN), (0, 0)]))
        )
        origin, white = (2 * _MARGIN, _CAPTION_HEIGHT - 5), (255, 255, 255)
        cv2.putText(row, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.4, white, 1, cv2.LINE_AA)
        rows.append(row)
    return np.vstack(rows)
