"""Group frames by star field and night, and join the tracklets of all groups."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from skyvigil.engine.settings import Settings, resolve_settings
from skyvigil.io.csv_writing import write_table
from skyvigil.io.errors import UserError
from skyvigil.io.files import walk_directories
from skyvigil.io.progress import track_progress
from skyvigil.neo.astrometry.wcs import convert_to_ra_dec_deg
from skyvigil.neo.data.headers import get_calibration_kind
from skyvigil.neo.data.images import (
    ImageFile,
    SeveralImagesError,
    inspect_image,
    suppress_fits_warnings,
)
from skyvigil.neo.data.nights import MIN_FRAME_COUNT, find_searchable_groups, split_nights
from skyvigil.neo.data.pointing import Pointing, cluster_pointings, read_pointing
from skyvigil.neo.data.provenance import get_synthetic_kind
from skyvigil.neo.data.reading import list_files, list_fits_files
from skyvigil.neo.data.times.exposure_midpoint import convert_to_datetime, read_mid_exposure
from skyvigil.neo.data.times.frame_times import assign_times

_LOGGER = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Frame:
    path: Path
    directory_parts: tuple[str, ...]  # relative to the root directory
    target: str  # the OBJECT card, sanitised for use in a directory name
    pointing: Pointing
    mjd: float  # NaN if unknown
    is_injected: bool = False


Groups = dict[str, list[_Frame]]
Field = tuple[tuple[str, ...], list[_Frame]]  # the parts of its name, and its frames


def _read_mjd_or_nan(image: ImageFile) -> float:
    try:
        return read_mid_exposure(image.header)[0]
    except UserError:
        return math.nan


def _read_frames(files: list[Path], root: Path | None, settings: Settings) -> list[_Frame]:
    """Read the headers of `files`, except calibration frames.

    `files` lie in one directory of the tree `root`. With no `root`, they were named by the user
    and are not sorted by pointing, so their WCS is not parsed.
    """
    parts = files[0].parent.relative_to(root).parts if root and files else ()
    images, frames = [], []
    for path in track_progress(files, "Sorting frames", len(files)):
        try:
            try:
                images.append(inspect_image(path))
            except SeveralImagesError as error:
                images.append(inspect_image(path, error.first))
        except UserError:
            # Keep the file: the search of its field reports the error.
            frames.append(_Frame(path, parts, "", Pointing(), math.nan))
    images = [image for image in images if not get_calibration_kind(image.header)]
    if settings["times"] is None or not images:
        mjd_by_path = {image.path: _read_mjd_or_nan(image) for image in images}
    else:
        timed_images, _ = assign_times(images, settings, [])
        mjd_by_path = {image.path: time.mjd for image, time in timed_images}
    for image in images:
        target = re.sub(r"[^\w+-]+", "_", image.header.get_text("OBJECT"))
        mjd = mjd_by_path.get(image.path, math.nan)
        is_injected = get_synthetic_kind(image.header) == "injected"
        pointing = read_pointing(image) if root else Pointing()
        frames.append(_Frame(image.path, parts, target, pointing, mjd, is_injected))
    return sorted(frames, key=lambda frame: frame.path)


def _read_subdirectories(root: Path, settings: Settings) -> list[list[_Frame]]:
    """Return the frames of each directory below `root` that has any."""
    directories = [
        _read_frames(files, root, settings)
        for directory in walk_directories(root)
        if directory != root and (files := list_fits_files(directory))
    ]
    return [frames for frames in directories if frames]


def _drop_injected_copies(directories: list[list[_Frame]]) -> list[list[_Frame]]:
    """Skip the outputs of `neo simulate PATH`, unless `directories` has nothing else."""
    originals: list[list[_Frame]] = []
    copies: list[list[_Frame]] = []
    for frames in directories:
        (copies if all(frame.is_injected for frame in frames) else originals).append(frames)
    for frames in copies if originals else ():
        _LOGGER.warning("Skipped %s: it is an output of `neo simulate`.", frames[0].path.parent)
    return originals or copies


def _group_frames(frames: list[_Frame], keys: Iterable[str]) -> Groups:
    groups = defaultdict(list)
    for frame, key in zip(frames, keys, strict=True):
        groups[key].append(frame)
    return groups


def _count_searchable_groups(groups: Iterable[list[_Frame]]) -> int:
    return sum(len(frames) >= MIN_FRAME_COUNT for frames in groups)


def _group_by_target(frames: list[_Frame]) -> Groups:
    """Group `frames` by OBJECT card; return one group unless several would be searchable."""
    groups = _group_frames(frames, (frame.target for frame in frames))
    return groups if _count_searchable_groups(groups.values()) > 1 else {"": frames}


def _group_by_pointing(frames: list[_Frame]) -> Groups:
    directions = cluster_pointings([frame.pointing for frame in frames])
    keys = (
        "" if p is None else "{:.4f}{:+.4f}".format(*convert_to_ra_dec_deg(p)) for p in directions
    )
    groups = _group_frames(frames, keys)
    return groups if len(groups) > 1 else {"": frames}


def _has_several_fields(frames: list[_Frame]) -> bool:
    """Whether pointings differ, or else OBJECT cards where no pointing can contradict them."""
    targets = [
        group for group in _group_by_target(frames).values() if len(group) >= MIN_FRAME_COUNT
    ]
    has_pointings = all(any(frame.pointing.is_known for frame in group) for group in targets)
    return (
        _count_searchable_groups(_group_by_pointing(frames).values() if has_pointings else targets)
        > 1
    )


def _select_groups(frames: list[_Frame], index_groups: list[list[int]]) -> list[list[_Frame]]:
    """Frames in no group join the first, whose search then names them as left out."""
    groups = [[frames[index] for index in indices] for indices in index_groups] or [[]]
    grouped_indices = {index for indices in index_groups for index in indices}
    groups[0] += [frame for index, frame in enumerate(frames) if index not in grouped_indices]
    return groups


def _split_field_by_night(field: Field, settings: Settings) -> list[Field]:
    """Return a field for each night, named by its UTC date; or `field` if it has only one."""
    parts, frames = field
    index_groups = find_searchable_groups([frame.mjd for frame in frames])
    # cadence_s= declares the frames to be one sequence, whatever their headers say.
    if len(index_groups) < 2 or settings["cadence_s"] is not None:
        return [field]
    return [
        ((*parts, f"{convert_to_datetime(night[0].mjd):%Y-%m-%d}"), night)
        for night in _select_groups(frames, index_groups)
    ]


def _iterate_visits(frames: list[_Frame]) -> Iterator[tuple[str, list[_Frame]]]:
    """Yield a position label and the frames of each field and night, across directories."""
    keys = ("" if f.pointing.is_known else f.target or str(f.path.parent) for f in frames)
    for group in _group_frames(frames, keys).values():
        for position_label, field_frames in _group_by_pointing(group).items():
            nights = _select_groups(
                field_frames, split_nights([frame.mjd for frame in field_frames])
            )
            yield from ((position_label, night) for night in nights)


def _group_into_fields(directories: list[list[_Frame]]) -> list[Field]:
    """Return the name parts and frames of each field in `directories`."""
    fields: list[Field] = []
    field_index_by_path: dict[Path, int] = {}
    field_index_by_directory = {}  # only for directories with exactly one field
    for frames in directories:
        searchable = [
            ((*field_frames[0].directory_parts, target, position_label), field_frames)
            for target, target_frames in _group_by_target(frames).items()
            for position_label, field_frames in _group_by_pointing(target_frames).items()
            if len(field_frames) >= MIN_FRAME_COUNT
        ]
        if len(searchable) == 1:
            searchable, field_index_by_directory[frames[0].directory_parts] = (
                [(frames[0].directory_parts, searchable[0][1])],
                len(fields),
            )
        for name, field_frames in searchable:
            field_index_by_path |= {frame.path: len(fields) for frame in field_frames}
            fields.append((name, list(field_frames)))
    all_frames = [frame for frames in directories for frame in frames]
    if all(frame.path in field_index_by_path for frame in all_frames):
        return fields
    # Some surveys use one directory for each pass over their fields.
    for position_label, visit in _iterate_visits(all_frames):
        unassigned = [frame for frame in visit if frame.path not in field_index_by_path]
        field_indices = {
            field_index_by_path[frame.path] for frame in visit if frame.path in field_index_by_path
        }
        if (
            not field_indices
            and len(unassigned) < MIN_FRAME_COUNT
            and unassigned[0].directory_parts in field_index_by_directory
        ):
            # The search registers these frames by their stars, or reports why it cannot.
            field_indices = {field_index_by_directory[unassigned[0].directory_parts]}
        if len(field_indices) == 1:
            fields[field_indices.pop()][1].extend(unassigned)
        elif unassigned:
            common_parts = (
                unassigned[0].directory_parts
                if len({frame.directory_parts for frame in unassigned}) == 1
                else ()
            )
            fields.append(((*common_parts, unassigned[0].target or position_label), unassigned))
    return fields


def _find_unsplit_fields(paths: list[Path], settings: Settings) -> list[Field]:
    """Return the fields of `paths`, with all their nights; none if one search covers them."""
    root = paths[0] if len(paths) == 1 and paths[0].is_dir() else None
    frames = _read_frames(list_fits_files(root) if root else list_files(paths), root, settings)
    has_several_nights = len(_split_field_by_night(((), frames), settings)) > 1
    if root is None:
        return [((), frames)] if has_several_nights else []
    is_survey = has_several_nights or _has_several_fields(frames)
    if len(frames) >= MIN_FRAME_COUNT and not is_survey:
        return []
    subdirectories = _read_subdirectories(root, settings)
    if not subdirectories and not is_survey:
        return []
    return _group_into_fields(
        _drop_injected_copies([frames, *subdirectories] if frames else subdirectories)
    )


def find_fields(paths: list[Path], settings: Settings | None = None) -> dict[str, list[Path]]:
    """Return the files of each field and night by name; nothing if one search covers `paths`.

    Args:
        paths: one directory, which is sorted by pointing and by night; or several files and
            directories, which are sorted by night only.
        settings: the keys of `conf/neo/predict.yaml`, of which `times` and `cadence_s` matter.
    """
    settings = settings or resolve_settings("neo/predict", {})
    with suppress_fits_warnings():
        fields = _find_unsplit_fields(paths, settings)
    files_by_name, used_names = {}, set()
    for field in fields:
        for parts, frames in _split_field_by_night(field, settings):
            name = " - ".join(filter(None, parts))[-100:].lstrip(". -") or "unnamed"
            # Some file systems do not tell letter cases apart.
            while name.casefold() in used_names:
                name += "_"
            used_names.add(name.casefold())
            files_by_name[name] = sorted(frame.path for frame in frames)
    return files_by_name


def join_tracklets(path: Path, field_directories: list[Path]) -> None:
    """Write the fields' `tracklets.csv` as one table, with the tracklets numbered consecutively."""
    # Polars is slow to import, and the Python API seldom needs it.
    import polars as pl

    tables, tracklet_count = [], 0
    for directory in field_directories:
        table = pl.read_csv((directory / path.name).read_bytes(), infer_schema=False)
        numbers = table["tracklet"].cast(pl.Int64)
        tables.append(
            table.with_columns(
                tracklet=numbers + tracklet_count,
                field=pl.lit(directory.name.encode(errors="replace").decode()),
                field_tracklet=numbers,
            )
        )
        tracklet_count += max(numbers, default=0)
    write_table(path, pl.concat(tables, how="diagonal"))
