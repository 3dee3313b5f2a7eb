"""Converting a mask to polygons."""

from typing import cast

import numpy as np
import scipy
from contourpy import FillType, contour_generator

from fg_dist.inference.regions import Region

_RELATIVE_TOLERANCE = 0.06
"""The tolerance of simplification, relative to area / perimeter, so that thin masks keep their IoU too."""
_MAX_TOLERANCE_PIXELS = 2.0


def trace_outline(region: Region) -> np.ndarray:
    """Return the whole region as one polygon (N, 2) of x and y from 0 to 1, joining its components."""
    largest, *others = sorted(trace_polygons(region), key=len, reverse=True)
    return _join_rings(largest, others) / region.image_shape[::-1]


def trace_polygons(region: Region) -> list[np.ndarray]:
    """Return one polygon (N, 2) of x and y in pixels for each connected component of `region`.

    The origin is the image's top left corner. Polygons have no holes, so each hole is joined to its
    exterior by a cut of zero width.
    """
    padded = np.pad(region.cropped_mask, 1)
    origin = np.array(region.box[:2]) - 0.5  # The centre of the first padded pixel.
    generator = contour_generator(z=padded, fill_type=FillType.OuterOffset)
    components, offsets = cast(tuple[list[np.ndarray], list[np.ndarray]], generator.filled(0.5, 1.5))
    perimeter = sum(map(len, components))
    tolerance = min(_RELATIVE_TOLERANCE * np.count_nonzero(padded) / perimeter, _MAX_TOLERANCE_PIXELS)
    polygons = []
    for points, ring_offsets in zip(components, offsets, strict=True):
        exterior, *holes = (_simplify_ring(x, tolerance) for x in np.split(points, ring_offsets[1:-1]))
        polygons.append(_join_rings(exterior, holes) + origin)
    return polygons


def _simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Drop vertices of a closed `ring` (N, 2), and the repeated last one. At least three remain."""
    from matplotlib.path import Path  # Slow to import, and needed only for polygons.

    path = Path(ring)
    path.simplify_threshold = tolerance
    cleaned = path.cleaned(simplify=True)
    vertices = np.asarray(cleaned.vertices)[cleaned.codes != Path.STOP][:-1]
    return vertices if len(vertices) >= 4 else ring[:-1]


def _join_rings(polygon: np.ndarray, rings: list[np.ndarray]) -> np.ndarray:
    """Splice each ring (N, 2) into `polygon` (M, 2), between their nearest vertices."""
    for ring in sorted(rings, key=lambda x: x[:, 1].min()):
        distances, indices = scipy.spatial.KDTree(ring).query(polygon)
        ring = np.roll(ring, -indices[index := distances.argmin()], axis=0)
        polygon = np.concatenate([polygon[: index + 1], ring, ring[:1], polygon[index:]])
    return polygon
