"""Loads a benchmark, or a user's own problems, for evaluation."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from openrlhf_lapo.problems.catalog import BENCHMARKS, NamedSet
from openrlhf_lapo.problems.columns import Table, entries, find_columns, read_column
from openrlhf_lapo.problems.problem import Answers, Messages, Problem, digest, fingerprint, problem_id
from openrlhf_lapo.problems.reading import usable_problems
from openrlhf_lapo.problems.sources import read_named, read_source

_GPQA = NamedSet("gpqa", "Idavidrein/gpqa", "train", 198, "gpqa_diamond", "Question", "Correct Answer")
_MINERVA = NamedSet("minerva", "math-ai/minervamath", "test", 272, question_key="question")
NAMED = {named.name: named for named in (*BENCHMARKS, _MINERVA, _GPQA)}


@dataclass(frozen=True)
class Item:
    id: str
    question: str
    gold: str
    level: int | None = None
    """The benchmark's own difficulty, where it has one."""
    messages: Messages = ()

    def __post_init__(self) -> None:
        # JSON gives them back as lists.
        object.__setattr__(self, "messages", tuple(map(tuple, self.messages)))


@dataclass(frozen=True)
class Benchmark:
    name: str
    source: str
    rows: int
    items: list[Item]

    @property
    def expected_rows(self) -> int | None:
        return NAMED[self.name].rows if self.name in NAMED else None

    @property
    def fingerprint(self) -> str:
        return fingerprint(Problem(item.id, item.question, item.gold) for item in self.items)


def load_benchmark(source: str, folder: Path | None = None, seed: int = 0, answers: Answers = "math") -> Benchmark:
    """`source` is a name, a file or a hub id. A file is named by its stem, so `math500.csv` counts as MATH-500."""
    name = re.sub(r"[^\w-]", "_", Path(source).name.partition(".")[0]) or "problems"
    question_key, answer_key = (_GPQA.question_key, _GPQA.answer_key) if name == _GPQA.name else (None, None)
    if source in NAMED:
        table = read_named(NAMED[source], folder, question_key, answer_key, answers)
    else:
        table = read_source(source, None, None, question_key, answer_key, answers)
    if name == _GPQA.name:
        table = _with_options(table, seed)
    levels = _levels(table)
    items = [Item(p.id, p.question, p.answer, levels.get(p.id), p.messages) for p in usable_problems(table)]
    return Benchmark(name, table.source, len(table.rows), items)


def _with_options(table: Table, seed: int) -> Table:
    """Writes the four options into each question, in an order that the seed and the question decide."""
    wrong = [read_column(table, "option", f"Incorrect Answer {number}", (), str).texts for number in (1, 2, 3)]
    rows = []
    for entry, *others in zip(entries(table), *wrong, strict=True):
        options = [entry.answer, *(option.strip() for option in others)]
        order = sorted(range(4), key=lambda index: digest(f"{seed} {index} {entry.question}"))
        listed = "\n".join(f"({letter}) {options[index]}" for letter, index in zip("ABCD", order, strict=True))
        question = f"{entry.question}\n\n{listed}\n\nAnswer with the letter of the right option."
        rows.append((entry.number, {"question": question, "answer": "ABCD"[order.index(0)]}))
    return replace(table, rows=rows, question_key="question", answer_key="answer")


def _levels(table: Table) -> dict[str, int]:
    levels = {}
    for entry, (_, row) in zip(entries(table), table.rows, strict=True):
        for column in find_columns(row, None, (("level",),)):
            if number := re.search(r"\d+", str(row[column])):
                levels[problem_id(entry.question)] = int(number[0])
    return levels
