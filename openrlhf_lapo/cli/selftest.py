"""`lapo selftest`."""

import argparse
import json
import logging
import sys
from pathlib import Path
from typing import Any

from openrlhf_lapo.cli.flags import Flags
from openrlhf_lapo.cli.onward import name_next, same_recipe
from openrlhf_lapo.cli.quiet import libraries_on_stderr
from openrlhf_lapo.runs.chatter import chatter_to
from openrlhf_lapo.runs.inheritance import resolve_settings
from openrlhf_lapo.runtime.errors import RunError
from openrlhf_lapo.runtime.files import write_json

logger = logging.getLogger(__name__)


def add_arguments(parser: Flags) -> None:
    parser.epilog = "Give it the settings that you will give `lapo train`. It downloads nothing."
    parser.add_recipe(default="lapo_stage1")
    add = parser.add_argument
    add("--json", action="store_true", help="print the results as JSON")
    add("--output", type=Path, default=Path("runs/selftest.json"), metavar="FILE", help="default: %(default)s")
    add(
        "--full_size",
        action=argparse.BooleanOptionalAction,
        help="take two steps of the recipe's size; default: on GPUs",
    )


def run(args: argparse.Namespace) -> None:
    settings = resolve_settings(args.recipe, args.overrides, ask_the_hub=False)
    stream = sys.stderr if args.json else sys.stdout

    def show(check: dict[str, Any]) -> None:
        lines = filter(None, [check["found"], check.get("remedy")])
        print(f"{'ok' if check['passed'] else 'FAILED':8}{check['name']:11}" + f"\n{'':19}".join(lines), file=stream)
        stream.flush()
        # A check that hangs or crashes must not take the earlier ones with it.
        write_json(args.output, selftest.report)

    log_file = args.output.with_name(f"{args.output.stem}_libraries.log")
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with libraries_on_stderr(), chatter_to(log_file):
        from openrlhf_lapo.experiments.selftest.runner import Selftest

        selftest = Selftest(settings, show)
        selftest.run(args.full_size)
    if args.json:
        print(json.dumps(selftest.report))
    if not selftest.passed:
        failed = ", ".join(check["name"] for check in selftest.report["checks"] if not check["passed"])
        logger.info("What the libraries and the workers printed is in %s", log_file)
        raise RunError(f"these checks failed: {failed}. Attach {args.output} to a bug report; it holds no keys.")
    logger.info("Every check passed. The results are in %s", args.output)
    name_next(["doctor", *same_recipe(args)], "checks the model, the data and the disk")
