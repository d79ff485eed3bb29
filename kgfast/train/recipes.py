"""Recipes: immutable sets of model settings, which a TOML file and keyword arguments can override."""

import dataclasses
import os
import tomllib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from kgfast._checks import as_bool, as_choice, as_count, as_positive, as_rate, as_weight, check_argument
from kgfast.errors import InputError
from kgfast.io.rows import read_lines

# A graph that exceeds either limit is trained with mini-batches, unless the setting mini_batch is false.
MAX_FULL_BATCH_ENTITIES = 100_000
MAX_FULL_BATCH_TRIPLES = 1_000_000
_DEFAULT_NUM_MICRO_BATCHES = 2
# The command line passes these as None when their flags are absent, even to a model that has no such setting.
_COMMAND_LINE_SETTINGS = ("decoder", "bootstrap", "dim")


# The type of a setting is `Annotated[type, validator]`, where `validator(name, value)` returns the normalized value
# or raises `InputError`. Settings with other constraints use the two validator factories below.
Count = Annotated[int, as_count]
Positive = Annotated[float, as_positive]
Rate = Annotated[float, as_rate]
Weight = Annotated[float, as_weight]
Switch = Annotated[bool, as_bool]


def make_range_validator(minimum: int, maximum: int) -> Callable[[str, Any], int]:
    """Returns a validator that accepts the integers from `minimum` to `maximum`, inclusive."""
    return partial(as_count, minimum=minimum, maximum=maximum)


def make_choice_validator(*choices: str) -> Callable[[str, Any], str]:
    """Returns a validator that accepts the strings in `choices`."""
    return partial(as_choice, choices=choices)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of one model, validated on construction.

    A setting whose default is None is optional: unless it is set, the model chooses its value.
    """

    mini_batch: Switch | None = None
    parts: Annotated[int, make_range_validator(1, 4096)] | None = None  # the number of micro-batches in each step

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_optional = field.default is None
            if is_optional and value is None:
                continue
            # An optional setting has the type `Annotated[...] | None`.
            annotated_type = get_args(field.type)[0] if is_optional else field.type
            if get_origin(annotated_type) is not Annotated:
                raise TypeError(f"the type of the setting {field.name} must be Annotated[type, validator]")
            validator = get_args(annotated_type)[1]
            object.__setattr__(self, field.name, validator(field.name, value))

    def get_mini_batch_defaults(self, is_large: bool) -> dict[str, Any]:
        """Returns the settings whose defaults differ in mini-batch training.

        `is_large` is whether the graph exceeds the size limits for full-batch training.
        """
        return {}


RecipeT = TypeVar("RecipeT", bound=Recipe)


def _validate_overrides(recipe: Recipe, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the `settings` that are not None. Raises `InputError` for a name or value that `recipe` rejects."""
    valid_names = [field.name for field in dataclasses.fields(recipe)]
    overrides = {name: value for name, value in settings.items() if value is not None}
    for name, value in settings.items():
        is_absent_flag = value is None and name in _COMMAND_LINE_SETTINGS
        if name not in valid_names and not is_absent_flag:
            raise InputError(f"there is no setting {name!r}; the settings are {', '.join(valid_names)}")
    dataclasses.replace(recipe, **overrides)  # runs the validators
    return overrides


def resolve_overrides(
    recipes: Mapping[str, Recipe], name: str, config: str | os.PathLike[str] | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """Returns the validated overrides of `recipes[name]`. `settings` take precedence over the TOML file `config`."""
    check_argument("recipe", name, name in recipes, " or ".join(map(repr, recipes)))
    file_overrides = {}
    if config is not None:
        text = "".join(read_lines(Path(config)))
        try:
            file_overrides = _validate_overrides(recipes[name], tomllib.loads(text))
        except (tomllib.TOMLDecodeError, InputError) as error:
            raise InputError(f"{config}: {error}") from None
    configured_recipe = dataclasses.replace(recipes[name], **file_overrides)
    return file_overrides | _validate_overrides(configured_recipe, settings)


def resolve_recipe(
    recipes: Mapping[str, RecipeT], name: str, config: str | os.PathLike[str] | None, settings: dict[str, Any]
) -> RecipeT:
    """Returns `recipes[name]`, overridden by the TOML file `config` and then by `settings`."""
    overrides = resolve_overrides(recipes, name, config, settings)
    return dataclasses.replace(recipes[name], **overrides)


def resolve_batching(
    recipe: RecipeT, overrides: dict[str, Any], num_entities: int, num_triples: int, num_workers: int
) -> RecipeT:
    """Returns `recipe` with `overrides` applied and with `mini_batch` set to True or False.

    Mini-batches are the default for a large graph, and are required by several workers or by the setting `parts`.
    """
    is_large = num_entities > MAX_FULL_BATCH_ENTITIES or num_triples > MAX_FULL_BATCH_TRIPLES
    requires_mini_batch = num_workers > 1 or "parts" in overrides
    uses_mini_batch = overrides.get("mini_batch", is_large or requires_mini_batch)
    if not uses_mini_batch:
        if requires_mini_batch:
            cause = f"training with {num_workers} processes" if num_workers > 1 else f"parts={overrides['parts']}"
            raise InputError(f"{cause} requires mini-batches, so mini_batch cannot be false (--whole-graph)")
        return dataclasses.replace(recipe, **overrides | {"mini_batch": False})
    if overrides.get("parts", num_workers) < num_workers:
        raise InputError(f"parts must be at least the number of processes, {num_workers}, not {overrides['parts']}")
    defaults: dict[str, Any] = recipe.get_mini_batch_defaults(is_large) | {
        "mini_batch": True,
        "parts": max(_DEFAULT_NUM_MICRO_BATCHES, num_workers),
    }
    return dataclasses.replace(recipe, **defaults | overrides)
