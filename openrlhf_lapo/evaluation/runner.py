"""Evaluates one model, through the pipeline that training samples with."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from openrlhf_lapo.evaluation.protocol import EvalSettings
from openrlhf_lapo.evaluation.request import EvalRequest
from openrlhf_lapo.evaluation.results import EvalFolder, Scored
from openrlhf_lapo.evaluation.scoring import rescore, summary_of, write_summary
from openrlhf_lapo.evaluation.tokens import with_declaration_tokens
from openrlhf_lapo.methods.lapo import Internalization
from openrlhf_lapo.problems.benchmarks import Benchmark
from openrlhf_lapo.problems.problem import digest
from openrlhf_lapo.problems.prompts import Declaration, LengthRequest, PromptBuilder
from openrlhf_lapo.rewards.sources import Source
from openrlhf_lapo.runs.chatter import LOG_FILE, chatter_to, own_stderr
from openrlhf_lapo.runs.models import Model
from openrlhf_lapo.runtime.files import locked

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    name: str
    """The model, as the user named it."""
    settings: EvalSettings
    benchmarks: Sequence[Benchmark]
    path: Path

    def request(self, model: Model) -> EvalRequest:
        """Raises if the folder holds samples that would not mix with these."""
        described = {"name": self.name, "fingerprint": model.fingerprint(), "files": model.file_fingerprints()}
        return EvalRequest(EvalFolder(self.path), described | model.origin, self.settings, self.benchmarks)

    def run(self) -> dict[str, Any]:
        """Samples whatever the folder still lacks, and returns the summary."""
        model, folder = Model.find(self.name), EvalFolder(self.path)
        with locked(self.path):
            request = self.request(model)
            length_limit = self.settings.length_limit or folder.length_limit
            if request.reward_has_changed:
                logger.info("The reward has changed, so the responses in %s are scored again", self.path)
                rescore(folder, self.settings)
            request.begin()
            total, missing = len(request.wanted), len(request.missing)
            logger.info("%s: %d of %d samples to go, in %s", self.name, missing, total, self.path)
            if missing:
                from tqdm import tqdm

                responses = self._sample(model, request)
                done = total - missing
                bar = tqdm(responses, "Sampling", total, file=own_stderr(), initial=done, mininterval=5, smoothing=0)
                with chatter_to(self.path / LOG_FILE):
                    folder.append(bar)
            request.finish()
            summary = write_summary(folder, length_limit)
            if not request.narrower:
                return summary
            logger.info("%s keeps its larger evaluation of %s", self.path, ", ".join(request.narrower))
            return summary | summary_of(folder.complete(request.wanted), length_limit)

    def _sample(self, model: Model, request: EvalRequest) -> Iterator[Scored]:
        # A finished evaluation is shown without waiting for Ray and PyTorch.
        from openrlhf_lapo.rollouts.base import EngineConfig, Sampling
        from openrlhf_lapo.rollouts.pipeline import Pipeline, Task
        from openrlhf_lapo.rollouts.pool import SamplerPool
        from openrlhf_lapo.runtime.cluster import reserve

        settings = self.settings
        problems = {(name, problem.id): problem for name, some in request.problems.items() for problem in some}
        declaration = _declaration(model, settings.inject_tokens)
        prompts = PromptBuilder(model.tokenizer, settings.prompt_template, settings.answer_format)
        lengths = dict(zip(problems, map(len, prompts.ids_of(list(problems.values()), declaration)), strict=True))
        context = model.require_context(max(lengths.values()), settings.max_new_tokens)

        # The sets with most samples are the hardest, and starting on them keeps the last long responses few.
        samples = {name: entry["samples_per_problem"] for name, entry in request.entries.items()}
        keys = sorted(request.missing, key=lambda key: (-samples[key[0]], -lengths[key[:2]], key))
        tasks = [
            Task(problems[problem], [self._seed(problem[1], sample) for _, _, sample in own], declaration)
            for problem, own in groupby(keys, lambda key: key[:2])
        ]
        with reserve(settings.gpus, cpu_only=settings.device == "cpu") as slots, ExitStack() as stack:
            share = math.ceil(len(keys) / slots.count)
            engine = EngineConfig.of(
                model, settings.dtype, context, settings.vllm, _reward_model_bytes(settings), share
            )
            pipeline = Pipeline(stack, SamplerPool(slots, settings.sampler, engine), prompts, settings.rewards)
            for finish in pipeline.sample(tasks, Sampling.of(settings)):
                for response in finish():
                    benchmark, _, sample = keys[response.number]
                    scored = Scored.of(response, benchmark, sample, settings.grader)
                    yield with_declaration_tokens(scored, lambda text: len(prompts.encode([text])[0]))

    def _seed(self, problem_id: str, sample: int) -> int:
        # A sample keeps its seed when it is started again. A new one would favour the responses that finish first.
        return int(digest(f"{self.settings.seed} {problem_id} {sample}"), 16) >> 1


def _reward_model_bytes(settings: EvalSettings) -> int:
    """It scores while the engines sample, so they leave room for its weights in bf16, and as much again."""
    source = Source.parse(settings.grader)
    return 4 * Model.find(source.target, policy=False).parameter_count if source.kind == "model" else 0


def _declaration(model: Model, injected: int | None) -> Declaration | None:
    own = model.origin.get("prompt")
    if own:
        declaration = LengthRequest(**own).declaration(injected)
        logger.info("As in its training, each prompt says: %s", declaration.text)
        return declaration
    return Internalization(guidance="outside").declaration(None, injected) if injected else None
