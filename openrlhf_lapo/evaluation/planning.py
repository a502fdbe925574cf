"""Where a model's evaluation goes, and what it may share with the samples that are already there."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.protocol import Protocol, default_samples
from openrlhf_lapo.evaluation.results import EVAL_FOLDER, VERSION, EvalFolder
from openrlhf_lapo.files import json_lines, write_json, write_text
from openrlhf_lapo.models import MODEL_FOLDER, local_model
from openrlhf_lapo.problems.benchmarks import Benchmark, load_benchmark


def default_folder(model: str, name: str | None = None) -> Path:
    """RUN/eval for a run, RUN/eval/step_N for its checkpoints, which get removed, and otherwise under runs/eval."""
    path = local_model(model)
    if path is None or path.name != MODEL_FOLDER:
        label = re.sub(r"[^\w.-]+", "--", "/".join(path.parts[-2:]) if path else model).strip("-")
        return Path("runs", EVAL_FOLDER, label, name or "")
    if path.parent.parent.name == "checkpoints":
        return path.parents[2] / EVAL_FOLDER / "-".join(filter(None, (path.parent.name, name)))
    return path.parent / EVAL_FOLDER / (name or "")


def load_benchmarks(sources: Sequence[str], protocol: Protocol, folder: Path | None = None) -> list[Benchmark]:
    benchmarks = [load_benchmark(source, folder, protocol.seed, protocol.answers) for source in dict.fromkeys(sources)]
    if len({benchmark.name for benchmark in benchmarks}) < len(benchmarks):
        raise InputError("two of --benchmarks have the same name before the extension. Rename one.")
    return benchmarks


def record_plan(
    folder: EvalFolder,
    model: Mapping[str, Any],
    protocol: Protocol,
    benchmarks: Sequence[Benchmark],
    samples: int | None,
    max_problems: int | None,
) -> None:
    """Writes what is asked for. Benchmarks that are finished in the folder stay part of the evaluation."""
    record: dict[str, Any] = {"version": VERSION, "model": model, "protocol": protocol.model_dump(), "benchmarks": {}}
    for benchmark in benchmarks:
        record["benchmarks"][benchmark.name] = {
            "source": benchmark.source,
            "rows": benchmark.rows,
            "expected_rows": benchmark.expected_rows,
            "problems": len(benchmark.items[:max_problems]),
            "samples_per_problem": samples or default_samples(benchmark.name),
            "fingerprint": benchmark.fingerprint,
        }
    if not folder.record_file.exists():
        if folder.responses_file.exists() or folder.summary_file.exists():
            raise InputError(f"{folder.path} holds results from elsewhere. Pass another --output or --name.")
    elif saved := {scored.key: scored.gold for scored in folder.saved()}:
        stored = folder.record
        _check_same(folder, stored, record, benchmarks, saved)
        unfinished = {name for name, _, _ in folder.wanted() - saved.keys()}
        kept = {name: entry for name, entry in stored["benchmarks"].items() if name not in unfinished}
        record["benchmarks"] = kept | record["benchmarks"]
    # It describes the earlier request.
    folder.summary_file.unlink(missing_ok=True)
    for benchmark in benchmarks:
        write_text(folder.items_file(benchmark.name), json_lines(map(asdict, benchmark.items[:max_problems])))
    write_json(folder.record_file, record)


def _check_same(
    folder: EvalFolder,
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    benchmarks: Sequence[Benchmark],
    saved_golds: Mapping[tuple[str, str, int], str],
) -> None:
    differences = [
        f"--{key} was {json.dumps(value)} and is now {json.dumps(new['protocol'][key])}"
        for key, value in Protocol(**old["protocol"]).model_dump().items()
        if value != new["protocol"][key]
    ]
    if old["model"]["fingerprint"] != new["model"]["fingerprint"]:
        differences.append(f"they came from other weights ({old['model']['name']})")
    # An id is a hash of the question, so a sample fits any problem with its id and answer.
    golds = {(benchmark.name, item.id): item.gold for benchmark in benchmarks for item in benchmark.items}
    changed = {name for (name, item, _), gold in saved_golds.items() if golds.get((name, item), gold) != gold}
    differences += [f"answers in {name} have changed" for name in sorted(changed)]
    if differences:
        raise InputError(
            f"{folder.path} holds samples that would not mix with these: {'; '.join(differences)}. "
            "Pass --name NAME to keep both evaluations."
        )
