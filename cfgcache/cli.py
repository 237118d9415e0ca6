"""The `cfgcache` program. A command is a module with `configure` and `run`, named by an entry point."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import entry_points

import torch

from . import __version__
from .report import first_line


class CommandError(Exception):
    """The user can mend this failure, so it is shown as one line with no traceback."""


def pick_device(name: str | None) -> torch.device:
    """Returns the device of that name, or by default the accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
        probe = torch.ones(1, device=device)
        probe.item()
    except Exception as error:  # each missing backend raises a type of its own
        raise CommandError(f"cannot use the device {name!r}: {first_line(error)}") from error
    return probe.device  # with its index


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cfgcache", description="Cheaper classifier-free guidance.")
    parser.add_argument("--version", action="version", version=f"cfgcache {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a prompt's or a path's script
    argv = sys.argv[1:] if argv is None else argv
    modules = {entry.name: entry.module for entry in entry_points(group="cfgcache.commands")}
    modules["check"] = "cfgcache.check.command"  # works in a bare checkout too
    # A command that is named is imported alone, since the others may need more than torch.
    if argv and (argv[0] in modules or argv[0] == "--version"):
        modules = {name: module for name, module in modules.items() if name == argv[0]}
    for name, module in modules.items():
        command = import_module(module)
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.configure(subparser)
    arguments = parser.parse_args(argv)
    stock_format = warnings.formatwarning
    warnings.formatwarning = _as_one_line
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except CommandError as error:
        print("cfgcache: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        return 141
    finally:
        warnings.formatwarning = stock_format
    return 0


def _as_one_line(message: Warning | str, *_: object, **__: object) -> str:
    return f"cfgcache: warning: {message}\n"
