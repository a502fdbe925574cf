"""Rewards from a user's function or server, called as OpenRLHF calls them: with one response at a time."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from openrlhf_lapo.errors import InputError, RewardError
from openrlhf_lapo.grading.sources import Source, without_secrets
from openrlhf_lapo.user_code import describe, import_file

_TRIES = 5

RewardFunction = Callable[[list[str], list[str], list[Any]], Any]
"""Takes queries (prompt and response, with special tokens), prompts and labels."""


class Score(NamedTuple):
    value: float
    extras: dict[str, float]
    """Further figures, whose means are logged."""


class FunctionReward:
    def load(self, source: Source, timeout_s: float) -> None:
        self._function = _remote(source.target, timeout_s) if source.kind == "remote" else local_function(source)

    def score(self, query: str, prompt: str, label: Any) -> Score:
        try:
            result = self._function([query], [prompt], [label])
        except RewardError:
            raise
        except (Exception, SystemExit) as error:
            raise RewardError(f"it raised {describe(error)}") from None
        fields = result if isinstance(result, Mapping) else {"rewards": result}
        if (value := _number(fields.get("rewards"))) is None:
            raise RewardError(f"it returned {result!r:.200}, not one finite number, alone or under the key 'rewards'")
        extras = {str(name): _number(extra) for name, extra in (fields.get("extra_logs") or {}).items()}
        return Score(value, {name: extra for name, extra in extras.items() if extra is not None})


def _number(value: Any) -> float | None:
    """The one finite number in a tensor, an array, a list or a scalar."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) == 1:
        return _number(value[0])
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def local_function(source: Source) -> RewardFunction:
    function = getattr(import_file(Path(source.target).expanduser()), source.function, None)
    if not callable(function):
        raise InputError(f"{source.target} does not define {source.function}(queries, prompts, labels). Add it.")
    return function


def _remote(addresses: str, timeout_s: float) -> RewardFunction:
    """OpenRLHF's protocol. Several servers take turns, so one that is down only costs a retry."""
    import httpx

    # Like OpenRLHF's client, it ignores proxy variables, which on clusters are meant for the internet.
    client, servers = httpx.Client(timeout=timeout_s, trust_env=False), [url.strip() for url in addresses.split(",")]
    calls = itertools.count()

    def post(queries: list[str], prompts: list[str], labels: list[Any]) -> Any:
        first = next(calls)
        for attempt in range(_TRIES):
            time.sleep(attempt // len(servers))
            server = servers[(first + attempt) % len(servers)]
            try:
                reply = client.post(server, json={"query": queries, "prompts": prompts, "labels": labels})
                if reply.is_success:
                    return reply.json()
                cause = f"status {reply.status_code}"
            # Their own messages can quote the address, and with it a key.
            except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
                cause = type(error).__name__
        raise RewardError(f"{_TRIES} requests in a row failed, the last to {without_secrets(server)} with {cause}")

    return post
