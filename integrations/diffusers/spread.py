"""Spreads a step's branches over the ranks of a group. Every rank runs the pipeline, and gets every output.

The unit of work is a block of one call's rows: a batched pipeline has several blocks in one call, and a sequential
one has several calls. All ranks see the same arguments, so each works out the same deal without asking.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from cfgcache.context import Context
from cfgcache.distributed import Fingerprint, Group, deal

from ..common import modules
from ..common.fallback import Unsupported, is_shape_error
from ..common.hooks import Hooks, tensors, watched
from . import internals
from .budget.models import check_shrinkable, check_skippable, read_state
from .condition import Condition
from .families import FAMILIES
from .family import Arguments
from .roles import image_tokens, latents_of, prompt_tokens
from .rows import ambiguous_argument, check_alone, join_rows, rows_of
from .siblings import MAX_SIBLINGS, Siblings
from .trees import fill, leaves, map_tensors, take_rows

Compute = Callable[[Arguments], Any]
Marks = dict[str, list[Any]]


class _Block(NamedTuple):
    branch: Condition
    start: int
    stop: int


class Spread:
    """For one denoiser. `drop_caches` frees this rank's caches."""

    def __init__(
        self, wrapper: nn.Module, call: Context, team: Group, runs_user_code: bool, drop_caches: Callable[[], None]
    ) -> None:
        self._wrapper, self._model = wrapper, modules.unwrapped(wrapper)
        self._call, self._team, self._runs_user_code, self._drop_caches = call, team, runs_user_code, drop_caches
        self._family = FAMILIES.get(type(self._model))
        self._is_built_in = self._family is not None and not self._family.checked
        self._proven: WeakSet[Condition] = WeakSet()  # other models' branches, whose rows have run alone
        self._active, self._undisturbed = True, False
        self._state: list[Any] = []
        self._hooks: Hooks = {}
        self._loads = [0.0] * team.size  # in this step so far
        self._facts: WeakKeyDictionary[Condition, tuple[Marks, list[int]]] = WeakKeyDictionary()
        self._owned: WeakKeyDictionary[Condition, set[tuple[int, int]]] = WeakKeyDictionary()
        self.release()

    def release(self) -> None:
        self._siblings = Siblings(self._model, self._family.bulky if self._family else ())

    def forward(self, arguments: Arguments, compute: Compute) -> Any:
        if not self._active:
            return compute(arguments)
        reason, branches, dealt, outputs = None, [], {}, []
        try:
            self._inspect(arguments)
            branches = self._siblings.meet(arguments, self._undisturbed)
            if branches[0] in self._siblings.kept:
                return self._siblings.kept.pop(branches[0])
            if self._call.options.budget < 1 and self._call.options.predict == "guidance":
                branches = branches[:1]  # most steps run that one alone
            dealt = self._deal(branches)
            with watched(self._hooks, by_value=True):
                outputs = [self._compute(block, compute) for block, rank in dealt.items() if rank == self._team.rank]
        except Unsupported as refusal:
            reason = str(refusal)
        except Exception as error:
            self._team.announce(error)
            raise

        device = next(tensors([latents_of(self._model, arguments), arguments]), torch.empty(0)).device
        forms = map_tensors(lambda tensor: tensor.to("meta"), outputs)
        shared = self._team.share(self._marks(arguments, branches), (reason, forms), list(tensors(outputs)), device)
        if reason := next(filter(None, (reason for (reason, _), _ in shared)), None):
            self._active = False
            self.release()
            self._call.fall_back(f"the branches stay on one rank, since {reason}", "running them all on every rank")
            return compute(arguments)

        by_rank = [iter(fill(forms, values)) for (_, forms), values in shared]
        results = {block: next(by_rank[rank]) for block, rank in dealt.items()}
        listed = isinstance(latents_of(self._model, arguments), list)
        for branch in branches:
            self._siblings.kept[branch] = join_rows([results[b] for b in results if b.branch is branch], listed)
        self._call.note(f"branches spread over {self._team.size} ranks")
        self._call.report.bytes_sent = self._team.bytes_sent
        return self._siblings.kept.pop(branches[0])

    def _inspect(self, arguments: Arguments) -> None:
        """Raises `Unsupported` if a call could depend on anything but its arguments and the weights."""
        model = self._model
        if latents_of(model, arguments) is None:
            raise Unsupported(f"{type(model).__name__}'s latents have no known name")
        _check_plain(arguments, "is given")
        if self._undisturbed:
            return
        if torch.is_grad_enabled():
            raise Unsupported("gradients are enabled")
        check_skippable(model)
        check_shrinkable(model)
        internals.check_unsharded(model)
        named = [(name or "the denoiser", module) for name, module in model.named_modules()]
        for name, module in named:
            if modules.quantises_its_input(module):
                raise Unsupported(f"{name} quantises its input")
            if not (self._family and self._family.checked) and not _is_known(module):
                raise Unsupported(f"{name} has a forward from outside diffusers")
        customised, tables = modules.customised(named), {"every module": modules.hook_tables(None)}
        for name, module in customised:
            if what := modules.foreign_forward(module):
                raise Unsupported(f"{name} {what}")
            tables[name] = modules.hook_tables(module)
        hooked = {name: pair for name, pair in tables.items() if any(pair)}
        self._undisturbed = not (self._runs_user_code or hooked)
        if self._wrapper is model and modules.entry_point(model) == "forward":
            hooked.pop("the denoiser", None)  # these run outside our call, on every rank
        if hooked and any(map(modules.is_compiled, (self._wrapper, *(module for _, module in customised)))):
            raise Unsupported(f"compiling would hide an edit by the hook on {next(iter(hooked))}")
        self._hooks, before, self._state = hooked, self._state, [] if self._undisturbed else read_state(model)
        if before != self._state:
            self._siblings.kept.clear()

    def _deal(self, branches: list[Condition]) -> dict[_Block, int]:
        """The fewest blocks that give the most even load."""
        if len(self._siblings.made) == 1:
            self._loads = [0.0] * self._team.size
        latents = latents_of(self._model, self._siblings.moving)
        rows, image = len(latents), image_tokens(latents) / len(latents)
        options, most = [], max(MAX_SIBLINGS, self._team.size)
        for branch in branches if rows > 1 else ():
            if name := ambiguous_argument(self._model, branch.arguments | self._siblings.moving):
                self._call.note_fallback(f"a call's rows stay on one rank, since its {name} may or may not go by row")
                most = 1
        for count in range(1, most + 1):
            if not rows % count:
                size = rows // count
                blocks = [_Block(branch, start, start + size) for branch in branches for start in range(0, rows, size)]
                costs = [size * image + sum(self._about(branch)[1][start:stop]) for branch, start, stop in blocks]
                options.append((blocks, *deal(costs, self._loads)))
        blocks, owners, self._loads = min(options, key=lambda option: max(option[2]))

        dealt, moved = dict(zip(blocks, owners, strict=True)), False
        for branch in branches:
            own = {block[1:] for block, rank in dealt.items() if block.branch is branch and rank == self._team.rank}
            moved |= bool(self._owned.get(branch, set()) - own)
            self._owned[branch] = own
        if moved:
            self._drop_caches()
        return dealt

    def _compute(self, block: _Block, compute: Compute) -> Any:
        # New tensors for the latents, since a model may write to them or pop from their lists.
        whole = block.branch.arguments | map_tensors(Tensor.clone, self._siblings.moving)
        latents, rows = latents_of(self._model, whole), slice(block.start, block.stop)
        if block.stop - block.start == len(latents):
            output = compute(whole)
        elif self._is_built_in or block.branch in self._proven:
            try:
                output = compute(rows_of(self._model, whole, rows))
            except (RuntimeError, IndexError) as error:
                if not is_shape_error(error):
                    raise
                raise Unsupported("a branch cannot be run without the others") from error
        else:
            own = rows_of(self._model, whole, rows)
            output = take_rows(compute(whole), len(latents), rows, isinstance(latents, list))
            check_alone(self._model, lambda: compute(own), list(tensors(output)), "a branch")
            self._proven.add(block.branch)
        _check_plain(output, "returns")
        return output

    def _about(self, branch: Condition) -> tuple[Marks, list[int]]:
        """A branch's marks, and the prompt tokens in each of its rows."""
        if branch not in self._facts:
            rows = len(latents_of(self._model, self._siblings.moving))
            self._facts[branch] = _marks_of(branch.arguments), prompt_tokens(branch.arguments, rows)
        return self._facts[branch]

    def _marks(self, arguments: Arguments, branches: list[Condition]) -> Marks:
        if not branches:
            return _marks_of(arguments)
        marks = _marks_of(self._siblings.moving)
        for branch in branches:
            for name, values in self._about(branch)[0].items():
                marks[name] = [*marks.get(name, ()), *values]
        return marks


def _is_known(module: nn.Module) -> bool:
    return modules.is_library_code(type(module).forward, "diffusers")


def _check_plain(tree: Any, verb: str) -> None:
    for leaf in leaves(tree):
        if not isinstance(leaf, (Tensor, int, float, str, type(None))):
            raise Unsupported(f"the denoiser {verb} a {type(leaf).__name__}, which may hold state")


def settings_of(args: tuple[Any, ...], kwargs: Arguments) -> Marks:
    """The numbers and texts in a pipeline's call, which ranks must share. What each does with the result is its own."""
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
        return repr(leaf) if isinstance(leaf, (int, float, str)) else type(leaf).__name__

    return {name: [mark(leaf) for leaf in leaves(value)] for name, value in arguments.items()}
