"""One sampling engine in each slot, as Ray actors."""

import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray

from openrlhf_lapo.cluster import Slots, enter_slot
from openrlhf_lapo.sampling.base import Engine, EngineConfig, Finished, Request, Sampling, Weights
from openrlhf_lapo.watch import first_ready, get, watch

_SEND_EVERY_S = 0.5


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
        enter_slot("sampler", index, device, [config.model_path])
        # Weights are read in place from Ray's store, and never written.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if kind == "vllm":
            from openrlhf_lapo.sampling.vllm_engine import VllmEngine

            self.engine = VllmEngine(config, device)
        else:
            from openrlhf_lapo.sampling.transformers_engine import TransformersEngine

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
            unsent += finished
            if unsent and time.monotonic() - sent > _SEND_EVERY_S:
                yield unsent
                unsent, sent = [], time.monotonic()
        yield unsent

    def sleep(self) -> None:
        self.engine.sleep()

    def wake(self, weights: Weights) -> None:
        self.engine.wake(weights)


class SamplerPool:
    """The engines start in the background, with the model's weights, and end with their slots."""

    def __init__(self, slots: Slots, kind: str, config: EngineConfig) -> None:
        if kind == "auto":
            kind = "vllm" if slots.device == "cuda" else "transformers"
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
        """Yields requests' indices and rollouts as they finish.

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
        while streams:
            stream = first_ready(streams)
            reference = next(stream, None)
            if reference is None:
                streams.remove(stream)
            else:
                yield get(reference)

    def sleep(self) -> None:
        get(self._started)
        get([actor.sleep.remote() for actor in self.actors])

    def wake(self, weights: Sequence[Any]) -> None:
        """`weights` has a reference in Ray's store for each engine."""
        get([actor.wake.remote(own) for actor, own in zip(self.actors, weights, strict=True)])
