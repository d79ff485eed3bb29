import base64
import dataclasses
import functools
import hashlib
import random
from collections import Counter

import pytest

import kgfast
from kgfast.prediction import evaluate
from kgfast.report import breakdown
from kgfast.train.task import find_best_epoch
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs
from support.pages import Page, get_text
from support.prediction import ECONOMY, generate_labelled_triples

ROWS = random.Random(0).sample(ECONOMY.train, 700)
TRAIN = ROWS[:600]
VALID = ROWS[600:]
UNKNOWN = "with an unknown name"


@functools.cache
def fit_small_model(model="dan", task="prediction", has_user_validation=False):
    valid = [*generate_labelled_triples(VALID)] if task == "classification" else VALID
    return kgfast.fit(TRAIN, model, task=task, valid=valid if has_user_validation else None, dim=8, epochs=1)


@pytest.fixture
def render_page(tmp_path):
    def render(model, *test, **options):
        model.report(tmp_path / "page.html", *test, overwrite=True, **options)
        return Page(tmp_path / "page.html")

    return render


def format_metrics(*metrics):
    return [f"{metric:.3f}" for metric in metrics]


def format_ranking_row(metrics):
    baselines = (baseline["mrr"] for baseline in metrics["baselines"].values())
    return [
        f"{metrics['queries']:,}",
        *format_metrics(metrics["mrr"], *baselines, metrics["hits@1"], metrics["hits@10"]),
    ]


def test_ranks_are_those_of_evaluate(render_page):
    model = fit_small_model().extend(ECONOMY.new_triples)
    test = [*VALID, *ECONOMY.test, (TRAIN[0][0], "no such", TRAIN[0][2])]
    page = render_page(model, test)
    result = model.evaluate(test)
    for name, metrics in {"kgfast": result, "One-hop rule": result["baselines"]["one_hop"]}.items():
        assert page.get_rows("baselines")[name][:4] == format_metrics(
            *map(metrics.get, ("mrr", "hits@1", "hits@3", "hits@10"))
        )
    assert [*page.get_rows("Seen").values()] == [
        format_ranking_row(result[group]) for group in ("seen", "unseen", "unseen_question", "unseen_answer")
    ]
    by_relation = page.get_rows("relation")
    assert by_relation.pop(UNKNOWN)[:2] == ["2", "0.000"]
    assert by_relation == {
        relation: format_ranking_row(model.evaluate([row for row in test if row[1] == relation]))
        for relation in model.relations
    }
    assert "validation metrics" not in page.text and f"misses: {result['unscored']} here" in page.text


def test_a_query_counts_at_the_degree_of_its_query_entity(render_page):
    degree = Counter(name for row in set(TRAIN) for name in row[::2])
    expected = Counter(degree[name].bit_length() for row in set(VALID) for name in row[::2])
    labels = [UNKNOWN, "1", *(f"{2**power}\N{EN DASH}{2 * 2**power - 1}" for power in range(1, 9))]
    counts = {label: int(cells[0]) for label, cells in render_page(fit_small_model(), VALID).get_rows("degree").items()}
    assert counts == {labels[bits]: count for bits, count in expected.items()}


def test_classification_metrics_are_those_of_evaluate(render_page):
    model = fit_small_model("mean", "classification").extend(ECONOMY.new_triples)
    test = [*generate_labelled_triples([*VALID, *ECONOMY.test])]
    page = render_page(model, test)
    founded = model.evaluate([row for row in test if row[1] == "founded"])
    for cells, metrics in (
        (page.get_rows("Seen")["Unseen"], model.evaluate(test)["unseen"]),
        (page.get_rows("relation")["founded"], founded),
    ):
        assert cells[:3] == [str(metrics["triples"]), *format_metrics(metrics["accuracy"], metrics["majority"])]


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ((), "valid_mrr"),
        (("dan", "prediction", True), "valid_mrr"),
        (("lan",), "valid_mrr"),
        (("mean", "classification", True), "valid_accuracy"),
    ],
)
def test_without_a_test_set_the_metric_is_that_of_the_best_epoch(render_page, tmp_path, options, key):
    fit_small_model(*options).save(tmp_path / "run")
    page = render_page(kgfast.load(tmp_path / "run"))
    assert page.get_rows("baselines")["kgfast"][:1] == format_metrics(
        find_best_epoch(fit_small_model(*options).history)[key]
    )
    assert page.get_rows("relation") and page.get_rows("degree")
    assert "used to select the epoch" in page.text and "kgfast extend" in page.text and "sample" not in page.text


@pytest.mark.parametrize("refresh", [False, True])
def test_validation_triples_do_not_leak_once_they_are_added(render_page, refresh):
    model = fit_small_model("dan", "prediction", True)
    known = [row for row in VALID if {*row[::2]} <= {*model.entities}]
    assert render_page(model.extend(known, refresh=refresh)).get_rows("relation") == render_page(model).get_rows(
        "relation"
    )
    assert "test triples, which inflates" in render_page(model.extend(known), known).text


def test_a_graph_too_small_to_validate_on_says_what_to_give(render_page):
    assert "holds no validation triples" in render_page(kgfast.fit(ECONOMY.train[:30], dim=4, epochs=1)).text


@pytest.mark.parametrize("options", [(), ("lan",)])
def test_a_costly_validation_set_is_sampled_deterministically(render_page, monkeypatch, options):
    monkeypatch.setattr(evaluate, "_REPORT_COST_BUDGET", 0)
    text = render_page(fit_small_model(*options)).text
    assert "random sample of the run's 29 " in text and "20 triples give 40 queries" in text
    assert text == render_page(fit_small_model(*options)).text


def test_each_stage_and_each_validation_metric_has_a_curve(render_page):
    records = [{"stage": 1, "valid_mrr": 0.9}, {"stage": 2, "masked_accuracy": 0.1}, {"stage": 3, "valid_mrr": 0.5}]
    history = [{"epoch": epoch, "loss": 1.0, "seconds": 1.0, **record} for epoch, record in enumerate(records, 1)]
    page = render_page(dataclasses.replace(fit_small_model(), history=history))
    assert [*page.count_curve_points()][2:4] == ["Stage 2: Loss", "Stage 2: Accuracy on masked training entities"]
    assert [*page.count_curve_points()][6:] == [
        "Observed frequency"
    ] and "Epoch 3 had the best validation score in the last stage" in page.text
    history = [{"epoch": epoch, "loss": 0.0, "seconds": 1.0} for epoch in range(1, 101)]
    history[0] |= {"valid_hits": 0.5, "valid_other": -3e7}
    page = render_page(dataclasses.replace(align_synthetic_graphs(), history=history))
    assert page.count_curve_points() == {"Loss": 100, "Hits@1 of held-out pairs": 1, "Validation other": 1}
    assert "Give held-out pairs" in page.text


@pytest.mark.parametrize("options", [{}, {"decoder": "nearest", "candidates": "unpaired"}])
def test_pairs_are_scored_as_by_evaluate(render_page, options):
    aligner = align_synthetic_graphs().extend([("new", *SYNTHETIC_GRAPH_PAIR.left[0][1:])])
    test = [*SYNTHETIC_GRAPH_PAIR.test, ("new", SYNTHETIC_GRAPH_PAIR.test[0][1]), ("nobody", "nothing")]
    page = render_page(aligner, test, **options)
    result = aligner.evaluate(test, **options)
    methods = page.get_rows("baselines")
    assert methods["kgfast"] == format_metrics(result["hits@1"], result["hits@10"], result["mrr"])
    assert float(methods["Random"][1]) == pytest.approx(10 / result["candidates"], abs=0.002)
    assert float(methods["Shared neighbours"][0]) > 0.3
    for group in ("seen", "unseen"):
        cells = page.get_rows("Seen")[group.title()]
        assert [cells[0], cells[-1]] == [str(result[group]["pairs"]), *format_metrics(result[group]["mrr"])]
    assert sum(int(cells[0]) for cells in page.get_rows("degree").values()) == len(test)
    linked = {name for row in SYNTHETIC_GRAPH_PAIR.left if row[1] == "relation_3" for name in row[::2]}
    assert int(page.get_rows("relation")["relation_3"][0]) == sum(left in linked for left, _ in test) + (
        SYNTHETIC_GRAPH_PAIR.left[0][1] == "relation_3"
    )


def test_names_are_escaped_and_the_page_is_self_contained(render_page):
    names = [
        "<script>alert(1)</script>",
        "\"a'  &amp;  {{ 7 * 7 }}",
        "a\u202eשם",
        "</bdi><img src=//x>",
        "<!--",
        "x" * 5000,
    ]
    renamed = dict(zip(fit_small_model().relations, names, strict=True))
    rows = [(head, renamed[relation], tail) for head, relation, tail in TRAIN]
    title = "</title><base href=x>\r"
    page = render_page(kgfast.fit(rows, "mean", dim=8, epochs=1), rows, title=title)
    assert set(page.get_rows("relation")) == set(names) and get_text(page.root.find(".//h1")) == title
    assert not {"script", "img", "base", "link", "a"} & {element.tag for element in page.root.iter()}
    assert not {"src", "href", "style"} & {key for element in page.root.iter() for key in element.attrib}
    digest = base64.b64encode(hashlib.sha256(page.root.find(".//style").text.encode()).digest()).decode()
    policy = page.root.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}';")


def test_many_relations_are_collapsed_and_the_rarest_share_a_row(render_page, monkeypatch):
    monkeypatch.setattr(breakdown, "_MAX_VISIBLE_RELATIONS", 2)
    monkeypatch.setattr(breakdown, "_MAX_RELATION_ROWS", 4)
    page = render_page(fit_small_model(), VALID)
    counts = {label: int(cells[0]) for label, cells in page.get_rows("relation").items()}
    assert [*counts][4:] == ["the 2 rarest together"] and sum(counts.values()) == 2 * len(set(VALID))
    assert "The other 4" in page.text
