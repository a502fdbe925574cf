"""What is checked before a run: by `lapo doctor`, which reports on all of it, and at the start of training."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from openrlhf_lapo import machine
from openrlhf_lapo.errors import InputError
from openrlhf_lapo.grading.golds import ungradable
from openrlhf_lapo.grading.tools import reference_error
from openrlhf_lapo.run_folder import RunFolder
from openrlhf_lapo.settings import Settings
from openrlhf_lapo.training.inputs import Inputs
from openrlhf_lapo.training.memory import GIB, Needs
from openrlhf_lapo.user_code import require_file

logger = logging.getLogger(__name__)

_LARGEST_FOR_CPUS = 500_000_000


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]
    """Returns what it found, logs a warning about what is doubtful, and raises InputError where the run would fail."""
    after: Sequence[str] = ()


class Checks:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.inputs, self.run = settings, Inputs(settings), RunFolder(settings.run_dir)

    def all(self) -> list[Check]:
        """The quick ones come first. A finished run asks nothing of the machine."""
        trains = not self.run.model_folder.exists()
        checks = [
            Check("batches", self._batches),
            trains and Check("GPUs", self._gpus),
            trains and Check("driver", self._driver, ["GPUs"]),
            trains and Check("compiler", self._compiler, ["GPUs"]),
            Check("model", self._model),
            Check("rewards", self._rewards),
            Check("data", self._data),
            Check("answers", self._answers, ["data"]),
            Check("budgets", self._budgets, ["model", "data"]),
            Check("prompts", self._prompts, ["budgets"]),
            Check("folder", self._folder, ["prompts", "rewards"]),
            trains and Check("memory", self._memory, ["GPUs", "model"]),
            trains and Check("disk", self._disk, ["prompts"]),
        ]
        return [check for check in checks if check]

    def require_all(self) -> None:
        for check in self.all():
            check.run()

    @property
    def _elsewhere(self) -> bool:
        """On a cluster, each worker checks its own node as it starts."""
        return os.environ.get("RAY_ADDRESS", "") not in ("", "local")

    @property
    def _may_use_gpus(self) -> bool:
        return self.settings.device != "cpu" and not self._elsewhere and os.environ.get("CUDA_VISIBLE_DEVICES") != ""

    @cached_property
    def _cards(self) -> list[machine.Gpu]:
        return machine.gpus() if self._may_use_gpus else []

    def _batches(self) -> str:
        settings = self.settings
        size, responses = settings.train.batch_size, settings.responses_per_step
        # The default shrinks to fit a small step.
        fits = responses % size == 0 or (size > responses and "batch_size" not in settings.train.model_fields_set)
        if not fits and not self.run.has_begun():
            closest = min((n for n in range(1, responses + 1) if responses % n == 0), key=lambda n: abs(n - size))
            raise InputError(
                f"--train.batch_size {size} does not divide a step's {responses} responses (--rollout.batch_size times "
                f"--rollout.n_samples_per_prompt). It counts responses; {closest} would fit."
            )
        return f"{responses:,} responses in each step, in {settings.updates_per_step} update(s)"

    def _gpus(self) -> str:
        if self._elsewhere:
            return "those of the cluster at RAY_ADDRESS, which are checked as the workers start"
        cards, wanted = self._cards, self.settings.ranks
        if not cards:
            if self.settings.device != "cpu":
                logger.warning("No GPU was found, so the run uses CPUs, which suit only a very small model")
            cores = len(os.sched_getaffinity(0))
            return f"none in use: {wanted or 1} process(es) on {cores} cores"
        if wanted and wanted > len(cards):
            raise InputError(
                f"the run asks for {wanted} GPUs and this machine has {len(cards)}. Lower --actor.num_gpus_per_node, "
                "or for several nodes set RAY_ADDRESS."
            )
        if old := [card.name for card in cards if card.capability < 8]:
            raise InputError(f"{old[0]} is older than Ampere. To run without it, pass --device cpu.")
        return f"{wanted or len(cards)} of {len(cards)}: {', '.join(sorted({card.name for card in cards}))}"

    def _driver(self) -> str:
        # A very old driver cannot list its cards in the form that is asked for.
        driver, wheel = machine.driver_cuda() if self._may_use_gpus else None, machine.wheel_cuda()
        if driver and driver < (wheel or machine.LOCKED_CUDA):
            raise InputError(
                f"the driver is for CUDA {driver}, and the wheels need CUDA {wheel or machine.LOCKED_CUDA}. "
                "See 'Older drivers' in docs/install.md, or pass --device cpu."
            )
        if not self._cards:
            return "not needed here"
        vllm = machine.installed("vllm")
        if not wheel or not (vllm or self.settings.sampler == "transformers"):
            raise InputError(
                f"{'vLLM is not installed' if wheel else 'PyTorch is a build for CPUs'}. "
                "Run `bash train_scripts/install.sh gpu` or install the extra locked-gpu, or pass --device cpu."
            )
        return f"CUDA {driver}, for PyTorch {machine.installed('torch')} and vLLM {vllm}"

    def _compiler(self) -> str:
        if not self._cards:
            return "not needed here"
        machine.require_compiler()
        return "a C compiler and Python's headers, for Triton"

    def _model(self) -> str:
        model = self.inputs.model
        model.require_trainable()
        return (
            f"{self.settings.actor.model_name_or_path}: {model.config.model_type}, {model.parameter_count:,} parameters"
        )

    def _rewards(self) -> str:
        reward, method = self.settings.reward, self.settings.method
        for source in reward.sources.values():
            if source.kind == "function":
                require_file(source.target)
        if (others := [name for name in reward.sources if name != "correct"]) and not method.uses_all_channels:
            logger.warning("%s learns from `correct` alone, so %s will only be logged", method.name, ", ".join(others))
        models = self.inputs.reward_models
        return ", ".join(
            f"{name} from {models[name].path if name in models else source.identity}"
            for name, source in reward.sources.items()
        )

    def _data(self) -> str:
        problems, validation = self.inputs.listed_problems, self.inputs.validation
        more = f", and {len(validation):,} to validate on" if validation else ""
        return f"{len(problems):,} problems in {self.settings.data.prompt_dataset}{more}"

    def _answers(self) -> str:
        judge, golds = self.settings.reward.judge, [problem.answer for problem in self.inputs.listed_problems]
        if judge is None:
            return "no reward compares with them"
        unfit = ungradable(golds) if judge == "math" else [i for i, gold in enumerate(golds) if reference_error(gold)]
        if unfit:
            why = "" if judge == "math" else f" ({reference_error(golds[unfit[0]])})"
            message = (
                f"{len(unfit)} of {len(golds)} gold answers cannot be graded, such as {golds[unfit[0]][:80]!r}{why}"
            )
            if len(unfit) > len(golds) / 2:
                raise InputError(f"{message}. Check the answers' column, and --reward.channels.correct.")
            logger.warning("%s. No response to those problems will count as right.", message)
        return f"{len(golds) - len(unfit):,} can be graded"

    def _budgets(self) -> str:
        budgets = self.inputs.budgets
        return f"for {len(budgets):,} of the problems" if budgets else "none needed to start"

    def _prompts(self) -> str:
        inputs = self.inputs
        steps = inputs.total_steps
        inputs.model.require_full_attention(inputs.training_context)
        return (
            f"{len(inputs.problems):,} fit, for {steps:,} steps of up to {inputs.sampler_context:,} tokens a sequence"
        )

    def _folder(self) -> str:
        if not self.run.holds(self.inputs.description, self.settings.defaults()):
            return f"a new run in {self.run.path}"
        return f"{self.run.path} holds this run" + (", finished" if self.run.model_folder.exists() else ", to resume")

    def _memory(self) -> str:
        if self._elsewhere:
            return "not known for other nodes"
        settings, cards, model = self.settings, self._cards, self.inputs.model
        if not cards and settings.device != "cpu" and model.parameter_count > _LARGEST_FOR_CPUS:
            raise InputError(
                f"no GPU was found, and a model of {model.parameter_count / 1e9:.1f} billion parameters needs one. "
                "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or insist with --device cpu."
            )
        needs = Needs(settings, model, settings.ranks or len(cards) or 1)
        host, have = needs.host(bool(cards)), machine.memory_bytes()
        found = f"at least {host / GIB:.1f} of {have / GIB:.0f} GiB of main memory"
        if host > have:
            raise InputError(f"the run needs {found}. Use a larger machine or a smaller model.")
        sized = [card for card in cards if card.total_bytes]
        if not sized:
            return found
        total, free = min(card.total_bytes for card in sized), min(card.free_bytes for card in sized)
        on_gpu = f"about {needs.peak / GIB:.0f} GiB on each GPU, which has {total / GIB:.0f} and {free / GIB:.0f} free"
        advice = "Lower --train.max_tokens_per_gpu, add --ds.adam_offload, or use more GPUs."
        # The estimate is not exact, so a run that it only just rules out may still try.
        if 0.85 * needs.peak > total:
            raise InputError(f"the update needs {on_gpu}. {advice}")
        if needs.peak > 0.9 * free:
            logger.warning("The update needs %s. If it runs out of memory: %s", on_gpu, advice)
        return f"{on_gpu}; {found}"

    def _disk(self) -> str:
        needs, ckpt = Needs(self.settings, self.inputs.model, 1), self.settings.ckpt
        # One more exists during a save.
        most = min(ckpt.max_num + 1, math.ceil(self.inputs.total_steps / ckpt.save_steps))
        needed = max(most - len(self.run.checkpoints()), 0) * needs.checkpoint + needs.export
        free = machine.free_disk_bytes(self.run.path) + self.run.partial_bytes()
        found = f"{needed / 1e9:.3g} GB more in {self.run.path}, which has {free / 1e9:.3g} GB free"
        if needed > free:
            raise InputError(f"the run needs disk space: {found}. Free some, lower --ckpt.max_num or move --run_dir.")
        return found
