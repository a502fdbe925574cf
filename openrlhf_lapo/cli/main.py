"""The `lapo` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import errno
import importlib
import logging
import os
import sys

from openrlhf_lapo.errors import InputError, RunError

COMMANDS = {
    "train": "train a recipe, or resume its run",
    "demo": "train a small model through both LAPO stages, with no download",
    "compare": "train and evaluate several methods over several seeds, and write one report",
    "doctor": "check the machine, the model and the data against a recipe",
    "fetch": "download all that a recipe needs, for a cluster without internet",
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
    overrides: list[str] = []
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the chosen command is imported, so that each starts quickly.
        if argv[:1] == [name]:
            module = importlib.import_module(f"openrlhf_lapo.cli.{name}")
            module.add_arguments(subparser)
            # A command that takes `--key value` settings says so with a default for `overrides`.
            if subparser.get_default("overrides") is not None:
                argv, overrides = _set_settings_apart(argv, subparser)
    args, rest = parser.parse_known_args(argv)
    if rest and "overrides" not in args:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = rest + overrides
    _log_to_stderr()
    try:
        module.run(args)
    except (InputError, RunError) as error:
        print(f"lapo {args.command}: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        print(f"lapo {args.command}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        advice = "Free some space, and the same command goes on from what was saved."
        print(f"lapo {args.command}: the disk is full ({error.strerror}). {advice}", file=sys.stderr)
        return 1
    return 0


def _set_settings_apart(argv: list[str], parser: argparse.ArgumentParser) -> tuple[list[str], list[str]]:
    """argparse would take the value of an option that it does not know for a positional argument."""
    own: list[str] = []
    settings: list[str] = []
    target = own
    for word in argv:
        if word.startswith("--") or word == "-h":
            target = own if word.partition("=")[0] in parser._option_string_actions else settings
        target.append(word)
        if word.startswith("--") and "=" in word:
            target = own
    return own, settings


def _log_to_stderr() -> None:
    logger = logging.getLogger("openrlhf_lapo")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
