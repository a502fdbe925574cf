"""Reads the rows of a JSON Lines, JSON, CSV, TSV or Parquet file, with every text value as it was written."""

import csv
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.files import json_decoder, read_json_lines, read_lines
from openrlhf_lapo.problems.arrow import read_parquet
from openrlhf_lapo.problems.columns import ANSWER_COLUMNS, QUESTION_COLUMNS, Rows, Table, find_columns
from openrlhf_lapo.problems.limits import MAX_BYTES, check_file, check_size
from openrlhf_lapo.problems.problem import Answers

EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 30


def extension(path: Path) -> str:
    """The extension that tells the format, whether or not `.gz` follows it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(
    path: Path, question_key: str | None = None, answer_key: str | None = None, answers: Answers = "math"
) -> Table:
    if extension(path) not in EXTENSIONS:
        raise InputError(f"cannot tell the format of {path}. Save it as one of {', '.join(EXTENSIONS)}.")
    check_file(path, count_lines=extension(path) not in (".json", ".parquet"))
    match extension(path):
        case ".jsonl" | ".ndjson":
            unit, rows = "line", list(read_json_lines(path, numbers_as_text=True))
        case ".json":
            unit, rows = _read_json(path)
        case ".csv" | ".tsv":
            unit, rows = "line", list(_read_delimited(path, question_key, answer_key, answers))
        case _:
            unit, rows = "row", read_parquet(path)
    check_size(path, rows=len(rows))
    return Table(str(path), unit, rows, question_key, answer_key, answers)


def _read_json(path: Path) -> tuple[str, Rows]:
    text = "".join(read_lines(path, MAX_BYTES))
    if not text.strip():
        return "item", []
    try:
        value = json_decoder(numbers_as_text=True).decode(text)
    except json.JSONDecodeError as error:
        # `datasets` writes JSON Lines under the name .json.
        if error.msg == "Extra data" and text.lstrip().startswith("{"):
            return "line", list(read_json_lines(path, numbers_as_text=True))
        raise InputError(f"{path}, line {error.lineno}: {error.msg} at column {error.colno}. Mend the JSON.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}. Mend the JSON.") from None
    if isinstance(value, dict) and not find_columns(value, None, QUESTION_COLUMNS):
        lists = [name for name, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) > 1:
            raise InputError(f"{path} holds several lists ({', '.join(lists)}). Save the one you want on its own.")
        value = value[lists[0]] if lists else value
    rows = list(enumerate(value if isinstance(value, list) else [value], start=1))
    for number, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{path}, item {number}: not a JSON object. Write a list with an object for each problem.")
    return "item", rows


def _read_delimited(
    path: Path, question_key: str | None, answer_key: str | None, answers: Answers
) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = list(read_lines(path))
    # The default limit of 128 KiB is less than a long worked solution.
    csv.field_size_limit(2**31 - 1)
    start, delimiter = _find_header(path, lines, question_key, answer_key, answers)
    records = _records(path, lines, start, delimiter)
    _, header = next(records)
    # A repeated name gets trailing spaces, so that it stays a column of its own and still answers to the name.
    names = [name + " " * header[:index].count(name) for index, name in enumerate(header)]
    width = max(index for index, name in enumerate(header, start=1) if name.strip())
    for number, cells in records:
        if cells == header:
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{path}, line {number}: more cells than the header's {width}. "
                f"Put double quotes around text that contains {delimiter!r}."
            )
        yield number, dict(zip(names, cells, strict=False))


def _find_header(
    path: Path, lines: list[str], question_key: str | None, answer_key: str | None, answers: Answers
) -> tuple[int, str]:
    """The index and delimiter of the first line that names both columns. What stands above it is a title."""
    questions_only = []
    # Before Python 3.11, `csv` raises at a NUL.
    filled = ((index, line.replace("\0", "")) for index, line in enumerate(lines) if line.strip(_DELIMITERS + " \r\n"))
    for index, line in islice(filled, _MAX_TITLE_LINES):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if find_columns(cells, question_key, QUESTION_COLUMNS):
                if find_columns(cells, answer_key, ANSWER_COLUMNS):
                    return index, delimiter
                # A header of one column shows no delimiter, so the extension decides.
                questions_only.append((index, "\t" if len(cells) == 1 and extension(path) == ".tsv" else delimiter))
    if questions_only and answers == "optional":
        return questions_only[0]
    first = lines[0].strip()[:80] if lines else ""
    raise InputError(
        f"{path}, line 1: no header with the columns {question_key or 'question'!r} and {answer_key or 'answer'!r}; "
        f"the file starts with {first!r}. Add one, or name the columns with input_key and label_key."
    )


def _records(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line on which it starts."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {number}: broken quoting ({error}). Close each quoted cell, and write " inside it as "".'
        ) from None
