"""One sampling engine in each slot, as Ray actors."""

import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import ray

from openrlhf_lapo.rollouts.base import Engine, EngineConfig, Finished, Request, Sampling, Weights
from openrlhf_lapo.runs.models import Model
from openrlhf_lapo.runtime import patches
from openrlhf_lapo.runtime.cluster import Slots, enter_slot
from openrlhf_lapo.runtime.errors import RunError
from openrlhf_lapo.runtime.liveness import Silence
from openrlhf_lapo.runtime.watch import first_ready, get, watch

_SEND_EVERY_S = 0.5
_SIGN_OF_LIFE_S = 5


class Queue:
    def __init__(self, requests: Iterable[tuple[int, Request]] = ()) -> None:
        self.fill(requests)

    def fill(self, requests: Iterable[tuple[int, Request]]) -> None:
        self._waiting = iter(requests)

    def take(self, count: int) -> list[tuple[int, Request]]:
        return list(itertools.islice(self._waiting, count))


class Sampler:
    """The actor around one engine."""

    engine: Engine

    def start(self, kind: str, config: EngineConfig, device: str, index: int) -> None:
        self._index = index
        enter_slot("sampler", index, device, [config.model_path])
        if device == "cpu" and config.dtype == "bf16":
            patches.multiply_bf16_in_fp32()
        # Weights are read in place from Ray's store, and never written.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self._parameter_names = _parameter_names(config.model_path) if config.learner_bytes else set()
        if kind == "vllm":
            from openrlhf_lapo.rollouts.vllm_engine import VllmEngine

            self.engine = VllmEngine(config, device)
        else:
            from openrlhf_lapo.rollouts.transformers_engine import TransformersEngine

            self.engine = TransformersEngine(config, device)

    def generate(self, source: Any, at_once: int, sampling: Sampling) -> Iterator[Finished]:
        """`source` is this engine's own numbered requests, or the queue actor that all engines share."""
        own, taken = Queue(source) if isinstance(source, list) else None, itertools.count()

        def take(count: int) -> list[tuple[int, Request]]:
            batch = own.take(count) if own else ray.get(source.take.remote(count))
            return [(i, replace(r, with_logprobs=True) if next(taken) < sampling.probes else r) for i, r in batch]

        unsent: Finished = []
        sent = time.monotonic()
        for finished in self.engine.generate(take, at_once, sampling):
            unsent += [(number, replace(completion, engine=self._index)) for number, completion in finished]
            # An empty batch shows that a long response is still growing.
            if time.monotonic() - sent > (_SEND_EVERY_S if unsent else _SIGN_OF_LIFE_S):
                yield unsent
                unsent, sent = [], time.monotonic()
        yield unsent

    def sleep(self) -> None:
        self.engine.sleep()

    def open_weights(self, weights: Weights) -> None:
        list(weights)

    def wake(self, weights: Weights) -> None:
        tensors = dict(weights)
        # vLLM would say nothing, and sample with whatever the weight's memory holds after the sleep.
        missing = sorted(self._parameter_names - tensors.keys())
        if missing:
            raise RunError(f"{len(missing)} weights, such as {missing[0]}, were left out of a sync to the engines")
        self.engine.wake(tensors.items())


def _parameter_names(path: Path) -> set[str]:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return set(dict(AutoModelForCausalLM.from_config(Model(path).config).named_parameters()))


class SamplerPool:
    """The engines start in the background, with the model's weights, and end with their slots."""

    def __init__(self, slots: Slots, kind: str, config: EngineConfig) -> None:
        if kind == "auto":
            kind = "vllm" if slots.device == "cuda" else "transformers"
        self.slots = slots
        self.kind = kind
        self._at_once = config.max_num_seqs

        def start() -> list[Any]:
            return [slots.remote(Sampler).options(**slots.place(index)).remote() for index in range(slots.count)]

        # vLLM cannot be started twice in one process.
        self.actors = start() if kind == "vllm" else slots.once("samplers", start)
        watch("sampler", self.actors)
        self._started = [actor.start.remote(kind, config, slots.device, i) for i, actor in enumerate(self.actors)]

    @cached_property
    def _queue(self) -> Any:
        queue = ray.remote(num_cpus=0)(Queue).remote()
        watch("the samplers' queue", [queue])
        return queue

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Finished]:
        """Yields requests' indices and completions as they finish.

        Requests that all fit at once are dealt in turn, which spreads each group, and so each long problem, over the
        engines. More than that wait in one queue for whichever engine has room, those expected to be longest first.
        """
        get(self._started)
        count, numbered = len(self.actors), list(enumerate(requests))
        fit = len(requests) <= count * self._at_once
        if not fit:
            numbered.sort(key=lambda pair: -pair[1].expected_tokens)
        if count == 1 or fit:
            sources = [numbered[first::count] for first in range(count)]
        else:
            get(self._queue.fill.remote(numbered))
            sources = [self._queue] * count
        streams = [
            actor.generate.remote(source, self._at_once, sampling)
            for actor, source in zip(self.actors, sources, strict=True)
        ]
        # A GPU that hangs keeps a core busy, so only an engine's silence shows it. On CPUs one step may take minutes.
        silence = Silence(streams) if self.slots.device == "cuda" else None
        while streams:
            stream = first_ready(streams, silence=silence)
            reference = next(stream, None)
            if reference is None:
                streams.remove(stream)
            else:
                yield get(reference)

    def sleep(self) -> None:
        get(self._started)
        get([actor.sleep.remote() for actor in self.actors])

    def open_weights(self, weights: Sequence[Any]) -> None:
        """Raises WeightSharingError if an engine cannot. The engines stay asleep."""
        get([actor.open_weights.remote(own) for actor, own in zip(self.actors, weights, strict=True)])

    def wake(self, weights: Sequence[Any]) -> None:
        """`weights` has a reference in Ray's store for each engine."""
        get([actor.wake.remote(own) for actor, own in zip(self.actors, weights, strict=True)])
