"""What goes into a sampling engine and what comes out. Token ids only: no engine sees text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from openrlhf_lapo.config.settings import Decoding, Rollout, Vllm
from openrlhf_lapo.runs.models import Model

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    probes: int = 0
    """Each engine returns log-probs for its first so many requests. For all, they would slow vLLM by half."""

    @classmethod
    def of(cls, settings: Rollout | Decoding, probes: int = 0) -> "Sampling":
        return cls(settings.max_new_tokens, settings.temperature, settings.top_p, probes)


@dataclass(frozen=True)
class EngineConfig:
    model_path: Path
    dtype: str
    stop_ids: tuple[int, ...]
    context_tokens: int
    """The most that a prompt and its response come to."""
    max_num_seqs: int
    enforce_eager: bool
    gpu_memory_utilization: float | None
    weight_bytes: int
    cache_bytes: int
    """The key-value cache of `max_num_seqs` sequences of full length."""
    learner_bytes: int = 0
    """GPU memory that an idle learner keeps on the engine's device."""
    burst_steps: int = Vllm().burst_steps

    @classmethod
    def of(
        cls,
        model: Model,
        dtype: str,
        context_tokens: int,
        vllm: Vllm,
        learner_bytes: int = 0,
        responses: int | None = None,
    ) -> "EngineConfig":
        """`responses` is the most that one engine is ever asked for at once."""
        sequences = min(vllm.max_num_seqs, responses or vllm.max_num_seqs)
        width = DTYPES[dtype].itemsize
        sizes: dict[str, Any] = {
            "weight_bytes": model.parameter_count * width,
            "cache_bytes": model.cached_values_per_token * width * context_tokens * sequences,
            "max_num_seqs": sequences,
            "learner_bytes": learner_bytes,
        }
        return cls(
            model.path, dtype, model.stop_ids, context_tokens, **vllm.model_dump(exclude={"sync_with_ray"}) | sizes
        )


@dataclass(frozen=True)
class Request:
    """One response to sample."""

    prompt_ids: list[int]
    seed: int
    with_logprobs: bool = False
    expected_tokens: int = 0


@dataclass(frozen=True)
class Completion:
    token_ids: NDArray[np.int32]
    """The sampled ids, with the end-of-sequence token if there was one. Their number is the response's length."""
    truncated: bool
    logprobs: NDArray[np.float32] | None = None
    engine: int = 0

    @classmethod
    def of(cls, token_ids: Sequence[int], logprobs: Sequence[float] | None, config: EngineConfig) -> "Completion":
        values = None if logprobs is None else np.array(logprobs, dtype=np.float32)
        return cls(np.array(token_ids, dtype=np.int32), token_ids[-1] not in config.stop_ids, values)


Weights = Iterable[tuple[str, torch.Tensor]]
"""A model's parameters, by name."""
Take = Callable[[int], list[tuple[int, Request]]]
"""Gives up to so many numbered requests. Fewer means that no more will come."""
Finished = list[tuple[int, Completion]]


class Engine(Protocol):
    def generate(self, take: Take, at_once: int, sampling: Sampling) -> Iterator[Finished]:
        """Works on up to `at_once` requests until `take` runs dry. Yields what each decoding step finished."""

    def sleep(self) -> None:
        """Gives the GPU's memory to the learner. Only `wake` may follow."""

    def wake(self, weights: Weights) -> None:
        """Takes the memory back, with new weights and no cached prefix."""
