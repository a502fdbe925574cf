import numpy as np
import pytest

from openrlhf_lapo.recipes import load_settings
from openrlhf_lapo.training.plan import Sample, plan_step


def paper_like_samples(count):
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(2800), 0.8, count), 150, 4096).astype(int)
    return [Sample(np.zeros(200 + length, np.int32), 200, float(i % 3)) for i, length in enumerate(lengths)]


def tokens(pack):
    return sum(len(sample.token_ids) for sample in pack)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7, 16])
@pytest.mark.parametrize("limit", [1000, 10240, 10**7])
def test_an_update_holds_the_same_samples_whatever_the_ranks_and_packs(ranks, limit):
    samples = paper_like_samples(261)
    work = plan_step(samples, ranks, load_settings("lapo_stage1", {"train.max_tokens_per_gpu": limit}))
    for number, shares in enumerate(zip(*(rank.updates for rank in work), strict=True)):
        expected = samples[128 * number : 128 * (number + 1)]
        packs = [pack for share in shares for pack in share.packs]
        assert sorted(id(sample) for pack in packs for sample in pack) == sorted(map(id, expected))
        assert {share.response_tokens for share in shares} == {sum(sample.response_length for sample in expected)}
        assert len({len(share.packs) for share in shares}) == 1, "ranks with unequal passes hang"
        assert all(tokens(pack) <= limit or len(pack) == 1 for pack in packs)
    assert number == 2
    assert len({len(rank.to_score) for rank in work}) == 1


def test_only_samples_whose_ratio_matters_are_scored_and_on_the_rank_that_trains_on_them():
    samples = paper_like_samples(384)
    work = plan_step(samples, 3, load_settings("lapo_stage1"))
    scored = [{sample for pack in rank.to_score for sample in pack} for rank in work]
    assert set().union(*scored) == {sample for sample in samples[128:] if sample.advantage}
    for own, rank in zip(scored, work, strict=True):
        assert own <= {sample for update in rank.updates for pack in update.packs for sample in pack}


@pytest.mark.parametrize("ranks", [3, 4])
def test_ranks_wait_little_for_each_other_on_the_papers_batch(ranks):
    samples = paper_like_samples(1024)
    work = plan_step(samples, ranks, load_settings("lapo_stage1"))
    passes = zip(*([pack for update in rank.updates for pack in update.packs] for rank in work), strict=True)
    assert ranks * sum(max(map(tokens, together)) for together in passes) < 1.08 * tokens(samples)
