"""Times PyTorch-BigGraph and PyKEEN to the validation MRR that kgfast reaches in one epoch, on 2 million triples.

It requires `pip install pykeen torchbiggraph "setuptools<80"`.

The graph is generated, and the width is 64. Each time includes reading the file of triples. kgfast's is a complete call
of `fit`, including its validation. The baselines' times exclude validation. A baseline stops after the epoch in which
it reaches kgfast's MRR, or exceeds four times kgfast's time.
"""

import argparse
import time
from contextlib import chdir, suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from common.baseline_training import ScoreFunction, StopTraining, compute_filtered_mrr
from common.datasets import read_graph
from common.measurement import time_call
from common.records import Record, record_measurement
from pykeen.models import ComplEx
from pykeen.training import SLCWATrainingLoop, TrainingCallback
from pykeen.triples import TriplesFactory
from torch import Tensor

import kgfast
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.prediction.query_scoring import DECODERS
from scale.power_law import generate_triples, write_triples

NUM_ENTITIES = 200_000
NUM_TRAIN_TRIPLES = 2_000_000
NUM_VALID_TRIPLES = 2000
DIM = 64
TIMEOUT_FACTOR = 4  # times kgfast's duration
MAX_EPOCHS = 1000
# The settings with the best validation MRR for their time, among four for PyTorch-BigGraph and three for PyKEEN.
BIGGRAPH_SETTINGS = {"loss_fn": "softmax", "lr": 0.1, "batch_size": 1000, "num_batch_negs": 100, "num_uniform_negs": 50}
PYKEEN_SETTINGS = {"batch_size": 16384, "negatives": 16, "learning_rate": 0.1}


class _TrainingMonitor:
    """Records a baseline's training time and validation MRR after each epoch. Its timer starts on construction."""

    def __init__(self, kgfast_metrics: Record) -> None:
        self._target_mrr = kgfast_metrics["valid_mrr"]
        self._kgfast_seconds = kgfast_metrics["seconds"]
        self._history: list[Record] = []
        self._start = time.perf_counter()

    def validate_epoch(self, compute_scores: ScoreFunction, entity_names: list[str], relation_names: list[str]) -> None:
        """Validates with the timer paused. An id that `compute_scores` takes is an index into the lists of names."""
        seconds = time.perf_counter() - self._start
        # One dictionary suffices, because no generated entity has the name of a relation.
        ids = {name: index for names in (entity_names, relation_names) for index, name in enumerate(names)}

        def read_id_triples(path: str) -> Tensor:
            return torch.tensor([ids[name] for name in Path(path).read_text().split()]).view(-1, 3)

        valid_triples = read_id_triples("valid.tsv")
        all_triples = torch.cat([read_id_triples("train.tsv"), valid_triples])
        known = Adjacency(all_triples, len(entity_names), len(relation_names))
        valid_mrr = compute_filtered_mrr(compute_scores, valid_triples, known)
        self._history.append({"seconds": seconds, "valid_mrr": valid_mrr})
        print(self._history[-1], flush=True)
        self._start = time.perf_counter() - seconds

    @property
    def has_reached_target(self) -> bool:
        return self._history[-1]["valid_mrr"] >= self._target_mrr

    @property
    def is_finished(self) -> bool:
        return self.has_reached_target or self._history[-1]["seconds"] > TIMEOUT_FACTOR * self._kgfast_seconds

    def summarize_training(self) -> Record:
        ratio = self._history[-1]["seconds"] / self._kgfast_seconds
        return {"reached": self.has_reached_target, "ratio": ratio, "epochs": self._history}


def _time_kgfast() -> Record:
    model, seconds = time_call(kgfast.fit, "train.tsv", "dan", valid="valid.tsv", dim=DIM, epochs=1)
    return {"seconds": seconds, "valid_mrr": model.evaluate("valid.tsv")["mrr"]}


def _write_biggraph_inputs(graph: KnowledgeGraph) -> None:
    """Writes `graph` in PyTorch-BigGraph's format. This replaces its own importer, which would take minutes."""
    import h5py

    Path("biggraph/edges").mkdir(parents=True)
    Path("biggraph/entity_count_all_0.txt").write_text(str(len(graph.entities)))
    Path("biggraph/dynamic_rel_count.txt").write_text(str(len(graph.relations)))
    with h5py.File("biggraph/edges/edges_0_0.h5", "w") as file:
        file.attrs["format_version"] = 1
        file["lhs"], file["rel"], file["rhs"] = graph.triples.T.contiguous().numpy()


def _load_biggraph_checkpoint(epoch: int) -> ScoreFunction:
    import h5py

    with h5py.File(f"biggraph/model/embeddings_all_0.v{epoch}.h5") as file:
        entities = torch.from_numpy(file["embeddings"][...])
    with h5py.File(f"biggraph/model/model.v{epoch}.h5") as file:
        # The left-hand operators answer tail queries, and the right-hand ones serve as the inverse relations.
        operators = [file[f"model/relations/0/operator/{side}"] for side in ("lhs", "rhs")]
        relation_blocks = [np.hstack([operator["real"], operator["imag"]]) for operator in operators]
    relations = torch.from_numpy(np.concatenate(relation_blocks))
    return lambda entity, relation: DECODERS["complex"](entities[entity], relations[relation]) @ entities.T


def _time_biggraph(kgfast_metrics: Record) -> Record:
    """Trains ComplEx, with one Hogwild worker per thread."""
    import h5py  # noqa: F401, so that the timer excludes this import
    from torchbiggraph.config import parse_config
    from torchbiggraph.train import train

    monitor = _TrainingMonitor(kgfast_metrics)
    config = BIGGRAPH_SETTINGS | {
        "entity_path": "biggraph",
        "edge_paths": ["biggraph/edges"],
        "checkpoint_path": "biggraph/model",
        "dimension": DIM,
        "workers": torch.get_num_threads(),
        "eval_fraction": 0.0,
        "entities": {"all": {"num_partitions": 1}},
        "dynamic_relations": True,
        "global_emb": False,
        "relations": [{"name": "all", "lhs": "all", "rhs": "all", "operator": "complex_diagonal"}],
        "comparator": "dot",
    }
    graph = read_graph("train.tsv")
    entity_names = graph.entities.names
    relation_names = graph.relations.names
    _write_biggraph_inputs(graph)
    for epoch in range(1, MAX_EPOCHS + 1):
        train(parse_config(config | {"num_epochs": epoch}))  # resumes from the previous epoch's checkpoint
        monitor.validate_epoch(_load_biggraph_checkpoint(epoch), entity_names, relation_names)
        if monitor.is_finished:
            break
    return {"version": version("torchbiggraph"), "settings": BIGGRAPH_SETTINGS, **monitor.summarize_training()}


def _time_pykeen(kgfast_metrics: Record) -> Record:
    """Trains ComplEx with sampled negatives, because scoring every candidate would take hours."""
    monitor = _TrainingMonitor(kgfast_metrics)
    factory = TriplesFactory.from_path("train.tsv")
    model = ComplEx(
        triples_factory=factory,
        embedding_dim=DIM // 2,  # complex numbers
        loss="crossentropy",
        regularizer=None,
        entity_initializer=lambda weight: 0.1 * torch.randn_like(weight),
    )
    entity_names = sorted(factory.entity_to_id, key=factory.entity_to_id.get)
    relation_names = sorted(factory.relation_to_id, key=factory.relation_to_id.get)

    def compute_scores(entity: Tensor, relation: Tensor) -> Tensor:
        entities = model.entity_representations[0]()
        relations = model.relation_representations[0]()
        # In ComplEx, the inverse of a relation is its conjugate.
        query = entities[entity] * torch.cat([relations, relations.conj()])[relation]
        return torch.view_as_real(query).flatten(1) @ torch.view_as_real(entities).flatten(1).T

    class ValidationCallback(TrainingCallback):
        def post_epoch(self, epoch: int, epoch_loss: float, **kwargs: Any) -> None:
            monitor.validate_epoch(compute_scores, entity_names, relation_names)
            if monitor.is_finished:
                raise StopTraining

    loop = SLCWATrainingLoop(
        model=model,
        triples_factory=factory,
        optimizer="adagrad",
        optimizer_kwargs={"lr": PYKEEN_SETTINGS["learning_rate"], "fused": True},
        negative_sampler_kwargs={"num_negs_per_pos": PYKEEN_SETTINGS["negatives"]},
        automatic_memory_optimization=False,
    )
    batch_size = PYKEEN_SETTINGS["batch_size"]
    with suppress(StopTraining):
        loop.train(factory, MAX_EPOCHS, batch_size, callbacks=ValidationCallback(), use_tqdm=False, pin_memory=False)
    return {"version": version("pykeen"), "settings": PYKEEN_SETTINGS, **monitor.summarize_training()}


def _write_splits() -> None:
    triples = generate_triples(NUM_ENTITIES, NUM_TRAIN_TRIPLES + NUM_VALID_TRIPLES)
    write_triples(Path("train.tsv"), triples[NUM_VALID_TRIPLES:])
    write_triples(Path("valid.tsv"), triples[:NUM_VALID_TRIPLES])


def compare_training_times() -> Record:
    with TemporaryDirectory() as work_directory, chdir(work_directory):
        _write_splits()
        kgfast_metrics = _time_kgfast()
        print(kgfast_metrics, flush=True)
        return {
            "kgfast": kgfast_metrics,
            "biggraph": _time_biggraph(kgfast_metrics),
            "pykeen": _time_pykeen(kgfast_metrics),
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This benchmark has no arguments."""


def run_benchmark(arguments: argparse.Namespace) -> None:
    record_measurement("scale", "baselines", compare_training_times)
