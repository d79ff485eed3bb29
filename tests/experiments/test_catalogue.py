"""Validates the TOML files of the experiments, without training."""

from pathlib import Path

import pytest

from kgfast import InputError, experiments
from kgfast.experiments import Experiment, Study, load_catalogue, plots, read_catalogue_file

CATALOGUE_DIRECTORY = Path(experiments.__file__).parent
STUDIES = [entry for entry in load_catalogue().values() if isinstance(entry, Study)]


def test_every_documented_experiment_is_listed(command):
    expected = [f"{prefix}dbp15k-{pair}-en" for prefix in ("", "open-") for pair in ("zh", "ja", "fr")]
    expected += ["alignment", "ablation", "open-ablation", "widths", "open-alignment", "layers", "structure"]
    expected += ["fb15k-237", "wn18rr", "wn18", "fb15k", "open-fb15k-237"]
    expected += [f"wn11-{side}-{size}" for side in ("head", "tail", "both") for size in (1000, 3000, 5000)]
    expected += ["fb15k-ookb-head-10", "fb15k-ookb-tail-10", "wn11", "fb15k-ookb", "unseen-share", "dropout"]
    assert [line.split()[0] for line in command("reproduce").out.splitlines()] == expected


@pytest.mark.parametrize("study", STUDIES, ids=lambda study: study.name)
def test_a_study_names_an_existing_row_builder_plot_and_published_results(study):
    """A wrong name would otherwise raise only after hours of training."""
    assert study.rows in plots.ROW_BUILDERS
    assert study.plot in ("", *plots.PLOT_FUNCTIONS)
    assert len({repr(variant) for variant in study.variants.values()}) == len(study.variants)
    for experiment in study.experiments:
        for heading, variant in study.variants.items():
            if variant.published_as:
                assert variant.published_as in experiment.published
            elif study.published:
                assert heading in study.published[experiment.subset]


def test_every_experiment_of_a_table_has_published_results():
    table_experiments = [
        entry for entry in load_catalogue().values() if isinstance(entry, Experiment) and "table" in entry.description
    ]
    assert len(table_experiments) == 21
    assert all(experiment.published for experiment in table_experiments)


def test_quick_overrides_the_paper_recipe_but_not_the_default():
    experiment = load_catalogue()["wn18rr"]
    full = experiment.build_recipes("dan", quick=False)
    quick = experiment.build_recipes("dan", quick=True)
    assert (full["paper"].dim, quick["paper"].dim, quick["paper"].epochs) == (512, 64, 28)
    assert full["paper"].decoder == quick["paper"].decoder == "distmult"
    assert full["default"] == quick["default"]


@pytest.mark.parametrize(
    ("name", "original", "misspelt", "message"),
    [
        ("decentrl/table-3", "metrics", "metrcs", "metrcs"),
        ("decentrl/table-3", '"mrr"', '"mmr"', "mmr"),
        ("decentrl/table-3", "description", "descriptoin", "descriptoin"),
        ("decentrl/table-3", "paper_overrides", "papr_overrides", "papr"),
        ("decentrl/table-3", "negatives", "negativs", "no setting 'negativs'"),
        ("decentrl/table-3", "epochs", "epoks", "no setting 'epoks'"),
        ("decentrl/table-3", 'data = "WN18"', 'data = "WN81"', "WN81"),
        ("decentrl/table-3", "published.WN18", "published.WN81", "no experiment runs on WN81"),
        ("decentrl/table-3", ", 255]", "]", "one value for each of"),
        ("decentrl/table-5", "rows", "rws", "rws"),
        ("decentrl/table-5", ".variants", ".varients", "varients"),
        ("decentrl/table-5", "settings", "setings", "setings"),
        ("decentrl/table-5", "self_loops", "self_lops", "no setting 'self_lops'"),
        ("decentrl/table-5", "dbp15k-ja-en", "dbp15k-jp-en", "dbp15k-jp-en"),
        ("decentrl/table-7", 'distiller" = "', 'distiler" = "', "distiler"),
    ],
)
def test_a_misspelt_key_is_an_error_that_names_the_file(tmp_path, name, original, misspelt, message):
    text = (CATALOGUE_DIRECTORY / f"{name}.toml").read_text()
    path = tmp_path / "table.toml"
    path.write_text(text.replace(original, misspelt))
    with pytest.raises(InputError, match=f"table.toml: .*{message}"):
        read_catalogue_file(path, load_catalogue())
