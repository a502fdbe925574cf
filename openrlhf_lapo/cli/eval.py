"""`lapo eval`."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from openrlhf_lapo.cli.options import positive
from openrlhf_lapo.cli.quiet import libraries_on_stderr
from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.paper import TABLES
from openrlhf_lapo.evaluation.planning import default_folder, load_benchmarks
from openrlhf_lapo.evaluation.protocol import PAPER_BENCHMARKS, Protocol
from openrlhf_lapo.evaluation.results import EvalFolder
from openrlhf_lapo.evaluation.scoring import regrade, score_file
from openrlhf_lapo.evaluation.summary import format_summary
from openrlhf_lapo.models import Model
from openrlhf_lapo.problems.benchmarks import NAMED
from openrlhf_lapo.schema import Strict, fields, validate
from openrlhf_lapo.settings import Vllm

# The names that the same things have in OpenRLHF and in `lapo train`.
_ALIASES = {
    "temperature": ["--eval.temperature", "--rollout.temperature"],
    "top_p": ["--eval.top_p", "--rollout.top_p"],
    "max_new_tokens": ["--eval.max_new_tokens", "--rollout.max_new_tokens"],
    "prompt_template": ["--data.prompt_template"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="*", help="a run, one of its checkpoints, a model folder or a hub id")
    add("--with_base", action="store_true", help="first evaluate the base model that each MODEL was trained from")
    add("--benchmarks", "--eval.dataset", nargs="+", default=PAPER_BENCHMARKS, metavar="SET", help=(
        f"names ({', '.join(NAMED)}), files or hub ids; default: the paper's four"
    ))  # fmt: skip
    add("--from", dest="folder", type=Path, help="read named sets from this folder; default: LAPO_DATA_DIR, or the hub")
    add(
        "--samples", "--eval.n_samples_per_prompt", type=positive, help="for each problem; default: the paper's 4 or 32"
    )
    add("--max_problems", "--eval.max_samples", type=positive, help="use only each set's first problems")
    _add_fields(parser, Protocol, "")
    add("--length_limit", type=positive, help="also give the shares of responses over it, and right within it")
    add("--name", help="keep this evaluation in a subfolder, beside the model's others")
    add("--output", type=Path, help="the evaluation's folder, for one MODEL; default: RUN/eval, or under runs/eval")
    add("--report", type=Path, metavar="FOLDER", help="end with `lapo report` on the models, written there")
    add("--table", type=int, default=1, choices=TABLES, help="the paper's table that --report follows")
    add("--json", action="store_true", help="print each summary as a JSON line")
    add("--responses", metavar="FILE", help="score saved responses instead of sampling")
    add("--regrade", action="store_true", help="grade the saved responses of each MODEL again, without sampling")
    add("--device", choices=["auto", "cpu"], default="auto", help="auto uses GPUs where there are any")
    add("--sampler", choices=["auto", "vllm", "transformers"], default="auto", help="auto is vLLM on GPUs")
    add("--gpus", "--actor.num_gpus_per_node", type=positive, help="engines to run; default: one on each GPU")
    _add_fields(parser, Vllm, "vllm.")


def run(args: argparse.Namespace) -> None:
    if bool(args.models) == bool(args.responses):
        raise InputError("give either models to evaluate or --responses FILE.")
    if args.responses and (args.report or args.output):
        raise InputError("--responses only prints a summary. To update an evaluation's folder, use --regrade.")
    if args.name and not re.fullmatch(r"(?!problems$)\w[\w.-]*", args.name):
        raise InputError(f"--name {args.name!r} cannot name a subfolder. Use letters, digits and dashes.")
    if args.responses:
        _print(
            args.responses, score_file(args.responses, _given(args, Protocol, "").grader, args.length_limit), args.json
        )
        return
    folders = []
    for model, folder, summary in _regrade(args) if args.regrade else _evaluate(args):
        folders.append(folder)
        if args.json or not args.report:
            _print(model, summary, args.json)
    if args.report:
        from openrlhf_lapo.evaluation.report import write_report

        text = write_report(folders, args.report, table=args.table)
        if not args.json:
            print(text)


def _regrade(args: argparse.Namespace) -> Iterator[tuple[str, Path, dict[str, Any]]]:
    for model in args.models:
        own = EvalFolder(Path(model))
        folder = own if own.record_file.is_file() else EvalFolder.find(args.output or default_folder(model, args.name))
        yield model, folder.path, regrade(folder, args.length_limit)


def _evaluate(args: argparse.Namespace) -> Iterator[tuple[str, Path, dict[str, Any]]]:
    protocol, vllm = _given(args, Protocol, ""), _given(args, Vllm, "vllm.")
    with libraries_on_stderr():
        # Everything is found before anything is sampled, so that a mistake does not wait hours to show.
        bases = [Model.find(name).origin["base_model"] for name in args.models]
        folders = {default_folder(name, args.name): name for name in [*(bases if args.with_base else []), *args.models]}
        if args.output and len(folders) > 1:
            raise InputError("--output holds one model's evaluation. For several, use --name.")
        benchmarks = load_benchmarks(args.benchmarks, protocol, args.folder)
        from openrlhf_lapo.evaluation.runner import Evaluation

    place = args.device, args.sampler, args.gpus, vllm, args.length_limit
    evaluation = Evaluation(benchmarks, protocol, args.samples, args.max_problems, *place)
    for folder, name in folders.items():
        with libraries_on_stderr():
            summary = evaluation.run(name, args.output or folder)
        yield name, args.output or folder, summary


def _print(title: str, summary: dict[str, Any], as_json: bool) -> None:
    subset = " (a subset of the paper's problems or samples)" if summary["subset"] else ""
    print(json.dumps(summary) if as_json else f"{title}{subset}\n{format_summary(summary)}", flush=True)


def _add_fields(parser: argparse.ArgumentParser, section: type[Strict], prefix: str) -> None:
    for key, field in fields(section, prefix):
        text = f"{field.description} Default: {json.dumps(field.default)}.".replace("%", "%%")
        flag = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
        options: dict[str, Any] = {"dest": key, "metavar": "VALUE", "help": text, **flag}
        parser.add_argument(f"--{key}", *_ALIASES.get(key, []), **options)


def _given(args: argparse.Namespace, section: type[Strict], prefix: str) -> Any:
    values = {key.removeprefix(prefix): vars(args)[key] for key, _ in fields(section, prefix)}
    return validate(section, {key: value for key, value in values.items() if value is not None}, prefix)
