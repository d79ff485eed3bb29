"""decentRL's alignment model, as its authors' code implements it, and the paper's GAT baseline.

The layers `g[0]` to `g[K]` are those of `kgfast.DAN(variant="alignment")`. With input embedding `e`, an entity's
output is

    z = unit([unit(g[0]), ..., unit(g[K]), unit(e)])

The loss is the paper's equation 9 on squared distances, plus `kgfast.AutoDistiller`'s loss `D` for both entities of
each known pair:

    sum_known (|z_i - z_j|^2 + D(i) + D(j)) + 0.1 sum_random max(1.5 - |z_i - z_j|^2, 0)

The authors' code builds graphs that the paper does not mention: triples between paired entities are mirrored into the
other graph, every second layer aggregates over two-hop paths, and every entity has a self-loop.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from kgfast import _native
from kgfast._index_ops import join_sorted_keys, take_first_rows
from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.models.base import AlignmentRecipe, AlignmentTask, CslsNeighborCount, LayerCount
from kgfast.alignment.models.encoder import OutputGetter, PairEncoder
from kgfast.alignment.models.sampling import sample_block_edges, sample_incoming_edges
from kgfast.alignment.pair_keys import split_keys
from kgfast.data import KnowledgeGraph
from kgfast.errors import InputError
from kgfast.graph import Graph, build_trusted_graph
from kgfast.nn import DAN, AutoDistiller, DANLayer, build_relation_incidence
from kgfast.nn.auto_distiller import OBJECTIVES
from kgfast.train.recipes import Count, Positive, Rate, Switch, make_choice_validator

SELF_LOOP_WEIGHTS = {"none": 0.0, "faint": 1e-10, "full": 1.0}  # added to the adjacency matrix's diagonal
_MAX_TWO_HOP_PATHS = 50_000_000
_NUM_EXCLUDED_RELATION_PAIRS = 5
_MARGIN = 1.5
_NEGATIVE_WEIGHT = 0.1
_DISTILLER_NEGATIVES = 64
_MAX_FULL_RATE_DIM = 128  # above this `dim`, weight matrices get a proportionally lower learning rate

DistillerName = Annotated[str, make_choice_validator(*OBJECTIVES, "none")]
SelfLoopMode = Annotated[str, make_choice_validator(*SELF_LOOP_WEIGHTS)]


@dataclass(frozen=True)
class _ContrastiveSettings:
    """The settings that both recipes add or override, with the GAT baseline's defaults."""

    dim: Count = 512
    negatives: Count = 10
    learning_rate: Positive = 0.001
    batch_size: Count = 4500
    held_out: Rate = 0.0
    csls_neighbors: CslsNeighborCount = 2
    matrix_learning_rate: Positive | None = None
    distiller: DistillerName = "none"
    attention_dropout: Rate = 0.0
    self_loops: SelfLoopMode = "full"
    own_embedding: Switch = True
    mirror: Switch = True


@dataclass(frozen=True)
class GATRecipe(_ContrastiveSettings, AlignmentRecipe):
    def build_encoder(self, graphs: GraphPair) -> "GATEncoder":
        return GATEncoder(graphs.num_entities, self)

    def build_task(self, graphs: GraphPair, known_pairs: Tensor, device: torch.device) -> "ContrastiveTask":
        return ContrastiveTask(graphs, known_pairs, self, device)

    def estimate_floats_per_entity(self) -> int:
        return self.dim * (2 * self.layers + 3 if self.mini_batch else 4 * self.layers + 4)


@dataclass(frozen=True)
class DecentRecipe(_ContrastiveSettings, AlignmentRecipe):
    layers: LayerCount = 4  # including the first, which is a mean
    distiller: DistillerName = "auto"
    attention_dropout: Rate = 0.5
    self_loops: SelfLoopMode = "faint"
    two_hop: Switch = True

    def build_encoder(self, graphs: GraphPair) -> "DecentEncoder":
        return DecentEncoder(graphs.num_entities, graphs.num_relations, self)

    def build_task(self, graphs: GraphPair, known_pairs: Tensor, device: torch.device) -> "ContrastiveTask":
        return ContrastiveTask(graphs, known_pairs, self, device)

    def estimate_floats_per_entity(self) -> int:
        return self.dim * (2 * self.layers + 3 if self.mini_batch else 8 * self.layers + 4)


ContrastiveRecipe = GATRecipe | DecentRecipe


class WeightedHop(NamedTuple):
    graph: Graph  # between entities, with no parallel edges
    edge_weight: Tensor
    incidence: Graph  # from each relation to the entities that are its heads
    incidence_weight: Tensor

    def sample_block(self, target_ids: Tensor, max_neighbors: int | None) -> tuple[Tensor, "WeightedHop"]:
        source_ids, source_index, target_index, edge_ids = sample_block_edges(self.graph, target_ids, max_neighbors)
        graph = build_trusted_graph(source_index, target_index, (len(source_ids), len(target_ids)))
        relation_ids, head_index, incidence_ids = sample_incoming_edges(self.incidence, target_ids, max_neighbors)
        incidence = build_trusted_graph(relation_ids, head_index, (self.incidence.num_sources, len(target_ids)))
        block = WeightedHop(graph, self.edge_weight[edge_ids], incidence, self.incidence_weight[incidence_ids])
        return source_ids, block


def build_normalized_graph(
    endpoints: Tensor, num_entities: int, self_loops: str, device: torch.device
) -> tuple[Graph, Tensor]:
    """Returns the undirected graph of `endpoints` (`[E, 2]`), and its edge weights `D^(-1/2) (A + w I) D^(-1/2)`.

    `w` is `SELF_LOOP_WEIGHTS[self_loops]`. A `"faint"` loop has a weight near 0, but still takes part in a softmax.
    """
    # Encode the nonzero entries of A, in both directions, and those of I as `target * num_entities + source`.
    edge_keys = (endpoints * num_entities + endpoints.flip(1)).unique()
    loop_keys = torch.arange(num_entities) * (num_entities + 1)
    if self_loops == "none":
        keys = edge_keys[~torch.isin(edge_keys, loop_keys)]
    else:
        keys = torch.cat([edge_keys, loop_keys]).unique()
    target, source = split_keys(keys, num_entities)

    entries = torch.isin(keys, edge_keys).double() + SELF_LOOP_WEIGHTS[self_loops] * (target == source).double()
    inverse_sqrt_degree = entries.new_zeros(num_entities).index_add_(0, target, entries).rsqrt()
    edge_weight = (inverse_sqrt_degree[target] * entries * inverse_sqrt_degree[source]).float()
    graph = Graph.from_edge_index(torch.stack([source, target]).to(device), num_entities)
    return graph, edge_weight.to(device)


def mirror_triples(triples: Tensor, pairs: Tensor, num_entities: int) -> Tensor:
    """Returns a copy of each triple between two paired entities, with their counterparts as its head and tail.

    A copy is omitted if a triple already has that head and tail. All ids are joint ids.
    """
    # Each entity of a pair maps to the other, and an unpaired entity to -1.
    counterpart = torch.full((num_entities,), -1).scatter_reduce_(0, pairs.flatten(), pairs.flip(1).flatten(), "amax")
    head = counterpart[triples[:, 0]]
    tail = counterpart[triples[:, 2]]
    is_paired = (head >= 0) & (tail >= 0)
    is_new = ~torch.isin(head * num_entities + tail, triples[:, 0] * num_entities + triples[:, 2])
    return torch.stack([head, triples[:, 1], tail], 1)[is_paired & is_new]


def find_two_hop_endpoints(graph: KnowledgeGraph) -> Tensor:
    """Returns `[paths, 2]`: `(a, c)` for each path of two triples `(a, r1, b)` and `(b, r2, c)`.

    A path is omitted if a triple leads from `a` to `c`, or if `(r1, r2)` is among the most frequent relation pairs.
    """
    num_entities = len(graph.entities)
    head, relation, tail = graph.triples[graph.triples[:, 0].argsort(stable=True)].T
    num_paths = int(head.bincount(minlength=num_entities)[tail].sum())
    if num_paths > _MAX_TWO_HOP_PATHS:
        raise InputError(
            f"a graph has {num_paths:,} two-hop paths, but the limit is {_MAX_TWO_HOP_PATHS:,}; set two_hop to false"
        )

    # Join each triple's tail with the sorted heads.
    first_triple, second_triple = join_sorted_keys(head.contiguous(), tail)
    is_new = ~torch.isin(head[first_triple] * num_entities + tail[second_triple], head * num_entities + tail)
    first_triple = first_triple[is_new]
    second_triple = second_triple[is_new]

    relation_keys = relation[first_triple] * len(graph.relations) + relation[second_triple]
    distinct_keys, counts = relation_keys.unique(return_counts=True)
    frequent_keys = distinct_keys[counts.argsort(descending=True, stable=True)[:_NUM_EXCLUDED_RELATION_PAIRS]]
    endpoints = torch.stack([head[first_triple], tail[second_triple]], 1)
    return endpoints[~torch.isin(relation_keys, frequent_keys)]


def _build_one_hop(
    graphs: GraphPair, known_pairs: Tensor, recipe: ContrastiveRecipe, device: torch.device
) -> WeightedHop:
    """Returns the hop between the head and tail of each triple. An entity's incidence weights sum to 1."""
    triples = graphs.concatenate_triples()
    if recipe.mirror:
        triples = torch.cat([triples, mirror_triples(triples, graphs.to_joint_ids(known_pairs), graphs.num_entities)])
    graph, edge_weight = build_normalized_graph(triples[:, ::2], graphs.num_entities, recipe.self_loops, device)

    triples = triples.to(device)
    incidence = build_relation_incidence(triples[:, 0], triples[:, 1], graphs.num_entities, graphs.num_relations)
    relation_counts = incidence.in_degree()
    incidence_weight = (1 / relation_counts.float()).repeat_interleave(relation_counts)
    return WeightedHop(graph, edge_weight, incidence, incidence_weight)


def _create_embeddings(num_entities: int, dim: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_entities, dim)))


def _concatenate_normalized(
    outputs: list[Tensor], rows: Tensor | None, dtype: torch.dtype, own_embedding: bool
) -> Tensor:
    """Returns unit vectors, to which every layer, and with `own_embedding` the input, contributes equally."""
    components = [*outputs[1:], outputs[0]] if own_embedding else outputs[1:]
    normalized = []
    for component in components:
        selected = (component if rows is None else component.index_select(0, rows)).to(dtype)
        inverse_norm = selected.norm(dim=1, keepdim=True).clamp_min(1e-12).reciprocal()
        normalized.append(selected * (inverse_norm / len(components) ** 0.5))
    return torch.cat(normalized, 1)


class GATEncoder(PairEncoder[WeightedHop]):
    """Standard graph attention, in which an entity's own representation is the query."""

    def __init__(self, num_entities: int, recipe: GATRecipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.entities = _create_embeddings(num_entities, recipe.dim)
        self.layers = nn.ModuleList(
            DANLayer(recipe.dim, recipe.dim, dropout=recipe.attention_dropout) for _ in range(recipe.layers)
        )

    def build_hops(self, graphs: GraphPair, known_pairs: Tensor) -> list[WeightedHop]:
        return [_build_one_hop(graphs, known_pairs, self.recipe, self.entities.device)] * self.recipe.layers

    def apply_layer(self, layer: int, get_output: OutputGetter, hop: WeightedHop) -> list[Tensor]:
        # Without normalization, the initial attention would concentrate on random neighbors.
        sources = normalize(take_first_rows(get_output(layer), hop.graph.num_sources))
        targets = take_first_rows(sources, hop.graph.num_targets)
        return [self.layers[layer]((sources, targets), hop.graph)]

    def concatenate_outputs(self, outputs: list[Tensor], rows: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _concatenate_normalized(outputs, rows, dtype, self.recipe.own_embedding)


class DecentEncoder(PairEncoder[WeightedHop]):
    """Decentralized attention, in which the query is a summary of an entity's neighbors."""

    def __init__(self, num_entities: int, num_relations: int, recipe: DecentRecipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.entities = _create_embeddings(num_entities, recipe.dim)
        self.dan = DAN(
            recipe.dim,
            recipe.layers - 1,
            num_relations=num_relations,
            output="last",
            dropout=recipe.attention_dropout,
            variant="alignment",
        )
        self.saved_key_map = _build_saved_key_map(recipe.layers)

    def build_hops(self, graphs: GraphPair, known_pairs: Tensor) -> list[WeightedHop]:
        device = self.entities.device
        one_hop = _build_one_hop(graphs, known_pairs, self.recipe, device)
        if not self.recipe.two_hop:
            return [one_hop] * self.recipe.layers
        left_endpoints = find_two_hop_endpoints(graphs.left)
        right_endpoints = find_two_hop_endpoints(graphs.right) + len(graphs.left.entities)
        endpoints = torch.cat([left_endpoints, right_endpoints])
        graph, edge_weight = build_normalized_graph(endpoints, graphs.num_entities, self.recipe.self_loops, device)
        two_hop = one_hop._replace(graph=graph, edge_weight=edge_weight)
        return [two_hop if layer % 2 else one_hop for layer in range(self.recipe.layers)]

    def apply_layer(self, layer: int, get_output: OutputGetter, hop: WeightedHop) -> list[Tensor]:
        output = self.dan.step(
            layer,
            lambda k: get_output(k + 1),  # `g[k]`, where `g[-1]` is the input embeddings
            hop.graph,
            hop.incidence,
            edge_weight=hop.edge_weight,
            incidence_weight=hop.incidence_weight,
        )
        return [output]

    def concatenate_outputs(self, outputs: list[Tensor], rows: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _concatenate_normalized(outputs, rows, dtype, self.recipe.own_embedding)


def _build_saved_key_map(num_layers: int) -> dict[str, str]:
    key_map = {"dan.relations": "relations", "dan.lin_mean.": "blocks.0.attention.value."}
    for layer in range(num_layers):
        key_map |= {
            f"dan.key_norms.{layer}.": f"blocks.{layer}.key_norm.",
            f"dan.query_norms.{layer - 1}.": f"blocks.{layer}.query_norm.",
            f"dan.layers.{layer - 1}.": f"blocks.{layer}.attention.",
            f"dan.result_norms.{layer}.": f"blocks.{layer}.summary.norm.",
            f"dan.poolings.{layer}.": f"blocks.{layer}.summary.",
            f"dan.norms.{layer + 1}.": f"norms.{layer}.",
        }
    return key_map | {".lin_src.": ".value.", ".lin_dst.": ".query_score.", ".lin_key.": ".key_score."}


def compute_contrastive_loss(positives: Tensor, negatives: Tensor) -> Tensor:
    """Returns the loss per positive pair. Both arguments hold unit vectors, with the left graph's at index 0.

    Args:
        positives: `[2, pairs, dim]`.
        negatives: `[2, groups, group size, dim]`. Every left and right entity of one group form a negative pair, so
            each encoded entity gives `group size` negative pairs.
    """
    left, right = positives
    negative_distances = 2 - 2 * negatives[0] @ negatives[1].mT  # squared
    positive_loss = (left - right).square().sum()
    negative_loss = (_MARGIN - negative_distances).relu().sum()
    return (positive_loss + _NEGATIVE_WEIGHT * negative_loss) / len(left)


class ContrastiveTask(AlignmentTask):
    """Minimizes the contrastive loss, plus the distiller's loss on the entities of the training pairs."""

    min_epochs = 2
    min_steps = 60
    squared_gradient_decay = 0.999
    recipe: ContrastiveRecipe

    def __init__(self, graphs: GraphPair, known_pairs: Tensor, recipe: ContrastiveRecipe, device: torch.device) -> None:
        super().__init__(graphs, known_pairs, recipe, device)
        tables = {"entities": self.encoder.entities}
        if recipe.distiller != "none":
            output_dim = recipe.dim * (recipe.layers + recipe.own_embedding)
            self.distiller = AutoDistiller(output_dim, recipe.dim, nonlinear=True, objective=recipe.distiller)
            self.module.add_module("distiller", self.distiller.to(device, torch.float32))
            tables["bias"] = nn.Parameter(self.encoder.entities.new_zeros(graphs.num_entities))
            self.module.register_parameter("bias", tables["bias"])
        self.register_tables(tables)
        self.optimizer = self._build_optimizer()

    def _build_optimizer(self) -> torch.optim.Optimizer:
        recipe = self.recipe
        # An Adam step changes a matrix's output in proportion to `dim`, so large ones would memorize the known pairs.
        matrix_rate = recipe.matrix_learning_rate or recipe.learning_rate * min(_MAX_FULL_RATE_DIM / recipe.dim, 1)
        matrices = [
            module.weight
            for module in self.encoder.modules()
            if isinstance(module, nn.Linear) and module.out_features == recipe.dim
        ]
        # Tables with sparse updates do not require gradients.
        other_parameters = [
            parameter
            for parameter in self.module.parameters()
            if parameter.requires_grad and all(parameter is not matrix for matrix in matrices)
        ]
        groups: list[dict[str, Any]] = [{"params": other_parameters}, {"params": matrices, "lr": matrix_rate}]
        return torch.optim.Adam(groups, recipe.learning_rate, eps=1e-7, fused=True)

    def loss(self, batch: Tensor) -> Tensor:
        group_size = self.recipe.negatives
        num_groups = math.ceil(len(batch) / group_size)
        num_left_entities = len(self.graphs.left.entities)
        left_negative_ids = torch.randint(0, num_left_entities, (num_groups * group_size,))
        right_negative_ids = torch.randint(num_left_entities, self.graphs.num_entities, (num_groups * group_size,))
        distiller_negative_ids = self.reader.sample_negatives(_DISTILLER_NEGATIVES)
        positive_ids = batch.T.flatten()  # all left entities, and then all right entities
        entity_ids = torch.cat([positive_ids, left_negative_ids, right_negative_ids])

        # Most of a step is matrix products. Where bfloat16 makes those faster, it costs no accuracy.
        device = self.reader.device
        with torch.autocast(device.type, torch.bfloat16, enabled=_native.has_bfloat16_products(device)):
            encoded = self.encode_batch(entity_ids, torch.float32, distiller_negative_ids)

        # Unlike slicing, `split` does not pad each gradient with zeros.
        positives, negatives = encoded.outputs.split([len(positive_ids), 2 * num_groups * group_size])
        loss = compute_contrastive_loss(
            positives.unflatten(0, (2, -1)), negatives.unflatten(0, (2, num_groups, group_size))
        )
        if self.recipe.distiller == "none":
            return loss

        positive_rows = encoded.entity_rows[: len(positive_ids)]
        (negative_rows,) = encoded.extra_rows
        distiller_loss = self.distiller(
            positives, encoded.tables["entities"], positive_rows, negative_rows, bias=encoded.tables["bias"]
        )
        return loss + 2 * distiller_loss  # that is a mean over entities, and a pair has two
