import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kgfast
from kgfast import InputError
from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.models import ALIGNMENT_RECIPES
from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.data.edges import Adjacency
from kgfast.prediction.evaluate import RankingValidation
from kgfast.prediction.models import MODELS, build_recipes
from kgfast.prediction.models.dan import DANRecipe
from kgfast.train import recipes
from kgfast.train.loop import accumulate_gradients
from kgfast.train.recipes import resolve_batching
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs
from support.prediction import ECONOMY, fit_economy, fit_with_full_epochs, is_same_model

pytestmark = pytest.mark.usefixtures("few_steps")
NUM_ENTITIES = 20_000
NUM_RELATIONS = 3
SMALL_BATCH_SETTINGS = {"dim": 4, "batch_size": 16, "negatives": 4, "neighbors": 2, "mini_batch": True}


class AllocationTracker(TorchDispatchMode):
    """Records the size of the largest tensor that an op allocates. Views and in-place ops allocate none."""

    max_elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.max_elements = max(self.max_elements, result.numel())
        return result


def generate_hub_graph():
    """Returns triples that link each entity to its predecessor and to entity 0, with random relations."""
    entity_ids = torch.arange(NUM_ENTITIES)
    heads = entity_ids.repeat(2)
    tails = torch.cat([entity_ids.roll(1), torch.zeros_like(entity_ids)])
    return torch.stack([heads, torch.randint(NUM_RELATIONS, tails.shape), tails], 1)


def build_prediction_task(model_name, recipe_name):
    triples = generate_hub_graph()
    recipe = build_recipes(model_name, "prediction")[recipe_name]
    model_settings = {"smoothing": 0, "masked_negatives": 8, "feedforward_dim": 4, "epochs": 3}
    overrides = SMALL_BATCH_SETTINGS | {name: value for name, value in model_settings.items() if hasattr(recipe, name)}
    empty_validation = RankingValidation(triples, triples[:0], NUM_ENTITIES, NUM_RELATIONS, 0)
    return resolve_batching(recipe, overrides, 0, 0, 1).build_task(
        Adjacency(triples, NUM_ENTITIES, NUM_RELATIONS), empty_validation
    )


def build_alignment_task(recipe_name):
    graph = KnowledgeGraph(Vocabulary(map(str, range(NUM_ENTITIES))), Vocabulary("abc"), generate_hub_graph())
    recipe = resolve_batching(
        ALIGNMENT_RECIPES[recipe_name], SMALL_BATCH_SETTINGS | {"held_out": 0.0, "layers": 2}, 0, 0, 1
    )
    if recipe_name == "default":
        recipe = dataclasses.replace(recipe, label_rounds=0)
    known_pairs = torch.arange(64)[:, None].repeat(1, 2)
    return recipe.build_task(GraphPair(graph, graph), known_pairs, torch.device("cpu"))


def run_step(task, batch):
    accumulate_gradients(task, task.sparse_tables, batch)
    task.update_weights(0)
    task.optimizer.zero_grad()


@pytest.mark.parametrize(
    ("model_name", "recipe_name"),
    [
        *((name, "default") for name in MODELS if name != "paths"),
        ("dan", "paper"),
        *(("aligner", name) for name in ALIGNMENT_RECIPES),
    ],
)
def test_a_step_allocates_no_graph_sized_tensor_and_updates_few_rows(model_name, recipe_name):
    if model_name == "aligner":
        task = build_alignment_task(recipe_name)
    else:
        task = build_prediction_task(model_name, recipe_name)
    table = next(iter(task.sparse_tables.tables.values()))
    initial_table = table.clone()

    # Each of Neighbor-T's three epochs is a different stage.
    epochs = (1, 2, 3) if task.stage is None and model_name == "neighbor-t" else (1,)
    for epoch in epochs:
        task.begin_epoch(epoch)
        batch = next(iter(task.sample_batches()))
        run_step(task, batch)  # the first step may build an index
        with AllocationTracker() as tracker:
            run_step(task, batch)
        assert 0 < tracker.max_elements < NUM_ENTITIES // 2
    assert 0 < (table != initial_table).any(1).sum() < NUM_ENTITIES // 10


@pytest.mark.slow
def test_the_default_predictor_learns():
    metrics = fit_with_full_epochs(epochs=4, parts=1).extend(ECONOMY.new_triples).evaluate(ECONOMY.test)
    assert metrics["mrr"] > metrics["baselines"]["frequency"]["mrr"] + 0.2


@pytest.mark.slow
def test_the_default_aligner_learns():
    assert (
        align_synthetic_graphs(dim=32, epochs=25, mini_batch=True).evaluate(SYNTHETIC_GRAPH_PAIR.test)["hits@1"] > 0.8
    )


def test_graph_size_selects_mini_batches_and_the_setting_is_saved(monkeypatch, tmp_path):
    assert align_synthetic_graphs().recipe.mini_batch is False
    monkeypatch.setattr(recipes, "MAX_FULL_BATCH_TRIPLES", 100)
    model = fit_economy(epochs=1, out=tmp_path)
    assert model.recipe.mini_batch
    assert kgfast.load(tmp_path).recipe == model.recipe
    assert is_same_model(model, kgfast.load(tmp_path))
    assert align_synthetic_graphs().recipe.mini_batch
    assert not align_synthetic_graphs(mini_batch=False).recipe.mini_batch


def test_user_settings_override_the_mini_batch_defaults():
    recipe = resolve_batching(DANRecipe(), {"negatives": 4096}, 10**6, 10**7, 3)
    assert (recipe.negatives, recipe.parts) == (4096, 3)
    assert recipe.neighbors < DANRecipe().neighbors


@pytest.mark.parametrize(
    ("overrides", "num_workers", "message"),
    [
        ({"mini_batch": False}, 2, "training with 2 processes requires mini-batches"),
        ({"mini_batch": False, "parts": 2}, 1, "parts=2 requires mini-batches"),
        ({"parts": 2}, 3, "parts must be at least the number of processes, 3, not 2"),
    ],
)
def test_conflicting_settings_are_rejected(overrides, num_workers, message):
    with pytest.raises(InputError, match=message):
        resolve_batching(DANRecipe(), overrides, 10, 10, num_workers)


def test_lan_on_a_large_graph_samples_rule_counts_and_validation_candidates_and_caches_no_embeddings(monkeypatch):
    monkeypatch.setattr("kgfast.prediction.models.lan._MAX_COUNTED_EDGES", 1000)
    monkeypatch.setattr("kgfast.prediction.evaluate._MAX_ENCODED_ENTITIES", 10)
    monkeypatch.setattr("kgfast.prediction.evaluate._NUM_SAMPLED_CANDIDATES", 10)
    monkeypatch.setattr("kgfast.prediction.inductive_embeddings._MAX_FITTED_ENTITIES", 200)
    model = fit_with_full_epochs(model="lan", dim=16, epochs=2, parts=1)
    metrics_with_cache = model.extend(ECONOMY.new_triples).evaluate(ECONOMY.test)
    monkeypatch.setattr("kgfast.prediction.models.translation_network._MAX_CACHED_ELEMENTS", 0)
    uncached_model = model.extend(ECONOMY.new_triples)
    assert uncached_model.evaluate(ECONOMY.test) == metrics_with_cache
    assert not uncached_model._model._scorer._encoders
    assert model.history[-1]["valid_mrr"] > 0.1
