"""An evaluation's folder: what was asked of which model, every response, and the summary."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.files import read_json_lines, read_versioned
from openrlhf_lapo.problems.benchmarks import Item

VERSION = 1
EVAL_FOLDER = "eval"


@dataclass(frozen=True)
class Scored:
    """A line of `responses.jsonl`."""

    benchmark: str
    id: str
    sample: int
    gold: str
    tokens: int
    truncated: bool | None
    """None in responses from elsewhere that do not say."""
    correct: bool
    answer: str | None
    timed_out: bool
    declared: int | None
    """The budget that the response itself declares, if it does."""
    response: str
    channels: dict[str, float] | None = None
    """The tool-calling rewards, under that grader."""

    @property
    def key(self) -> tuple[str, str, int]:
        return self.benchmark, self.id, self.sample


class EvalFolder:
    """`evaluation.json` holds:

    model       name, fingerprint, base_model, and method and step (null unless trained here); see Model.origin
    protocol    the fields of `Protocol`
    benchmarks  by name: source, rows, expected_rows (or null), problems (fewer than rows in a subset),
                samples_per_problem, fingerprint
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "evaluation.json"
        self.responses_file = path / "responses.jsonl"
        self.summary_file = path / "summary.json"

    @classmethod
    def find(cls, path: Path) -> "EvalFolder":
        """`path` is an evaluation's folder, or a run whose final model has been evaluated."""
        for folder in (cls(path), cls(path / EVAL_FOLDER)):
            if folder.record_file.is_file():
                return folder
        raise InputError(f"{path} holds no evaluation. Run `lapo eval` on the model first.")

    @property
    def record(self) -> dict[str, Any]:
        return read_versioned(self.record_file, VERSION)

    @property
    def run(self) -> Path | None:
        """The training run that the evaluation lies in: RUN/eval, or RUN/eval/NAME."""
        return next((path for path in self.path.resolve().parents[:2] if (path / "metrics.jsonl").is_file()), None)

    def items_file(self, benchmark: str) -> Path:
        return self.path / "problems" / f"{benchmark}.jsonl"

    def items(self, benchmark: str) -> list[Item]:
        return [Item(**line) for _, line in read_json_lines(self.items_file(benchmark))]

    def saved(self) -> Iterator[Scored]:
        """Every response, one at a time. A last line that a crash cut short is left out."""
        if not self.responses_file.exists():
            return
        with self.responses_file.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if line.endswith(b"\n"):
                    try:
                        yield Scored(**json.loads(line))
                    except (ValueError, TypeError):
                        raise InputError(
                            f"{self.responses_file}, line {number} is damaged. Delete it and run `lapo eval` again."
                        ) from None

    def complete(self) -> Iterator[Scored]:
        """The responses that the record asks for. Raises at the end if any is missing."""
        wanted = self.wanted()
        for scored in self.saved():
            if scored.key in wanted:
                wanted.remove(scored.key)
                yield scored
        if wanted:
            raise InputError(f"{self.path} lacks {len(wanted):,} samples. Run the same `lapo eval` again to finish it.")

    def wanted(self) -> set[tuple[str, str, int]]:
        """The key of every response of the finished evaluation."""
        return {
            (name, item.id, sample)
            for name, entry in self.record["benchmarks"].items()
            for item in self.items(name)
            for sample in range(entry["samples_per_problem"])
        }

    def append(self, responses: Iterable[Scored]) -> None:
        """Writes each response as it arrives."""
        with self.responses_file.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            for scored in responses:
                line = {key: value for key, value in vars(scored).items() if value or key != "channels"}
                file.write(json.dumps(line).encode() + b"\n")
                file.flush()
            os.fsync(file.fileno())
