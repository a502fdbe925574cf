"""Log-probs of chosen tokens, without ever holding a tokens x vocabulary tensor."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = 2**27
"""Logits held at once: 0.5 GiB in fp32, or 883 tokens of Qwen's vocabulary."""


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """`hidden` is [tokens, width] and `weight` [vocabulary, width]. Returns [tokens] in fp32."""
    return _TokenLogprobs.apply(hidden, weight, targets[:, None], temperature)


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    size = max(CHUNK_LOGITS // len(weight), 1)
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.temperature = temperature
        parts = [
            _logits(hidden[chunk], weight, temperature).log_softmax(-1).gather(1, targets[chunk])
            for chunk in _chunks(hidden, weight)
        ]
        return torch.cat(parts)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, targets = ctx.saved_tensors
        scale = gradient[:, None] / ctx.temperature
        by_hidden = torch.empty_like(hidden)
        by_weight = torch.zeros_like(weight, dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            # The derivative of a log-prob by the logits is the target's one-hot minus the probabilities.
            by_logits = _logits(hidden[chunk], weight, ctx.temperature).softmax(-1).mul_(-scale[chunk])
            by_logits = by_logits.scatter_add_(1, targets[chunk], scale[chunk]).to(hidden.dtype)
            by_hidden[chunk] = by_logits @ weight
            by_weight += by_logits.T @ hidden[chunk]
        return by_hidden, by_weight.to(weight.dtype), None, None
