import torch
from torch.utils._pytree import tree_leaves


def load_checkpoint_tensors(directory):
    """Load the parameters and buffers of `directory`/model.ckpt."""
    leaves = tree_leaves(torch.load(f"{directory}/model.ckpt", weights_only=True)["module"])
    return [leaf.nan_to_num() for leaf in leaves if isinstance(leaf, torch.Tensor)]
