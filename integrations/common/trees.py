"""Arguments and outputs as pytrees: nests of tuples, lists, dicts and the libraries' output classes."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Size, Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils._pytree import tree_map as tree_map

BARE = dict, list, tuple  # walked here, since pytree takes longer over them than a small kernel takes to launch


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Returns the leaves and the structure."""
    return tree_flatten(tree) if isinstance(tree, BARE) else ([tree], None)


def unflatten(parts: list[Any], structure: Any) -> Any:
    return parts[0] if structure is None else tree_unflatten(parts, structure)


def leaves(tree: Any) -> list[Any]:
    if type(tree) not in BARE:
        return flatten(tree)[0]
    found = []
    for item in tree.values() if type(tree) is dict else tree:
        found += leaves(item) if isinstance(item, BARE) else [item]
    return found


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def first_object(tree: Any) -> Any:
    """Returns a leaf that is neither a tensor nor a plain value, or None.

    Such an object can change with nothing to show it.
    """
    return next((x for x in leaves(tree) if not isinstance(x, (Tensor, int, float, str, Size, type(None)))), None)


def nbytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors(tree))


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    if not isinstance(tree, BARE) or (is_leaf and is_leaf(tree)):
        return function(tree)
    if type(tree) is dict:
        return {key: map_leaves(function, item, is_leaf) for key, item in tree.items()}
    if type(tree) in BARE:
        return type(tree)([map_leaves(function, item, is_leaf) for item in tree])
    return tree_map(function, tree, is_leaf=is_leaf)


def copied(tree: Any) -> Any:
    return map_tensors(Tensor.clone, tree)


def blank(tree: Any) -> Any:
    """Returns zeros of the same shapes, dtypes and devices, which take no memory."""
    return map_tensors(lambda tensor: tensor.new_zeros(()).expand(tensor.shape), tree)


def fill(tree: Any, values: Iterable[Tensor], cast: bool = False) -> Any:
    """Returns the tree with these tensors in place of its own. With `cast`, they are copies in its own dtypes."""
    given = iter(values)
    return map_tensors(lambda tensor: next(given).to(tensor.dtype, copy=True) if cast else next(given), tree)
