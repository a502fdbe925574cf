"""Decides which samples form each update, and only then how they are packed and which rank runs each pack."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from openrlhf_lapo.settings import Settings


@dataclass(frozen=True, eq=False)
class Sample:
    token_ids: NDArray[np.int32]
    """The prompt, then the response. Only the response's tokens carry loss."""
    prompt_length: int
    advantage: float
    sampler_logprobs: NDArray[np.float32] | None = None
    taught: bool = False
    """A lesson: its "response" was written for the model, and has no KL or entropy term."""

    @classmethod
    def of(
        cls, prompt: ArrayLike, response: ArrayLike, advantage: float, logprobs: Any = None, taught: bool = False
    ) -> "Sample":
        return cls(np.concatenate([prompt, response], dtype=np.int32), np.size(prompt), advantage, logprobs, taught)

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


def plan_step(
    samples: Sequence[Sample], ranks: int, settings: Settings, lessons: Sequence[Sample] = ()
) -> list[RankWork]:
    """Cuts `samples`, in the order given, into updates of `train.batch_size`, and deals `lessons` out among them."""
    size, limit = settings.train.batch_size, settings.train.max_tokens_per_gpu
    updates: list[list[Update]] = [[] for _ in range(ranks)]
    # Without a KL or entropy term, an advantage of 0 leaves no gradient at all.
    skip = settings.train.skip_tied_groups or not (settings.algo.kl.init_coef or settings.actor.entropy_coef)
    starts = range(0, len(samples), size)
    for number, start in enumerate(starts):
        batch = samples[start : start + size]
        run = [sample for sample in batch if sample.advantage != 0 or not skip]
        packs = _spread(_pack([*run, *lessons[number :: len(starts)]], limit) or [[]], ranks)
        tokens = sum(sample.response_length for sample in batch)
        for rank in range(ranks):
            updates[rank].append(Update(packs[rank::ranks], tokens))

    # In the first update the policy is still the old policy. With advantage 0 the ratio multiplies nothing.
    kl_in_reward = settings.algo.kl.init_coef > 0 and not settings.algo.kl.use_loss
    skipped_probes = [s for s in samples if skip and s.advantage == 0 and s.sampler_logprobs is not None]
    to_score = []
    for rank, own in enumerate(updates):
        later = [sample for update in own[1:] for pack in update.packs for sample in pack if not sample.taught]
        needed = [s for s in later if s.advantage != 0 or s.sampler_logprobs is not None or kl_in_reward]
        to_score.append(_pack(needed + skipped_probes[rank::ranks], limit))
    passes = max(map(len, to_score))
    return [
        RankWork(packs + [[]] * (passes - len(packs)), own * settings.train.max_epochs)
        for packs, own in zip(to_score, updates, strict=True)
    ]


def _tokens(pack: Pack) -> int:
    return sum(len(sample.token_ids) for sample in pack)


def _pack(samples: Sequence[Sample], limit: int) -> list[Pack]:
    """Best fit, longest first. A sample over the limit gets a pack of its own."""
    packs: list[Pack] = []
    rooms: list[tuple[int, int]] = []
    for sample in sorted(samples, key=lambda sample: -len(sample.token_ids)):
        length = len(sample.token_ids)
        place = bisect.bisect_left(rooms, (length, 0))
        free, index = rooms.pop(place) if place < len(rooms) else (limit, len(packs))
        if index == len(packs):
            packs.append([])
        packs[index].append(sample)
        bisect.insort(rooms, (free - length, index))
    return packs


def _spread(packs: list[Pack], ranks: int) -> list[Pack]:
    """ZeRO communicates in every pass, so ranks need equally many packs, and those run together should be alike."""
    while len(packs) % ranks:
        largest = max(packs, key=lambda pack: (len(pack) > 1, _tokens(pack)))
        packs.remove(largest)
        packs += [largest[::2], largest[1::2]]
    return sorted(packs, key=_tokens, reverse=True)
