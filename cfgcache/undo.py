"""Clean-up that survives Ctrl-C.

An interrupt can land anywhere, even inside a `finally`. So each change to the user's objects is entered in its
call's ledger before it is made, and whatever is still there when the call fails is undone then.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ledger: ContextVar["Ledger | None"] = ContextVar("cfgcache ledger", default=None)


class Undoing:
    """Ends a block with `undo`. That may run again after an interrupt, or before the change was made."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = undo
        self._pending = (_ledger.get() or Ledger()).pending

    def __enter__(self) -> None:
        self._pending[self] = None

    def __exit__(self, *_: object) -> None:
        if self in self._pending:
            self._undo()
            self._pending.pop(self, None)


class Ledger:
    """Lists the changes that one call has yet to undo, oldest first."""

    def __init__(self) -> None:
        self.pending: dict[Undoing, None] = {}

    @contextmanager
    def kept(self) -> Iterator[None]:
        outer = _ledger.get()
        try:
            _ledger.set(self)
            yield
        except BaseException:
            self.settle()
            raise
        finally:
            _ledger.set(outer)

    def settle(self) -> None:
        for change in reversed(list(self.pending)):
            change.__exit__()
