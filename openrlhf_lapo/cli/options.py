"""Arguments that several commands take."""

import argparse

from openrlhf_lapo.recipes import SHIPPED


def add_recipe(parser: argparse.ArgumentParser, more: str = "", default: str | None = None) -> None:
    """RECIPE, and `--key value` settings after it."""
    text = f"{more}a YAML file, or one of {', '.join(SHIPPED)}" + (f" (default: {default})" if default else "")
    parser.add_argument("recipe", metavar="RECIPE", nargs="?" if default else None, default=default, help=text)
    parser.set_defaults(overrides=[])


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
