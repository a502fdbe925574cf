"""Turns responses into scored records and summaries. It needs no model and no GPU."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.evaluation.protocol import Protocol, default_samples
from openrlhf_lapo.evaluation.results import VERSION, EvalFolder, Scored
from openrlhf_lapo.evaluation.summary import summarize
from openrlhf_lapo.files import locked, publish, read_json_lines, write_json
from openrlhf_lapo.grading.judges import open_judge
from openrlhf_lapo.grading.pool import Verdict
from openrlhf_lapo.grading.tools import TOOL_CHANNELS
from openrlhf_lapo.methods.lapo import declared_budget
from openrlhf_lapo.problems.benchmarks import NAMED

logger = logging.getLogger(__name__)


class _Ungraded(NamedTuple):
    benchmark: str
    id: str
    sample: int
    gold: str
    response: str
    tokens: int
    truncated: bool | None


def score(
    benchmark: str,
    id: str,
    sample: int,
    gold: str,
    response: str,
    tokens: int,
    truncated: bool | None,
    verdict: Verdict,
    grader: str,
) -> Scored:
    correct, answer, timed_out, declared = verdict.correct, verdict.answer, verdict.timed_out, declared_budget(response)
    rewards = {name: reward(gold, response) for name, reward in TOOL_CHANNELS.items()} if grader != "math" else None
    return Scored(
        benchmark, id, sample, gold, tokens, truncated, correct, answer, timed_out, declared, response, rewards
    )


def write_summary(folder: EvalFolder, length_limit: int | None = None) -> dict[str, Any]:
    record = folder.record
    summary = {"model": record["model"], "protocol": record["protocol"]} | _summary(folder.complete(), length_limit)
    write_json(folder.summary_file, summary)
    return summary


def score_file(path: Path | str, grader: str = "math", length_limit: int | None = None) -> dict[str, Any]:
    """Grades saved responses, of any subset of problems and samples."""
    return _summary(_graded(_read(path), grader), length_limit)


def regrade(folder: EvalFolder, length_limit: int | None = None) -> dict[str, Any]:
    """Replaces the verdicts in an evaluation's folder with this grader's."""
    with locked(folder.path):
        fresh = EvalFolder(folder.path)
        fresh.responses_file = folder.path / ".responses.partial"
        fresh.responses_file.unlink(missing_ok=True)
        saved = (_Ungraded(*(getattr(old, key) for key in _Ungraded._fields)) for old in folder.saved())
        fresh.append(_graded(saved, Protocol(**folder.record["protocol"]).grader))
        publish(fresh.responses_file, folder.responses_file)
        return write_summary(folder, length_limit)


def _summary(responses: Iterable[Scored], length_limit: int | None) -> dict[str, Any]:
    summary, short = summarize(responses, length_limit), []
    for name, scores in summary["benchmarks"].items():
        problems = NAMED[name].rows if name in NAMED else 0
        if scores["problems"] < problems or scores["samples"] < problems * default_samples(name):
            short.append(
                f"{name} has {scores['problems']} of {problems} problems "
                f"and {scores['samples']} of {problems * default_samples(name)} samples"
            )
    if short:
        logger.warning("This is a subset of the paper's protocol: %s", "; ".join(short))
    return {"version": VERSION, **summary, "subset": bool(short)}


def _graded(responses: Iterator[_Ungraded], grader: str) -> Iterator[Scored]:
    with open_judge(grader) as judge:
        while batch := list(islice(responses, 1024)):
            verdicts = judge.grade((response.gold, response.response) for response in batch)
            yield from (score(*one, verdict, grader) for one, verdict in zip(batch, verdicts, strict=True))


def _read(path: Path | str) -> Iterator[_Ungraded]:
    counts: Counter[tuple[str, str]] = Counter()
    golds: dict[tuple[str, str], str] = {}
    for number, line in read_json_lines(path, numbers_as_text=True):
        where = f"{path}, line {number}"
        for field in ("benchmark", "id", "gold", "response", "tokens"):
            if not isinstance(line.get(field), str) or not (line[field].strip() or field == "response"):
                raise InputError(f"{where}: `{field}` is missing, empty or not text or a number. Add it.")
        tokens, key = line["tokens"].removesuffix(".0"), (line["benchmark"].strip(), line["id"].strip())
        if not tokens.isdecimal() or len(tokens) > 12:
            raise InputError(
                f"{where}: `tokens` is {line['tokens'][:20]!r}. Give the response's length, a whole number."
            )
        if golds.setdefault(key, line["gold"]) != line["gold"]:
            raise InputError(f"{where}: problem {key[1]!r} had another `gold` before. Give each problem its own `id`.")
        truncated = line["truncated"] if isinstance(line.get("truncated"), bool) else None
        yield _Ungraded(*key, counts[key], line["gold"], line["response"], int(tokens), truncated)
        counts[key] += 1
    if not counts:
        raise InputError(f"{path} holds no responses. Write one JSON line for each.")
