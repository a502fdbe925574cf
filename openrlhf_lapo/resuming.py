"""Whether a command describes the run that is already in its folder."""

import json
from collections.abc import Mapping
from typing import Any

from openrlhf_lapo.grading.sources import Source
from openrlhf_lapo.schema import flatten

# These change speed, memory, place or logging, but not what is learnt. A run may resume with other values.
FREE_SETTINGS = (
    "run_dir",
    "stop_after_step",
    "device",
    "sampler",
    "actor.num_",
    "actor.gradient_checkpointing_enable",
    "train.max_tokens_per_gpu",
    "train.max_logprob_gap",
    "ds.use_liger_kernel",
    "ds.adam_offload",
    "reward.compliance",
    "reward.timeout_s",
    "reward.trust_remote_code",
    "reward.workers",
    "vllm.",
    "ckpt.",
    "logger.",
    "eval.",
    # It is read once, and only if calibration fails.
    "method.fallback_alpha",
    # What these name is compared by its fingerprint, so that files can move.
    "actor.model_name_or_path",
    "data.prompt_dataset",
    "budgets.path",
    # These are repeated in reward.channels.
    "reward.remote_url",
    "reward.model_name_or_path",
)


def differences(stored: Mapping[str, Any], config: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """A setting that is newer than the stored run had its value in `defaults` there."""
    old, new = flatten(defaults) | flatten(stored["settings"]), flatten(config["settings"])
    if old.get("method.name") != new.get("method.name"):
        old, new = ({k: v for k, v in one.items() if k == "method.name" or "method." not in k} for one in (old, new))
    found = [
        f"--{key} was {json.dumps(old.get(key))} and is now {json.dumps(new.get(key))}"
        for key in old | new
        if not key.startswith(FREE_SETTINGS) and _meaning(key, old.get(key)) != _meaning(key, new.get(key))
    ]
    return found + [
        f"its {name} had fingerprint {value} and now has {config['fingerprints'].get(name)}"
        for name, value in stored["fingerprints"].items()
        if value != config["fingerprints"].get(name)
    ]


def _meaning(key: str, value: Any) -> Any:
    return Source.parse(value).identity if value and key.startswith("reward.channels.") else value
