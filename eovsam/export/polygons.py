"""Conversion of a mask to a single polygon, for formats that allow only one per object."""

import contourpy
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree
from scipy.spatial import Delaunay

Vertices = NDArray[np.float64]  # [N, 2] (x, y)


def _trace_rings(mask: NDArray[np.bool_]) -> list[Vertices]:
    """Return the corners of each outer contour and hole, halfway between pixel centers."""
    generator = contourpy.contour_generator(z=np.pad(mask, 1), line_type="Separate")
    rings = []
    for line in generator.lines(0.5):
        ring = np.asarray(line)[:-1] - 0.5
        edges = np.roll(ring, -1, 0) - ring
        rings.append(ring[(edges != np.roll(edges, 1, 0)).any(1)])
    return rings


def _simplify_ring(ring: Vertices, tolerance: float) -> Vertices:
    """Apply Douglas-Peucker. Return `ring` unchanged if at most three vertices would remain."""
    closed_ring = np.concatenate((ring, ring[:1]))
    keep = np.zeros(len(closed_ring), bool)
    split_index = int(np.linalg.norm(ring - ring[0], axis=1).argmax())
    spans = [(0, split_index), (split_index, len(ring))]
    while spans:
        start, end = spans.pop()
        keep[start] = True
        chord = closed_ring[end] - closed_ring[start]
        offsets = closed_ring[start:end] - closed_ring[start]
        projections = np.clip(offsets @ chord / (chord @ chord), 0, 1)
        distances = np.linalg.norm(offsets - projections[:, None] * chord, axis=1)
        if distances.max() > tolerance:
            farthest_index = start + int(distances.argmax())
            spans += [(start, farthest_index), (farthest_index, end)]
    return closed_ring[keep] if keep.sum() > 3 else ring


def _find_bridges(vertices: Vertices, ring_indices: NDArray) -> dict[int, list[int]]:
    """Connect the rings by a minimum spanning tree that is rooted at ring 0.

    The result maps a vertex of a parent ring to the vertices of child rings that it connects to.
    """
    edges = Delaunay(vertices).simplices[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2)
    edges = edges[ring_indices[edges[:, 0]] != ring_indices[edges[:, 1]]]
    edges = np.concatenate((edges, edges[:, ::-1]))
    lengths = np.linalg.norm(vertices[edges[:, 0]] - vertices[edges[:, 1]], axis=1)
    edges, lengths = edges[lengths.argsort()], np.sort(lengths)
    ring_pairs, shortest = np.unique(ring_indices[edges], axis=0, return_index=True)
    edge_by_pair = dict(zip(map(tuple, ring_pairs.tolist()), edges[shortest].tolist(), strict=True))
    tree = minimum_spanning_tree(coo_array((lengths[shortest], ring_pairs.T.astype(np.int32))))
    order, parents = breadth_first_order(tree, 0, directed=False)
    bridges: dict[int, list[int]] = {}
    for ring_index in order[1:]:
        start, end = edge_by_pair[parents[ring_index], ring_index]
        bridges.setdefault(start, []).append(end)
    return bridges


def trace_polygon(mask: NDArray[np.bool_], tolerance: float = 0) -> Vertices:
    """Convert a mask to one polygon. Zero-width bridges connect its holes and components.

    Args:
        mask: [H, W] mask with at least one true pixel.
        tolerance: If positive, the outline is simplified with at most this error, in pixels.

    Returns:
        [N, 2] (x, y) vertices, in pixels from the mask's top-left corner.
    """
    rings = _trace_rings(mask)
    if tolerance:
        rings = [_simplify_ring(ring, tolerance) for ring in rings]
    if len(rings) == 1:
        return rings[0]
    sizes = np.array([len(ring) for ring in rings])
    vertices, ring_indices = np.concatenate(rings), np.repeat(np.arange(len(rings)), sizes)
    bridges, starts = _find_bridges(vertices, ring_indices), np.cumsum(sizes) - sizes

    def traverse_ring(vertex: int) -> list[int]:
        """Return the indices of `vertex`'s ring, starting and ending at `vertex`."""
        start, size = int(starts[ring_indices[vertex]]), int(sizes[ring_indices[vertex]])
        return [start + (vertex - start + step) % size for step in range(size + 1)]

    path, stack = [], traverse_ring(0)[::-1]
    while stack:
        path.append(vertex := stack.pop())
        for child in bridges.pop(vertex, ()):
            stack += [vertex, *traverse_ring(child)[::-1]]
    return vertices[path[:-1]]
