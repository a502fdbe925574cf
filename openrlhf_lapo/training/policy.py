"""OpenRLHF's `Actor`, on packed sequences and with an output head that returns only the sampled tokens' log-probs."""

from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.training import attention
from openrlhf_lapo.training.logprobs import token_logprobs
from openrlhf_lapo.training.plan import Pack
from openrlhf_lapo.training.upstream import Actor


class PackedBatch:
    """A pack as tensors. `scored` holds the positions whose next token is a response's."""

    def __init__(self, pack: Pack, device: str) -> None:
        self.response_lengths = [sample.response_length for sample in pack]
        self.boundaries = attention.Boundaries([len(sample.token_ids) for sample in pack], device)
        self.token_ids = torch.from_numpy(np.concatenate([sample.token_ids for sample in pack])).to(device, torch.long)
        is_response = np.concatenate([np.arange(len(sample.token_ids)) >= sample.prompt_length for sample in pack])
        self.scored = torch.from_numpy(np.flatnonzero(is_response) - 1).to(device)


class PackedActor(Actor):
    def __init__(self, path: Path, dtype: torch.dtype, temperature: float, *, use_liger: bool = False) -> None:
        loader = AutoModelForCausalLM
        if use_liger:
            from liger_kernel.transformers import AutoLigerKernelForCausalLM

            loader = AutoLigerKernelForCausalLM
        # Loaded here because `Actor` would run a model's remote code unasked.
        model, report = loader.from_pretrained(
            str(path), dtype=dtype, attn_implementation=attention.NAME, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{path} lacks {len(missing)} weights, such as {missing[0]}. Save the whole model.")
        # Replacing the two methods keeps the parameters' names, and the calls in which ZeRO-3 gathers them.
        model.forward = MethodType(_model_forward, model)
        model.lm_head.forward = MethodType(_head_forward, model.lm_head)
        super().__init__(model, temperature=temperature)

    def forward(self, batch: PackedBatch, with_entropy: bool = False) -> Tensor:
        """The log-probs of all response tokens, end to end. `with_entropy` stacks them on each position's entropy."""
        return self.model(batch, self.temperature, with_entropy)


def _model_forward(model: Any, batch: PackedBatch, temperature: float, with_entropy: bool) -> Tensor:
    hidden = model.model(
        input_ids=batch.token_ids[None],
        position_ids=batch.boundaries.positions[None],
        boundaries=batch.boundaries,
        use_cache=False,
    ).last_hidden_state[0]
    targets = batch.token_ids[batch.scored + 1]
    return model.lm_head(hidden.index_select(0, batch.scored), targets, temperature, with_entropy)


def _head_forward(head: Any, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    return token_logprobs(hidden, head.weight, targets, temperature, with_entropy)
