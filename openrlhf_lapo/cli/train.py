"""`lapo train`."""

import argparse
import json

from openrlhf_lapo.cli.options import add_recipe
from openrlhf_lapo.cli.quiet import libraries_on_stderr
from openrlhf_lapo.methods import METHODS
from openrlhf_lapo.recipes import load_settings, parse_overrides
from openrlhf_lapo.schema import Strict, fields
from openrlhf_lapo.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "lapo train RECIPE [--dry-run] [--key value]..."
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    sections = [_reference("settings, with the defaults that recipes start from", Settings, "")]
    sections += [_reference(f"with --method.name {name}", method, "method.") for name, method in METHODS.items()]
    parser.epilog = "\n\n".join(sections)
    add_recipe(parser)
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="print the resolved settings and exit")


def run(args: argparse.Namespace) -> None:
    settings = load_settings(args.recipe, parse_overrides(args.overrides))
    if args.dry_run:
        print(json.dumps(settings.model_dump(mode="json"), indent=2))
        return
    with libraries_on_stderr():
        from openrlhf_lapo.training.loop import train

        model = train(settings)
    if model:
        print(model)


def _reference(title: str, section: type[Strict], prefix: str) -> str:
    lines = [f"{title}:"]
    for key, field in fields(section, prefix):
        if field.description:
            default = "" if field.is_required() else f" {json.dumps(field.default)}"
            lines.append(f"  --{key}{default}\n      {' '.join(field.description.split())}")
    return "\n".join(lines)
