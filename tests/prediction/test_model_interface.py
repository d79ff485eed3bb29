"""A model without embeddings supports every job, given only its own classes and an entry in `MODELS`."""

import dataclasses

import pytest
import torch

import kgfast
from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.prediction.evaluate import Baselines
from kgfast.prediction.model import Model, PredictionRecipe, PredictionTask
from kgfast.prediction.models import MODELS
from kgfast.train.recipes import Positive
from support.prediction import ECONOMY


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RuleModel(Model):
    """The one-hop rule baseline, times one trained weight."""

    scale: torch.Tensor

    def compute_scores(self, entity, relation):
        return self.scale * Baselines(self.adjacency).score_by_one_hop_rules(entity, relation).float().log1p()

    def add_triples(self, graph, refresh):
        return dataclasses.replace(self, graph=graph)

    def mask_triples(self, is_hidden):
        return dataclasses.replace(self, graph=dataclasses.replace(self.graph, triples=self.graph.triples[~is_hidden]))

    def explain_edges(self, entity, relation, targets):
        entity_edges = self.adjacency.get_incident_edges(torch.tensor([entity]))
        edges_by_target = [entity_edges.select_edges(entity_edges.neighbor == target) for target in targets]
        return [(edges, torch.ones(len(edges.row))) for edges in edges_by_target]

    def export_tensors(self):
        return {"scale": self.scale, "trained": torch.tensor(self.num_trained_entities)}


class RuleTask(PredictionTask):
    epochs = 1
    steps_per_epoch = 1

    def __init__(self, adjacency, recipe):
        self.adjacency = adjacency
        self.module = torch.nn.ParameterList([torch.ones(1)])
        self.optimizer = torch.optim.SGD(self.module.parameters(), recipe.learning_rate)

    def sample_batches(self):
        return [self.adjacency.triples]

    def loss(self, batch):
        return (self.module[0] - 2).square().sum()

    def build_best_scorer(self):
        entities = Vocabulary(map(str, range(self.adjacency.num_entities)))
        relations = Vocabulary(map(str, range(self.adjacency.num_relations)))
        return self.build_model(KnowledgeGraph(entities, relations, self.adjacency.triples))

    def build_model(self, graph):
        return RuleModel(
            graph=graph, num_trained_entities=len(graph.entities), device="cpu", scale=self.module[0].detach()
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleRecipe(PredictionRecipe):
    learning_rate: Positive = 0.5

    def estimate_training_bytes(self, num_entities, num_relations, num_triples, memory_fraction):
        return num_triples

    def build_task(self, adjacency, validation, workers):
        return RuleTask(adjacency, self)

    def restore_model(self, graph, run, device):
        return RuleModel(
            graph=graph, num_trained_entities=int(run.tensors["trained"]), device=device, scale=run.tensors["scale"]
        )


def test_registered_model_supports_every_job(monkeypatch, tmp_path):
    monkeypatch.setitem(MODELS, "rules", lambda task: {"default": RuleRecipe()})
    kgfast.fit(ECONOMY.train, "rules", out=tmp_path)
    firm, _, city = ECONOMY.train[0]
    office = ("new", "has_office_in", city)
    model = kgfast.load(tmp_path).extend([office, *ECONOMY.new_triples])

    (best,) = model.predict(head="new", relation="based_in", top=1, explain=True)
    assert best.tail == city and best.because.startswith(" ".join(office))
    result = model.evaluate(ECONOMY.test)
    assert result["mrr"] == pytest.approx(result["baselines"]["one_hop"]["mrr"]) and result["seen"] is None
    true_triple = ("new", "based_in", city)
    false_triple = ("new", "based_in", firm)
    calibrated = model.calibrate([(*true_triple, "1"), (*false_triple, "0")])
    assert [row.label for row in calibrated.classify([true_triple, false_triple])] == [1, 0]
    assert all(map(len, (model.suggest(explain=True), model.audit(), model.similar(firm))))
    assert "new" not in model.extend(remove=[office]).entities
    model.report(tmp_path / "page.html")
    assert "validation" in (tmp_path / "page.html").read_text()
    with pytest.raises(kgfast.InputError, match="a 'rules' model has no vectors"):
        model.embed()
    with pytest.raises(kgfast.InputError, match="learning_rate must be"):
        kgfast.fit(ECONOMY.train, "rules", learning_rate=0)
