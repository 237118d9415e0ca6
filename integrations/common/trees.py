"""Arguments and outputs as pytrees: nests of tuples, lists, dicts and the libraries' output classes."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Size, Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils._pytree import tree_map as tree_map


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves and the structure. Most arguments are bare, and pytree is slow for those."""
    return tree_flatten(tree) if isinstance(tree, (dict, list, tuple)) else ([tree], None)


def unflatten(parts: list[Any], structure: Any) -> Any:
    return parts[0] if structure is None else tree_unflatten(parts, structure)


def leaves(tree: Any) -> list[Any]:
    return flatten(tree)[0]


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def first_object(tree: Any) -> Any:
    """A leaf that is neither a tensor nor a plain value, or None. Such an object can change with nothing to show it."""
    return next((x for x in leaves(tree) if not isinstance(x, (Tensor, int, float, str, Size, type(None)))), None)


def nbytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors(tree))


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def copied(tree: Any) -> Any:
    return map_tensors(Tensor.clone, tree)


def blank(tree: Any) -> Any:
    """Zeros of the same shapes, dtypes and devices, which take no memory."""
    return map_tensors(lambda tensor: tensor.new_zeros(()).expand(tensor.shape), tree)


def fill(tree: Any, values: Iterable[Tensor], cast: bool = False) -> Any:
    """The tree with these tensors in place of its own; with `cast`, as copies in its own dtypes."""
    given = iter(values)
    return map_tensors(lambda tensor: next(given).to(tensor.dtype, copy=True) if cast else next(given), tree)
