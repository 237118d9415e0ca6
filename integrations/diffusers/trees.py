"""Arguments and outputs as nests of tuples, lists, dicts and diffusers' output classes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    if is_leaf(tree) or not isinstance(tree, (dict, list, tuple)):
        return function(tree)
    if isinstance(tree, Mapping):
        mapped = {key: map_leaves(function, item, is_leaf) for key, item in tree.items()}
        return mapped if type(tree) is dict else type(tree)(**mapped)
    items = [map_leaves(function, item, is_leaf) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, (dict, list, tuple)):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(item)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def blank(tree: Any) -> Any:
    """Zeros of the same shapes, dtypes and devices, which take no memory."""
    return map_tensors(lambda tensor: tensor.new_zeros(()).expand(tensor.shape), tree)


def fill(tree: Any, values: Iterable[Tensor], cast: bool = False) -> Any:
    """The tree with these tensors in place of its own; with `cast`, as copies in its own dtypes."""
    given = iter(values)
    return map_tensors(lambda tensor: next(given).to(tensor.dtype, copy=True) if cast else next(given), tree)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def take_rows(tree: Any, rows: int, chosen: slice, listed: bool) -> Any:
    """Views of some rows of everything that has `rows` of them. `listed`: a list of tensors has one for each row."""

    def is_batch(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.ndim > 0 and len(value) == rows
        if isinstance(value, list) and len(value) == rows:
            return listed or not isinstance(value[0], Tensor)
        return False

    return map_leaves(lambda leaf: leaf[chosen] if is_batch(leaf) else leaf, tree, is_batch)


def crop(tensor: Tensor, shape: Iterable[int], trailing: bool = False) -> Tensor:
    """A view of one corner, without what a model adds to its picture: variances, text or reference tokens."""
    return tensor[tuple(slice(-size, None) if trailing else slice(size) for size in shape)]
