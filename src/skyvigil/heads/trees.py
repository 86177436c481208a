"""Tree ensembles as tensors. scikit-learn only fits them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skyvigil.engine.checkpoint import Fitted

# A tree's feature, threshold, left child, right child (both -1 at a leaf) and `(nodes, K)` values.
Tree = tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]


class Trees(Fitted):
    """`(N, F)` to the `(N, K)` sum of the leaves that each row reaches, plus an offset."""

    roots: Tensor  # (T,)
    feature: Tensor  # (M,)
    threshold: Tensor  # (M,) infinite at a leaf
    left: Tensor  # (M,) the right child follows the left one; a leaf points to itself
    leaf: Tensor  # (M,) rows of `values`
    values: Tensor  # (U, K) each distinct leaf once
    offset: Tensor  # (K,)

    def forward(self, x: Tensor) -> Tensor:
        size = max(1, (1 << 15 if x.is_cpu else 1 << 25) // self.roots.shape[0])
        blocks = x.contiguous().split(size)
        if not torch.jit.is_scripting() and x.is_cpu and len(blocks) > 1:
            return self._sum_leaves_in_threads(blocks) + self.offset
        futures = [torch.jit.fork(self._sum_leaves, block) for block in blocks]
        return torch.cat([torch.jit.wait(future) for future in futures]) + self.offset

    @torch.jit.unused
    def _sum_leaves_in_threads(self, blocks: list[Tensor]) -> Tensor:
        """Use a thread pool in eager mode, where CPU gathers and `jit.fork` use one thread."""
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            return torch.cat(list(pool.map(self._sum_leaves, blocks)))

    def _sum_leaves(self, x: Tensor) -> Tensor:
        row_count, tree_count = x.shape[0], self.roots.shape[0]
        # Tree by tree, so that a tree's nodes stay in the cache.
        node = self.roots.repeat_interleave(row_count)
        start = (torch.arange(row_count, dtype=torch.int32, device=x.device) * x.shape[1]).repeat(
            tree_count
        )
        final_nodes, active_paths = (
            torch.empty_like(node),
            torch.arange(row_count * tree_count, device=x.device),
        )
        cells = x.view(-1)
        while node.shape[0] > 0:
            for _ in range(4):
                cell = cells.index_select(0, self.feature.index_select(0, node).add_(start))
                goes_right = cell > self.threshold.index_select(0, node)
                node = self.left.index_select(0, node).add_(goes_right)
            final_nodes.index_copy_(0, active_paths, node)
            unfinished = (self.left.index_select(0, node) != node).nonzero()[:, 0]
            node, start = node.index_select(0, unfinished), start.index_select(0, unfinished)
            active_paths = active_paths.index_select(0, unfinished)
        leaves = self.leaf.index_select(0, final_nodes).view(tree_count, row_count).t().contiguous()
        return torch.nn.functional.embedding_bag(leaves, self.values, mode="sum")


def _pack_trees(trees: Sequence[Tree], offset: NDArray[Any]) -> Trees:
    parts, node_offset = [], 0
    distinct: list[NDArray[Any]] = []
    for feature, threshold, left, right, values in trees:
        inner, leaves = np.flatnonzero(left >= 0), np.flatnonzero(left < 0)
        # Renumber, so that siblings are neighbours.
        order = np.concatenate([[0], np.stack([left[inner], right[inner]], 1).ravel()])
        node_index = np.argsort(order) + node_offset
        # The float32 just under a float64 threshold splits float32 values as that one does.
        threshold_float32 = threshold.astype(np.float32)
        threshold_float32 = np.where(
            threshold_float32 > threshold,
            np.nextafter(threshold_float32, np.float32(-np.inf)),
            threshold_float32,
        )
        _, first, leaf = np.unique(
            values[leaves] @ np.sqrt(np.arange(2, values.shape[1] + 2)),
            return_index=True,
            return_inverse=True,
        )
        row = np.zeros(len(left), np.int32)
        row[leaves] = leaf + sum(map(len, distinct))
        distinct.append(values[leaves[first]])
        parts.append(
            (
                np.int32([node_offset]),  # type: ignore[arg-type]
                np.where(left < 0, 0, feature)[order].astype(np.int32),
                np.where(left < 0, np.float32(np.inf), threshold_float32)[order],
                np.where(left < 0, node_index, node_index[left])[order].astype(np.int32),
                row[order],
            )
        )
        node_offset += len(left)
    columns = [torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True)]
    return Trees(
        **dict(zip(("roots", "feature", "threshold", "left", "leaf"), columns, strict=True)),
        values=torch.from_numpy(np.concatenate(distinct)).float(),
        offset=torch.from_numpy(offset).float(),
    )


def convert_forest(forest: Any) -> Trees:
    """A fitted forest's mean class probabilities, or mean prediction."""
    fitted_trees = [estimator.tree_ for estimator in forest.estimators_]
    trees = [
        (
            t.feature,
            t.threshold,
            t.children_left,
            t.children_right,
            t.value[:, 0] / len(fitted_trees),
        )
        for t in fitted_trees
    ]
    return _pack_trees(trees, np.zeros(trees[0][4].shape[1]))


def convert_boosting(boosting: Any) -> Trees:
    """The raw scores of fitted histogram boosting; for two classes, 0 and the log odds."""
    offset = boosting._baseline_prediction.ravel()
    if len(getattr(boosting, "classes_", ())) == 2:
        offset = np.concatenate([[0.0], offset])
    trees = []
    for stage in boosting._predictors:
        for predictor, output in zip(stage, np.eye(len(offset))[-len(stage) :], strict=True):
            nodes = predictor.nodes
            left, right = (
                np.where(nodes["is_leaf"], -1, nodes[side].astype(int))
                for side in ("left", "right")
            )
            values = nodes["value"][:, None] * output
            trees.append((nodes["feature_idx"], nodes["num_threshold"], left, right, values))
    return _pack_trees(trees, offset)
