"""Runs a step's branches on the ranks of a group. Every rank runs the pipeline, and gets every output.

The unit of work is a block of one call's rows: a batched pipeline has several blocks in one call, and a sequential
one has several calls. All ranks see the same arguments, so each works out the same assignment without asking.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from cfgcache.context import Context
from cfgcache.distributed import Fingerprint, Group, assign
from cfgcache.facts import Fact

from ...common.fallback import Unsupported, attempt, is_shape_error
from ...common.trees import copied, fill, first_object, leaves, map_tensors, tensors, tree_map
from ..model import obstacles
from ..passes.batching import Arguments, join_rows, take_rows
from ..passes.branches import MAX_BRANCHES, Branch, DenoiserCall, Forward, Lookahead
from .layer import Layer
from .self_check import ROWS, check_rows

PROMPT = re.compile(r"\w*(attention|states)_mask|encoder_hidden_states|cap_feats|input_ids")

Marks = dict[str, list[Any]]  # what the ranks must agree on


class _Block(NamedTuple):
    call: DenoiserCall
    start: int
    stop: int


class CfgParallel(Layer):
    """Spreads one denoiser's branches over the ranks.

    They fall back together, so a reason to do so is first shared with all.
    """

    def __init__(self, context: Context, group: Group) -> None:
        super().__init__(context)
        self._group = group
        self._checked: WeakSet[Branch] = WeakSet()  # branches whose rows gave the same result alone as in their batch
        self._loads = [0.0] * group.size  # in this step so far
        self._facts: WeakKeyDictionary[Branch, tuple[Marks, list[int]]] = WeakKeyDictionary()
        self.release()

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        calls = self._lookahead.expect(call)
        results = self._lookahead.results
        if call.branch in results and not obstacles.to_parallel(call.survey):
            return results.pop(call.branch)
        if self.context.options.runs_conditional_alone:
            calls = calls[:1]
        marks = self._marks(calls)
        owners = dict[_Block, int]()

        def compute_own() -> list[Any]:
            obstacles.require(obstacles.to_parallel(call.survey))
            _check_plain(call.arguments, "is given")
            owners.update(self._assign(calls))
            return [self._compute(block, forward) for block, rank in owners.items() if rank == self._group.rank]

        try:
            outputs, reason = attempt(compute_own, None)
        except Exception as error:
            self._group.announce(error)
            raise
        device = next(iter(tensors([call.latents, call.arguments])), torch.empty(0)).device
        forms = map_tensors(lambda tensor: tensor.to("meta"), outputs or [])
        shared = self._group.share(marks, (reason, forms), tensors(outputs), device)
        if reason := next(filter(None, (reason for (reason, _), _ in shared)), None):
            raise Unsupported(reason)

        by_rank = [iter(fill(forms, values)) for (_, forms), values in shared]
        computed = [(block.call, next(by_rank[rank])) for block, rank in owners.items()]
        for each in calls:
            results[each.branch] = join_rows([output for owner, output in computed if owner is each], call.listed)
        self.context.state(Fact.SAVING, f"branches spread over {self._group.size} ranks")
        self.report.bytes_sent = self._group.bytes_sent
        return results.pop(call.branch)

    def fall_back(self, call: DenoiserCall, reason: str) -> None:
        self.context.state(
            Fact.FALLBACK, f"the branches stay on one rank, since {reason}", "running them all on every rank"
        )

    def end_step(self, scheduler: Any, arguments: Arguments) -> None:
        self._loads = [0.0] * self._group.size

    def release(self) -> None:
        self._lookahead = Lookahead()

    def _assign(self, calls: list[DenoiserCall]) -> dict[_Block, int]:
        """Returns a rank for each block of rows, with the fewest blocks that give the most even load."""
        rows = calls[0].rows
        most = max(MAX_BRANCHES, self._group.size)
        options = []
        for name in filter(None, map(_ambiguous_argument, calls if rows > 1 else ())):
            self.context.state(
                Fact.LEFT_TO_STOCK, f"a call's rows stay on one rank, since its {name} may or may not go by row"
            )
            most = 1
        image = calls[0].image_tokens / rows
        for size in (rows // count for count in range(1, most + 1) if not rows % count):
            blocks = [_Block(call, start, start + size) for call in calls for start in range(0, rows, size)]
            costs = [size * image + sum(self._about(call)[1][start:stop]) for call, start, stop in blocks]
            options.append((blocks, *assign(costs, self._loads)))
        blocks, owners, self._loads = min(options, key=lambda option: max(option[2]))
        return dict(zip(blocks, owners, strict=True))

    def _compute(self, block: _Block, forward: Forward) -> Any:
        call = block.call
        rows = slice(block.start, block.stop)
        # New tensors for the latents, since a model may write to them or pop from their lists.
        whole = replace(call, arguments=call.arguments | copied(call.moving), is_last=False)
        own = whole.for_rows(rows)
        # Each output is copied, since a CUDA graph writes the next one over it.
        if own is whole or (call.spec.family and not call.spec.is_users) or call.branch in self._checked:
            try:
                output = copied(forward(own))
            except (RuntimeError, IndexError) as error:
                if own is whole or not is_shape_error(error):
                    raise
                raise Unsupported(ROWS) from error
        else:
            output = copied(take_rows(forward(whole), call.rows, rows, call.listed))
            check_rows(own, forward, output)
            self._checked.add(call.branch)
        _check_plain(output, "returns")
        return output

    def _about(self, call: DenoiserCall) -> tuple[Marks, list[int]]:
        """Returns the marks of the call's branch, and the prompt tokens in each of its rows."""
        if call.branch not in self._facts:
            condition = call.branch.arguments
            self._facts[call.branch] = _marks_of(condition), _prompt_tokens(condition, call.rows)
        return self._facts[call.branch]

    def _marks(self, calls: list[DenoiserCall]) -> Marks:
        marks = _marks_of(calls[0].moving)
        for call in calls:
            for name, values in self._about(call)[0].items():
                marks[name] = [*marks.get(name, ()), *values]
        return marks


def settings_of(args: tuple[Any, ...], kwargs: Arguments) -> Marks:
    """Returns the numbers and texts in a pipeline's call, on which ranks must agree.

    Each rank may have its own output type and callbacks.
    """
    given = {f"argument {place + 1}": value for place, value in enumerate(args)} | kwargs
    return {
        f"the call's {name}": values
        for name, value in given.items()
        if not name.startswith(("output", "return_dict", "callback"))
        and (values := [leaf for leaf in leaves(value) if isinstance(leaf, (int, float, str))])
    }


def _marks_of(arguments: Arguments) -> Marks:
    def mark(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Fingerprint.of(leaf)
        return repr(leaf) if isinstance(leaf, (int, float, str, torch.Size)) else type(leaf).__name__

    return {name: [mark(leaf) for leaf in leaves(value)] for name, value in arguments.items()}


def _check_plain(tree: Any, verb: str) -> None:
    if (leaf := first_object(tree)) is not None:
        raise Unsupported(f"the denoiser {verb} a {type(leaf).__name__}, which may hold state")


def _ambiguous_argument(call: DenoiserCall) -> str | None:
    """Returns the name of an argument with a list as long as the batch, or None.

    Such a list may hold an entry for each row, or layer numbers.
    """

    def is_ambiguous(value: Any) -> bool:
        return isinstance(value, list) and len(value) == call.rows and not isinstance(value[0], Tensor)

    known = call.spec.odd_rows(call.arguments, slice(0, 1))
    marked = tree_map(is_ambiguous, call.arguments, is_leaf=is_ambiguous)
    return next((name for name, marks in marked.items() if name not in known and any(leaves(marks))), None)


def _prompt_tokens(arguments: Arguments, rows: int) -> list[int]:
    """Returns each row's prompt length, by its mask if it has one. This only balances work, so a guess will do."""
    for name, value in sorted(arguments.items(), key=lambda item: "mask" not in item[0]):
        if not PROMPT.fullmatch(name) or not isinstance(value, (Tensor, list)) or not len(value):
            continue
        if len(value) != rows or isinstance(value, list):
            return [len(row) for row in value] if len(value) == rows else [len(value) // rows] * rows
        if "mask" in name and value.ndim > 1:  # in a square mask, the last query sees the most keys
            return value.reshape(rows, -1, value.shape[-1])[:, -1].count_nonzero(1).tolist()
        if value.ndim == 3:
            return value.any(2).sum(1).tolist()
    return [0] * rows
