"""What every command shares."""

import os
import sys
import warnings

from cfgcache import cli
from cfgcache.check import command


def test_a_warning_is_one_line_while_a_command_runs(monkeypatch):
    lines = []
    monkeypatch.setattr(command, "run", lambda _: lines.append(warnings.formatwarning("odd", Warning, __file__, 1)))
    assert cli.main(["check"]) == 0 and lines == ["cfgcache: warning: odd\n"]
    assert __file__ in warnings.formatwarning("odd", Warning, __file__, 1)


def test_a_reader_that_leaves_causes_no_traceback(monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    monkeypatch.setattr(command, "run", lambda _: print("a line"))
    with open(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert cli.main(["check"]) == 141
