"""The graders that say whether a response is right."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from openrlhf_lapo.grading.pool import Grader, Verdict
from openrlhf_lapo.grading.tools import ToolGrader


class Judge(Protocol):
    def grade(self, pairs: Iterable[tuple[str, str]]) -> list[Verdict]:
        """The verdict on each (gold, response), in order."""


class _Abstains:
    def grade(self, pairs: Iterable[tuple[str, str]]) -> list[Verdict]:
        return [Verdict(False, None) for _ in pairs]


def open_judge(name: str | None) -> AbstractContextManager[Judge]:
    """`name` is math, tool_call, or None where no reward compares with a reference."""
    if name is None:
        return nullcontext(_Abstains())
    return Grader() if name == "math" else ToolGrader()
