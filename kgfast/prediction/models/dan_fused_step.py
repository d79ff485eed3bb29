"""DAN's forward and backward pass for a mini-batch on a CPU, in the one kernel of csrc/core/dan_step.h."""

import torch
from torch import Tensor

from kgfast import _native
from kgfast._batches import sort_by_key
from kgfast.data.edges import Edges
from kgfast.nn._dropout import get_keep_threshold, sample_random_bits
from kgfast.prediction.models.dan_network import QueryDAN
from kgfast.prediction.models.sampled_softmax import NegativeSample
from kgfast.prediction.query_scoring import DECODERS, QueryBatch
from kgfast.train.tables import SparseTables

# A slice is the queries of one thread. Each slice accumulates its own copy of the weight gradients.
_MIN_QUERIES_PER_SLICE = 96
_MAX_GRADIENT_ELEMENTS = 1 << 26  # of all slices together


def run_fused_step(
    network: QueryDAN,
    reader: SparseTables,
    query_edges: Edges,
    edges: Edges,
    negatives: NegativeSample,
    max_edges: int,
    loss_scale: float,
) -> Tensor:
    """Returns `loss_scale` times `network.compute_loss` of the same arguments, and accumulates its gradients.

    The network's gradients are added to the parameters' `grad`. The tables' gradients are left pending in `reader`.
    """
    query_count = len(query_edges.row)
    negative_count = len(negatives.ids)
    # The copy term is not in the kernel: it takes the logits, and returns their gradient for autograd.
    copy_logits = network.compute_filtered_copy_logits(QueryBatch(query_edges.row, query_edges.relation), edges).logit

    # A slot is one use of an entity. `slot_rows` has its row in `tables`, and each gradient buffer has a row per slot.
    slot_entities = torch.cat([edges.neighbor, query_edges.row, query_edges.neighbor, negatives.ids])
    tables, slot_rows, gradient_buffers = reader.lookup_rows_with_gradient_buffers(slot_entities)

    # All queries share the negatives, so the kernel treats their keys and biases as one more linear layer.
    negative_rows = slot_rows[-negative_count:]
    negative_layer = {
        "negatives.weight": tables["embedding"].index_select(0, negative_rows),
        "negatives.bias": tables["bias"].index_select(0, negative_rows) - negatives.negative_log_counts[:, None],
    }
    parameters = {name: weight for name, weight in network.named_parameters() if not name.startswith("copy.")}
    weights, regions = _concatenate_flat(parameters | negative_layer)

    max_slices = min(query_count // _MIN_QUERIES_PER_SLICE, _MAX_GRADIENT_ELEMENTS // len(weights))
    slice_count = max(min(torch.get_num_threads(), max_slices), 1)
    outputs = {
        "loss": weights.new_empty(query_count),
        "grad_copy_logits": torch.empty_like(copy_logits),
        "grad_weights": weights.new_zeros(slice_count, len(weights)),
        "grad_embedding": _native.as_contiguous_aligned(gradient_buffers["embedding"][:-negative_count]),
        "grad_bias": _native.as_contiguous_aligned(gradient_buffers["bias"][:-negative_count]),
    }
    dropout_draws = {}
    if network.dropout:
        dropout_draws["hidden_random"] = sample_random_bits(2 * query_count * network.dim, reader.device)
        dropout_draws["query_random"] = sample_random_bits(query_count * network.dim, reader.device)
    _native.launch_kernel(
        "dan_step",
        reader.device,
        {**outputs},
        table=tables["embedding"],
        bias=tables["bias"],
        weights=weights,
        weight_regions=regions,
        ptr=sort_by_key(edges.row, query_count).ptr,
        query_relation=query_edges.relation,
        relation=edges.relation,
        slot_row=slot_rows,
        copy_logits=copy_logits,
        answer_correction=negatives.target_log_counts,
        **dropout_draws,
        threshold=get_keep_threshold(network.dropout),
        dropout_scale=1 / (1 - network.dropout),
        decoder=list(DECODERS).index(network.decoder),
        width=network.dim,
        heads=network.heads,
        relations=2 * network.num_relations,
        max_edges=max_edges,
        loss_scale=loss_scale / query_count,
    )

    flat_gradients = outputs["grad_weights"].sum(0)
    gradients = {name: flat_gradients[begin:end] for name, (begin, end) in regions.items()}
    for table_name, layer_name in (("embedding", "negatives.weight"), ("bias", "negatives.bias")):
        gradient_buffer = gradient_buffers[table_name]
        # The kernel wrote to a copy of the buffer if `as_contiguous_aligned` had to make one.
        gradient_buffer[:-negative_count] = outputs[f"grad_{table_name}"]
        gradient_buffer[-negative_count:] = gradients[layer_name].view(negative_count, -1)
    for name, weight in parameters.items():
        gradient = gradients[name].view_as(weight)
        weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
    if copy_logits.requires_grad:
        copy_logits.backward(outputs["grad_copy_logits"])
    return outputs["loss"].sum()


def _concatenate_flat(tensors: dict[str, Tensor]) -> tuple[Tensor, dict[str, tuple[int, int]]]:
    """Returns the elements of all `tensors` in one vector, and the `(begin, end)` of each name in it."""
    regions = {}
    begin = 0
    for name, tensor in tensors.items():
        regions[name] = (begin, begin + tensor.numel())
        begin += tensor.numel()
    return torch.cat([tensor.detach().flatten() for tensor in tensors.values()]), regions
