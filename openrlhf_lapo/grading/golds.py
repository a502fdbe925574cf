"""Finds the gold answers on which a run would reward nothing."""

from collections.abc import Sequence

from openrlhf_lapo.grading.boxes import last_box
from openrlhf_lapo.grading.matching import MAX_ANSWER_CHARS
from openrlhf_lapo.grading.pool import Grader


def ungradable(golds: Sequence[str]) -> list[int]:
    """The indices of the golds that are too long to compare, or are judged wrong when boxed as their own answer."""
    distinct = set(golds)
    unfit = {gold for gold in distinct if not gold.strip() or len(gold) > MAX_ANSWER_CHARS}
    # The grader accepts the gold text, so only a gold that does not come out of its box whole is in doubt.
    doubtful = [gold for gold in distinct - unfit if last_box(_boxed(gold)) != gold.strip()]
    with Grader(workers=1) as grader:
        verdicts = grader.grade((gold, _boxed(gold)) for gold in doubtful)
    unfit.update(gold for gold, verdict in zip(doubtful, verdicts, strict=True) if not verdict.correct)
    return [index for index, gold in enumerate(golds) if gold in unfit]


def _boxed(gold: str) -> str:
    return rf"\boxed{{{gold}}}"
