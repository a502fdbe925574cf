"""One sampling engine in each slot, as Ray actors."""

import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import ray

from openrlhf_lapo.cluster import Slots, enter_slot, get
from openrlhf_lapo.sampling.base import Engine, EngineConfig, Request, Rollout, Weights

_SEND_EVERY_S = 0.5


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

    def generate(self, requests: Sequence[Request], indices: range) -> Iterator[list[tuple[int, Rollout]]]:
        finished, sent = [], time.monotonic()
        for position, rollout in self.engine.generate(requests):
            finished.append((indices[position], rollout))
            if time.monotonic() - sent > _SEND_EVERY_S:
                yield finished
                finished, sent = [], time.monotonic()
        yield finished

    def sleep(self) -> None:
        self.engine.sleep()

    def wake(self, weights: Weights) -> None:
        self.engine.wake(weights)


class SamplerPool:
    """The engines start in the background, with the model's weights, and end with their slots."""

    def __init__(self, slots: Slots, kind: str, config: EngineConfig) -> None:
        if kind == "auto":
            kind = "vllm" if slots.device == "cuda" else "transformers"
        sampler = slots.remote(Sampler)
        self.actors = [sampler.options(**slots.place(index)).remote() for index in range(slots.count)]
        self._started = [actor.start.remote(kind, config, slots.device, i) for i, actor in enumerate(self.actors)]

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Rollout]]:
        """Yields each request's index and rollout, in the order of finishing.

        Requests are dealt in turn, which spreads each group, and so each long problem, over all engines.
        """
        get(self._started)
        count = len(self.actors)
        streams = [
            actor.generate.remote(requests[first::count], range(first, len(requests), count))
            for first, actor in enumerate(self.actors)
        ]
        while streams:
            (stream,), _ = ray.wait(streams)
            reference = next(stream, None)
            if reference is None:
                streams.remove(stream)
            else:
                yield from get(reference)

    def sleep(self) -> None:
        get(self._started)
        get([actor.sleep.remote() for actor in self.actors])

    def wake(self, weights: Any) -> None:
        """`weights` is a reference to `Weights` in Ray's store."""
        get([actor.wake.remote(weights) for actor in self.actors])
