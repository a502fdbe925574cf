"""Rewards, advantages and budget rules: pure maths, with no Ray, DeepSpeed or vLLM."""

from collections.abc import Mapping
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.methods.base import Method
from openrlhf_lapo.methods.grpo import AccuracyOnly, SummedChannels
from openrlhf_lapo.methods.lapo import Discovery, Internalization
from openrlhf_lapo.schema import validate

METHODS: dict[str, type[Method]] = {
    method.model_fields["name"].default: method for method in (Discovery, Internalization, AccuracyOnly, SummedChannels)
}


def method_type(name: Any) -> type[Method]:
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(f"there is no method {name!r}. Choose from {', '.join(METHODS)}.")
    return METHODS[name]


def make_method(values: Mapping[str, Any]) -> Method:
    return validate(method_type(values.get("name")), values, "method.")
