"""The peer: a moving-object search from sep, astroalign, OpenCV and a k-d tree.

    python scripts/bench/neo_peer.py FOLDER OUT.csv

It subtracts the sky, registers on the brightest stars, subtracts a median template, detects with
a matched filter, and links by voting. It is told the seeing and the fastest rate, as its user
would tell it; skyvigil is told neither. `lean=True` is a hand-optimised variant that takes
the sky and the stars from a 4x4-binned copy, which spares sep fifteen pixels in sixteen.
"""

import csv
import sys
from itertools import combinations
from pathlib import Path

import astroalign
import cv2
import numpy as np
import sep
from astropy.io import fits
from astropy.time import Time
from astropy.wcs import WCS
from scipy.spatial import cKDTree

FWHM_PX = 3.0
THRESHOLD_SIGMA = 4.5
MAX_TRAVEL_PX = 80.0
TOLERANCE_PX = 1.5
EDGE_PX = 24


def extract(image, threshold):
    return sep.extract(
        image, threshold, minarea=2, filter_kernel=None, deblend_nthresh=1, clean=False
    )


def read(path, lean):
    data, header = fits.getdata(path, header=True)
    image = data.astype(np.float32)
    factor = 4 if lean else 1
    small = (
        cv2.resize(image, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA) if lean else image
    )
    sky = sep.Background(small, bw=64 // factor, bh=64 // factor)
    sky.subfrom(small)
    if lean:
        image -= cv2.resize(sky.back(), image.shape[::-1], interpolation=cv2.INTER_LINEAR)
    found = np.sort(extract(small, 20 * sky.globalrms), order="flux")[::-1][:300]
    x, y = (factor * (found[axis] + 0.5) - 0.5 for axis in "xy")
    x, y, _ = sep.winpos(image, x, y, FWHM_PX / 2.355)
    mjd = Time(header["DATE-OBS"]).mjd + header["EXPTIME"] / 2 / 86400
    return {
        "file": path.name,
        "image": image,
        "stars": np.c_[x, y],
        "mjd": mjd,
        "header": header,
    }


def register(frame, reference):
    """The 2x3 affine map onto the reference, refitted on all stars."""
    rough, _ = astroalign.find_transform(frame["stars"], reference["stars"], max_control_points=25)
    distance, partner = cKDTree(reference["stars"]).query(rough(frame["stars"]))
    good = distance < 2
    return cv2.estimateAffinePartial2D(
        frame["stars"][good], reference["stars"][partner[good]], ransacReprojThreshold=0.5
    )[0]


def median_of(images):
    if len(images) != 4:
        return np.median(images[:: max(1, len(images) // 9)], axis=0)
    # Of four frames, the middle two by a min/max network: ten times as fast as np.median.
    a, b, c, d = images
    low, high = cv2.max(cv2.min(a, b), cv2.min(c, d)), cv2.min(cv2.max(a, b), cv2.max(c, d))
    return cv2.addWeighted(low, 0.5, high, 0.5, 0)


def candidates(frame, template):
    difference = cv2.subtract(frame["smooth"], template)
    noise = 1.4826 * np.median(np.abs(difference[::16, ::16]))
    # Stars never subtract perfectly, so the threshold rises on them.
    excess = cv2.scaleAdd(cv2.max(template, 0), -0.3, difference)
    found = extract(excess, 0.8 * THRESHOLD_SIGMA * noise)
    found = found[found["peak"] > THRESHOLD_SIGMA * noise]
    xy = np.c_[found["x"], found["y"]]
    back = cv2.invertAffineTransform(frame["map"])
    native = xy @ back[:, :2].T + back[:, 2]
    # Hot pixels and cosmic rays: most of the light is in one or two pixels.
    x, y = np.clip(native.round().astype(int), 2, np.array(frame["image"].shape[::-1]) - 3).T
    steps = np.arange(-1, 2)
    core = frame["image"][y[:, None, None] + steps[:, None], x[:, None, None] + steps].reshape(
        -1, 9
    )
    soft = np.median(core, axis=1) > 0.3 * core.max(axis=1, initial=0)
    # Near the edge some frames are missing from the template.
    soft &= ((xy > EDGE_PX) & (xy < np.array(template.shape[::-1]) - EDGE_PX)).all(axis=1)
    return xy[soft], native[soft]


def link(points, times):
    count = len(times)
    needed = max(3, count // 2)
    trees = [cKDTree(xy) for xy in points]
    seeds = np.unique(np.linspace(0, count - 1, min(count, 6)).round().astype(int))
    tracks = []
    for i, j in combinations(seeds, 2):
        reach = MAX_TRAVEL_PX * (times[j] - times[i]) / (times[-1] - times[0])
        pairs = trees[i].sparse_distance_matrix(trees[j], reach, output_type="ndarray")
        pairs = pairs[pairs["v"] > reach * FWHM_PX * 2 / MAX_TRAVEL_PX]
        start, end = points[i][pairs["i"]], points[j][pairs["j"]]
        members = np.full((len(pairs), count), -1)
        for t in range(count):
            place = start + (end - start) * (times[t] - times[i]) / (times[j] - times[i])
            distance, index = trees[t].query(place, distance_upper_bound=TOLERANCE_PX)
            members[:, t] = np.where(np.isfinite(distance), index, -1)
        tracks += list(members[(members >= 0).sum(1) >= needed])
    taken, kept = set(), []
    for members in sorted(tracks, key=lambda row: -(row >= 0).sum()):
        own = {(t, index) for t, index in enumerate(members) if index >= 0}
        if len(own & taken) < 2:
            taken |= own
            kept.append(sorted(own))
    return kept


def detect(folder, lean=False):
    """Rows of (tracklet, file, mjd, x, y, ra, dec)."""
    frames = sorted(
        (read(path, lean) for path in Path(folder).glob("*.fits")), key=lambda frame: frame["mjd"]
    )
    for frame in frames:
        frame["map"] = register(frame, frames[0]) if frame is not frames[0] else np.eye(2, 3)
        smooth = cv2.GaussianBlur(frame["image"], (7, 7), FWHM_PX / 2.355)
        frame["smooth"] = cv2.warpAffine(smooth, frame["map"], smooth.shape[::-1])
    template = median_of([frame["smooth"] for frame in frames])
    points, native = zip(*(candidates(frame, template) for frame in frames), strict=True)
    tracks = link(points, [frame["mjd"] for frame in frames])
    solutions = [WCS(frame["header"], fix=False) for frame in frames]
    rows = []
    for number, track in enumerate(tracks, 1):
        for t, index in track:
            sky = solutions[t].all_pix2world([native[t][index]], 0)[0]
            rows.append((number, frames[t]["file"], frames[t]["mjd"], *native[t][index], *sky))
    return rows


if __name__ == "__main__":
    with Path(sys.argv[2]).open("w", newline="") as file:
        csv.writer(file).writerows(
            [("tracklet", "file", "mjd", "x", "y", "ra", "dec"), *detect(sys.argv[1])]
        )
