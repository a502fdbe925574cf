"""Rewards, advantages and budget rules: pure maths, with no Ray, DeepSpeed or vLLM."""

import difflib
import inspect
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.methods.base import Method
from openrlhf_lapo.methods.baselines import AccuracyOnly, Additive, Hapo, L1Exact, L1Max, ThinkPrune
from openrlhf_lapo.methods.gr3 import Gr3
from openrlhf_lapo.methods.lapo import Discovery, Internalization
from openrlhf_lapo.methods.multi import DaraAsym, DaraSym, Dvao, Gdpo, SummedChannels
from openrlhf_lapo.schema import validate
from openrlhf_lapo.user_code import import_file

METHODS: dict[str, type[Method]] = {
    method.model_fields["name"].default: method
    for method in (
        *(AccuracyOnly, Discovery, Internalization),
        *(SummedChannels, Gdpo, DaraSym, DaraAsym, Dvao, Gr3),
        *(L1Exact, L1Max, ThinkPrune, Hapo, Additive),
    )
}


def method_type(name: Any) -> type[Method]:
    """`name` is a shipped method, or a Python file that defines one."""
    if isinstance(name, str) and name.endswith(".py"):
        return _from_file(Path(name).expanduser().resolve())
    if not isinstance(name, str) or name not in METHODS:
        close = "".join(f" Did you mean {other}?" for other in difflib.get_close_matches(str(name), METHODS, n=1))
        raise InputError(f"there is no method {name!r}.{close} Choose from {', '.join(METHODS)}, or name a .py file.")
    return METHODS[name]


def make_method(values: Mapping[str, Any]) -> Method:
    return validate(method_type(values.get("name")), values, "method.")


@cache
def _from_file(path: Path) -> type[Method]:
    module = import_file(path)
    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Method)]
    own = [one for one in classes if one.__module__ == module.__name__ and not inspect.isabstract(one)]
    if len(own) != 1:
        raise InputError(f"{path} defines {len(own)} subclasses of Method with `rewards`. Define exactly one.")
    # A parent's fixed name would refuse the file's.
    return type(own[0].__name__, (own[0],), {"__annotations__": {"name": str}, "__module__": module.__name__})
