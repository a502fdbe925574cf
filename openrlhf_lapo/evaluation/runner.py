"""Evaluates a model with training's sampler, grader and prompts."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from openrlhf_lapo.cluster import reserve
from openrlhf_lapo.evaluation.planning import record_plan
from openrlhf_lapo.evaluation.protocol import Protocol
from openrlhf_lapo.evaluation.results import EvalFolder, Scored
from openrlhf_lapo.evaluation.scoring import score, write_summary
from openrlhf_lapo.files import locked
from openrlhf_lapo.grading.judges import open_judge
from openrlhf_lapo.methods.lapo import Internalization
from openrlhf_lapo.models import Model
from openrlhf_lapo.problems.benchmarks import Benchmark
from openrlhf_lapo.problems.problem import digest
from openrlhf_lapo.problems.prompts import Declaration, LengthRequest, PromptBuilder
from openrlhf_lapo.sampling.base import EngineConfig, Request, Sampling
from openrlhf_lapo.sampling.graded import GradedSampler
from openrlhf_lapo.sampling.pool import SamplerPool
from openrlhf_lapo.settings import Vllm

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """What to ask of each model, and on what."""

    benchmarks: Sequence[Benchmark]
    protocol: Protocol
    samples: int | None = None
    """For each problem; by default the paper's count for its benchmark."""
    max_problems: int | None = None
    device: str = "auto"
    sampler: str = "auto"
    gpus: int | None = None
    vllm: Vllm = Vllm()  # noqa: RUF009 - it is frozen
    length_limit: int | None = None
    """For the summary's exceed rate and joint score."""

    def run(self, name: str, path: Path) -> dict[str, Any]:
        """Samples whatever the folder at `path` still lacks, and returns the summary."""
        model, folder = Model.find(name), EvalFolder(path)
        with locked(path):
            described = {"name": name, "fingerprint": model.fingerprint(), **model.origin}
            record_plan(folder, described, self.protocol, self.benchmarks, self.samples, self.max_problems)
            wanted = folder.wanted()
            missing = wanted - {scored.key for scored in folder.saved()}
            logger.info("%s: %d of %d samples to go, in %s", name, len(missing), len(wanted), path)
            if missing:
                done = len(wanted) - len(missing)
                responses = self._sample(model, folder, missing)
                folder.append(tqdm(responses, "Sampling", len(wanted), initial=done, mininterval=5, smoothing=0))
            return write_summary(folder, self.length_limit)

    def _sample(self, model: Model, folder: EvalFolder, missing: set[tuple[str, str, int]]) -> Iterator[Scored]:
        protocol, entries = self.protocol, folder.record["benchmarks"]
        items = {(name, item.id): item for name in entries for item in folder.items(name)}
        declaration = _declaration(model, protocol.inject_tokens)
        builder = PromptBuilder(model.tokenizer, protocol.prompt_template)
        prompts = dict(zip(items, builder.ids_of(list(items.values()), declaration), strict=True))
        context = model.require_context(max(map(len, prompts.values())), protocol.max_new_tokens)

        # The sets with most samples are the hardest, and starting on them keeps the last long responses few.
        keys = sorted(missing, key=lambda key: (-entries[key[0]]["samples_per_problem"], -len(prompts[key[:2]]), key))
        # A sample keeps its seed when it is started again. A new one would favour the responses that finish first.
        requests = [
            Request(prompts[key[:2]], int(digest(f"{protocol.seed} {key[1]} {key[2]}"), 16) >> 1) for key in keys
        ]
        golds = [items[key[:2]].gold for key in keys]
        sampling = Sampling(protocol.max_new_tokens, protocol.temperature, protocol.top_p)
        with reserve(self.gpus, cpu_only=self.device == "cpu") as slots, open_judge(protocol.grader) as grader:
            pool = SamplerPool(slots, self.sampler, EngineConfig.of(model, protocol.dtype, context, self.vllm))
            for index, response in GradedSampler(pool, grader, model.tokenizer).stream(requests, golds, sampling):
                key, gold, cut = keys[index], golds[index], response.rollout.truncated
                yield score(*key, gold, response.text, response.length, cut, response.verdict, protocol.grader)


def _declaration(model: Model, injected: int | None) -> Declaration | None:
    if own := model.origin.get("prompt"):
        declaration = LengthRequest(**own).declaration(injected)
        logger.info("As in its training, each prompt says: %s", declaration.text)
        return declaration
    return Internalization(guidance="outside").declaration(None, injected) if injected else None
