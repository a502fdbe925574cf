"""Steps to compliance, on curves that can be checked on paper."""

import pytest

from openrlhf_lapo.methods.compliance import steps_to_compliance


@pytest.mark.parametrize(
    ("rates", "threshold", "step"),
    [
        ([1] * 30, 0.99, 10),
        ([1] * 29, 0.99, None),
        ([], 0.99, None),
        ([0] * 5 + [1] * 40, 0.99, 15),
        ([0] * 5 + [1] * 40, 0.8, 13),
        ([1] * 29 + [0] + [1] * 30, 0.99, 40),
        ([1] * 30 + [0] * 30, 0.99, 10),
        ([1] * 15 + [0.95] + [1] * 14, 0.99, 10),
        ([1 - 0.07] * 30, 0.93, 10),
    ],
)
def test_the_trailing_mean_has_to_reach_the_threshold_and_hold(rates, threshold, step):
    assert steps_to_compliance(rates, threshold) == step
