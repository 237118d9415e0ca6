import inspect
from contextlib import ExitStack
from functools import partial

import pytest

from cfgcache.patching import attribute, method, patched


class Greeter:
    def greet(self, name):
        return name

    def __call__(self, name, mark="!"):
        return name + mark


def tag(label, inner, /, *args):
    return f"{label}({inner(*args)})"


@pytest.mark.parametrize("first_out", [0, 1])
@pytest.mark.parametrize("slot", [attribute, lambda owner, *rest: method(type(owner), *rest)])
def test_two_wrappers_on_one_slot_both_run_and_may_leave_in_any_order(slot, first_out):
    greeter, stacks, stock = Greeter(), [ExitStack(), ExitStack()], Greeter.greet
    for stack, label in zip(stacks, "ab", strict=True):
        stack.enter_context(patched([slot(greeter, "greet", partial(tag, label))]))
    assert greeter.greet("x") == "b(a(x))"
    stacks.pop(first_out).close()
    assert greeter.greet("x") == ["b(x)", "a(x)"][first_out]
    stacks.pop().close()
    assert not vars(greeter) and Greeter.greet is stock


def test_one_wrapper_that_two_threads_add_runs_once():
    greeter = Greeter()
    with patched([attribute(greeter, "greet", tag, "a")]):
        with patched([attribute(greeter, "greet", tag, "a")]):
            assert greeter.greet("x") == "a(x)"
        assert greeter.greet("x") == "a(x)"


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_patched_processor_keeps_its_signature(is_traced):
    owner = Greeter()
    owner.processor = Greeter()
    with patched([attribute(owner, "processor", tag, "a", is_traced=is_traced)]):
        assert list(inspect.signature(owner.processor.__call__).parameters) == ["name", "mark"]
        assert owner.processor("x") == owner.processor.__call__("x") == "a(x!)"
