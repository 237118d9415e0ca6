"""Which layers are known to treat each token by itself.

A quantised layer may take one scale, or one set of outliers, from all the tokens that it is given together. Its
result then changes when branches share a pass or lose their padding. So a layer is trusted only if it is listed here.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from . import modules, offload
from .trees import tensors

# The packages whose layers do plain arithmetic on their weights, or only call their children.
PLAIN_CODE = (
    *("torch.nn.", "peft.", "diffusers.models.", "diffusers.pipelines."),
    *("transformers.models.", "transformers.activations.", "transformers.pytorch_utils."),
)


def _is_comfy_token_wise(layer: Any) -> bool:
    weight = layer.weight
    if weight.comfy_quant.get("full_precision_matrix_mult"):
        return True
    return weight.comfy_quant.get("format", "").startswith("float8") and weight.input_scale is not None


def _keeps_activations(layer: Any) -> bool:
    return layer.activation_qtype is None


# By package and class: whether this layer leaves its input as it is, or quantises it by a stored scale.
LAYERS: dict[tuple[str, str], Callable[[Any], bool]] = {
    ("diffusers", "GGUFLinear"): lambda layer: True,
    ("diffusers", "ComfyLinear"): _is_comfy_token_wise,
    **{("bitsandbytes", name): lambda layer: True for name in ("Linear4bit", "Embedding4bit", "Embedding8bit")},
    **{("optimum", name): _keeps_activations for name in ("QLinear", "QConv2d", "QLayerNorm")},
}
# The same for the weight of a plain layer.
WEIGHTS: dict[tuple[str, str], Callable[[Any], bool]] = {
    ("torch", "DTensor"): lambda weight: all(map(_is_token_wise_weight, modules.inner_tensors(weight))),
    ("torchao", "Int8Tensor"): lambda weight: weight.act_quant_kwargs is None,
    ("torchao", "Float8Tensor"): lambda weight: weight.act_quant_kwargs is None,
    ("torchao", "IntxUnpackedToInt8Tensor"): lambda weight: weight.activation_quantization is None,
    ("torchao", "Int4Tensor"): lambda weight: weight.activation_dtype.itemsize > 1,
    **{("torchao", name): lambda weight: True for name in ("Int4TilePackedTo4dTensor", "NF4Tensor")},
}


def is_token_wise(layer: nn.Module, trusted_package: str = "") -> bool:
    """Returns whether the layer, leaving its children aside, is known to treat each token by itself.

    The code of `trusted_package` counts as plain, but for its linear layers.
    """
    kind: type = type(layer)
    author = _author(kind)
    is_trusted = _package(author) == trusted_package and not isinstance(layer, (nn.Linear, nn.modules.conv._ConvNd))
    if not (is_trusted or _is_plain_code(author)):
        return _is_listed(LAYERS, author, layer)
    own = [weight for _, weight in modules.own_weights(layer, buffers=False)]
    if any(weight.is_meta for weight in own):  # a placeholder need not have the class of the offloaded weight
        own = tensors([weight for _, weight in offload.weights(layer, buffers=False)])
    return all(map(_is_token_wise_weight, own))


def _is_token_wise_weight(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) or _is_listed(WEIGHTS, type(weight), weight)


def _is_listed(table: dict[tuple[str, str], Callable[[Any], bool]], kind: type, instance: Any) -> bool:
    is_safe = table.get((_package(kind), kind.__name__))
    try:
        return is_safe is not None and is_safe(instance)
    except AttributeError:  # another release, which we do not know
        return False


@functools.lru_cache(maxsize=1024)
def _author(kind: type) -> type:
    """Returns the last class to have defined what a call of the layer does."""
    return next(base for base in kind.__mro__ if modules.CALL_METHODS & vars(base).keys())


@functools.lru_cache(maxsize=1024)
def _is_plain_code(kind: type) -> bool:
    return f"{kind.__module__}.".startswith(PLAIN_CODE)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
