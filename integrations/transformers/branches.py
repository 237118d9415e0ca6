"""What stock's decoding loops get as their cache and as their CFG logits processor."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from cfgcache import sampling
from cfgcache.context import Context
from cfgcache.facts import Fact

from ..common.fallback import attempt
from . import internals
from .internals import CACHE
from .packed import Inputs, Packed
from .request import Request, stock_cache


class Branches(Cache):
    """Runs both branches packed.

    If that fails, it moves what it holds to stock's caches and runs a forward for each.
    """

    _recording = False

    def __init__(self, model: Any, context: Context, request: Request, packed: Packed, cache: Any) -> None:
        super().__init__(layers=[])
        self._model = model
        self._context = context
        self._request = request
        self._packed: Packed | None = packed
        self._stock = [cache, stock_cache(model)]
        self._negatives: list[Tensor] = []  # the last forward's logits, by place in the window
        self._width = request.past  # of the prompts so far, padding included
        # A loop that stops a step late undoes that step only in a cache that outlives the call.
        setattr(self, internals.USER_DEFINED, internals.is_users(cache))

    @property
    def is_croppable(self) -> bool:
        return self._stock[0].is_croppable

    def forward(self, inputs: Inputs) -> Any:
        window = inputs["logits_to_keep"] if self._request.drafts else 1
        conditional, negative = self._together(inputs, window) or self._apart(inputs, window)
        self._negatives = list(negative.unbind(1))
        self._width += inputs["position_ids"].shape[1]
        self._context.report.passes += 2
        return CausalLMOutputWithPast(logits=conditional, **{CACHE: self})

    def mix(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Mixes in the negative's logits, as a logits processor.

        A loop calls it once for each place in the window, in order.
        """
        return sampling.guide(scores, self._negatives.pop(0).to(scores.device), self._request.scale)

    def close(self, keep: bool) -> None:
        """Ends the loop. With `keep`, stock's cache ends as stock would have left it."""
        self._negatives = []
        self._unpack(self._stock[:1] if keep else [])
        if not self._request.drafts:  # as stock's loop does, which sees none of our layers
            internals.stop_recording(self._stock[0])
        self._stock = []

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._width

    def crop(self, tokens_to_remove: int) -> None:
        count = abs(int(tokens_to_remove))
        self._width -= count
        if self._packed:
            return self._packed.crop(count)
        for cache in self._stock:
            cache.crop(-count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._packed:
            return self._packed.reorder(beam_idx)
        for cache in self._stock:
            cache.reorder_cache(beam_idx)

    def activate_past_recording(self, **keywords: Any) -> None:
        self._recording = True
        for cache in self._stock:
            cache.activate_past_recording(**keywords)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def _together(self, inputs: Inputs, window: int) -> tuple[Tensor, ...] | None:
        if self._packed is None:
            return None
        # Under tensor parallelism the other ranks are in mid-forward, so one rank cannot try again.
        too_big = None if internals.is_tensor_parallel(self._model) else "the packed forward does not fit in memory"
        logits, reason = attempt(partial(self._packed.forward, inputs, window), too_big)
        if reason is None:
            return logits.chunk(2)
        self._context.state(Fact.FALLBACK, reason, "running a forward for each branch")
        self._unpack(self._stock)
        return None

    def _unpack(self, targets: list[Any]) -> None:
        packed, self._packed = self._packed, None
        if packed and packed.hand_over(targets) and self._recording:
            for cache in targets:
                cache.crop(0)  # drops what has left a sliding window

    def _apart(self, inputs: Inputs, window: int) -> tuple[Tensor, Tensor]:
        conditional = self._model(**inputs | {CACHE: self._stock[0]}).logits[:, -window:]
        ids = inputs["input_ids"]
        device = inputs["position_ids"].device
        if self._width == self._request.past:
            negative = self._request.negative.to(device)
            ids = negative if window == 1 else torch.cat([negative, ids[:, 1 - window :]], 1)
        pads = torch.tensor(self._request.pads[self._request.rows :], device=device)
        places = torch.arange(self._stock[1].get_seq_length() + ids.shape[1], device=device) - pads[:, None]
        output = self._model(
            input_ids=ids,
            attention_mask=(places >= 0).long(),
            position_ids=places[:, -ids.shape[1] :].clamp(min=0),
            logits_to_keep=window,
            use_cache=True,
            return_dict=True,
            **{CACHE: self._stock[1]},
        )
        self._context.report.forwards += 2
        return conditional, output.logits
