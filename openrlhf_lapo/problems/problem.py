"""A problem, its identity, and the JSON Lines form in which problems are stored."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from openrlhf_lapo.files import json_lines, write_text


@dataclass(frozen=True)
class Problem:
    id: str
    """`problem_id(question)`. Budgets are keyed by it, so they follow a problem across files and orders."""
    question: str
    answer: str


def problem_id(question: str) -> str:
    """A hash of the question in which any run of whitespace counts as one space."""
    return digest(" ".join(question.split()))


def fingerprint(problems: Iterable[Problem]) -> str:
    """A hash of the ids and answers, in order."""
    return digest(json.dumps([[problem.id, problem.answer] for problem in problems]))


def digest(text: str) -> str:
    """64 bits that are the same on every machine."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def as_json_lines(problems: Iterable[Problem]) -> str:
    return json_lines(map(asdict, problems))


def write_problems(path: Path, problems: Iterable[Problem]) -> None:
    write_text(path, as_json_lines(problems))
