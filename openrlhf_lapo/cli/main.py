"""The `lapo` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import logging
import os
import sys

from openrlhf_lapo.errors import InputError, RunError

COMMANDS = {
    "train": "train a recipe, or resume its run",
    "demo": "train a small model through both LAPO stages, with no download",
    "eval": "sample and score the benchmarks",
    "report": "compare evaluated models with each other and with the paper",
    "data": "build the training mix, or check a problem file",
    "grade": "grade responses against reference answers",
    "replay": "apply a method to saved groups, without training",
    "budgets": "show a run's budgets, or measure them for a checkpoint",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="lapo", description="Teach reasoning models to stop overthinking.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the chosen command is imported, so that each starts quickly.
        if argv[:1] == [name]:
            module = importlib.import_module(f"openrlhf_lapo.cli.{name}")
            module.add_arguments(subparser)
    args, rest = parser.parse_known_args(argv)
    # A command that takes `--key value` settings says so with a default for `overrides`.
    if rest and "overrides" not in args:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = rest
    _log_to_stderr()
    try:
        module.run(args)
    except (InputError, RunError) as error:
        print(f"lapo {args.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(f"lapo {args.command}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _log_to_stderr() -> None:
    logger = logging.getLogger("openrlhf_lapo")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
