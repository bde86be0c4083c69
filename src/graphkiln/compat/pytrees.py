"""PyTorch's pytrees: nested containers, of any registered class, whose leaves are tensors and other values."""

from graphkiln.compat.probes import probe

with probe():
    from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
with probe():
    from torch.utils._pytree import keystr, tree_leaves_with_path
with probe():
    from torch.utils._pytree import tree_is_leaf
