"""Every setting of a training run. Those that OpenRLHF also has keep its names and meanings."""

import math
import re
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PrivateAttr,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from openrlhf_lapo.config.algorithm import Algo, Penalties
from openrlhf_lapo.config.schema import Strict, comma_separated, is_on, listed
from openrlhf_lapo.grading.formats import AnswerFormat
from openrlhf_lapo.methods import Method, make_method, method_type
from openrlhf_lapo.methods.base import Group, Responses
from openrlhf_lapo.methods.estimators import require_rewards_decide
from openrlhf_lapo.problems.mix import DEFAULT_MIX
from openrlhf_lapo.problems.problem import Answers
from openrlhf_lapo.problems.prompts import Template
from openrlhf_lapo.rewards.sources import Source, without_secrets

# Settings are printed, stored and sent to loggers, and an address may hold a key.
Address = Annotated[str, PlainSerializer(without_secrets)]
Projection = Literal["all-linear", "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Adam(Strict):
    lr: float = Field(default=1e-6, ge=0)
    """Peak learning rate."""
    betas: tuple[float, float] = (0.9, 0.95)
    """Decay rates of the two moments."""
    eps: float = Field(default=1e-8, gt=0)
    """Added to Adam's denominator, for numerical stability."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled weight decay."""


class Actor(Strict):
    model_name_or_path: str = "agentica-org/DeepScaleR-1.5B-Preview"
    """A hub id, a model folder, a finished run or one of a run's checkpoints. It is also the KL reference."""
    num_nodes: int = Field(default=1, ge=1)
    """Nodes to use; it counts only together with num_gpus_per_node."""
    num_gpus_per_node: int | None = Field(default=None, ge=1)
    """Ranks on each node. By default every GPU that Ray has is used, or one process where there is none."""
    adam: Adam = Adam()
    lr_scheduler: Literal["cosine_with_min_lr", "cosine", "linear", "constant_with_warmup", "constant"] = (
        "cosine_with_min_lr"
    )
    """The schedule over the run's optimiser steps."""
    lr_warmup_ratio: float = Field(default=0.03, ge=0, le=1)
    """Share of the optimiser steps spent warming up."""
    min_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    """Where cosine_with_min_lr ends, as a share of the peak."""
    max_norm: float = Field(default=1.0, ge=0)
    """Gradient norm limit; 0 turns it off."""
    eps_clip: float = Field(default=0.2, gt=0)
    """PPO's clip range."""
    eps_clip_low_high: tuple[float, float] | None = None
    """Separate lower and upper ranges, in place of eps_clip."""
    dual_clip: float | None = Field(default=None, gt=1)
    """The most that the ratio counts for where the advantage is negative."""
    policy_loss_type: str = "ppo"
    """ppo, gspo, kl_cov (DOT's loss), or a .py file that defines policy_loss."""
    loss_agg_mode: Literal["token-mean", "seq-mean-token-mean"] = "token-mean"
    """Every token of an update weighs the same in the policy loss, or every response. gspo always weighs responses."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """Weight of a bonus for the policy's entropy."""
    gradient_checkpointing_enable: bool = False
    """Recompute activations: less memory, more time."""

    @property
    def has_own_loss(self) -> bool:
        return self.policy_loss_type not in ("ppo", "gspo")

    @field_validator("policy_loss_type")
    @classmethod
    def _is_a_loss(cls, name: str) -> str:
        if name not in ("ppo", "gspo", "kl_cov") and not name.endswith(".py"):
            raise ValueError(f"there is no loss {name!r}. Give --actor.policy_loss_type ppo, gspo, kl_cov or FILE.py")
        return name


class Data(Strict):
    prompt_dataset: str = str(DEFAULT_MIX)
    """A problem file or hub id. The default, the paper's mix, is built when it is missing."""
    prompt_split: str | None = None
    """The split of a hub data set."""
    prompt_config: str | None = None
    """The configuration of a hub data set."""
    input_key: str | None = None
    """The question's column, if its name is unusual."""
    label_key: str | None = None
    """The answer's column, if its name is unusual."""
    max_samples: int | None = Field(default=None, ge=1)
    """Use only the first problems."""
    max_len: int = Field(default=5120, ge=2)
    """Prompt cap plus generation cap. Problems with longer prompts are counted and left out, never cut."""
    prompt_template: Template = "paper"
    """paper, released (the authors' code's wording), chat (the model's template, with the maths instruction), messages
    (the model's template on each problem's own messages), or text that holds {question}."""


class Rollout(Strict):
    batch_size: int = Field(default=128, ge=1)
    """Problems in each rollout step."""
    n_samples_per_prompt: int = Field(default=8, ge=1)
    """Responses in each group."""
    max_new_tokens: int = Field(default=4096, ge=1)
    """The generation cap."""
    temperature: float = Field(default=1.0, ge=0.01)
    """Applies to sampling and to the learner's log-probs."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Top-p of sampling in training."""
    filter_groups_from: int | None = Field(default=None, ge=1)
    """Sample this many groups at a time and drop those of equal rewards, until batch_size groups are left."""
    max_draws: int = Field(default=4, ge=1)
    """The most rounds of sampling when groups are filtered. If the batch is still short, dropped groups fill it."""


class RewardCalls(Strict):
    trust_remote_code: bool = False
    """Run the Python code that comes with a reward model."""
    workers: int | None = Field(default=None, ge=1)
    """Calls at once to a function (by default half of the cores, at most 8) or to servers (16)."""
    timeout_s: float = Field(default=180.0, gt=0)
    """Stop if a function or a server takes longer over one response."""


class RewardSettings(RewardCalls, Penalties):
    channels: dict[str, Address | None] = Field(default={"correct": "math"})
    """--reward.channels.NAME SOURCE adds a reward, or replaces the main one, `correct`. A source is math, length,
    tool_call, tool_format, think_length, FILE.py[:FUNCTION], an http(s) address or model:NAME. A method for several
    channels that is given only one also gets `length`."""
    remote_url: Address | None = None
    """OpenRLHF's way to name the main reward: a .py file with reward_func, or addresses separated by commas."""
    model_name_or_path: str | None = None
    """OpenRLHF's way to make a reward model the main reward."""
    answer_format: AnswerFormat = "box"
    """How a response marks its answer for the math reward: box, answer_line (Answer: 42), hashes (#### 42) or tags
    (<answer>42</answer>). The templates paper, released and chat ask for this format."""
    length_limit: int | None = Field(default=None, ge=1)
    """The `length` reward is 1 up to this many tokens, and longer responses exceed. By default half of the cap."""
    compliance: float = Field(default=0.99, gt=0, le=1)
    """The share of responses within length_limit that counts as compliance."""
    truncated_is_wrong: bool = False
    """Count a response that hit the cap as wrong even when its last box is right."""
    sigmoid_channels: Annotated[tuple[str, ...], BeforeValidator(listed)] | None = None
    """The channels that are mapped into (0, 1) by sigmoid((score - reference) / temperature). By default those of
    reward models; `none` for no channel."""
    sigmoid_temperature: float = Field(default=2.0, gt=0)
    """Temperature of the sigmoid that maps reward-model scores into (0, 1)."""
    sigmoid_reference: float | None = None
    """The score that the sigmoid maps to 0.5. By default it is each group's median."""

    @property
    def sources(self) -> dict[str, Source]:
        return {name: Source.parse(text) for name, text in self.channels.items() if text}

    @property
    def shaped_channels(self) -> set[str]:
        if self.sigmoid_channels is None:
            return {name for name, source in self.sources.items() if source.kind == "model"}
        return set(self.sigmoid_channels) - {"none"}

    @property
    def judge(self) -> str | None:
        """The grader that the built-in channels need."""
        names = {source.target for source in self.sources.values() if source.kind == "built_in"}
        if "math" in names:
            return "math"
        return "tool_call" if names & {"tool_call", "tool_format"} else None

    @property
    def answers(self) -> Answers:
        return "optional" if self.judge is None else "math" if self.judge == "math" else "text"

    @model_validator(mode="after")
    def _fit_together(self) -> "RewardSettings":
        sources = self.sources
        if "correct" not in sources:
            raise ValueError("--reward.channels.correct is the main reward, and cannot be cleared")
        if odd := [name for name in sources if not re.fullmatch(r"\w+", name)]:
            raise ValueError(f"{odd[0]!r} cannot name a reward channel. Use letters, digits and underscores.")
        if unknown := self.shaped_channels - sources.keys():
            raise ValueError(f"--reward.sigmoid_channels {min(unknown)}: the channels are {', '.join(sources)}")
        if self.judge == "math" and {source.target for source in sources.values()} & {"tool_call", "tool_format"}:
            raise ValueError("one answer cannot serve maths and tool calls. Set --reward.channels.correct tool_call.")
        if self.truncated_is_wrong and (sources["correct"].kind == "model" or "correct" in self.shaped_channels):
            raise ValueError("--reward.truncated_is_wrong has no meaning for a reward model's scores")
        return self


class Train(Strict):
    num_episodes: int = Field(default=3, ge=1)
    """Passes over the problems."""
    max_steps: int | None = Field(default=None, ge=1)
    """End the run, and its schedule, after this many rollout steps."""
    batch_size: int = Field(default=128, ge=1)
    """Responses in each optimiser step, over all ranks. It has to divide a rollout step's responses."""
    max_epochs: int = Field(default=1, ge=1)
    """Passes over each rollout step's responses."""
    max_tokens_per_gpu: int = Field(default=10240, ge=1)
    """Tokens in one forward and backward pass. It trades memory for speed and leaves the gradient unchanged."""
    skip_tied_groups: bool = False
    """Leave responses with an advantage of 0 out of the learner's passes. Faster, but it drops their KL term."""
    max_logprob_gap: float = Field(default=0.5, gt=0)
    """Stop if an engine's log-probs differ from the learner's by more than this on average."""
    max_tied_steps: int | None = Field(default=5, ge=1)
    """Stop if no group has had an advantage after this many steps, or by the end of a run of three steps or more."""
    seed: int = Field(default=42, ge=0)
    """Seeds the order of problems, sampling, and the order of responses."""


class Lora(Strict):
    rank: int = Field(default=0, ge=0)
    """Train LoRA adapters of this rank on a frozen model; 0 trains every weight."""
    alpha: int = Field(default=16, gt=0)
    """The adapters' output is scaled by alpha / rank."""
    target_modules: Annotated[tuple[Projection, ...], BeforeValidator(listed), Field(min_length=1)] = ("all-linear",)
    """all-linear, or some of q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapters' input during updates."""


class Ds(Strict):
    zero_stage: int = Field(default=2, ge=2, le=3)
    """3 also shards the weights: slower, for larger models. The update is the same."""
    param_dtype: Literal["bf16", "fp32"] = "bf16"
    """Precision of the weights in the learner and the sampler. Adam's master weights are fp32 in any case."""
    use_liger_kernel: bool = True
    """Use Liger's fused layers on GPUs."""
    adam_offload: bool = False
    """Keep the optimiser and the gradients in the host's memory: slower, for small GPUs. The update is the same."""
    lora: Lora = Lora()


class Vllm(Strict):
    gpu_memory_utilization: float | None = Field(default=None, gt=0, lt=1)
    """An awake engine's share of its GPU. By default, what the idle learner leaves free."""
    max_num_seqs: int = Field(default=256, ge=1)
    """Sequences that one sampler decodes at once."""
    burst_steps: int = Field(default=64, ge=1)
    """The most tokens that vLLM decodes for each call of its scheduler. 1 leaves vLLM's own loop as it is."""
    enforce_eager: bool = False
    """Turn off compilation and CUDA graphs: a faster start and slower sampling."""
    sync_with_ray: bool = False
    """Send new weights through the host's memory, as under ZeRO-3, and not within each GPU by CUDA IPC."""


class Budgets(Strict):
    path: str | None = None
    """The table that stage 2 starts from. By default, the one saved with the model."""
    min_coverage: float = Field(default=0.25, ge=0, le=1)
    """Refuse a table that has a budget for less than this share of the problems that the run will sample."""


class Ckpt(Strict):
    save_steps: int = Field(default=10, ge=1)
    """Rollout steps between checkpoints."""
    max_num: int = Field(default=2, ge=1)
    """Checkpoints to keep."""
    best_metric_key: str = ""
    """The figure of validation by which the best step is kept in RUN/best: pass1 (the default), efficiency, joint,
    tokens, truncated, exceed or channel/NAME, for all sets or as SET/pass1 for one. `none` keeps no best step."""


class Decoding(Strict):
    """How validation and evaluation sample. The defaults are the LAPO paper's."""

    temperature: float = Field(default=0.6, ge=0.01)
    """Sampling temperature in evaluation."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Top-p of sampling in evaluation."""
    max_new_tokens: int = Field(default=32768, ge=1)
    """The generation cap in evaluation. Training's cap does not apply."""


class Eval(Decoding):
    steps: int | None = Field(default=None, ge=1)
    """Validate at the start, every so many rollout steps, and at the end."""
    dataset: Annotated[str | tuple[str, ...], BeforeValidator(comma_separated)] = "math500"
    """One or more benchmarks' names, problem files or hub ids, separated by spaces or commas."""
    split: str | None = None
    """The split of a hub data set."""
    max_samples: int | None = Field(default=None, ge=1)
    """Use only each set's first problems."""
    n_samples_per_prompt: int = Field(default=4, ge=1)
    """Responses to each problem."""
    like_training: bool = False
    """Take the cap and the nucleus size from --rollout, as OpenRLHF does, unless they are given."""

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(listed(self.dataset)))


class Wandb(Strict):
    project: str | None = None
    """Also log to this Weights & Biases project. The key comes from `wandb login` or WANDB_API_KEY."""
    org: str | None = None
    """The Weights & Biases team or user that owns the project."""
    group: str | None = None
    """The Weights & Biases group that the run is shown in."""
    run_name: str | None = None
    """By default, the run folder's name."""


class Logger(Strict):
    wandb: Wandb = Wandb()


class Settings(Strict):
    run_dir: str
    """The run's folder; by default runs/RECIPE. An unfinished run in it is resumed."""
    inherit: bool = True
    """If the starting model was trained by this package, begin from the settings that it was trained with."""
    stop_after_step: int | None = Field(default=None, ge=1)
    """Save and exit after this rollout step, leaving the run to be resumed."""
    device: Literal["auto", "cpu"] = "auto"
    """auto uses GPUs where there are any."""
    sampler: Literal["auto", "vllm", "transformers"] = "auto"
    """auto is vLLM on GPUs and transformers without."""
    method: SerializeAsAny[Method]
    actor: Actor = Actor()
    data: Data = Data()
    rollout: Rollout = Rollout()
    reward: RewardSettings = RewardSettings()
    train: Train = Train()
    algo: Algo = Algo()
    ds: Ds = Ds()
    vllm: Vllm = Vllm()
    budgets: Budgets = Budgets()
    ckpt: Ckpt = Ckpt()
    eval: Eval = Eval()
    logger: Logger = Logger()
    _provenance: dict[str, Any] = PrivateAttr(default={})
    """Where the values came from, as a run's `config.json` records it. See runs/inheritance.py."""

    @model_validator(mode="before")
    @classmethod
    def _all_channels(cls, values: Any) -> Any:
        """Spells out `reward.channels`."""
        reward, method = values.get("reward", {}), values.get("method")
        if not (isinstance(reward, dict) and isinstance(method, dict)):
            return values
        if not isinstance(reward.get("channels", {}), dict):
            raise ValueError("name each reward: --reward.channels.NAME SOURCE")
        channels = {"correct": "math"} | reward.get("channels", {})
        if reward.get("remote_url") and reward.get("model_name_or_path"):
            raise ValueError("--reward.remote_url and --reward.model_name_or_path both name the main reward. Give one.")
        if reward.get("model_name_or_path"):
            channels["correct"] = f"model:{reward['model_name_or_path']}"
        channels["correct"] = reward.get("remote_url") or channels["correct"]
        if method_type(method.get("name")).uses_all_channels and sum(map(bool, channels.values())) == 1:
            channels.setdefault("length", "length")
        return values | {"reward": reward | {"channels": channels}}

    @model_validator(mode="before")
    @classmethod
    def _validation_like_training(cls, values: Any) -> Any:
        validation, rollout = values.get("eval", {}), values.get("rollout", {})
        if isinstance(validation, dict) and isinstance(rollout, dict) and is_on(validation.get("like_training")):
            sampling = {name: rollout.get(name, getattr(Rollout(), name)) for name in ("max_new_tokens", "top_p")}
            return values | {"eval": sampling | validation}
        return values

    @field_validator("method", mode="before")
    @classmethod
    def _by_name(cls, values: Any) -> Any:
        return make_method(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _fit_together(self) -> "Settings":
        if self.max_prompt_tokens < 1:
            raise ValueError(
                f"--data.max_len {self.data.max_len} leaves no room for a prompt beside "
                f"--rollout.max_new_tokens {self.rollout.max_new_tokens}. It is the sum of both caps."
            )
        if not all(0 <= beta < 1 for beta in self.actor.adam.betas):
            raise ValueError("--actor.adam.betas must lie between 0 and 1")
        if self.actor.num_nodes > 1 and self.actor.num_gpus_per_node is None:
            raise ValueError("--actor.num_nodes needs --actor.num_gpus_per_node. Give neither to use every GPU.")
        if self.problems_per_draw < self.rollout.batch_size:
            raise ValueError("--rollout.filter_groups_from cannot be less than --rollout.batch_size")
        self._require_a_usable_algorithm()
        if objection := self.method.objection(self._typical_group()):
            raise ValueError(
                f"{objection}. The main reward is {without_secrets(self.reward.channels['correct'] or '')}."
            )
        return self

    def _require_a_usable_algorithm(self) -> None:
        advantage, rollout = self.algo.advantage, self.rollout
        if rollout.n_samples_per_prompt == 1 and (advantage.has_group_baseline or self.filters_groups):
            raise ValueError(
                "--rollout.n_samples_per_prompt 1 leaves nothing to compare within a group. Raise it, or use "
                "--algo.advantage.estimator reinforce without filtering."
            )
        if (self.reward.overlong_buffer_len or 0) > rollout.max_new_tokens:
            raise ValueError("--reward.overlong_buffer_len cannot exceed --rollout.max_new_tokens")
        if self.actor.has_own_loss and (self.actor.dual_clip or advantage.is_correction_level != "off"):
            raise ValueError(
                f"--actor.dual_clip and --algo.advantage.is_correction_level are part of OpenRLHF's losses, and "
                f"{self.actor.policy_loss_type} would ignore them. Leave them out."
            )
        require_rewards_decide(self.method, advantage, self.reward)

    def _typical_group(self) -> Group:
        """Values that the channels are known to take, for the method to object to before anything is sampled."""
        reward, size, channels = self.reward, self.rollout.n_samples_per_prompt, {}
        for name, source in reward.sources.items():
            is_score = source.kind == "model" or source.target == "tool_call"
            channels[name] = np.full(size, 0.5 if name in reward.shaped_channels else -0.5 if is_score else 0.0)
        responses = Responses([""] * size, [np.zeros(1, np.int32)] * size, [False] * size)
        return Group("", np.ones(size), channels, responses=responses)

    def defaults(self) -> dict[str, Any]:
        """What each setting is when nobody sets it, under the same method. Constants without a default stay."""
        method = {
            name: field.default for name, field in type(self.method).model_fields.items() if not field.is_required()
        }
        return Settings.model_construct(run_dir="", method=self.method.model_copy(update=method)).model_dump(
            mode="json"
        )

    @property
    def length_limit(self) -> int:
        return self.reward.length_limit or max(self.rollout.max_new_tokens // 2, 1)

    @property
    def resolved_reward(self) -> RewardSettings:
        return self.reward.model_copy(update={"length_limit": self.length_limit})

    @property
    def loads_a_reference(self) -> bool:
        """With LoRA, the reference is the policy without its adapters."""
        return self.algo.kl.init_coef > 0 and not self.ds.lora.rank

    @property
    def filters_groups(self) -> bool:
        return bool(self.rollout.filter_groups_from) or self.algo.dynamic_filtering_enable

    @property
    def problems_per_draw(self) -> int:
        return self.rollout.filter_groups_from or self.rollout.batch_size

    @property
    def responses_per_step(self) -> int:
        return self.rollout.batch_size * self.rollout.n_samples_per_prompt

    @property
    def ranks(self) -> int | None:
        """None leaves it to the cluster."""
        return self.actor.num_gpus_per_node and self.actor.num_nodes * self.actor.num_gpus_per_node

    @property
    def max_prompt_tokens(self) -> int:
        return self.data.max_len - self.rollout.max_new_tokens

    @property
    def updates_per_step(self) -> int:
        """The last update of a pass is short if train.batch_size does not divide the responses."""
        return math.ceil(self.responses_per_step / self.train.batch_size) * self.train.max_epochs

    def total_steps(self, problem_count: int) -> int:
        """Each episode leaves out the problems that do not fill a last step; its shuffle decides which."""
        steps = problem_count // self.problems_per_draw * self.train.num_episodes
        return min(steps, self.train.max_steps or steps)
