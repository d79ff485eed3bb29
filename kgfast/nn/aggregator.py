"""Neighbor-T's baselines: a pooling of each target's messages, or an LSTM over them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from kgfast.graph import Graph
from kgfast.nn._messages import Messages, run_in_length_buckets
from kgfast.nn.transition import Transition

_MIN_EDGES_PER_STEP = 64  # with fewer, the Python overhead of an LSTM step exceeds the cost of padding
_LSTM_PARAMETER_NAMES = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
POOLINGS = ("sum", "mean", "max")
# The query relation: a `[num_targets]` tensor of ids, one id for all targets, or None for no specific relation.
Query = Tensor | int | None
# Maps a query to `[num_targets, channels]` embeddings, reusing the work that does not depend on the query.
Encoder = Callable[[Query], Tensor]


def _run_lstm(lstm: nn.LSTM, messages: Messages) -> Tensor:
    """Runs a one-layer, batch-first `lstm` over each target's messages, and returns its `[E, channels]` outputs."""
    degree = messages.graph.in_degree()
    num_edges = len(messages.message_index)
    # cuDNN cannot differentiate an LSTM in evaluation mode.
    must_avoid_cudnn = degree.is_cuda and not lstm.training and messages.value.requires_grad
    if num_edges and (must_avoid_cudnn or (degree.is_cpu and num_edges >= _MIN_EDGES_PER_STEP * int(degree.max()))):
        return _run_lstm_stepwise(lstm, messages)
    # The mask is not needed: padding comes last in a sequence, so it cannot affect the outputs of real edges.
    return run_in_length_buckets(lambda sequences, _: lstm(sequences)[0], messages.value, messages)


def _run_lstm_stepwise(lstm: nn.LSTM, messages: Messages) -> Tensor:
    """Like `_run_lstm`, but without padding: step t processes edge t of each target that has more than t edges."""
    # With the longest sequences first, those that are active in a step are a prefix, as in a `PackedSequence`.
    ptr = messages.graph.by_target.ptr.long()
    length, longest_first = ptr.diff().sort(descending=True, stable=True)
    start = ptr[longest_first]
    batch_sizes = (len(length) - length.bincount().cumsum(0))[:-1].tolist()  # [t]: sequences longer than t
    packed_edges = torch.cat([start[:batch_size] + step for step, batch_size in enumerate(batch_sizes)])

    input_weight, hidden_weight, input_bias, hidden_bias = (getattr(lstm, name) for name in _LSTM_PARAMETER_NAMES)
    # The input weights multiply each distinct message once, however many edges share it.
    input_terms = linear(messages.value, input_weight, input_bias + hidden_bias)
    input_terms = input_terms.index_select(0, messages.message_index[packed_edges])

    hidden = cell = input_terms.new_zeros(batch_sizes[0], lstm.hidden_size)
    outputs = []
    for input_term in input_terms.split(batch_sizes):
        batch_size = len(input_term)
        gates = torch.addmm(input_term, hidden[:batch_size], hidden_weight.T)
        input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, 1)
        cell = torch.addcmul(forget_gate.sigmoid() * cell[:batch_size], input_gate.sigmoid(), cell_gate.tanh())
        hidden = output_gate.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.cat(outputs).index_select(0, packed_edges.argsort())


class Aggregator(nn.Module):
    """Embeds each target as a pooling of its neighbours' transitions (Neighbor-T, equations 1 to 8).

        out_i = pooling_j transition(x_j, relation_ij)

    The defaults are the MEAN baseline. A target with no neighbour gives zeros.

    Args:
        channels: The width of the input and the output.
        num_relations: The number of edge types. An inverse relation counts as a separate type.
        transition: `"identity"`, `"translation"`, `"projection"`, `"tanh"` or `"relu"`.
        pooling: `"sum"`, `"mean"`, `"max"`, or `"lstm"` for the LSTM baseline: the mean of an LSTM's outputs. Only
            `"lstm"` depends on the order of a target's edges.
    """

    def __init__(
        self, channels: int, num_relations: int, transition: str = "projection", pooling: str = "mean"
    ) -> None:
        super().__init__()
        if pooling not in (*POOLINGS, "lstm"):
            raise ValueError(f"pooling must be one of {', '.join(POOLINGS)}, lstm, not {pooling!r}")
        self.transition = Transition(channels, num_relations, transition)
        self.pooling = pooling
        self.lstm = nn.LSTM(channels, channels, batch_first=True) if pooling == "lstm" else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Makes a copied LSTM's weights contiguous, as `to` does. Otherwise cuDNN would compact them in every call."""
        super().__setstate__(state)
        if self.lstm is not None:
            self.lstm.flatten_parameters()

    def forward(self, x: Tensor, graph: Graph) -> Tensor:
        """Maps `x` `[num_sources, channels]` to `[num_targets, channels]`. `graph` must have edge types."""
        if self.lstm is None:
            return self.transition.aggregate_messages(x, graph, self.pooling)
        messages = self.transition(x, graph)
        return messages.replace_values(_run_lstm(self.lstm, messages)).aggregate(reduce="mean")

    def prepare(self, x: Tensor, graph: Graph) -> Encoder:
        """Like `LAN.prepare`, but the returned function ignores its query."""
        out = self(x, graph)
        return lambda query: out
