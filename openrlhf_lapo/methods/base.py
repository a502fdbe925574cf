"""What a method sees and returns. It is all that differs between LAPO and the other reward modes."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from openrlhf_lapo.problems.prompts import Declaration
from openrlhf_lapo.schema import Strict

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Budget:
    """One entry of LAPO's table M."""

    n: int
    solved: bool
    lengths: tuple[int, ...] = ()
    """The correct lengths of the group that last set `n`. Range guidance and the other statistics derive from them."""


@dataclass(frozen=True)
class Group:
    """The rollouts of one problem. Each array has one value for each rollout; lengths count sampled ids."""

    id: str
    lengths: Floats
    channels: dict[str, Floats]
    budget: Budget | None = None
    """The entry that stood when the prompt was rendered."""

    @property
    def correct(self) -> Floats:
        return self.channels["correct"]

    @property
    def correct_lengths(self) -> Floats:
        return self.lengths[self.correct > 0]


@dataclass(frozen=True)
class Outcome:
    rewards: Floats
    advantages: Floats
    budget: Budget | None
    """The problem's next entry."""


class Method(Strict):
    """A method's constants and its maths. `cap` is the generation cap in tokens."""

    name: str
    needs_budgets: ClassVar[bool] = False
    """Whether training has to start from an earlier run's table."""
    uses_all_channels: ClassVar[bool] = False

    @abstractmethod
    def rewards(self, group: Group, cap: int) -> Floats: ...

    def next_budget(self, group: Group, cap: int) -> Budget | None:
        return group.budget

    def declaration(self, budget: Budget | None, cap: int) -> Declaration | None:
        """What the method adds to the problem's prompt."""
        return None

    def adopt(self, budget: Budget, statistic: str | None, cap: int) -> Budget:
        """An entry of another run's table, which was made with `statistic`, as this run starts from it."""
        return budget

    def apply(self, groups: Sequence[Group], cap: int) -> list[Outcome]:
        rewards = [self.rewards(group, cap) for group in groups]
        return [
            Outcome(reward, group_advantages(reward), self.next_budget(group, cap))
            for group, reward in zip(groups, rewards, strict=True)
        ]


def group_advantages(rewards: Floats) -> Floats:
    """GRPO's advantage, with OpenRLHF's epsilon and divisor but in float64."""
    # The mean of equal floats can round away from them, and 1e-9 would magnify that into a large advantage.
    if rewards.max() == rewards.min():
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-9)
