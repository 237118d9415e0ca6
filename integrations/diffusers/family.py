"""What a model family declares, and what its plan for one condition must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cfgcache.attention import KVSource, Layout, attend
from cfgcache.cache import NaiveCache
from cfgcache.plugin import Call

from .condition import tensors

Arguments = dict[str, Any]  # a denoiser call's arguments, by name


class Unsupported(Exception):
    """Something that cfgcache does not understand. The text is the reason given to the user."""


class Plan(ABC):
    """Everything kept for one condition. The first pass fills the cache, and later passes read it."""

    stock_tokens: int  # condition tokens that stock computes in every pass
    tokens: int  # those that the first pass computes here

    def __init__(self, call: Call, num_layers: int) -> None:
        self.call = call
        self.cache = NaiveCache(num_layers)
        self.applied: list[str] = []  # its savings, in the report's words

    @abstractmethod
    def arguments(self, arguments: Arguments, first: bool) -> Arguments:
        """Those of the denoiser's arguments that change, with their new values."""

    @abstractmethod
    def process(self, layer: int, stock: Any, attn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the attention processor `stock`."""

    @property
    def nbytes(self) -> int:
        held = list(vars(self).values())
        caches = [part for part in held if isinstance(part, NaiveCache)]
        return sum(cache.nbytes for cache in caches) + sum(tensor.nbytes for tensor in tensors(held))

    def attend(self, q: Tensor, source: KVSource, layout: Layout, key_bias: Tensor | None = None) -> Tensor:
        backend, tally = self.call.options.backend, self.call.report.attention_calls
        return attend(q, source, layout, key_bias=key_bias, backend=backend, tally=tally)


@dataclass(frozen=True)
class Family:
    name: str
    model: type[nn.Module]  # matched exactly: a subclass may do anything
    layers: str  # a pattern for the names of the attention modules that read the cache
    processors: tuple[type, ...]  # the exact classes that the plan may stand in for
    sources: tuple[str, ...]  # modules outside those layers whose weights shape the cache ("" is the whole model)
    condition: tuple[str, ...]  # arguments that the cache depends on; copied, and compared by value at each pass
    plan: Callable[[Any, Arguments, Call, int], Plan]  # (model, arguments, call, layers); may raise Unsupported
    bulky: tuple[str, ...] = ()  # further such arguments, too large to copy, which no callback can reach
    time: str = "timestep"
    # Some rows of the batched arguments that are neither stacked nor listed by row, for predict="guidance".
    take_rows: Callable[[Arguments, slice], Arguments] | None = None
