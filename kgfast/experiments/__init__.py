"""The catalogue of experiments from the papers.

Each published table or figure is a TOML file, in a directory named after its paper. A file has these keys:

[experiments.NAME]  an `Experiment`: one training run and its evaluation
[every_experiment]  default values for all experiments in the file
[studies.NAME]      a `Study`: several runs that together reproduce the table or figure
metrics             the names of the published metrics
[published.COLUMN]  the published results on one data set or subset: for each system, a list in the order of `metrics`
"""

import dataclasses
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from kgfast._checks import as_choice, check_argument
from kgfast.alignment.models import ALIGNMENT_RECIPES
from kgfast.errors import InputError
from kgfast.experiments.datasets import DATASETS
from kgfast.prediction.models import build_recipes
from kgfast.prediction.models.decentrl import DecentRLRecipe
from kgfast.train.recipes import Recipe, resolve_recipe

PublishedResults = dict[str, dict[str, float]]  # by system name, then by metric name
Record = dict[str, Any]  # the settings and results of an experiment or a study, as saved in JSON
_METRIC_NAMES = ("hits@1", "hits@3", "hits@10", "mrr", "mr", "accuracy")


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One training run on one data set, and the published results to compare it with."""

    name: str
    description: str
    task: str = "prediction"  # or "classification" or "alignment"
    data: str  # a key of `DATASETS`
    subset: str = ""
    is_open: bool = False  # open-world protocol: some entities are held out, and added only after training
    models: list[str] = field(default_factory=list)  # the paper's own model, followed by its baselines
    paper_overrides: dict[str, Any] = field(default_factory=dict)  # the paper's settings specific to this data set
    quick_overrides: dict[str, Any]  # the settings that --quick changes
    published: PublishedResults
    # The published systems to show, and their display names. Default: all, under their own names.
    published_names: dict[str, str] = field(default_factory=dict)
    caveat: str = ""  # printed after the results

    def get_base_recipes(self, model: str | None) -> Mapping[str, Any]:
        """Returns the library's recipes for `model`, by name. None means the paper's own model."""
        return ALIGNMENT_RECIPES if self.task == "alignment" else build_recipes(model or self.models[0], self.task)

    def build_recipes(self, model: str | None, quick: bool) -> dict[str, Any]:
        """Returns the recipes for `model` by name, with `paper_overrides` applied, and `quick_overrides` if `quick`.

        The recipe "default" is not from the paper, so it is never overridden. It is the only recipe for a model
        that the paper did not evaluate.
        """
        base_recipes = self.get_base_recipes(model)
        recipes = {"default": base_recipes["default"]}
        if model is not None and model not in self.models:
            return recipes
        for name in base_recipes:
            if name == "default":
                continue
            recipe = resolve_recipe(base_recipes, name, None, self.paper_overrides)
            recipes[name] = self._apply_quick_overrides(recipe, model) if quick else recipe
        return recipes

    def _apply_quick_overrides(self, recipe: Recipe, model: str | None) -> Recipe:
        overrides = self.quick_overrides
        if "dim" in overrides and isinstance(recipe, DecentRLRecipe):
            recipe = recipe.scale_width(overrides["dim"])
        if model is not None:
            # The paper's own model has all these settings, but a baseline may have only some.
            overrides = {name: value for name, value in overrides.items() if hasattr(recipe, name)}
        return resolve_recipe({"quick": recipe}, "quick", None, overrides)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A configuration that a study runs on each of its experiments."""

    model: str | None = None
    recipe: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    is_open: bool = False  # run the experiment open-NAME instead of the experiment NAME
    published_as: str = ""  # its system name in the experiment's published results


@dataclass(frozen=True, kw_only=True)
class Study:
    """Runs of every variant on every experiment, summarized as a table and optionally a plot."""

    name: str
    description: str
    experiments: list[Experiment]
    variants: dict[str, Variant]  # by row heading
    rows: str  # a key of `plots.ROW_BUILDERS`
    columns: list[str] = field(default_factory=list)  # default: the alignment metrics for which some row has a value
    plot: str = ""  # a key of `plots.PLOT_FUNCTIONS`
    published: dict[str, PublishedResults]  # by subset

    @property
    def task(self) -> str:
        return self.experiments[0].task


@cache
def load_catalogue() -> dict[str, Experiment | Study]:
    """Returns all experiments and studies by name.

    They are sorted with alignment first, then experiments before studies, then by paper, then tables before figures.
    """
    paths = Path(__file__).parent.glob("*/*.toml")
    entries: dict[str, Experiment | Study] = {}
    for path in sorted(paths, key=lambda path: (path.parent, not path.name.startswith("table"), path.name)):
        entries |= read_catalogue_file(path, entries)
    sorted_entries = sorted(entries.values(), key=lambda entry: (entry.task != "alignment", isinstance(entry, Study)))
    return {entry.name: entry for entry in sorted_entries}


def read_catalogue_file(path: Path, earlier_entries: Mapping[str, Any]) -> dict[str, Experiment | Study]:
    """Returns the experiments and studies in a TOML file. A study may also name experiments in `earlier_entries`."""
    try:
        contents = tomllib.loads(path.read_text(encoding="utf-8"))
        return _CatalogueFile(**contents).build_entries(earlier_entries)
    except (TypeError, ValueError) as error:  # a misspelt key raises TypeError, as an unexpected keyword argument
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path}: {error} is not defined") from None


@dataclass(frozen=True)
class _CatalogueFile:
    """The top-level keys of a TOML file."""

    experiments: dict[str, Any] = field(default_factory=dict)
    every_experiment: dict[str, Any] = field(default_factory=dict)
    studies: dict[str, Any] = field(default_factory=dict)
    metrics: list[str] = field(default_factory=list)
    published: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def build_entries(self, earlier_entries: Mapping[str, Any]) -> dict[str, Experiment | Study]:
        experiments = {
            name: self._build_experiment(name, self.every_experiment | fields)
            for name, fields in self.experiments.items()
        }
        available_experiments = {**earlier_entries, **experiments}
        studies = {
            name: self._build_study(name, fields, available_experiments) for name, fields in self.studies.items()
        }

        # Reject published results that no experiment would show, such as those under a misspelt data set name.
        used_experiments = list(experiments.values())
        for study in studies.values():
            used_experiments += study.experiments
        used_columns = {experiment.subset or experiment.data for experiment in used_experiments}
        unused_columns = self.published.keys() - used_columns
        if unused_columns:
            raise ValueError(f"no experiment runs on {', '.join(sorted(unused_columns))}")
        return {**experiments, **studies}

    def _build_experiment(self, name: str, fields: dict[str, Any]) -> Experiment:
        experiment = Experiment(name=name, published={}, **fields)
        check_argument("data", experiment.data, experiment.data in DATASETS, f"one of {', '.join(DATASETS)}")
        experiment.build_recipes(None, quick=True)  # validates the overrides
        published = self._parse_published_column(experiment.subset or experiment.data)
        if experiment.published_names:
            published = {display_name: published[system] for system, display_name in experiment.published_names.items()}
        return dataclasses.replace(experiment, published=published)

    def _build_study(self, name: str, fields: dict[str, Any], available_experiments: Mapping[str, Experiment]) -> Study:
        published = {column: self._parse_published_column(column) for column in self.published}
        study = Study(name=name, published=published, **fields)
        experiments = [available_experiments[experiment_name] for experiment_name in fields["experiments"]]
        variants = {heading: Variant(**variant_fields) for heading, variant_fields in fields["variants"].items()}
        for variant in variants.values():
            base_recipes = experiments[0].get_base_recipes(variant.model)
            resolve_recipe(base_recipes, variant.recipe or "paper", None, variant.settings)  # validates the settings
        return dataclasses.replace(study, experiments=experiments, variants=variants)

    def _parse_published_column(self, column: str) -> PublishedResults:
        """Returns the published results on the data set or subset `column`, which are empty if the file has none."""
        metric_names = [as_choice("a metric", name, _METRIC_NAMES) for name in self.metrics]
        results = {}
        for system, values in self.published.get(column, {}).items():
            check_argument(system, values, len(values) == len(metric_names), f"one value for each of {metric_names}")
            results[system] = dict(zip(metric_names, values, strict=True))
        return results
