"""Samples with transformers, where there is no GPU. A request's seed alone decides its random numbers."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from transformers.cache_utils import DynamicLayer

from openrlhf_lapo.rollouts.base import DTYPES, Completion, EngineConfig, Finished, Request, Sampling, Take, Weights
from openrlhf_lapo.rollouts.decoding import ATTENTION, InPlaceLayer, survivors
from openrlhf_lapo.rollouts.drawing import draw
from openrlhf_lapo.runs.models import TRAINABLE_TYPES

_PROMPT_TOKENS_AT_ONCE = 32768


class TransformersEngine:
    def __init__(self, config: EngineConfig, device: str) -> None:
        self._config = config
        self._device = device
        self._model = AutoModelForCausalLM.from_pretrained(config.model_path, dtype=DTYPES[config.dtype]).to(device)
        self._is_plain = self._model.config.model_type in TRAINABLE_TYPES
        if self._is_plain:
            self._model.set_attn_implementation(ATTENTION)

    def generate(self, take: Take, at_once: int, sampling: Sampling) -> Iterator[Finished]:
        while batch := take(at_once):
            for part in _parts(batch):
                numbers, requests = zip(*part, strict=True)
                for finished in self._decode(requests, sampling):
                    yield [(numbers[row], completion) for row, completion in finished]

    def sleep(self) -> None:
        torch.cuda.empty_cache()

    @torch.no_grad()
    def wake(self, weights: Weights) -> None:
        for name, tensor in weights:
            self._model.get_parameter(name).copy_(tensor)

    @torch.inference_mode()
    def _decode(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Finished]:
        """Unlike `generate` in transformers, it reads each distinct prompt once and drops rows as they finish."""
        device = self._device
        prompts: dict[tuple[int, ...], int] = {}
        source = [prompts.setdefault(tuple(request.prompt_ids), len(prompts)) for request in requests]
        ids = pad_sequence([torch.tensor(prompt, device=device) for prompt in prompts], True, -1, "left")
        mask = ids >= 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        output = self._model(ids.clamp(min=0), mask, positions, use_cache=True, logits_to_keep=1)
        cache = output.past_key_values
        cache.batch_select_indices(source)
        if self._is_plain:
            cache.layers = [InPlaceLayer(layer) if type(layer) is DynamicLayer else layer for layer in cache.layers]
        logits, mask, positions = output.logits[source, -1], mask[source], positions[source, -1:]

        draws = [
            np.random.default_rng(request.seed).random(sampling.max_new_tokens, np.float32) for request in requests
        ]
        uniforms = torch.from_numpy(np.stack(draws)).to(device)
        tokens = torch.zeros_like(uniforms, dtype=torch.long)
        logprobs = torch.zeros_like(uniforms)
        stop_ids = torch.tensor(self._config.stop_ids, device=device)
        rows = torch.arange(len(requests), device=device)
        for step in range(sampling.max_new_tokens):
            token, logprobs[rows, step] = draw(logits, uniforms[rows, step], sampling.temperature, sampling.top_p)
            tokens[rows, step] = token
            done = torch.isin(token, stop_ids) | (step + 1 == sampling.max_new_tokens)
            finished = []
            for row in rows[done].tolist():
                values = logprobs[row, : step + 1].tolist() if requests[row].with_logprobs else None
                finished.append((row, Completion.of(tokens[row, : step + 1].tolist(), values, self._config)))
            yield finished
            if done.all():
                return
            if done.any():
                alive = survivors(done)
                cache.batch_select_indices(alive)
                rows, token, mask, positions = rows[alive], token[alive], mask[alive], positions[alive]
            mask, positions = torch.nn.functional.pad(mask, (0, 1), value=True), positions + 1
            logits = self._model(token[:, None], mask, positions, cache, use_cache=True).logits[:, -1]


def _parts(batch: list[tuple[int, Request]]) -> Iterator[list[tuple[int, Request]]]:
    """Prompts are padded to the longest, so long ones go in small batches of their like."""
    waiting = sorted(batch, key=lambda numbered: -len(numbered[1].prompt_ids))
    while waiting:
        size = max(_PROMPT_TOKENS_AT_ONCE // len(waiting[0][1].prompt_ids), 1)
        yield waiting[:size]
        waiting = waiting[size:]
