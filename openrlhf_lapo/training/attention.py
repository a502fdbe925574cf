"""Causal attention over sequences laid end to end in one row, on PyTorch's own kernels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

NAME = "lapo_packed"


class Boundaries:
    """Where the sequences of a pack lie."""

    def __init__(self, lengths: Sequence[int], device: torch.device | str) -> None:
        self.count, self.longest = len(lengths), max(lengths)
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        self.cumulative = torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)

    @cached_property
    def padded_index(self) -> Tensor:
        """Each token's place if every sequence were padded on the right to the longest."""
        return ((self.positions == 0).cumsum(0) - 1) * self.longest + self.positions


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    boundaries: Boundaries,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size] and returns [1, tokens, heads, head size], as transformers expects."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    attend = flash if query.is_cuda and query.dtype == torch.bfloat16 else padded
    return attend(query, key, value, boundaries, scaling)[None], None


def flash(query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float) -> Tensor:
    """FlashAttention-2, for Ampere and later. The operator has autograd and takes grouped keys."""
    ends, longest = boundaries.cumulative, boundaries.longest
    dropout, causal, debug_mask = 0.0, True, False
    return torch.ops.aten._flash_attention_forward(
        query, key, value, ends, ends, longest, longest, dropout, causal, debug_mask, scale=scale
    )[0]


def padded(query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float) -> Tensor:
    """For CPUs and fp32. Causality alone hides padding on the right, so no mask is needed."""
    index, shape = boundaries.padded_index, (boundaries.count, boundaries.longest)

    def rows(states: Tensor) -> Tensor:
        spread = states.new_zeros(shape[0] * shape[1], *states.shape[1:]).index_copy_(0, index, states)
        return spread.unflatten(0, shape).transpose(1, 2)

    output = nn.functional.scaled_dot_product_attention(
        rows(query), rows(key), rows(value), is_causal=True, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2).flatten(0, 1).index_select(0, index)


AttentionInterface.register(NAME, packed_attention)
