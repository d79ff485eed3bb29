"""Converts a predictor's evaluation results into the records of the report."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kgfast.data import KnowledgeGraph
from kgfast.prediction.classify import ClassifiedTriples
from kgfast.prediction.evaluate import RankedTriples, ValidationResult
from kgfast.report import Breakdown, ValidationSample, count_degrees


def break_down_triples(results: RankedTriples | ClassifiedTriples, graph: KnowledgeGraph) -> Breakdown:
    """Returns a breakdown whose items are the queries or the labelled triples, each under its own relation."""

    def compute_metrics(mask: Tensor) -> list[dict[str, Any]]:
        """Returns the metrics of the model, followed by those of each baseline."""
        metrics = results.compute_metrics(mask)
        if isinstance(results, RankedTriples):
            return [metrics, *metrics["baselines"].values()]
        return [metrics, {"accuracy": metrics["majority"]}]

    summary = results.summarize_metrics() | {"leaked_count": results.leaked_count}
    if isinstance(results, RankedTriples):
        degree = count_degrees(graph, results.test_edges[:, 0])
        # A query for a head has the inverse relation, whose id is the relation's plus the number of relations.
        query_relation = results.test_edges[:, 1]
        relation = (query_relation % len(graph.relations)).where(query_relation >= 0, -1)
    else:
        degree = count_degrees(graph, results.triples[:, ::2]).amin(1)
        relation = results.triples[:, 1]
        summary["true_count"] = int(results.true_labels.sum())
    return Breakdown(
        task="ranking" if isinstance(results, RankedTriples) else "classification",
        summary=summary,
        compute_metrics=compute_metrics,
        group_masks=results.group_masks,
        degree=degree,
        link_item=torch.arange(len(relation)),
        link_relation=relation,
        relation_names=graph.relations.names,
    )


def break_down_validation(validation: ValidationResult) -> Breakdown:
    """Like `break_down_triples`, and records how the validation triples were sampled."""
    sample = ValidationSample(validation.sampled_from, validation.were_in_graph)
    return replace(break_down_triples(validation.results, validation.graph), validation=sample)
