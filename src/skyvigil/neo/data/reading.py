"""Read FITS files and directories into one time-ordered sequence of frames."""

import os
import re
import stat
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from skyvigil.engine.settings import Number, Settings, validate_options
from skyvigil.io.errors import UserError
from skyvigil.io.memory import require_memory
from skyvigil.io.progress import track_progress
from skyvigil.neo.astrometry.wcs import Floats, Solution, read_solution
from skyvigil.neo.data import headers
from skyvigil.neo.data.images import (
    ImageFile,
    SeveralImagesError,
    get_plane_shape,
    inspect_image,
    is_mosaic,
    read_pixels,
    suppress_fits_warnings,
)
from skyvigil.neo.data.memory_estimate import estimate_search_bytes
from skyvigil.neo.data.nights import find_searchable_groups
from skyvigil.neo.data.times.exposure import read_exposure
from skyvigil.neo.data.times.exposure_midpoint import MidExposure
from skyvigil.neo.data.times.frame_times import TimedImages, assign_times
from skyvigil.neo.model.maps import frame_lattice

MAX_FRAMES = 5000
# Mask pixels below this fraction of the flat's median: division would amplify their noise.
_MIN_FLAT_RESPONSE = 0.05
_FITS_NAME = re.compile(r"(?!\._).*\.((fits|fit|fts)(\.gz|\.bz2|\.fz)?|fz)", re.IGNORECASE)
_RULES = {
    "cadence_s": Number(1e-3, 1e8, optional=True),
    "zero_point_mag": Number(-50, 50, optional=True),
}

Pixels = NDArray[np.float32]


@dataclass(frozen=True)
class Frame:
    name: str
    mjd: float
    exposure_s: float | None = None
    saturation: float | None = None
    zero_point_mag: float | None = None
    solution: Solution | None = None
    time_source: str = ""  # the cards or the option that gave `mjd`
    header: headers.Header | None = None


@dataclass
class Sequence:
    """Frames in time order. Smaller frames are padded with NaN at the right and the top."""

    frames: list[Frame]
    pixels: torch.Tensor  # (T, H, W)
    binning: int = 1  # 2 for colour mosaics
    left_out: list[tuple[str, str]] = field(default_factory=list)  # name, reason
    time_warning: str = ""  # why the times must not be submitted; empty if they may be

    def select_frames(self, indices: list[int]) -> "Sequence":
        """Return the frames at the increasing `indices`. Consecutive ones share `pixels`."""
        start, stop = indices[0], indices[-1] + 1
        pixels = self.pixels[start:stop] if stop - start == len(indices) else self.pixels[indices]
        return replace(self, frames=[self.frames[index] for index in indices], pixels=pixels)

    def find_nights(self) -> list[list[int]]:
        """Return the frame indices of each night that can be searched."""
        return find_searchable_groups([frame.mjd for frame in self.frames])

    def convert_to_file_pixels(self, xy: Floats) -> Floats:
        """Convert coordinates `xy` in the binned `pixels` to pixel coordinates in the files."""
        return xy * self.binning + (self.binning - 1) / 2

    def build_lattice(self) -> torch.Tensor:
        return frame_lattice(self.pixels.shape[1], self.pixels.shape[2], torch.device("cpu"))

    def detector_inputs(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Return the arguments of `Detector.forward`, on `device`."""
        lattice = self.convert_to_file_pixels(self.build_lattice().numpy())
        sky = [
            frame.solution.compute_directions(lattice)
            if frame.solution
            else np.full((81, 3), np.nan)
            for frame in self.frames
        ]
        frame_metadata = np.array(
            [(f.mjd, f.exposure_s, f.saturation) for f in self.frames], np.float64
        )
        tensors = (
            self.pixels,
            *torch.from_numpy(frame_metadata).t(),
            torch.from_numpy(np.stack(sky)),
        )
        return tuple(tensor.to(device) for tensor in tensors)


def _get_natural_sort_key(path: Path) -> list[str]:
    """Return a sort key that orders frame 9 before frame 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def list_fits_files(directory: Path) -> list[Path]:
    """List the FITS files directly inside `directory`."""
    try:
        with os.scandir(directory) as entries:
            paths = [Path(entry) for entry in entries if _FITS_NAME.fullmatch(entry.name)]
    except OSError as error:
        raise UserError(f"{directory} cannot be listed: {error.strerror}.") from error
    # Unlike `Path.is_dir`, this does not raise for an overlong path; `inspect_image` reports it.
    return [path for path in paths if not os.path.isdir(path)]  # noqa: PTH112


def list_files(paths: Iterable[Path]) -> list[Path]:
    """List the files in `paths` and the FITS files in its directories, without duplicates."""
    files: dict[str, Path] = {}
    for path in paths:
        try:
            is_directory = stat.S_ISDIR(path.stat().st_mode)
        except FileNotFoundError as error:
            raise UserError(f"{path} does not exist.") from error
        except OSError as error:
            raise UserError(f"{path} cannot be opened: {error.strerror}.") from error
        candidates = [path] if not path.name.startswith("._") else []
        if is_directory:
            candidates = list_fits_files(path)
            if not candidates:
                raise UserError(
                    f"{path} holds no .fits, .fit or .fts files. Pass the frames' directory."
                )
        # `Path.resolve` raises for a loop of symbolic links.
        files |= {os.path.realpath(file): file for file in candidates}
    if not files:
        raise UserError("Name a folder of FITS frames, or three or more files.")
    if len(files) > MAX_FRAMES:
        raise UserError(
            f"{len(files):,} files are over the limit of {MAX_FRAMES:,}. Split them into batches."
        )
    return sorted(files.values(), key=_get_natural_sort_key)


def create_frame_count_error(
    usable_count: int, left_out: list[tuple[str, str]], hint: str = ""
) -> UserError:
    """Return the error for fewer than three usable frames, with the reasons in `left_out`."""
    lines = [
        f"A search needs 3 frames of one field, and {usable_count} can be used. {hint}".strip()
    ]
    lines += [f"  {name}: {reason}" for name, reason in left_out[:8]]
    return UserError("\n".join(lines + [f"  and {len(left_out) - 8} more"] * (len(left_out) > 8)))


def _inspect_files(
    files: list[Path], hdu: int | str | None, left_out: list[tuple[str, str]]
) -> list[ImageFile]:
    images = []
    for path in files:
        try:
            image = inspect_image(path, hdu)
        except SeveralImagesError as error:
            left_out.insert(0, (path.name, str(error)))
        except UserError as error:
            left_out.append((path.name, str(error)))
        else:
            if kind := headers.get_calibration_kind(image.header):
                left_out.append((path.name, f"it is a calibration frame ({kind})"))
            else:
                images.append(image)
    return images


def _read_master_frame(key: str, settings: Settings, images: list[ImageFile]) -> Pixels | None:
    """Read the calibration frame that `settings[key]` names, where `key` is `dark` or `flat`."""
    if settings[key] is None:
        return None
    path = Path(settings[key]).expanduser()
    try:
        if not path.is_file():
            raise UserError("there is no such file")
        try:
            master = inspect_image(path)
        except SeveralImagesError:
            master = inspect_image(path, settings["hdu"])
        # Before the pixels are read: the memory check covers only the frames' shape.
        for image in images:
            if get_plane_shape(image) != get_plane_shape(master):
                raise UserError(
                    f"it has shape {get_plane_shape(master)}, but {image.path.name} has "
                    f"{get_plane_shape(image)}. Use one with the same binning and crop"
                )
        pixels = read_pixels(master)
    except UserError as error:
        raise UserError(f"{key}={path}: {error}.") from error
    if key == "dark":
        return pixels
    median = np.nanmedian(pixels[::3, ::3])
    if not median > 0:
        raise UserError(f"flat={path} has a median of {median}; a flat must be positive.")
    return np.where(pixels > _MIN_FLAT_RESPONSE * median, pixels / median, np.nan).astype(
        np.float32
    )


def _require_search_memory(shape: tuple[int, int, int], hours: float, settings: Settings) -> None:
    # Verbs that only register the frames have no keys for the search.
    max_rate = settings.get("max_rate_px_per_hour")
    required_bytes = estimate_search_bytes(
        shape,
        settings.get("search", "auto"),
        settings.get("method") == "classic",
        max_rate * hours if isinstance(max_rate, int | float) else None,
    )
    require_memory(
        required_bytes,
        f"{shape[0]} frames of {shape[2]} x {shape[1]} pixels",
        "Search fewer at a time, or bin them.",
    )


def _load_calibrated_pixels(
    timed_images: TimedImages, settings: Settings
) -> tuple[Pixels, list[str]]:
    """Return the calibrated `(T, H, W)` pixels, and each frame's error message (empty if none)."""
    images = [image for image, _ in timed_images]
    height, width = np.max([get_plane_shape(image) for image in images], axis=0).tolist()
    span_hours = (timed_images[-1][1].mjd - timed_images[0][1].mjd) * 24
    _require_search_memory((len(images), height, width), span_hours, settings)
    dark, flat = (
        _read_master_frame("dark", settings, images),
        _read_master_frame("flat", settings, images),
    )
    stack = np.empty((len(images), height, width), np.float32)

    def load_frame(image: ImageFile, plane: Pixels) -> str:
        rows, columns = get_plane_shape(image)
        try:
            pixels = read_pixels(image, plane[:rows, :columns])
        except UserError as error:
            return str(error)
        plane[rows:], plane[:rows, columns:] = np.nan, np.nan
        if dark is not None:
            pixels -= dark
        if flat is not None:
            pixels /= flat
        return ""

    with ThreadPoolExecutor(min(8, torch.get_num_threads(), os.cpu_count() or 1)) as pool:
        return stack, list(
            track_progress(pool.map(load_frame, images, stack), "Reading frames", len(images))
        )


def _create_frame(image: ImageFile, time: MidExposure, zero_point_mag: float | None) -> Frame:
    exposure = read_exposure(image.header)
    if zero_point_mag is None:
        zero_point_mag = headers.read_zero_point_mag(image.header, exposure.stated_s)
    # A trail in a stack is as long as the whole stack.
    duration = exposure.alternative or exposure.duration
    return Frame(
        image.path.name,
        time.mjd,
        None if duration is None else duration.seconds,
        image.header.get_number("SATURATE", "SATLEVEL"),
        zero_point_mag,
        read_solution(image.header),
        time.source,
        image.header,
    )


def read_sequence(paths: Iterable[Path], settings: Settings) -> Sequence:
    """Read frames with the keys of `conf/neo/frames.yaml`."""
    validate_options(settings, _RULES)
    left_out: list[tuple[str, str]] = []
    master_paths = {
        os.path.realpath(Path(settings[key]).expanduser())
        for key in ("dark", "flat")
        if settings[key]
    }
    files = [path for path in list_files(paths) if os.path.realpath(path) not in master_paths]
    with suppress_fits_warnings():
        images = _inspect_files(files, settings["hdu"], left_out)
        if len(images) < 3:
            raise create_frame_count_error(len(images), left_out)
        timed_images, time_warning = assign_times(images, settings, left_out)
        if len(timed_images) < 3:
            hint = "Give the times with times=FILE (columns file and time), or cadence_s=SECONDS."
            raise create_frame_count_error(len(timed_images), left_out[::-1], hint)
        stack, error_messages = _load_calibrated_pixels(timed_images, settings)
        frames: list[Frame] = []
        mosaic_count = 0
        for source_index, ((image, time), error_message) in enumerate(
            zip(timed_images, error_messages, strict=True)
        ):
            if error_message:
                left_out.append((image.path.name, error_message))
                continue
            if source_index != len(frames):
                stack[len(frames)] = stack[source_index]
            if len(frames) < 3:
                mosaic_count += is_mosaic(image, stack[len(frames)])
            frames.append(_create_frame(image, time, settings["zero_point_mag"]))
    if len(frames) < 3:
        raise create_frame_count_error(len(frames), left_out)
    pixels = torch.from_numpy(stack[: len(frames)])
    # A 2x2 block holds every colour once, so its mean is free of the mosaic's pattern.
    binning = 2 if mosaic_count >= 2 and min(pixels.shape[1:]) >= 32 else 1
    if binning == 2:
        pixels = torch.nn.functional.avg_pool2d(pixels, 2)
    return Sequence(frames, pixels, binning, left_out, time_warning)
