"""Decides which samples form each update, and only then how they are packed and which rank runs each pack."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from openrlhf_lapo.settings import Settings


@dataclass(frozen=True, eq=False)
class Sample:
    token_ids: NDArray[np.int32]
    """The prompt, then the response. Only the response's tokens carry loss."""
    prompt_length: int
    advantage: float
    sampler_logprobs: NDArray[np.float32] | None = None

    @property
    def response_length(self) -> int:
        return len(self.token_ids) - self.prompt_length


Pack = list[Sample]
"""The samples of one forward pass. It is empty where a rank has none but must keep step with the others."""


@dataclass(frozen=True)
class Update:
    packs: list[Pack]
    response_tokens: int
    """Over all ranks: the loss's denominator."""


@dataclass(frozen=True)
class RankWork:
    to_score: list[Pack]
    """Samples whose log-probs are needed from before the first update."""
    updates: list[Update]


def plan_step(samples: Sequence[Sample], ranks: int, settings: Settings) -> list[RankWork]:
    """Cuts `samples`, in the order given, into updates of `train.batch_size`."""
    size, limit = settings.train.batch_size, settings.train.max_tokens_per_gpu
    updates: list[list[Update]] = [[] for _ in range(ranks)]
    for start in range(0, len(samples), size):
        batch = samples[start : start + size]
        packs = _spread(_pack(batch, limit), ranks)
        tokens = sum(sample.response_length for sample in batch)
        for rank in range(ranks):
            updates[rank].append(Update(packs[rank::ranks], tokens))

    # In the first update the policy is still the old policy. With advantage 0 the ratio multiplies nothing.
    kl_in_reward = settings.algo.kl.init_coef > 0 and not settings.algo.kl.use_loss
    to_score = []
    for own in updates:
        later = [sample for update in own[1:] for pack in update.packs for sample in pack]
        needed = [s for s in later if s.advantage != 0 or s.sampler_logprobs is not None or kl_in_reward]
        to_score.append(_pack(needed, limit))
    passes = max(map(len, to_score))
    return [
        RankWork(packs + [[]] * (passes - len(packs)), own * settings.train.max_epochs)
        for packs, own in zip(to_score, updates, strict=True)
    ]


def _tokens(pack: Pack) -> int:
    return sum(len(sample.token_ids) for sample in pack)


def _pack(samples: Sequence[Sample], limit: int) -> list[Pack]:
    """First fit, longest first. A sample over the limit gets a pack of its own."""
    packs: list[Pack] = []
    room: list[int] = []
    for sample in sorted(samples, key=lambda sample: -len(sample.token_ids)):
        length = len(sample.token_ids)
        index = next((i for i, free in enumerate(room) if free >= length), len(packs))
        if index == len(packs):
            packs.append([])
            room.append(limit)
        packs[index].append(sample)
        room[index] -= length
    return packs


def _spread(packs: list[Pack], ranks: int) -> list[Pack]:
    """ZeRO communicates in every pass, so ranks need equally many packs, and those run together should be alike."""
    while len(packs) % ranks:
        largest = max(packs, key=lambda pack: (len(pack) > 1, _tokens(pack)))
        packs.remove(largest)
        packs += [largest[::2], largest[1::2]]
    return sorted(packs, key=_tokens, reverse=True)
