"""Converts a mask to polygons. Holes and separate parts are joined by cuts of zero width.

Outlines are traced on the mask at twice its size, so that a single pixel has four vertices.
"""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

type _Vertex = tuple[int, int]  # a contour's index, and the index of one of its vertices
type _Cuts = dict[_Vertex, list[_Vertex]]

_MAX_CUT_FRACTION = 0.02  # of the mask's area


def trace_pixel_edges(mask: np.ndarray) -> np.ndarray:
    """Returns a polygon, int [vertex, 2], on the pixel edges of a non-empty bool `mask` [H, W].

    It is for readers that take pixel (x, y) to span x to x + 1, and that sample pixel centers.
    """
    (vertices,) = _trace_doubled_mask(mask, math.inf)
    return _remove_redundant_vertices((vertices + 1) // 2)


def trace_boundary_pixels(mask: np.ndarray) -> list[np.ndarray]:
    """Returns polygons, float [vertex, 2], through the outermost pixels of bool `mask` [H, W].

    They are for readers that round or truncate the vertices, and that draw the outline. Those draw
    the cuts too, so parts stay separate polygons if their cuts would add over 2% to the area.
    """
    polygons = _trace_doubled_mask(mask, _MAX_CUT_FRACTION * np.count_nonzero(mask))
    return [x // 2 + 0.2 + 0.25 * (x % 2) for x in map(_remove_redundant_vertices, polygons)]


def _trace_doubled_mask(mask: np.ndarray, max_cut_area: float) -> list[np.ndarray]:
    """Returns polygons [vertex, 2] in half pixels. Cuts cross at most `max_cut_area` background."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    region = mask[top : top + height, left : left + width]
    doubled = region.repeat(2, 0).repeat(2, 1).view(np.uint8)
    contours = [x[:, 0] for x in cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]]
    if len(contours) > 1:
        contours = list(_join_contours(contours, _find_cuts(contours, region, max_cut_area)))
    return [vertices + np.array([2 * left, 2 * top]) for vertices in contours]


def _join_contours(contours: Sequence[np.ndarray], cuts: _Cuts) -> Iterator[np.ndarray]:
    """Walks around each contour [vertex, 2] once, with a detour over each cut and back."""
    visited_indices: set[int] = set()
    for root_index, root in enumerate(contours):
        if root_index in visited_indices:
            continue
        visited_indices.add(root_index)
        # The remaining vertices, last first. Not recursive: a mask may have thousands of parts.
        stack, vertices = [(root_index, offset) for offset in reversed(range(len(root)))], []
        while stack:
            index, offset = vertex = stack.pop()
            vertices.append(contours[index][offset])
            for other_index, start in cuts.get(vertex, ()):
                if other_index not in visited_indices:
                    visited_indices.add(other_index)
                    length = len(contours[other_index])
                    stack.append(vertex)
                    stack += [(other_index, (start - step) % length) for step in range(length + 1)]
                    break
        yield np.array(vertices)


def _find_cuts(contours: Sequence[np.ndarray], mask: np.ndarray, max_cut_area: float) -> _Cuts:
    """Connects the contours of the doubled `mask` by the shortest cuts, by Kruskal's algorithm."""
    parents = list(range(len(contours)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    cuts: _Cuts = {}
    for start, end in _iterate_candidate_cuts(contours):
        if find_root(start[0]) != find_root(end[0]):
            ends = np.array([contours[index][offset] for index, offset in (start, end)]) // 2
            if (area := _count_background_pixels(mask, ends)) <= max_cut_area:
                max_cut_area -= area
                parents[find_root(start[0])] = find_root(end[0])
                cuts.setdefault(start, []).append(end)
                cuts.setdefault(end, []).append(start)
    return cuts


def _iterate_candidate_cuts(contours: Sequence[np.ndarray]) -> Iterator[tuple[_Vertex, _Vertex]]:
    """Yields the Delaunay edges, which contain the minimum spanning tree, shortest first."""
    vertices: dict[tuple[int, int], _Vertex] = {}
    for index, contour in enumerate(contours):
        for offset, (x, y) in enumerate(contour.tolist()):
            first_vertex = vertices.setdefault((x, y), (index, offset))
            if first_vertex[0] != index:  # contours touch where pixels meet at a corner
                yield first_vertex, (index, offset)
    triangulation = cv2.Subdiv2D((0, 0, *(np.max(list(vertices), axis=0) + 1).tolist()))
    triangulation.insert(list(vertices))
    edges = np.array(triangulation.getEdgeList())
    order = np.argsort(np.hypot(*(edges[:, :2] - edges[:, 2:]).T), kind="stable")
    for x0, y0, x1, y1 in edges[order].tolist():
        if (x0, y0) in vertices and (x1, y1) in vertices:  # OpenCV adds three outer vertices
            yield vertices[x0, y0], vertices[x1, y1]


def _count_background_pixels(mask: np.ndarray, ends: np.ndarray) -> int:
    """Counts the false pixels of `mask` [H, W] on the line between two `ends` (x, y)."""
    x, y = np.linspace(ends[0], ends[1], abs(ends[1] - ends[0]).max() + 1).round().astype(int).T
    return int(np.count_nonzero(~mask[y, x]))


def _remove_redundant_vertices(vertices: np.ndarray) -> np.ndarray:
    """Removes the vertices [vertex, 2] that repeat, and those within a run of equal steps."""
    vertices = vertices[(vertices != np.roll(vertices, 1, axis=0)).any(axis=1)]
    steps = vertices - np.roll(vertices, 1, axis=0)
    return vertices[(steps != np.roll(steps, -1, axis=0)).any(axis=1)]
