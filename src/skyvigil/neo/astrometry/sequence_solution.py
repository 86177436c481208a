"""Sky positions for a registered sequence, with each frame's WCS checked against the others'."""

from dataclasses import dataclass

import numpy as np
import torch

from skyvigil.neo.astrometry.wcs import Floats
from skyvigil.neo.data.reading import Sequence
from skyvigil.neo.model.detector import Findings
from skyvigil.neo.model.maps import apply_maps

# A frame keeps its WCS if that agrees with the consensus WCS within this distance.
_AGREEMENT_PX = 1.5


@dataclass(frozen=True)
class Astrometry:
    sequence: Sequence
    to_canvas: torch.Tensor
    projection: Floats | None  # (3, 3): canvas (x, y, 1) to a direction
    trusted: frozenset[int]  # frames that use their own WCS
    wcs_warning: str = ""  # why the positions must not be submitted; empty if they may be

    def convert_canvas_to_sky(self, xy: Floats) -> Floats:
        """Convert `(..., 2)` canvas points `xy` to `(..., 3)` unit vectors; NaN without a WCS."""
        if self.projection is None:
            return np.full((*xy.shape[:-1], 3), np.nan)
        return _project_points(self.projection, xy)

    def convert_pixels_to_sky(self, frame: int, xy: Floats) -> Floats:
        """Convert `(N, 2)` pixels `xy` of frame index `frame` to `(N, 3)` unit vectors."""
        if frame in self.trusted and (solution := self.sequence.frames[frame].solution):
            return solution.compute_directions(self.sequence.convert_to_file_pixels(xy))
        return self.convert_canvas_to_sky(
            apply_maps(self.to_canvas[frame], torch.from_numpy(xy)).numpy()
        )


def _project_points(projection: Floats, xy: Floats) -> Floats:
    directions: Floats = xy @ projection[:2] + projection[2]
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    return directions


def _fit_projection(xy: Floats, directions: Floats) -> Floats:
    """The gnomonic projection through `(N, 2)` canvas points with known directions."""
    centre, scale = xy.mean(0), np.ptp(xy)
    points = np.column_stack([(xy - centre) / scale, np.ones(len(xy))])
    # Each projected point must be parallel to its direction.
    cross = np.cross(directions[:, None], np.eye(3))
    equations = np.einsum("ni,njk->nkij", points, cross).reshape(-1, 9)
    matrix = np.linalg.svd(equations, full_matrices=False)[2][-1].reshape(3, 3)
    matrix *= np.sign(matrix[2] @ directions.mean(0))
    return np.vstack([matrix[:2] / scale, matrix[2] - centre @ matrix[:2] / scale])


def solve_astrometry(sequence: Sequence, findings: Findings) -> Astrometry:
    """Find the consensus WCS. It replaces the WCS of a frame that has none or disagrees with it."""
    lattice = sequence.build_lattice()
    directions = {
        t: frame.solution.compute_directions(sequence.convert_to_file_pixels(lattice.numpy()))
        for t, frame in enumerate(sequence.frames)
        if frame.solution and findings.used[t]
    }
    # A projection such as ZPN is undefined far from its centre.
    directions = {t: vectors for t, vectors in directions.items() if np.isfinite(vectors).all()}
    if not directions:
        return Astrometry(sequence, findings.to_canvas, None, frozenset())
    solved_indices, sky = np.array(list(directions)), np.stack(list(directions.values()))
    canvas = apply_maps(findings.to_canvas[solved_indices], lattice).numpy()
    pixel_rad = np.linalg.norm(sky[0, 41] - sky[0, 40]) / np.linalg.norm(
        canvas[0, 41] - canvas[0, 40]
    )
    trial_indices = np.unique(np.linspace(0, len(solved_indices) - 1, 9).round().astype(int))
    projections = [_fit_projection(canvas[k], sky[k]) for k in trial_indices]
    # The lower quartile: away from the overlap, registration is an extrapolation.
    residuals_rad = [np.linalg.norm(_project_points(p, canvas) - sky, axis=2) for p in projections]
    residual_px = np.quantile(residuals_rad, 0.25, axis=2) / pixel_rad
    best_index = int(np.minimum(residual_px, 2 * _AGREEMENT_PX).sum(1).argmin())
    is_consistent = residual_px[best_index] <= _AGREEMENT_PX
    wcs_warning = ""
    if 2 * is_consistent.sum() <= len(solved_indices):
        is_consistent[:] = True
        wcs_warning = (
            f"the frames' WCS disagree by up to {residual_px[best_index].max():.1f} px "
            "about where the same stars are, so ra and dec are rough; plate-solve each frame"
        )
    trusted = frozenset(solved_indices[is_consistent].tolist())
    return Astrometry(sequence, findings.to_canvas, projections[best_index], trusted, wcs_warning)
