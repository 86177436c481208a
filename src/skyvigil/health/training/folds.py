"""Cross-validation splits without leakage between neighbouring rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from skyvigil.heads.folds import assign_stratified_folds

# A class is split by group only if it occurs in this many groups, and every fold holds out less
# than this fraction of its rows.
_MIN_GROUPS_PER_CLASS = 3
_MAX_HELD_OUT_FRACTION = 0.7


@dataclass
class Folds:
    count: int
    fold: Tensor  # (N,) the fold that holds each row out; -1 for none
    training: Tensor  # (count, N) bool: each fold's training rows
    method: str

    def select_rows(self, rows: Tensor) -> "Folds":
        return Folds(self.count, self.fold[rows], self.training[:, rows], self.method)


def assign_stratified_group_folds(row_counts: Tensor, fold_count: int, seed: int) -> Tensor:
    """Return `(G,)` folds, stratified by each group's rarest class in the `(G, K)` row counts."""
    shuffled = torch.randperm(len(row_counts), generator=torch.Generator().manual_seed(seed))
    group_counts = (row_counts > 0).sum(0).float()
    rarest = torch.where(row_counts > 0, group_counts, torch.inf).argmin(1)
    order = shuffled[rarest[shuffled].argsort(stable=True)]
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)) % fold_count)


def _split_time_blocks(episode: Tensor, fold_count: int, purge_rows: int) -> tuple[Tensor, Tensor]:
    """Split one class's time-ordered rows; return their folds and each fold's exclusion mask."""
    row = torch.arange(len(episode))
    episode_ids, episode_indices = episode.unique_consecutive(return_inverse=True)
    episode_fold = episode_indices * fold_count // len(episode_ids)
    if len(episode_ids) >= fold_count and torch.bincount(episode_fold).max() <= 0.5 * len(row):
        return episode_fold, episode_fold == torch.arange(fold_count)[:, None]
    fold = row * fold_count // len(row)
    margin = min(purge_rows, len(row) // fold_count // 2)
    is_excluded = fold == torch.arange(fold_count)[:, None]
    for shift in (-margin, margin):
        neighbour = (row + shift).clamp(0, len(row) - 1)
        is_excluded |= (fold[neighbour] == torch.arange(fold_count)[:, None]) & (
            episode[neighbour] == episode
        )
    return fold, is_excluded


def build_folds(
    codes: Tensor, group: Tensor, is_serial: bool, fold_count: int, purge_rows: int, seed: int
) -> Folds:
    """Assign folds to rows sorted by group and time, on the CPU. A code of -1 means no label.

    Whole groups are held out. A class that occurs in few groups is split into blocks of time, and
    rows within `purge_rows` of a boundary are excluded from training. Unless `is_serial`, such a
    class is split at random instead.
    """
    class_count, group_count = int(codes.max()) + 1, int(group.max()) + 1
    has_label = codes >= 0
    cell = group[has_label] * class_count + codes[has_label]
    sizes = torch.bincount(cell, minlength=group_count * class_count).view(group_count, class_count)
    fold = assign_stratified_group_folds(sizes, fold_count, seed)[group]
    is_excluded = fold == torch.arange(fold_count)[:, None]
    changes = (codes[has_label].diff() != 0) | (group[has_label].diff() != 0)
    episode = torch.zeros_like(codes)
    episode[has_label] = torch.nn.functional.pad(changes.cumsum(0), (1, 0))
    shuffle = torch.randperm(len(codes), generator=torch.Generator().manual_seed(seed))
    random_fold = torch.empty_like(codes).scatter_(
        0, shuffle, assign_stratified_folds(codes[shuffle], fold_count)
    )
    methods = set()
    for code in range(class_count):
        rows = (codes == code).nonzero()[:, 0]
        if len(rows) == 1:
            fold[rows], is_excluded[:, rows] = -1, False
        elif (
            len(rows)
            and (sizes[:, code] > 0).sum() >= _MIN_GROUPS_PER_CLASS
            and is_excluded[:, rows].float().mean(1).max() < _MAX_HELD_OUT_FRACTION
        ):
            methods.add("group")
        elif len(rows) and is_serial:
            fold[rows], is_excluded[:, rows] = _split_time_blocks(
                episode[rows], fold_count, purge_rows
            )
            methods.add("blocks of time")
        elif len(rows):
            fold[rows], is_excluded[:, rows] = (
                random_fold[rows],
                random_fold[rows] == torch.arange(fold_count)[:, None],
            )
            methods.add("random rows")
    return Folds(
        fold_count,
        fold.where(has_label, -1),
        ~is_excluded & has_label,
        " and ".join(sorted(methods)),
    )


def subsample_classes(codes: Tensor, max_rows: int, seed: int) -> tuple[Tensor, Tensor]:
    """Sample up to `max_rows` labelled rows by capping class sizes; return indices and weights."""
    sizes = torch.bincount(codes[codes >= 0])
    low, max_class_size = 1, int(sizes.max())
    while low < max_class_size:
        middle = (low + max_class_size + 1) // 2
        low, max_class_size = (
            (middle, max_class_size)
            if sizes.clamp_max(middle).sum() <= max_rows
            else (low, middle - 1)
        )
    generator = torch.Generator().manual_seed(seed)
    class_samples = [
        (codes == code).nonzero()[:, 0][
            torch.randperm(size, generator=generator)[:max_class_size].to(codes.device)
        ]
        for code, size in enumerate(sizes.tolist())
    ]
    rows = torch.cat(class_samples).sort()[0]
    return rows, (sizes / sizes.clamp(1, max_class_size))[codes[rows]]
