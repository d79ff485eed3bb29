"""Requirements that apply to every registered model."""

import dataclasses
import gc
import random
import weakref

import pytest
import torch

import kgfast
from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.data.edges import Adjacency
from kgfast.experiments.datasets import PublicDataset, open_dataset_files
from kgfast.prediction.evaluate import RankingValidation
from kgfast.prediction.models import MODELS, build_recipes
from support.prediction import (
    ECONOMY,
    RECIPES,
    compute_margin_over_frequency,
    fit_economy,
    fit_with_full_epochs,
    get_briefly_trained_model,
    get_trained_dan,
    get_trained_model,
    is_same_model,
)

pytestmark = pytest.mark.usefixtures("few_steps")
for_each_model = pytest.mark.parametrize(
    ("model", "recipe"), [*((model, "default") for model in MODELS), ("dan", "paper")]
)
EMBEDDING_MODELS = [model for model in MODELS if model not in ("auto", "paths")]
EXPECTED_KERNELS = {
    "dan": {"attention_weights", "attention_score_grad", "info_nce_tile"},
    "lan": {"relation_grad", "segment_softmax"},
    "neighbor-t": {"relation_grad", "segment_softmax", "info_nce_tile"},
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_dan_beats_the_frequency_baseline_on_new_entities(recipe):
    assert compute_margin_over_frequency(get_trained_dan(recipe)) > 0.15


@pytest.mark.slow
@pytest.mark.parametrize("model", [model for model in MODELS if model != "dan"])
def test_other_models_beat_the_frequency_baseline(model):
    assert compute_margin_over_frequency(get_trained_model(model)) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"decoder": "transe", "epochs": 2},
        {"decoder": "distmult", "epochs": 2},
        {"recipe": "paper", "decoder": "transe", "epochs": 12, "learning_rate": 0.03, "batch_size": 512},
        {"recipe": "paper", "decoder": "distmult", "epochs": 30, "learning_rate": 0.03, "batch_size": 512},
        {"recipe": "paper", "model": "lan", "dim": 16, "epochs": 20, "learning_rate": 0.03, "batch_size": 256},
    ],
    ids=lambda options: " ".join(value for value in options.values() if isinstance(value, str)),
)
def test_other_decoders_and_recipes_beat_the_frequency_baseline(options):
    assert compute_margin_over_frequency(fit_with_full_epochs(**options)) > 0.15


def test_new_kinships_entities_are_predicted_from_their_neighbors(real_data):
    """The frequency baseline has an MRR of 0.1, as has a model that ignores the neighbours or gets the wrong ones."""
    with open_dataset_files(PublicDataset(("Kinships",), {"train": "train.txt"}, ""), real_data) as files:
        train, valid, new, test = kgfast.split(files["train"], unseen=0.2)
    model = fit_with_full_epochs(train, valid=valid, epochs=3)
    people = sorted({name for row in new for name in row[::2]} - set(model.entities))
    permutation = dict(zip(people, people[1:] + people[:1], strict=True))
    permuted = [(permutation.get(head, head), relation, permutation.get(tail, tail)) for head, relation, tail in new]
    metrics = model.extend(new).evaluate(test, candidates="trained")
    permuted_metrics = model.extend(permuted).evaluate(test, candidates="trained")
    assert metrics["mrr"] > max(0.48, metrics["baselines"]["one_hop"]["mrr"])
    assert permuted_metrics["mrr"] < 0.3


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", EMBEDDING_MODELS)
def test_fused_kernels_match_the_reference_in_training_and_inference(native, model, recipe, tmp_path):
    options = {"model": model, "recipe": recipe, "device": native.device, "epochs": 3 if model == "neighbor-t" else 2}

    def compute_outputs():
        extended = kgfast.load(tmp_path, device=native.device).extend(ECONOMY.new_triples, refresh=True)
        assert (extended.model, extended.recipe_name) == (model, recipe)
        predictions = extended.predict(head=ECONOMY.test[0][0], relation="based_in", top=3)
        weights = [row.weight for row in extended.explain(ECONOMY.test[0], top=3)]
        return [
            *(row.score for row in predictions),
            *weights,
            *extended.embed()[-1].tolist(),
            extended.evaluate(ECONOMY.test[:4])["mrr"],
        ]

    fused = fit_economy(**options, out=tmp_path)
    actual = compute_outputs()
    assert {"gather", *EXPECTED_KERNELS.get(model, {"relation_grad"})} <= set(native.launched_kernels)
    with kgfast.use_backend("reference"):
        reference = fit_economy(**options)
        expected = compute_outputs()
    fused_losses = [epoch["loss"] for epoch in fused.history]
    reference_losses = [epoch["loss"] for epoch in reference.history]
    assert fused_losses == pytest.approx(reference_losses, rel=0.01 if model == "dan" else 0.02)
    assert actual == pytest.approx(expected, abs=1e-3)


@for_each_model
def test_saved_model_round_trips_and_extends_identically_in_any_order(model, recipe, tmp_path):
    trained = get_trained_dan(recipe) if model == "dan" else get_briefly_trained_model(model)
    trained.save(tmp_path / "a")
    loaded = kgfast.load(tmp_path / "a")
    extended = trained.extend(ECONOMY.new_triples)
    assert (loaded.recipe, loaded.seed, loaded.history) == (trained.recipe, 0, trained.history)
    assert is_same_model(loaded, trained)
    assert model == "paths" or torch.equal(extended.embed(trained.entities), trained.embed())
    loaded.extend(random.Random(0).sample(ECONOMY.new_triples * 2, 2 * len(ECONOMY.new_triples))).save(tmp_path / "b")
    reloaded = kgfast.load(tmp_path / "b")
    assert is_same_model(reloaded, extended) and reloaded.explain(ECONOMY.test[0]) == extended.explain(ECONOMY.test[0])


@for_each_model
@pytest.mark.parametrize("triples", [[("a", "r", "b")], [("a", "r", "a")], [("a", "r", "b"), ("b", "r", "a")]])
def test_smallest_graphs_train_and_predict(model, recipe, triples):
    trained = kgfast.fit(triples, model, recipe=recipe, dim=None if model == "paths" else 4, epochs=3)
    extended = trained.extend([("new", "r", "a")])
    assert model == "paths" or extended.embed().isfinite().all()
    assert len(extended.predict(head="new", relation="r", keep_known=True, explain=True)) == len(extended.entities)


@pytest.mark.parametrize(
    ("previous_model", "model", "is_kept"),
    [
        ("dan", "auto", True),
        ("auto", "dan", True),
        ("lan", "neighbor-t", True),
        ("neighbor-t", "lan", True),
        ("lan", "mean", False),
    ],
)
def test_warm_start_keeps_the_settings_of_a_related_model(previous_model, model, is_kept):
    previous = kgfast.fit([("a", "r", "b"), ("b", "r", "c")], previous_model, dim=4, neighbors=7, epochs=1)
    recipe = kgfast.fit(model=model, start=previous, dim=4, epochs=1).recipe
    assert (recipe.neighbors == 7) == is_kept


@pytest.mark.parametrize(
    ("model", "recipe_name"), [("auto", "default"), ("dan", "default"), ("dan", "paper"), ("neighbor-t", "default")]
)
def test_task_holds_no_training_state_once_it_has_built_the_model(model, recipe_name):
    graph = KnowledgeGraph(Vocabulary("abc"), Vocabulary("r"), torch.tensor([[0, 0, 1], [1, 0, 2]]))
    recipe = dataclasses.replace(build_recipes(model, "prediction")[recipe_name], dim=4, mini_batch=True)
    adjacency = Adjacency(graph.triples, 3, 1)
    task = recipe.build_task(adjacency, RankingValidation(graph.triples, graph.triples[:0], 3, 1, 0))
    references = [weakref.ref(value) for value in (adjacency, task.module, task.optimizer, task.sparse_tables)]
    del adjacency
    task.finish_training(1, False)
    task.build_model(graph)
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
