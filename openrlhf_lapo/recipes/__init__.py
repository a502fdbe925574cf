"""Recipes: YAML files of settings, with the command line's `--key value` pairs on top."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from openrlhf_lapo.errors import InputError
from openrlhf_lapo.files import open_text
from openrlhf_lapo.methods import method_type
from openrlhf_lapo.schema import flatten, nest, validate
from openrlhf_lapo.settings import Settings

SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def load_settings(recipe: str, overrides: Mapping[str, Any] | None = None) -> Settings:
    """`recipe` is a shipped name or a file; `overrides` has dotted keys."""
    values = {"run_dir": f"runs/{Path(recipe).stem}"} | _overlay(recipe_values(recipe), overrides or {})
    if "method.name" not in values:
        raise InputError(f"{recipe} names no method. Set method.name, or add `extends: lapo_stage1`.")
    return validate(Settings, nest(values))


def recipe_values(recipe: str) -> dict[str, Any]:
    """What a recipe and those that it extends set, by dotted key."""
    return _read(_find(recipe, Path()), ())


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """`--key value`, `--key=value`, `--key a b` for a pair, and a bare `--key` for true. `null` clears a setting."""
    given: dict[str, list[str]] = {}
    values = None
    for word in words:
        if option := re.fullmatch(r"--([\w.-]+)(?:=(.*))?", word, re.DOTALL):
            values = given[option[1].replace("-", "_")] = [] if option[2] is None else [option[2]]
        elif values is None:
            raise InputError(f"{word!r} follows no setting. Write settings as --key value, after the other arguments.")
        else:
            values.append(word)
    return {key: _value(values) for key, values in given.items()}


def _value(words: list[str]) -> Any:
    if len(words) == 1:
        return None if words[0] == "null" else words[0]
    # As text, a forgotten number is an error; True would pass for 1.
    return words or "true"


def _find(recipe: str, folder: Path) -> Path:
    path = SHIPPED.get(recipe, folder / recipe)
    if not path.is_file():
        raise InputError(f"there is no recipe {recipe!r}. Give a YAML file, or one of {', '.join(SHIPPED)}.")
    return path.resolve()


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    if path in extended_by:
        raise InputError(f"{path} extends itself. Remove one `extends`.")
    with open_text(path) as file:
        try:
            content = yaml.safe_load(file)
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings. Write them as `key: value` lines.")
    values = flatten(content)
    if parent := values.pop("extends", None):
        inherited = _read(_find(str(parent), path.parent), (*extended_by, path))
        inherited.pop("run_dir", None)
        return _overlay(inherited, values)
    return values


def _overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change of method drops the old method's constants that the new one lacks."""
    if "method.name" in changes:
        kept = _shared_constants(base.get("method.name"), changes["method.name"])
        base = {key: value for key, value in base.items() if not key.startswith("method.") or key.split(".")[1] in kept}
    return {**base, **changes}


def _shared_constants(old: Any, new: Any) -> set[str]:
    """Those that mean the same in both methods. LAPO's `alpha` is not GR3's."""
    if old is None:
        return set(method_type(new).model_fields)
    before, after = method_type(old).model_fields, method_type(new).model_fields
    return {name for name in after if name in before and before[name].description == after[name].description}
