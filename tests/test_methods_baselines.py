import numpy as np
import pytest
from test_methods import CAP, VECTORS, cases, group, outcome

from openrlhf_lapo.methods.base import Budget, Group
from openrlhf_lapo.methods.baselines import Hapo, L1Exact, L1Max, ThinkPrune


@pytest.mark.parametrize(
    ("name", "case"),
    [(name, case) for name in ("l1_exact", "l1_max", "thinkprune", "additive") for case in VECTORS[name]],
)
def test_worked_cases(name, case):
    given = case["input"]
    result = outcome(name, given, Budget(given["n"], False) if "n" in given else None)
    assert result.rewards == pytest.approx(case["expected"]["rewards"], abs=1e-6)


@cases("hapo")
def test_hapo_cases(given, expected):
    result = outcome("hapo", given, given["history"] and Budget(given["history"], True))
    assert result.rewards == pytest.approx(expected["rewards"], abs=1e-6)
    assert result.budget == Budget(expected["next_history"], True)


def test_hapos_weight_scales_only_the_length_term():
    one = Group("", np.array([100.0, 200.0, 200.0]), {"correct": np.array([1.0, 1.0, 0.0])}, Budget(100, True))
    assert Hapo(length_weight=0.1).rewards(one, CAP) == pytest.approx([1, 0.93, -0.1])


def test_hapo_has_no_history_until_a_response_is_right():
    assert outcome("hapo", {"lengths": [10, 20], "correct": [0, 0]}).budget is None


def test_l1_draws_each_problems_target_once_and_uniformly():
    targets = np.array([L1Exact().first_budget(f"q{number}", CAP).n for number in range(20_000)])
    assert (targets.min(), targets.max()) == (100, 4000)
    assert np.histogram(targets, 10)[0] == pytest.approx(2000, rel=0.1)
    assert L1Max().first_budget("q7", CAP).n == targets[7]


def test_published_lengths_scale_with_the_cap():
    full, small = (group(np.array([400, 1000, 3000]) / by, [1, 1, 0], Budget(1200 // by, False)) for by in (1, 4))
    for method in (L1Exact(), L1Max(), ThinkPrune()):
        assert method.rewards(small, CAP // 4) == pytest.approx(method.rewards(full, CAP))
    assert ThinkPrune().declaration(None, CAP).text == "The output of the assistant should be within 4000 tokens."
    assert L1Max().declaration(Budget(512, False), CAP).text == "Think for maximum 512 tokens."
