"""Loads a source as distinct problems that can be trained on, and accounts for every row left out."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.problems.columns import Entry, Table, entries
from openrlhf_lapo.problems.problem import Problem, problem_id
from openrlhf_lapo.problems.sources import read_source

logger = logging.getLogger(__name__)

_REASONS = {
    "no_question": "with no question",
    "no_answer": "with no answer",
    "damaged": r"with a control character in the answer (in JSON, write \frac as \\frac)",
    "conflicting": "whose question appears with different answers",
    "repeated": "repeating an earlier question",
}
_NUMBERS_SHOWN = 5
# What JSON makes of \boxed, \frac, \times and \rho when the backslash is not doubled.
_LOST_BACKSLASH = re.compile(r"[\b\f]|\t(?:imes|ext|heta|an|frac)|\r(?:ight|ho)")
_TYPESETTING = re.compile(r"\s|\\?\$|\\(?:left|right)\b|\\[,;!]|(?<=\\)[dt](?=frac)")


@dataclass(frozen=True)
class Screened:
    problems: list[Problem]
    left_out: dict[str, list[int]]
    """The numbers of the other rows, by reason."""


def load_problems(
    source: str,
    *,
    split: str | None = None,
    config: str | None = None,
    question_key: str | None = None,
    answer_key: str | None = None,
) -> list[Problem]:
    """The problems of a file, a `datasets` folder, a catalogue name or a hub id, in order and with unique ids."""
    return screen(read_source(source, split, config, question_key, answer_key)).problems


def screen(table: Table) -> Screened:
    """Keeps the first row of each question. If its rows disagree on the answer, none can be trusted as a reward."""
    left_out: dict[str, list[int]] = {reason: [] for reason in _REASONS}
    by_id: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries(table):
        if reason := _defect(entry):
            left_out[reason].append(entry.number)
        else:
            by_id[problem_id(entry.question)].append(entry)
    problems = []
    for id_, (first, *repeats) in by_id.items():
        if any(plain_answer(repeat.answer) != plain_answer(first.answer) for repeat in repeats):
            left_out["conflicting"] += [entry.number for entry in (first, *repeats)]
        else:
            left_out["repeated"] += [entry.number for entry in repeats]
            problems.append(Problem(id_, first.question, first.answer))
    left_out = {reason: sorted(numbers) for reason, numbers in left_out.items() if numbers}
    notes = [_describe(reason, numbers, table.unit) for reason, numbers in left_out.items()]
    if not problems:
        raise InputError(f"{table.source} has no usable problem: {'; '.join(notes)}. Mend these rows.")
    for note in notes:
        logger.warning(f"{table.source}: left out {note}")
    return Screened(problems, left_out)


def plain_answer(answer: str) -> str:
    """The answer without spacing and dollar signs, for telling whether two rows agree."""
    return _TYPESETTING.sub("", answer)


def _defect(entry: Entry) -> str | None:
    if not entry.question.strip():
        return "no_question"
    if _LOST_BACKSLASH.search(entry.answer):
        return "damaged"
    return None if entry.answer.strip() else "no_answer"


def _describe(reason: str, numbers: list[int], unit: str) -> str:
    plural = "s" if len(numbers) > 1 else ""
    shown = ", ".join(map(str, numbers[:_NUMBERS_SHOWN])) + (", ..." if len(numbers) > _NUMBERS_SHOWN else "")
    return f"{len(numbers):,} row{plural} {_REASONS[reason]} ({unit}{plural} {shown})"
