"""How a model is evaluated. The defaults are the LAPO paper's."""

from typing import Literal

from pydantic import Field

from openrlhf_lapo.problems.problem import Answers
from openrlhf_lapo.problems.prompts import Template
from openrlhf_lapo.schema import Strict
from openrlhf_lapo.settings import Settings

PAPER_BENCHMARKS = ("math500", "aime24", "amc23", "olympiadbench")
_SAMPLES = {"aime24": 32, "aime25": 32, "amc23": 32}


def default_samples(benchmark: str) -> int:
    """The paper's counts. Sets that it gives none for get those of the sets of their size."""
    return _SAMPLES.get(benchmark, 4)


class Protocol(Strict):
    """All that decides what is sampled for a problem. Samples made under different protocols never share a folder."""

    temperature: float = Field(default=0.6, ge=0.01)
    """Sampling temperature."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Nucleus size."""
    max_new_tokens: int = Field(default=32768, ge=1)
    """The generation cap. Every prompt gets all of it."""
    prompt_template: Template = "paper"
    """paper, released, chat or messages (the model's template), or text that holds {question}."""
    grader: Literal["math", "tool_call"] = "math"
    """With tool_call, answers are reference replies as in ToolRL, and right means the same format and calls."""
    inject_tokens: int | None = Field(default=None, ge=1)
    """Declare this budget before the think block, as in the paper's Table 4. L1 and ThinkPrune models, which are
    always asked for a length in their own words, are asked for this one."""
    dtype: Literal["bf16", "fp32"] = "bf16"
    """Precision of the weights."""
    seed: int = Field(default=0, ge=0)
    """Seeds sampling and the order of multiple-choice options."""

    @classmethod
    def of(cls, settings: Settings, seed: int = 0) -> "Protocol":
        """Evaluates as a recipe validates, with its prompt and its grader."""
        return cls(
            **settings.eval.model_dump(include={"temperature", "top_p", "max_new_tokens"}),
            prompt_template=settings.data.prompt_template,
            grader="tool_call" if settings.reward.judge == "tool_call" else "math",
            dtype=settings.ds.param_dtype,
            seed=seed,
        )

    @property
    def answers(self) -> Answers:
        return "math" if self.grader == "math" else "text"
