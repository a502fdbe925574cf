"""Finds the question and the answer in rows of any usual layout."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.grading.boxes import last_box

# Earlier groups win. Columns of one group have an equal claim, so they must agree.
QUESTION_COLUMNS = (("problem", "question"), ("prompt", "input", "query", "instruction"), ("messages",))
ANSWER_COLUMNS = (
    ("answer", "final_answer"),
    ("reward_model.ground_truth", "ground_truth", "expected_answer", "gold"),
    ("label", "target"),
    ("solution",),
)

# What users call `question_key` and `answer_key`: OpenRLHF's names, in the trainer and in `lapo data check`.
_OPTIONS = {"question": "input_key", "answer": "label_key"}
_GSM8K_RESULT = re.compile(r"\n#### (.+)\Z")
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")
_LOST_BACKSLASH = re.compile(r"[\b][a-z]|\f(?:rac|orall|box)|\t(?:imes|ext|heta|riangle|an\b|frac)|\r(?:ight|ho)")
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Table:
    """The rows of a source, each with the number by which its owner would find it."""

    source: str
    unit: str
    """What the numbers count: "line" or "row"."""
    rows: list[tuple[int, dict[str, Any]]]
    question_key: str | None = None
    answer_key: str | None = None

    def error(self, number: int, message: str) -> InputError:
        return InputError(f"{self.source}, {self.unit} {number}: {message}")


class Entry(NamedTuple):
    """A row as text. Either text may be empty."""

    number: int
    question: str
    answer: str


def column_name(name: str) -> str:
    """The spelling under which `Final Answer` and `final_answer` are the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def lost_backslash(text: str) -> bool:
    r"""Whether a command such as \frac or \times was read as an escape, and now starts with a control character."""
    return _LOST_BACKSLASH.search(text) is not None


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
    _, questions = read_column(table, "question", table.question_key, QUESTION_COLUMNS, _question)
    answer_columns, answers = read_column(table, "answer", table.answer_key, ANSWER_COLUMNS, _answer)
    if column_name(answer_columns[0]) == "solution":
        answers = _boxed_answers(table, answer_columns[0], answers)
    return [Entry(number, *texts) for (number, _), *texts in zip(table.rows, questions, answers, strict=True)]


def read_column(
    table: Table, role: str, key: str | None, usual: tuple[tuple[str, ...], ...], to_text: Callable[[Any], str]
) -> tuple[list[str], list[str]]:
    """The columns that play `role`, and their text in each row."""
    if not table.rows:
        raise InputError(f"{table.source} has no rows. Give it at least one problem.")
    rows = [(number, dict(_flatten(row))) for number, row in table.rows]
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    columns = find_columns(names, key, usual)
    if not columns:
        option = f", or name the {role}'s column with {_OPTIONS[role]}" if role in _OPTIONS else ""
        wanted = key or usual[0][0]
        raise table.error(rows[0][0], f"no column {wanted!r} among {', '.join(names)}. Add it{option}.")
    texts = []
    for number, row in rows:
        present = [column for column in columns if column in row]
        if not present:
            raise table.error(number, f"{columns[0]!r} is missing, though other rows have it. Add it or drop the row.")
        try:
            values = {to_text(row[column]) for column in present} - {""}
        except ValueError as error:
            raise table.error(number, f"the {role} {error}") from None
        if len(values) > 1:
            both = " and ".join(map(repr, present))
            choice = f", or choose with {_OPTIONS[role]}" if role in _OPTIONS else ""
            raise table.error(number, f"{both} differ, and either could be the {role}. Keep one{choice}.")
        texts.append(values.pop() if values else "")
    return columns, texts


def _flatten(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each field, and those inside it under dotted names such as `reward_model.ground_truth`."""
    for name, value in row.items():
        yield prefix + name, value
        if isinstance(value, dict) and prefix.count(".") < 3:
            yield from _flatten(value, f"{prefix}{name}.")


def _text(value: Any) -> str:
    # Data frames store a missing value as NaN.
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"is a {type(value).__name__}, not text. Write it as one string.")
    if _LONE_SURROGATE.search(str(value)):
        raise ValueError("holds half of a Unicode character, as if it had been cut short. Mend it or drop the row.")
    text = unicodedata.normalize("NFC", str(value).replace("\r\n", "\n"))
    return text if lost_backslash(text) else text.strip()


def _question(value: Any) -> str:
    """Plain text, or a chat's system and user messages joined: a system message may define tools or terms."""
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        try:
            value = json.loads(value)
        except json.JSONDecodeError:
            raise ValueError("is a printed list of messages. Save the data as JSON Lines or Parquet.") from None
    if not (isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value)):
        return _text(value)
    roles = [str(message["role"]).lower() for message in value]
    if roles not in (["user"], ["system", "user"]):
        raise ValueError(f"is a chat of {', '.join(roles)}. Keep one user message, after at most one system message.")
    return "\n\n".join(filter(None, (_content(message.get("content")) for message in value)))


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return _text(content)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise ValueError("has a part that is not text. Keep only text problems.")
    return "\n".join(_text(part.get("text")) for part in content)


def _answer(value: Any) -> str:
    if isinstance(value, list):
        if len(value) > 1:
            raise ValueError(f"is a list of {len(value)}, which could be alternatives or parts. Write one string.")
        value = value[0] if value else None
    text = _text(value)
    result = _GSM8K_RESULT.search(text)
    return result[1].strip() if result else text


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
