"""Loads a source as distinct problems that can be trained on, and accounts for every row left out."""

import logging
from collections import defaultdict
from dataclasses import dataclass

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.problems.cells import lost_backslash
from openrlhf_lapo.problems.columns import Entry, Table, entries
from openrlhf_lapo.problems.overlap import plain_answer
from openrlhf_lapo.problems.problem import Answers, Problem, problem_id
from openrlhf_lapo.problems.sources import read_source

logger = logging.getLogger(__name__)

_REASONS = {
    "no_question": "with no question",
    "no_answer": "with no answer",
    "damaged_answer": r"with a control character in the answer (in JSON, write \frac as \\frac)",
    "conflicting": "whose question appears with different answers",
    "repeated": "repeating an earlier question",
}
_DAMAGED_QUESTION = r"with a control character in the question (in JSON, write \frac as \\frac)"
_NUMBERS_SHOWN = 5


@dataclass(frozen=True)
class Screened:
    problems: list[Problem]
    left_out: dict[str, list[int]]
    """The numbers of the other rows, by reason."""
    damaged: list[int]
    """The rows of problems whose question lost a backslash. They stay, since a benchmark must keep its size."""


def load_problems(
    source: str,
    *,
    split: str | None = None,
    config: str | None = None,
    question_key: str | None = None,
    answer_key: str | None = None,
    answers: Answers = "math",
) -> list[Problem]:
    """The problems of a file, a `datasets` folder, a catalogue name or a hub id, in order and with unique ids."""
    return usable_problems(read_source(source, split, config, question_key, answer_key, answers))


def usable_problems(table: Table) -> list[Problem]:
    screened = screen(table)
    if screened.damaged:
        logger.warning(f"{table.source}: kept {_describe(_DAMAGED_QUESTION, screened.damaged, table.unit)}")
    return screened.problems


def screen(table: Table) -> Screened:
    """Keeps the first row of each question. If its rows disagree on the answer, none can be trusted as a reward."""
    left_out: dict[str, list[int]] = {reason: [] for reason in _REASONS}
    by_id: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries(table):
        if reason := _defect(entry, table.answers):
            left_out[reason].append(entry.number)
        else:
            by_id[problem_id(entry.question)].append(entry)
    problems, damaged = [], []
    is_math = table.answers == "math"
    for id_, rows in by_id.items():
        # A row without an answer contradicts none, and gives way to one that has it.
        first, *repeats = sorted(rows, key=lambda entry: not entry.answer)
        if repeats and len({plain_answer(row.answer) if is_math else row.answer for row in rows if row.answer}) > 1:
            left_out["conflicting"] += [entry.number for entry in (first, *repeats)]
        else:
            left_out["repeated"] += [entry.number for entry in repeats]
            problems.append(Problem(id_, first.question, first.answer, first.messages, first.label))
            if is_math and lost_backslash(first.question):
                damaged.append(first.number)
    left_out = {reason: sorted(numbers) for reason, numbers in left_out.items() if numbers}
    notes = [_describe(_REASONS[reason], numbers, table.unit) for reason, numbers in left_out.items()]
    if not problems:
        raise InputError(f"{table.source} has no usable problem: {'; '.join(notes)}. Mend these rows.")
    for note in notes:
        logger.warning(f"{table.source}: left out {note}")
    return Screened(problems, left_out, damaged)


def _defect(entry: Entry, answers: Answers) -> str | None:
    if not entry.question:
        return "no_question"
    if answers == "math" and lost_backslash(entry.answer):
        return "damaged_answer"
    return None if entry.answer or answers == "optional" else "no_answer"


def _describe(what: str, numbers: list[int], unit: str) -> str:
    plural = "s" if len(numbers) > 1 else ""
    shown = ", ".join(map(str, numbers[:_NUMBERS_SHOWN])) + (", ..." if len(numbers) > _NUMBERS_SHOWN else "")
    return f"{len(numbers):,} row{plural} {what} ({unit}{plural} {shown})"
