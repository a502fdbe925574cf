"""The baselines: each is a scalar reward, followed by GRPO."""

from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from openrlhf_lapo.methods.base import Budget, Floats, Group, Method
from openrlhf_lapo.problems.problem import digest
from openrlhf_lapo.problems.prompts import Declaration, LengthRequest

_PUBLISHED_CAP = 4096


def _scaled(tokens: int, cap: int) -> int:
    """A published length, in proportion to another generation cap."""
    return max(tokens * cap // _PUBLISHED_CAP, 1)


class AccuracyOnly(Method):
    """The LAPO paper's Acc-Only baseline."""

    name: Literal["acc_only"] = "acc_only"
    needs_right_or_wrong: ClassVar[bool] = False

    def rewards(self, group: Group, cap: int) -> Floats:
        return group.correct


class Additive(Method):
    """Subtracts a share of the length. Wrong responses pay too, so an all-wrong group favours its shortest."""

    name: Literal["additive"] = "additive"
    needs_right_or_wrong: ClassVar[bool] = False
    penalty: float = Field(default=0.5, ge=0)
    """What a response of the full generation cap loses."""

    def rewards(self, group: Group, cap: int) -> Floats:
        return group.correct - self.penalty * group.lengths / cap


class _L1(Method):
    """L1: the question asks for a length, drawn once for each problem."""

    sentence: ClassVar[str]
    slope: float | None = Field(default=None, gt=0)
    """Reward for each token off the target. By default 0.0003 at a cap of 4,096, and in inverse proportion to it."""
    targets: tuple[int, int] | None = None
    """The least and the greatest target. By default 100 and 4,000 at a cap of 4,096, and in proportion to it."""
    eval_target: int | None = Field(default=None, ge=1)
    """What the model is asked for in evaluation. By default half of the cap."""

    def model_post_init(self, context: object) -> None:
        if self.targets and not 0 < self.targets[0] <= self.targets[1]:
            raise ValueError("--method.targets takes two positive lengths, the smaller first")

    @abstractmethod
    def shaped(self, correct: Floats, spare: Floats) -> Floats:
        """`spare` is the slope times the tokens by which each response stays under the target."""

    def first_budget(self, problem_id: str, cap: int) -> Budget:
        low, high = self.targets or (_scaled(100, cap), _scaled(4000, cap))
        return Budget(low + int(digest(f"l1 {problem_id}"), 16) % (high - low + 1), solved=False)

    def rewards(self, group: Group, cap: int) -> Floats:
        target = (group.budget or self.first_budget(group.id, cap)).n
        return self.shaped(group.correct, (self.slope or 0.0003 * _PUBLISHED_CAP / cap) * (target - group.lengths))

    def declaration(self, budget: Budget | None, cap: int) -> Declaration:
        return self.evaluation_request(cap).declaration(budget.n if budget else None)

    def evaluation_request(self, cap: int) -> LengthRequest:
        return LengthRequest(self.sentence, "question", self.eval_target or _scaled(2048, cap))


class L1Exact(_L1):
    name: Literal["l1_exact"] = "l1_exact"
    sentence: ClassVar[str] = "Think for {n} tokens."

    def shaped(self, correct: Floats, spare: Floats) -> Floats:
        return correct - np.abs(spare)


class L1Max(_L1):
    name: Literal["l1_max"] = "l1_max"
    follows: ClassVar[str] = "l1_exact"
    sentence: ClassVar[str] = "Think for maximum {n} tokens."

    def shaped(self, correct: Floats, spare: Floats) -> Floats:
        return correct * np.clip(0.5 + spare, 0, 1)


class ThinkPrune(Method):
    """Pays correct responses that end within a limit, which the system prompt states."""

    name: Literal["thinkprune"] = "thinkprune"
    limit: int | None = Field(default=None, ge=1)
    """In tokens. By default 4,000 at a cap of 4,096, and in proportion to it."""

    def rewards(self, group: Group, cap: int) -> Floats:
        return group.correct * (group.lengths <= self.evaluation_request(cap).n)

    def declaration(self, budget: Budget | None, cap: int) -> Declaration:
        return self.evaluation_request(cap).declaration()

    def evaluation_request(self, cap: int) -> LengthRequest:
        sentence = "The output of the assistant should be within {n} tokens."
        return LengthRequest(sentence, "system", self.limit or _scaled(4000, cap))


class Hapo(Method):
    """Pays for beating the problem's shortest correct response so far, which is kept as its budget."""

    name: Literal["hapo"] = "hapo"
    length_weight: float = Field(default=1.0, ge=0, le=1)
    """The weight of the length term, beside 1 for a correct answer."""
    floor: float = Field(default=-0.7, ge=-1, le=0)
    """The least value of the length term for a correct response."""

    def rewards(self, group: Group, cap: int) -> Floats:
        if not (group.budget and group.budget.solved):
            return group.correct
        shortness = np.cos(np.minimum(np.pi, np.pi * group.lengths / (2 * max(group.budget.n, 1))))
        for_length = np.where(group.correct > 0, np.maximum(shortness, self.floor), np.minimum(shortness, 0))
        return group.correct + self.length_weight * for_length

    def next_budget(self, group: Group, cap: int) -> Budget | None:
        earlier = [group.budget.n] if group.budget and group.budget.solved else []
        lengths = [*earlier, *group.correct_lengths]
        return Budget(int(min(lengths)), solved=True) if lengths else group.budget
