"""The decentralized attention network: a stack of `DANLayer`s that embeds an entity from its neighbours."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from kgfast._index_ops import take_first_rows
from kgfast.graph import Graph
from kgfast.nn._edges import EdgeInput, as_graph, as_incidence, check_size, get_declared_size
from kgfast.nn._lazy import check_input, make_projection
from kgfast.nn._message_passing import MessagePassing
from kgfast.nn.dan_layer import DANLayer, check_edge_weight
from kgfast.nn.pooling import RelationPooling, compute_neighbor_mean

_DEFAULT_EPSILON = 1e-5
_ALIGNMENT_EPSILON = 1e-6  # LayerNorm's default would be a fifth of the embeddings' variance
_ALIGNMENT_RELATION_SCALE = 0.6


class DAN(MessagePassing):
    """The decentralized attention network (decentRL, equations 3 to 5 and 10 to 12).

        g[-1] = x,   g[0] = mean over the neighbours of W0 x
        g[k]  = g[0] + g[k-1] + combine(DANLayer((g[k-2], g[k-1])), pooled relations)

    The paper's tables come from its authors' code, which does more in each step than the paper describes. Two variants
    follow the code. They apply a LayerNorm to each query and each result, and also combine `g[0]` with pooled
    relations, which they compute as

        Linear(LayerNorm(pooling(stop_gradient(result), LayerNorm(relations))))

    `"prediction"` always applies one LayerNorm to `x`. `"alignment"` instead has one for each step's keys, uses
    `bounded` layers for both neighbours and relations, and scales the pooled relations by 0.6.

    Args:
        channels: The width of `x` and of every layer.
        num_layers: The number K of attention layers after the mean.
        heads: The number of attention heads, each of width `channels // heads`.
        num_relations: If positive, each layer's result is combined with a summary of the entity's relations.
        combine: `"add"` (the paper's choice for alignment) or `"multiply"` (for prediction).
        output: `"concat"` concatenates `g[1]` to `g[K]` (equation 11); `"last"` is `g[K]` (equation 12).
        value_lag: Layer k takes its keys and values from layer `k - value_lag`: 2 as in the paper, or 1.
        dropout: The dropout probability for the attention weights.
        norm: Apply LayerNorm to every `g`, as the paper's appendix does.
        residual: Add `g[0] + g[k-1]` (equation 10).
        add_self_loops: Make each node its own neighbour (the paper's centRL).
        variant: `"text"` for the paper's equations, or `"alignment"` or `"prediction"` for the authors' code.
    """

    def __init__(
        self,
        channels: int,
        num_layers: int = 3,
        *,
        heads: int = 1,
        num_relations: int = 0,
        combine: str = "add",
        output: str = "concat",
        value_lag: int = 2,
        dropout: float = 0.0,
        norm: bool = True,
        residual: bool = True,
        add_self_loops: bool = False,
        variant: str = "text",
    ) -> None:
        super().__init__()
        for name, value, choices in (
            ("combine", combine, ("add", "multiply")),
            ("output", output, ("concat", "last")),
            ("value_lag", value_lag, (1, 2)),
            ("variant", variant, ("text", "alignment", "prediction")),
        ):
            if value not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        if num_layers < 0 or (num_layers == 0 and output == "concat"):
            raise ValueError(f"num_layers must be positive, or 0 with output='last', not {num_layers}")
        if channels < 1:
            raise ValueError(f"channels must be positive, not {channels}")
        if num_relations < 0:
            raise ValueError(f"num_relations must not be negative, but is {num_relations}")
        if heads < 1 or channels % heads:
            raise ValueError(f"heads must divide channels, and {heads} does not divide {channels}")
        self.channels = channels
        self.num_relations = num_relations
        self.combine = combine
        self.output = output
        self.value_lag = value_lag
        self.residual = residual
        self.add_self_loops = add_self_loops
        self.variant = variant
        self.out_channels = channels * (num_layers if output == "concat" else 1)

        follows_code = variant != "text"
        bounded = variant == "alignment"
        num_steps = num_layers + 1  # the mean, and then the attention layers
        epsilon = _ALIGNMENT_EPSILON if bounded else _DEFAULT_EPSILON

        def make_norms(is_enabled: list[bool]) -> nn.ModuleList:
            return nn.ModuleList(nn.LayerNorm(channels, epsilon) if flag else nn.Identity() for flag in is_enabled)

        self.lin_mean = _make_affine_map(channels, bounded) if follows_code else make_projection(channels, channels)
        self.layers = nn.ModuleList(
            DANLayer(channels, channels // heads, heads, dropout=dropout, bias=follows_code, bounded=bounded)
            for _ in range(num_layers)
        )
        normalizes_input = variant == "prediction" if follows_code else norm
        self.norms = make_norms([normalizes_input] + [norm] * num_steps)  # `norms[k + 1]` gives `g[k]`
        self.key_norms = make_norms([bounded] * num_steps)
        self.query_norms = make_norms([follows_code] * num_layers)
        self.result_norms = make_norms([follows_code] * num_steps)

        self.relations = nn.Parameter(torch.empty(num_relations, channels)) if num_relations else None
        self._reset_relations()
        self.poolings = nn.ModuleList()
        if num_relations and follows_code:
            self.poolings.extend(_RelationSummary(channels, dropout, bounded, epsilon) for _ in range(num_steps))
        elif num_relations:
            self.poolings.extend(RelationPooling(channels, dropout) for _ in range(num_layers))

    def reset_parameters(self) -> None:
        _reset_submodules(self)
        self._reset_relations()

    def _reset_relations(self) -> None:
        if self.relations is not None:
            initialize = nn.init.normal_ if self.variant == "text" else nn.init.xavier_uniform_
            initialize(self.relations)

    def forward(
        self, x: Tensor, edge_index: EdgeInput, edge_type: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Embeds every entity.

        Args:
            x: `[N, channels]`, the entities' own embeddings.
            edge_index: As for `DANLayer`.
            edge_type: `[E]`. Required if `num_relations > 0`, unless `edge_index` is a `Graph` with edge types.
            edge_weight: As for `DANLayer`. Only for `variant="alignment"`.

        Returns:
            `[N, out_channels]`.
        """
        outputs = self.layer_outputs(x, edge_index, edge_type, edge_weight=edge_weight)
        return torch.cat(outputs[1:], 1) if self.output == "concat" else outputs[-1]

    def layer_outputs(
        self, x: Tensor, edge_index: EdgeInput, edge_type: Tensor | None = None, *, edge_weight: Tensor | None = None
    ) -> list[Tensor]:
        """Returns the list of `g[0]` to `g[K]`. The arguments are those of `forward`."""
        check_input(self.lin_mean, "x", x)
        num_nodes = x.shape[0]
        size = (num_nodes, num_nodes)
        check_size("edge_index", get_declared_size(edge_index), size)
        graph = as_graph(edge_index, size, self.add_self_loops)
        incidence = as_incidence(edge_index, edge_type, num_nodes, self.num_relations) if self.num_relations else None
        outputs = [self.start(x)]  # `outputs[k + 1]` is `g[k]`
        for k in range(len(self.layers) + 1):
            outputs.append(self.step(k, lambda j: outputs[j + 1], graph, incidence, edge_weight=edge_weight))
        return outputs[1:]

    def start(self, x: Tensor) -> Tensor:
        """Returns `g[-1]`, the input of the first `step`."""
        return self.norms[0](x)

    def step(
        self,
        k: int,
        g: Callable[[int], Tensor],
        graph: Graph,
        incidence: Graph | None = None,
        *,
        edge_weight: Tensor | None = None,
        incidence_weight: Tensor | None = None,
    ) -> Tensor:
        """Computes only `g[k]`, so that each step can have its own graph, such as a sample or a chunk of the targets.

        Args:
            k: 0 for the mean, or 1 to `num_layers` for an attention layer.
            g: Maps an index `j < k` to `g[j]`. The sources and the targets of `graph` are its leading rows.
            graph: The edges, including any self-loops.
            incidence: The result of `build_relation_incidence` for the targets. Required if `num_relations > 0`.
            edge_weight: A weight for each edge of `graph`. Only for `variant="alignment"`.
            incidence_weight: A weight for each edge of `incidence`. Only for `variant="alignment"`.
        """
        if not 0 <= k <= len(self.layers):
            raise IndexError(f"k must be from 0 to {len(self.layers)}, not {k}")
        if (incidence is None) != (self.relations is None):
            raise ValueError("incidence is required if num_relations > 0, and must be None otherwise")
        if edge_weight is not None:
            check_edge_weight(edge_weight, graph, self.variant == "alignment" and not self.add_self_loops)
        num_sources, num_targets = graph.size
        key = self.key_norms[k](take_first_rows(g(max(k - self.value_lag, -1)), num_sources))
        if k:
            previous = take_first_rows(g(k - 1), num_targets)
            hidden = self.layers[k - 1]((key, self.query_norms[k - 1](previous)), graph, edge_weight=edge_weight)
        else:
            hidden = self._average_neighbors(key, graph, edge_weight)
        hidden = self.result_norms[k](hidden)
        if incidence is not None and (k or self.variant != "text"):
            hidden = self._combine_with_relations(k, hidden, incidence, incidence_weight)
        if k and self.residual:
            hidden = take_first_rows(g(0), num_targets) + previous + hidden
        return self.norms[k + 1](hidden)

    def _average_neighbors(self, key: Tensor, graph: Graph, edge_weight: Tensor | None) -> Tensor:
        """Returns the mean of `lin_mean(key)` over each target's neighbours."""
        mask = self.get_explainer_mask(graph)
        if self.variant == "prediction":  # its mini-batches have far fewer targets than sources
            return self.lin_mean(compute_neighbor_mean(key, graph, mask=mask))
        # `2 * edge_weight` is the score of a bounded `DANLayer` in which both tanh terms are 1.
        return compute_neighbor_mean(
            self.lin_mean(key), graph, None if edge_weight is None else 2 * edge_weight[:, None], mask=mask
        )

    def _combine_with_relations(
        self, k: int, hidden: Tensor, incidence: Graph, incidence_weight: Tensor | None
    ) -> Tensor:
        if self.variant == "text":  # step 0 has no pooling in this variant
            pooled = self.poolings[k - 1](hidden, self.relations, incidence)
        else:
            pooled = self.poolings[k](hidden, self.relations, incidence, incidence_weight)
        if self.combine == "multiply":
            return hidden * pooled
        return hidden.add(pooled, alpha=_ALIGNMENT_RELATION_SCALE if self.variant == "alignment" else 1)


class _RelationSummary(nn.Module):
    """Pools an entity's relations as the authors' code does. `DAN` gives the formula."""

    def __init__(self, channels: int, dropout: float, bounded: bool, epsilon: float) -> None:
        super().__init__()
        self.relation_norm = nn.LayerNorm(channels, epsilon)
        self.pooling = (
            DANLayer(channels, channels, dropout=dropout, bounded=True)
            if bounded
            else RelationPooling(channels, dropout)
        )
        if isinstance(self.pooling, DANLayer):
            self.pooling.explain = False  # its edges are not those that an explainer masks
        self.out = nn.Sequential(nn.LayerNorm(channels, epsilon), _make_affine_map(channels, bounded))

    def forward(self, hidden: Tensor, relations: Tensor, incidence: Graph, weight: Tensor | None) -> Tensor:
        query = hidden.detach()
        relations = self.relation_norm(relations)
        if isinstance(self.pooling, RelationPooling):
            return self.out(self.pooling(query, relations, incidence))
        return self.out(self.pooling((relations, query), incidence, edge_weight=weight))


def _make_affine_map(channels: int, uses_glorot_init: bool) -> nn.Linear:
    return make_projection(channels, channels, bias=True) if uses_glorot_init else nn.Linear(channels, channels)


def _reset_submodules(module: nn.Module) -> None:
    """Calls `reset_parameters` on each child, and recurses into the children that lack it."""
    for child in module.children():
        reset_parameters = getattr(child, "reset_parameters", None)
        if reset_parameters is None:
            _reset_submodules(child)
        else:
            reset_parameters()
