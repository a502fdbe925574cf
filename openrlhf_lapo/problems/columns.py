"""Finds the question and the answer in rows of any usual layout."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.grading.boxes import last_box
from openrlhf_lapo.problems import cells, limits
from openrlhf_lapo.problems.problem import Answers, Messages

# Earlier groups win. Columns of one group have an equal claim, so they must agree.
QUESTION_COLUMNS = (
    ("problem", "question"),
    ("prompt", "input", "query", "instruction"),
    ("messages",),
    ("context_messages",),
)
ANSWER_COLUMNS = (
    ("answer", "final_answer"),
    ("reward_model.ground_truth", "ground_truth", "expected_answer", "gold"),
    ("label", "target"),
    ("solution",),
)

# What users call `question_key` and `answer_key`: OpenRLHF's names, in the trainer and in `lapo data check`.
_OPTIONS = {"question": "input_key", "answer": "label_key"}
_ANSWER_READERS = {"math": cells.math_answer, "text": cells.written_text, "optional": cells.any_answer}


Rows = list[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class Table:
    """The rows of a source, each with the number by which its owner would find it."""

    source: str
    unit: str
    """What the numbers count: "line" or "row"."""
    rows: Rows
    question_key: str | None = None
    answer_key: str | None = None
    answers: Answers = "math"

    @cached_property
    def flat_rows(self) -> list[dict[str, Any]]:
        """Each row's fields, and those inside them under dotted names such as `reward_model.ground_truth`."""
        return [dict(_flatten(row)) if dict in map(type, row.values()) else row for _, row in self.rows]

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self.flat_rows)))

    def error(self, number: int, message: str) -> InputError:
        return InputError(f"{self.source}, {self.unit} {number}: {message}")


class Entry(NamedTuple):
    """A row as text. Either text may be empty."""

    number: int
    question: str
    answer: str
    messages: Messages
    label: Any


class Column(NamedTuple):
    name: str
    texts: list[str]
    values: list[Any]
    """The cell from which each text came."""


def column_name(name: str) -> str:
    """The spelling under which `Final Answer` and `final_answer` are the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def find_columns(names: Iterable[str], key: str | None, usual: tuple[tuple[str, ...], ...]) -> list[str]:
    """The columns among `names` that `key` names or, without one, those of the best usual group."""
    names = list(names)
    if key in names:
        return [key]
    for group in [(column_name(key),)] if key else usual:
        if found := [name for name in names if column_name(name) in group]:
            return found
    return []


def entries(table: Table) -> list[Entry]:
    """Every row's question and answer."""
    to_question = partial(cells.question_text, several_turns=table.answers != "math")
    questions = read_column(table, "question", table.question_key, QUESTION_COLUMNS, to_question)
    answers = _answer_column(table)
    numbers = (number for number, _ in table.rows)
    chats, labels = map(cells.messages, questions.values), map(cells.label, answers.values)
    return list(map(Entry, numbers, questions.texts, answers.texts, chats, labels))


def read_column(
    table: Table,
    role: str,
    key: str | None,
    usual: tuple[tuple[str, ...], ...],
    to_text: Callable[[Any], str],
    required: bool = True,
) -> Column:
    """The column that plays `role`. Unless it is `required`, some rows may lack it."""
    if not table.rows:
        raise InputError(f"{table.source} has no rows. Give it at least one problem.")
    columns = find_columns(table.names, key, usual)
    if not columns:
        option = f", or name the {role}'s column with {_OPTIONS[role]}" if role in _OPTIONS else ""
        wanted = key or usual[0][0]
        raise table.error(
            table.rows[0][0], f"no column {wanted!r} among {', '.join(table.names):.500}. Add it{option}."
        )
    texts, values = [], []
    for (number, _), row in zip(table.rows, table.flat_rows, strict=True):
        present = [column for column in columns if column in row]
        if required and not present:
            raise table.error(number, f"{columns[0]!r} is missing, though other rows have it. Add it or drop the row.")
        try:
            found = {to_text(row[column]): row[column] for column in present}
        except ValueError as error:
            raise table.error(number, f"the {role} {error}") from None
        except RecursionError:
            raise table.error(number, f"the {role} is nested too deeply. Flatten it or drop the row.") from None
        blank = found.pop("", None)
        if len(found) > 1:
            both = " and ".join(map(repr, present))
            choice = f", or choose with {_OPTIONS[role]}" if role in _OPTIONS else ""
            raise table.error(number, f"{both} differ, and either could be the {role}. Keep one{choice}.")
        text, value = found.popitem() if found else ("", blank)
        if len(text) > limits.MAX_CELL_CHARS:
            raise table.error(number, f"the {role} has more than {limits.MAX_CELL_CHARS:,} characters. Drop the row.")
        texts.append(text)
        values.append(value)
    return Column(columns[0], texts, values)


def _flatten(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        yield prefix + name, value
        if isinstance(value, dict) and prefix.count(".") < 3:
            yield from _flatten(value, f"{prefix}{name}.")


def _answer_column(table: Table) -> Column:
    required = table.answers != "optional"
    if not (required or table.answer_key or find_columns(table.names, None, ANSWER_COLUMNS)):
        return Column("", [""] * len(table.rows), [""] * len(table.rows))
    column = read_column(table, "answer", table.answer_key, ANSWER_COLUMNS, _ANSWER_READERS[table.answers], required)
    if table.answers == "math" and column_name(column.name) == "solution":
        return column._replace(texts=_boxed_answers(table, column.name, column.texts))
    return column


def _boxed_answers(table: Table, column: str, solutions: list[str]) -> list[str]:
    boxes = [last_box(solution) for solution in solutions]
    if any(box is not None for box in boxes):
        return [(box or "").strip() for box in boxes]
    if table.answer_key:
        return solutions
    raise table.error(
        table.rows[0][0],
        f"there is no answer column, and no \\boxed answer in {column!r}. "
        f"Add an 'answer' column or, if {column!r} holds bare answers, name it with label_key.",
    )
