"""Converts an aligner's evaluation results into the records of the report."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast.alignment.explanations import rank_by_shared_neighbors
from kgfast.alignment.graph_pair import GraphPair
from kgfast.data.edges import Adjacency
from kgfast.data.ranks import compute_rank_metrics
from kgfast.report import Breakdown, count_degrees

if TYPE_CHECKING:
    from kgfast.alignment.aligner import RankedPairs


def break_down_pairs(ranked: "RankedPairs", graphs: GraphPair, known_pairs: Tensor) -> Breakdown:
    """The items are the test pairs: first those that were ranked, and then those with an unknown name."""
    left_graph = graphs.left
    left_entities = ranked.test_pairs[:, 0]
    candidates = ranked.cosines.columns
    ranked_count = len(ranked.test_pairs)
    unknown_count = ranked.num_unscored
    baseline_ranks = rank_by_shared_neighbors(graphs, known_pairs, ranked.test_pairs, candidates)
    # In a random order, every rank is equally likely.
    random_metrics = compute_rank_metrics(torch.arange(1, len(candidates) + 1, dtype=torch.float64), 0)

    def compute_metrics(mask: Tensor) -> list[dict[str, Any]]:
        ranked_mask = mask[:ranked_count]
        miss_count = int(mask[ranked_count:].sum())
        ranked_fraction = 1 - miss_count / int(mask.sum())
        return [
            compute_rank_metrics(ranked.ranks[ranked_mask], miss_count),
            compute_rank_metrics(baseline_ranks[ranked_mask], miss_count),
            {name: value * ranked_fraction for name, value in random_metrics.items()},
        ]

    # A pair counts once towards each relation among its left entity's edges, in either direction.
    # The distinct (pair, relation) links are found as flat indices, `pair * relation_count + relation`.
    relation_count = len(left_graph.relations)
    edges = Adjacency(left_graph.triples, len(left_graph.entities), relation_count).get_incident_edges(left_entities)
    links = (edges.row * relation_count + edges.relation % relation_count).unique()
    # Each pair with an unknown name gets one link, to the relation -1.
    link_item = torch.cat([links // relation_count, ranked_count + torch.arange(unknown_count)])
    link_relation = pad(links % relation_count, (0, unknown_count), value=-1)

    is_seen = pad(ranked.is_seen, (0, unknown_count))
    return Breakdown(
        task="alignment",
        summary={
            "pairs": ranked_count + unknown_count,
            "candidates": len(candidates),
            "decoder": ranked.decoder,
            "unscored": unknown_count,
            "leaked_count": ranked.num_leaked,
        },
        compute_metrics=compute_metrics,
        group_masks={"seen": is_seen, "unseen": ~is_seen},
        degree=pad(count_degrees(left_graph, left_entities), (0, unknown_count), value=-1),
        link_item=link_item,
        link_relation=link_relation,
        relation_names=left_graph.relations.names,
    )
