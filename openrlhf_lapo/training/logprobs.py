"""Log-probs of chosen tokens, without ever holding a tokens x vocabulary tensor."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = 2**27
"""Logits held at once: 0.5 GiB in fp32, or 883 tokens of Qwen's vocabulary."""


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, entropy: bool = False
) -> Tensor:
    """`hidden` is [tokens, width] and `weight` [vocabulary, width].

    Returns [tokens] in fp32, or with `entropy` [2, tokens], whose second row is each position's entropy.
    """
    columns = _TokenLogprobs.apply(hidden, weight, targets[:, None], temperature, entropy)
    return columns.T if entropy else columns[:, 0]


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    size = max(CHUNK_LOGITS // len(weight), 1)
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(-1, keepdim=True)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.temperature, ctx.entropy = temperature, entropy
        parts = []
        for chunk in _chunks(hidden, weight):
            logprobs = _logits(hidden[chunk], weight, temperature).log_softmax(-1)
            chosen = logprobs.gather(1, targets[chunk])
            parts.append(torch.cat([chosen, _entropy(logprobs)], dim=1) if entropy else chosen)
            del logprobs
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        hidden, weight, targets = ctx.saved_tensors
        scale, entropy_scale = (gradient / ctx.temperature).tensor_split([1], dim=1)
        by_hidden = torch.empty_like(hidden)
        by_weight = torch.zeros_like(weight, dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            # The derivative of a log-prob by the logits is the target's one-hot minus the probabilities.
            by_logits = _logits(hidden[chunk], weight, ctx.temperature)
            if ctx.entropy:
                # That of the entropy H is -p (log p + H).
                logprobs = by_logits.log_softmax(-1)
                by_logits = logprobs.exp() * -(scale[chunk] + entropy_scale[chunk] * (logprobs + _entropy(logprobs)))
            else:
                by_logits = by_logits.softmax(-1).mul_(-scale[chunk])
            by_logits = by_logits.scatter_add_(1, targets[chunk], scale[chunk]).to(hidden.dtype)
            by_hidden[chunk] = by_logits @ weight
            by_weight += by_logits.T @ hidden[chunk]
        return by_hidden, by_weight.to(weight.dtype), None, None, None
