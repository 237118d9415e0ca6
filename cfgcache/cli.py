"""The `cfgcache` program. Its commands come from entry points: modules with `configure` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points


class CommandError(Exception):
    """A failure that the user can mend, shown as one line with no traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cfgcache", description="Cheaper classifier-free guidance.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for entry in entry_points(group="cfgcache.commands"):
        command = entry.load()
        subparser = commands.add_parser(entry.name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.configure(subparser)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except CommandError as error:
        print("cfgcache: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
