"""Summed GRPO, GDPO, DARA and DVAO."""

import numpy as np
import pytest
from test_methods import CAP, VECTORS

from openrlhf_lapo.methods import make_method
from openrlhf_lapo.methods.base import Group

NAMES = ("grpo", "gdpo", "dara_sym", "dara_asym", "dvao")
seeds = pytest.mark.parametrize("seed", range(20))


def batch(rewards, lengths=None):
    """`rewards` is [group][response][channel]. The channels are named by their numbers."""
    rewards = np.array(rewards, dtype=float)
    lengths = np.ones(rewards.shape[:2]) if lengths is None else np.array(lengths, dtype=float)
    return [
        Group(str(i), own, {str(k): values for k, values in enumerate(group.T)})
        for i, (group, own) in enumerate(zip(rewards, lengths, strict=True))
    ]


def advantages(name, groups, **constants):
    return np.array([outcome.advantages for outcome in make_method({"name": name, **constants}).apply(groups, CAP)])


def random_rewards(rng, rates=(0.5, 0.97, 0.9)):
    return rng.random((64, 8, len(rates))) < rates


@pytest.mark.parametrize(
    ("name", "case"), [pytest.param(name, c, id=f"{name}-{c['name']}") for name in NAMES[1:] for c in VECTORS[name]]
)
def test_worked_cases(name, case):
    given, expected = dict(case["input"]), dict(case["expected"])
    groups = batch(given.pop("rewards"), given.get("lengths"))
    constants = {"votes": "token"} if given.pop("lengths", None) else {}
    for theirs, ours in (("user_weights", "weights"), ("static_weights", "fixed_weights")):
        if theirs in given:
            constants[ours] = {str(k): weight for k, weight in enumerate(given.pop(theirs))}
    constants |= given
    assert advantages(name, groups, **constants) == pytest.approx(np.array(expected.pop("advantages")), abs=1e-6)
    logged = make_method({"name": name, **constants}).diagnostics(groups)
    for key, values in expected.items():
        ours = [logged[f"{key.removesuffix('s')}/{k}"] for k in range(len(values))]
        assert ours == pytest.approx(values, abs=1e-6)


@seeds
def test_dara_sym_equalises_energy_until_the_cap_binds(seed):
    groups = batch(random_rewards(np.random.default_rng(seed), (0.5, 0.99, 0.9)))
    for w_max in (100, 2):
        logged = make_method({"name": "dara_sym", "w_max": w_max}).diagnostics(groups)
        most = max(logged[f"energy/{k}"] for k in range(3))
        for k in range(3):
            assert logged[f"energy/{k}"] == pytest.approx(64 * logged[f"density/{k}"] * 7, rel=1e-4)
            expected = min(most, w_max**2 * logged[f"energy/{k}"])
            assert logged[f"calibrated_energy/{k}"] == pytest.approx(expected, rel=1e-4)
    assert logged["weight/1"] == 2 or logged["density/1"] == 0


@seeds
def test_equal_densities_give_gdpo(seed):
    rewards = np.random.default_rng(seed).normal(size=(16, 8, 3))
    # Each channel is constant in two groups, and not the same two.
    for channel in range(3):
        rewards[2 * channel : 2 * channel + 2, :, channel] = 1.7
    for name in ("dara_sym", "dara_asym"):
        assert np.array_equal(advantages(name, batch(rewards)), advantages("gdpo", batch(rewards)))


@seeds
@pytest.mark.parametrize("name", NAMES)
def test_the_order_of_groups_responses_and_channels_and_the_lengths_change_nothing(name, seed):
    rng = np.random.default_rng(seed)
    rewards = random_rewards(rng)
    groups, responses, channels = (rng.permutation(size) for size in rewards.shape)
    shuffled = batch(rewards[groups][:, responses][:, :, channels], rng.integers(1, 4096, (64, 8)))
    assert advantages(name, shuffled) == pytest.approx(advantages(name, batch(rewards))[groups][:, responses], abs=1e-9)


@pytest.mark.parametrize("reward", [0.35, 1.7, 1.8])
@pytest.mark.parametrize("name", ["grpo", "gdpo", "dara_sym", "dvao"])
def test_a_constant_group_gets_exact_zeros_among_others(name, reward):
    rewards = np.random.default_rng(0).random((128, 8, 2))
    rewards[0] = reward
    assert advantages(name, batch(rewards))[0].tolist() == [0] * 8


def test_a_lone_success_is_not_clamped():
    rewards = np.zeros((128, 8, 1))
    rewards[0, 0] = 1
    assert advantages("gdpo", batch(rewards)).max() == pytest.approx(29.9, abs=0.05)


@pytest.mark.parametrize("name", NAMES)
def test_groups_of_any_sizes_stay_finite(name):
    groups = [*batch([[[1, 0]]]), *batch([[[1, 1], [0, 1], [0, 0]]])]
    for some in (groups, groups[:1]):
        outcomes = make_method({"name": name}).apply(some, CAP)
        assert [len(outcome.advantages) for outcome in outcomes] == [len(group.lengths) for group in some]
        assert all(np.isfinite(outcome.advantages).all() for outcome in outcomes)
