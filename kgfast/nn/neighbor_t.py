"""Neighbor-T, which adds a transformer over each target's neighbours to LAN."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from kgfast.graph import Graph
from kgfast.nn._dropout import sample_keep_mask
from kgfast.nn._messages import Messages, run_in_length_buckets
from kgfast.nn.aggregator import Encoder, Query
from kgfast.nn.lan import LAN

_MAX_CUDA_BATCH_SIZE = 65_535  # with dropout, `scaled_dot_product_attention` rejects a larger batch on CUDA


class NeighborTransformer(nn.Module):
    """One post-norm, single-head transformer layer over each target's messages, without positional encodings."""

    def __init__(self, channels: int, feedforward_channels: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.project = nn.Linear(channels, 3 * channels)
        self.out = nn.Linear(channels, channels)
        self.feedforward = nn.Sequential(
            nn.Linear(channels, feedforward_channels), nn.ReLU(inplace=True), nn.Linear(feedforward_channels, channels)
        )
        self.attention_norm = nn.LayerNorm(channels)
        self.feedforward_norm = nn.LayerNorm(channels)

    def forward(self, messages: Messages) -> Messages:
        """Returns the same edges, with the transformer's output for each edge as its message."""
        attended = run_in_length_buckets(self._apply_attention, self._project_messages(messages.value), messages)
        attended = attended + self.out.bias
        hidden = self._add_with_dropout(messages.value.index_select(0, messages.message_index), attended)
        hidden = self.attention_norm(hidden)
        hidden = self._add_with_dropout(hidden, self.feedforward(hidden))
        return messages.replace_values(self.feedforward_norm(hidden))

    def _project_messages(self, value: Tensor) -> Tensor:
        """Returns `[M, 3 * channels]`: the attention's queries, keys and values for the messages `value`.

        With one head, `out.weight` can be folded into the value projection, which saves a product for each edge.
        """
        query_weight, key_weight, value_weight = self.project.weight.chunk(3)
        query_bias, key_bias, value_bias = self.project.bias.chunk(3)
        out_weight = self.out.weight
        weight = torch.cat([query_weight, key_weight, out_weight @ value_weight])
        bias = torch.cat([query_bias, key_bias, out_weight @ value_bias])
        return linear(value, weight, bias)

    def _apply_attention(self, sequences: Tensor, mask: Tensor) -> Tensor:
        """Runs self-attention on `sequences` `[B, L, 3 * channels]`. `mask` `[B, L]` is False for padding."""
        if sequences.is_cuda and len(sequences) > _MAX_CUDA_BATCH_SIZE:
            batches = zip(sequences.split(_MAX_CUDA_BATCH_SIZE), mask.split(_MAX_CUDA_BATCH_SIZE), strict=True)
            return torch.cat([self._apply_attention(*batch) for batch in batches])
        query, key, value = sequences[:, None].chunk(3, -1)
        dropout = self.dropout if self.training else 0.0
        return scaled_dot_product_attention(query, key, value, mask[:, None, None], dropout_p=dropout)[:, 0]

    def _add_with_dropout(self, residual: Tensor, update: Tensor) -> Tensor:
        """Returns `residual + dropout(update)`."""
        if not (self.training and self.dropout):
            return residual + update
        return torch.addcmul(residual, update, sample_keep_mask(update, self.dropout), value=1 / (1 - self.dropout))


class NeighborT(nn.Module):
    """LAN, plus a transformer over each target's neighbours that is weighted by the logic rules (equations 14 and 19).

        out_i = lan_i + balance * sum_j logic_ij Transformer({T_k : k a neighbour of i})_j

    A target with no neighbour gives zeros. Time is quadratic in a target's degree, so sample the edges of hubs.

    Args:
        lan: The LAN to build on, trained or not. The transformer shares its transition and rules.
        feedforward_channels: The hidden width of the feed-forward sublayer. Default: four times LAN's `channels`.
        dropout: The dropout probability for the attention weights and for both sublayers' outputs.

    Attributes:
        balance: A buffer, 1 as in the paper. The transformer's outputs are layer-normed, and can dominate LAN's.
    """

    def __init__(self, lan: LAN, feedforward_channels: int | None = None, dropout: float = 0.1) -> None:
        super().__init__()
        if not isinstance(lan, LAN):
            raise TypeError(f"lan must be a kgfast.LAN, not {type(lan).__name__}")
        if feedforward_channels is not None and feedforward_channels < 1:
            raise ValueError(f"feedforward_channels must be positive or None, not {feedforward_channels}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")
        channels = lan.transition.channels
        self.lan = lan
        self.balance = nn.Buffer(torch.tensor(1.0))
        self.transformer = NeighborTransformer(channels, feedforward_channels or 4 * channels, dropout)

    def forward(self, x: Tensor, graph: Graph, query: Query = None) -> Tensor:
        """Returns the `[num_targets, channels]` embeddings. The arguments are those of `LAN.forward`."""
        return self.prepare(x, graph)(query)

    def prepare(self, x: Tensor, graph: Graph) -> Encoder:
        """Like `LAN.prepare`. The transformer does not depend on the query, so it runs once."""
        messages = self.lan.transition(x, graph)
        apply_attention = self.lan.prepare_attention(x, graph, messages)
        compute_logic_weights = self.lan.prepare_logic_weights(graph)
        transformed = self.transformer(messages)

        def encode_targets(query: Query) -> Tensor:
            logic_weights = compute_logic_weights(query)
            return apply_attention(query, logic_weights) + transformed.aggregate(self.balance * logic_weights)

        return encode_targets

    def compute_transformer_term(self, x: Tensor, graph: Graph, query: Query = None) -> Tensor:
        """Returns the sum in equation 14, for the second training stage. Only the transformer gets a gradient."""
        with torch.no_grad():
            messages = self.lan.transition(x, graph)
        return self.transformer(messages).aggregate(self.lan.prepare_logic_weights(graph)(query))
