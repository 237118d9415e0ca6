"""Says of each denoiser call which branch it is, and at which step. Nothing further down decides either."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cfgcache.context import Context

from ...common import offload
from ...common.changes import Parts, States
from ...common.trees import leaves, nbytes, tensors
from ..model.spec import DenoiserSpec
from ..model.survey import Survey
from ..scope.user_code import UserCode
from .batching import Arguments, take_rows
from .comparisons import Comparisons, Pairs, Snapshot

BRANCH_ADDED = "a branch was added"
MAX_BRANCHES = 4  # that are run together, or looked for in one batch
MAX_CALLS = 64  # in one step


@dataclass(eq=False)
class Branch:
    """Stands for a denoiser call as it recurs from step to step: one CFG branch, or a batch of them."""

    survey: Survey  # as of its first call
    condition: dict[str, Snapshot]  # branches share the snapshot of an equal argument
    outline: dict[str, Any]  # the shapes, dtypes and devices of the arguments that change in every step
    settled: bool  # false while it is new in a loop under way, when it may well change again
    needs_own_pass: bool = False  # for a layer to compute again what it keeps for this branch
    slices: dict[tuple[int, int], "Branch"] = field(default_factory=dict)  # some of its rows, as branches

    @property
    def arguments(self) -> Arguments:
        return {name: snapshot.value for name, snapshot in self.condition.items()}

    @property
    def spec(self) -> DenoiserSpec:
        return self.survey.spec

    @cached_property
    def key(self) -> Hashable:
        """Returns a key that is equal for branches that can share a K/V cache."""
        read = (item for item in self.condition.items() if self.survey.shapes_cache(item[0]))
        return self.spec, self.survey.revision, frozenset(read)

    def is_of(self, survey: Survey) -> bool:
        return self.spec is survey.spec and self.survey.revision == survey.revision


@dataclass(eq=False)
class DenoiserCall:
    spec: DenoiserSpec
    survey: Survey
    context: Context
    comparisons: Comparisons
    user_code: UserCode
    states: States
    branch: Branch
    key: Hashable  # of its K/V cache
    arguments: Arguments
    step: int
    place: int  # among this denoiser's calls in the step
    is_last: bool  # among those calls, to judge by the last step
    change: str | None  # why the branch is new, in the report's words
    batch: int | None  # the rows that the scheduler steps, once it has
    recast_from: Branch | None = None  # the last step's branch, if this new one differs only in its inputs' dtypes
    parts: tuple["DenoiserCall", ...] = ()  # the calls that this one packs
    lane: int | None = None  # its place among calls that go block by block

    @property
    def is_packed(self) -> bool:
        """Returns whether the call runs together with others, so that packing answers for its failure."""
        return bool(self.parts) or self.lane is not None

    @property
    def latents(self) -> Any:
        """Returns a tensor of rows, or a list with a tensor for each row."""
        return self.arguments.get(self.spec.latents)

    @property
    def rows(self) -> int:
        return 1 if self.latents is None else len(self.latents)

    @property
    def listed(self) -> bool:
        return isinstance(self.latents, list)

    @property
    def moving(self) -> Arguments:
        return {name: self.arguments[name] for name in self.branch.outline}

    @property
    def image_tokens(self) -> int:
        """Returns how many tokens the latents have.

        They are [batch, tokens, width], or [batch, channels, ...] in patches of 2 x 2.
        """
        return sum(x.numel() // (x.shape[2] if x.ndim == 3 else 4 * x.shape[1]) for x in tensors(self.latents))

    def state_of(self, parts: Callable[[], Parts], glance: bool = False) -> bytes | None:
        """Returns a digest of these modules. Whatever they made holds for as long as it stays the same.

        Nothing is read until the user's code may have edited the model, and then all that was kept counts as changed.
        A glance is cheap, so it is taken from the start.
        """
        is_needed = self.user_code.between_steps if glance else self.user_code.may_edit_model
        found = parts() if is_needed else ()
        if found and not glance and offload.model_offload_hook(self.spec.module):
            # The pass would do so next, and a weight's checksum depends on its kind of device.
            offload.onload(self.spec.module)
        return self.states.get(found, self.spec.model, glance, tuple(self.survey.customised)).digest if found else None

    def state_within_step(self) -> bytes | None:
        """Returns a digest of the whole model, to keep with an output that is used before the step ends."""
        return self.state_of(lambda: self.survey.everything) if self.user_code.between_passes else None

    def with_own_lists(self) -> "DenoiserCall":
        """Returns the call with copies of its lists.

        The UNet pops from a list that it is given, and a failed pass is run again.
        """
        return replace(self, arguments={name: list(x) if type(x) is list else x for name, x in self.arguments.items()})

    def for_branch(self, branch: Branch) -> "DenoiserCall":
        """Returns the call that another branch would make on the same latents."""
        return replace(self, branch=branch, key=branch.key, arguments=branch.arguments | self.moving)

    def for_rows(self, rows: slice) -> "DenoiserCall":
        if rows.stop - rows.start == self.rows:
            return self
        whole = self.branch
        span = (rows.start, rows.stop)
        if span not in whole.slices:
            own = self._take(whole.arguments | self.moving, rows)
            condition = {name: Snapshot(own[name], by_reference=True) for name in whole.condition}
            whole.slices[span] = replace(whole, condition=condition, settled=True, slices={})
        branch = whole.slices[span]
        return replace(self, branch=branch, key=branch.key, arguments=self._take(self.arguments, rows))

    def _take(self, arguments: Arguments, rows: slice) -> Arguments:
        return take_rows(arguments, self.rows, rows, self.listed) | self.spec.odd_rows(arguments, rows)


Forward = Callable[[DenoiserCall], Any]


class Tracker:
    """Recognises each call's branch and step.

    A step ends when a scheduler steps or, in a loop that has none, when the timestep changes.
    """

    def __init__(self, context: Context, comparisons: Comparisons, user_code: UserCode, states: States) -> None:
        self._context = context
        self._comparisons = comparisons
        self._user_code = user_code
        self._states = states
        self.step = 0
        self.steady_steps = 0  # since a branch was new
        self._made: list[Branch] = []  # in this step
        self._due: list[Branch] = []  # the last step's that this one has yet to make
        self._last: list[Branch] = []
        self._snapshots: dict[str, weakref.WeakSet[Snapshot]] = defaultdict(weakref.WeakSet)
        self._times: dict[DenoiserSpec, Any] = {}  # this step's, while no scheduler has stepped
        self._scheduler: Any = None
        self._timesteps: Any = None  # a new loop replaces the scheduler's
        self._position: int | None = None
        self._batch: int | None = None

    @property
    def in_step(self) -> bool:
        return bool(self._made)

    @property
    def in_loop(self) -> bool:
        """Returns whether more steps are to be expected. With no scheduler, they always are."""
        return self.in_step or self._position is not None or (self._scheduler is None and bool(self._last))

    @property
    def nbytes(self) -> int:
        snapshots = {snapshot for branch in self._made for snapshot in branch.condition.values()}
        return sum(snapshot.nbytes for snapshot in snapshots)

    def release(self) -> None:
        self._made = []
        self._due = []
        self._last = []
        self._times = {}
        self._comparisons.forget()

    def opens_step(self, spec: DenoiserSpec, arguments: Arguments) -> bool:
        """Returns whether a step has ended that no scheduler marked."""
        return len(self._made) >= MAX_CALLS or (spec in self._times and self._times[spec] != _time(spec, arguments))

    def recognise(self, survey: Survey, arguments: Arguments) -> DenoiserCall:
        spec = survey.spec
        if self._scheduler is None and spec not in self._times:
            self._times[spec] = _time(spec, arguments)
        elif self._scheduler is not None and getattr(self._scheduler, "timesteps", None) is not self._timesteps:
            self._start_loop()
        outline = {name: _outline(value, name == spec.time) for name, value in arguments.items() if spec.moves(name)}
        condition = {name: value for name, value in arguments.items() if name not in outline}
        branch = self._match(survey, outline, condition)
        change = recast_from = None
        if branch is None:
            branch = self._add(survey, outline, condition)
            change = _difference(self._due[0], branch) if self._due else BRANCH_ADDED
            if recast_from := next((due for due in self._due if _is_recast(due, branch)), None):
                self._due.remove(recast_from)
                branch.settled = True
        else:
            self._due.remove(branch)
            branch.settled = True
        place = sum(made.spec is spec for made in self._made)
        is_last = change is None and all(due.spec is not spec for due in self._due)
        self._made.append(branch)
        shared = spec, survey, self._context, self._comparisons, self._user_code, self._states
        where = self.step, place, is_last, change, self._batch
        return DenoiserCall(*shared, branch, branch.key, arguments, *where, recast_from)

    def end_step(self, scheduler: Any, arguments: Arguments) -> None:
        """Ends the step, and notices when a loop is over. `arguments` are those of the scheduler's `step`."""
        if self._due:
            self._comparisons.forget()
        self._last = self._made
        self._due = list(self._made)
        self._made = []
        self._times = {}
        self.step += 1
        self.steady_steps += 1
        self._scheduler = scheduler
        self._timesteps = getattr(scheduler, "timesteps", None)
        sample = arguments.get("sample")
        self._batch = len(sample) if isinstance(sample, Tensor) else None
        expected = 0 if self._position is None else self._position + 1
        position = position_in(self._timesteps, arguments.get("timestep"))
        on_course = position is None or self._position is None or position == expected
        self._position = expected if position is None else position
        is_over = self._timesteps is not None and self._position + 1 >= len(self._timesteps)
        if self._timesteps is None or not on_course or is_over:
            self._start_loop()

    def _start_loop(self) -> None:
        self._timesteps = getattr(self._scheduler, "timesteps", None)
        self._position = None
        self._batch = None
        self._comparisons.forget()

    def _match(self, survey: Survey, outline: dict[str, Any], condition: Arguments) -> Branch | None:
        doubtful = []
        for branch in self._due:
            if branch.is_of(survey) and branch.outline == outline:
                pairs = self._to_compare(branch, condition)
                if pairs is not None and not pairs:
                    return branch
                doubtful.append((branch, pairs))
        return next((b for b, pairs in doubtful if self._comparisons.equal((b, len(self._made)), pairs)), None)

    def _to_compare(self, branch: Branch, condition: Arguments) -> Pairs | None:
        if branch.condition.keys() != condition.keys():
            return None
        pairs = []
        for name, snapshot in branch.condition.items():
            if snapshot.value is not None or condition[name] is not None:
                if (own := snapshot.to_compare(condition[name], self._comparisons.trusting)) is None:
                    return None
                pairs += own
        return pairs

    def _add(self, survey: Survey, outline: dict[str, Any], condition: Arguments) -> Branch:
        if self._last:
            self._comparisons.forget()
        self.steady_steps = 0
        snapshots = {name: self._snapshot(survey.spec, name, value) for name, value in condition.items()}
        return Branch(survey, snapshots, outline, settled=not any(branch.is_of(survey) for branch in self._last))

    def _snapshot(self, spec: DenoiserSpec, name: str, value: Any) -> Snapshot:
        for snapshot in self._snapshots[name]:
            if self._comparisons.equal(None, snapshot.to_compare(value, self._comparisons.trusting)):
                snapshot.add_original(value)
                return snapshot
        snapshot = Snapshot(value, by_reference=spec.family is not None and name in spec.family.by_reference)
        self._snapshots[name].add(snapshot)
        return snapshot


class Lookahead:
    """Lets a layer compute a step's later calls along with its first.

    It expects the branches that last followed the same one on the same latents. A later call gets its result only
    once it has turned out to be that branch, on those latents and weights.
    """

    def __init__(self) -> None:
        self.results: dict[Branch, Any] = {}  # computed ahead
        self._inputs: Snapshot | None = None
        self._state: bytes | None = None
        self._step = -1
        self._group: list[Branch] = []

    @property
    def nbytes(self) -> int:
        return nbytes(list(self.results.values())) + (self._inputs.nbytes if self._inputs else 0)

    def expect(self, call: DenoiserCall) -> list[DenoiserCall]:
        """Returns the call, and the later ones that can be computed with it."""
        if self._inputs and self._step == call.step and self._group[0].spec is call.spec:
            pairs = self._inputs.to_compare(call.moving, call.comparisons.trusting)
            if call.comparisons.equal(("latents", call.branch, self._group[0]), pairs):
                self._group.append(call.branch)
                if self.results and call.state_within_step() != self._state:
                    self.results = {}
                return [call]
        last = self._group
        self._group = [call.branch]
        self._step = call.step
        self.results = {}
        self._inputs = None if call.is_last else Snapshot(call.moving)
        is_steady = all(branch.settled and not branch.needs_own_pass for branch in last)
        for branch in last:
            branch.needs_own_pass = False
        if last[:1] != [call.branch] or call.is_last or len(last) > MAX_BRANCHES or not is_steady:
            return [call]
        self._state = call.state_within_step()
        return [call, *map(call.for_branch, last[1:])]


def position_in(timesteps: Any, timestep: Any) -> int | None:
    """Returns the timestep's index if it is a view of the scheduler's, or else None.

    Reading its value would wait for the device.
    """
    if not (isinstance(timesteps, Tensor) and isinstance(timestep, Tensor) and timesteps.ndim == 1):
        return None
    index, rest = divmod(timestep.data_ptr() - timesteps.data_ptr(), timesteps.stride(0) * timesteps.itemsize or 1)
    return index if 0 <= index < len(timesteps) and not rest and timestep.device == timesteps.device else None


def _time(spec: DenoiserSpec, arguments: Arguments) -> Any:
    """Returns the call's time as one number, since the calls of a step may have different batches.

    This waits for the device.
    """
    time = next(iter(leaves(arguments.get(spec.time))), None)
    return time.max().item() if isinstance(time, Tensor) and time.numel() else repr(time)


def _outline(value: Any, is_time: bool) -> list[tuple[Any, torch.dtype, torch.device]] | bool:
    """Returns the shape, dtype and device of each tensor, or with no tensors whether the value is None.

    A timestep's length is left out: MiniMax-H3 lists its streams' distinct timesteps, which are fewer at first.
    """
    return [(1 if is_time and x.ndim == 1 else x.shape, x.dtype, x.device) for x in tensors(value)] or value is None


def _is_recast(old: Branch, new: Branch) -> bool:
    """Returns whether two branches differ at most in the dtypes of their moving arguments.

    Some schedulers return the model's dtype, so that fp32 latents or timesteps last only for the first step.
    """

    def without_dtypes(branch: Branch) -> dict[str, Any]:
        outlines = branch.outline.items()
        return {name: x if isinstance(x, bool) else [(shape, device) for shape, _, device in x] for name, x in outlines}

    return old.is_of(new.survey) and old.condition == new.condition and without_dtypes(old) == without_dtypes(new)


def _difference(old: Branch, new: Branch) -> str:
    if old.spec is not new.spec:
        return "the denoiser changed"
    if not old.is_of(new.survey):
        return new.survey.last_change
    before, after = old.outline | old.condition, new.outline | new.condition
    return next(
        (f"{name} changed" for name in after | before if before.get(name) != after.get(name)), "a branch changed"
    )
