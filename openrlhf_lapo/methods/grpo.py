"""GRPO without any length shaping."""

from typing import ClassVar, Literal

import numpy as np

from openrlhf_lapo.methods.base import Floats, Group, Method


class AccuracyOnly(Method):
    """The LAPO paper's Acc-Only baseline."""

    name: Literal["acc_only"] = "acc_only"

    def rewards(self, group: Group, cap: int) -> Floats:
        return group.correct


class SummedChannels(Method):
    """GRPO on the sum of all reward channels."""

    name: Literal["grpo"] = "grpo"
    uses_all_channels: ClassVar[bool] = True

    def rewards(self, group: Group, cap: int) -> Floats:
        return np.sum(list(group.channels.values()), axis=0)
