"""`info_nce` with negatives per query, with shared negatives and with all keys, compared with torch."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding

import kgfast
from kgfast._native import get_matmul_dtype
from speed.baselines import compile_baseline
from speed.graphs import Edges
from speed.harness import KGFAST, Case
from speed.shapes import Shape

BASE_SHAPE = Shape(width=256)
SWEPT_FIELDS = ("width", "dtype", "threads")
NUM_QUERIES = 4096
NEGATIVES_PER_QUERY = 128
NUM_SHARED_NEGATIVES = 4096


def _build_per_query_case(query: Tensor, keys: Tensor, positive: Tensor, include_slow: bool) -> Case:
    """Each query has its own negatives. The keys get a gradient only if `keys.requires_grad`."""
    num_keys = len(keys)
    # A non-zero offset makes each negative differ from its positive, so the baselines need no mask.
    offsets = torch.randint(1, num_keys, (NUM_QUERIES, NEGATIVES_PER_QUERY), device=keys.device)
    negatives = (positive[:, None] + offsets) % num_keys
    candidates = torch.cat([positive[:, None], negatives], 1)
    labels = torch.zeros_like(positive)  # the positive is column 0 of `candidates`
    # A [queries, keys] CSR matrix with an entry for each candidate.
    ptr = torch.arange(NUM_QUERIES + 1, device=keys.device) * (NEGATIVES_PER_QUERY + 1)
    zeros = query.new_zeros(candidates.numel())
    pattern = torch.sparse_csr_tensor(ptr, candidates.flatten(), zeros, (NUM_QUERIES, num_keys), check_invariants=False)

    def compute_loss(logits: Tensor) -> Tensor:
        return cross_entropy(logits.view_as(candidates).float(), labels)

    def compute_loss_with_sampled_addmm() -> Tensor:
        return compute_loss(torch.sparse.sampled_addmm(pattern, query, keys.T, beta=0).values())

    def compute_loss_elementwise() -> Tensor:
        return compute_loss((embedding(candidates, keys) * query[:, None]).sum(2))

    implementations = {
        KGFAST: lambda: kgfast.info_nce(query, keys, positive, negatives),
        "eager torch/bmm": lambda: compute_loss(embedding(candidates, keys) @ query[:, :, None]),
        "eager torch/bmm, transposed": lambda: compute_loss(query[:, None] @ embedding(candidates, keys).mT),
        "torch.sparse/sampled_addmm": compute_loss_with_sampled_addmm,
    }
    if include_slow:
        implementations["torch.compile"] = compile_baseline(compute_loss_elementwise)

    # Forward reads a key and an int64 index per candidate, and the queries.
    forward_bytes = candidates.numel() * (keys[0].nbytes + 8) + query.nbytes
    total_bytes = forward_bytes + query.nbytes  # adds the queries' gradient
    if keys.requires_grad:
        total_bytes += forward_bytes + keys.nbytes  # the keys' gradient gathers a query per candidate
    name = f"info_nce, own negatives, {'trained' if keys.requires_grad else 'frozen'} keys"
    inputs = (query, keys) if keys.requires_grad else (query,)
    return Case(name, inputs, implementations, (forward_bytes, total_bytes))


def _compute_logits(query: Tensor, keys: Tensor) -> Tensor:
    """Returns `query @ keys.T`. Like kgfast, it uses float32 on a processor that would emulate half precision."""
    dtype = get_matmul_dtype(query)
    return query.to(dtype) @ keys.to(dtype).T


def _build_shared_negatives_case(query: Tensor, keys: Tensor) -> Case:
    # The positives are in the first half of the keys and the negatives in the second, so the baseline needs no mask.
    half_size = len(keys) // 2
    positive = torch.randint(half_size, (NUM_QUERIES,), device=keys.device)
    negatives = half_size + torch.randint(half_size, (NUM_SHARED_NEGATIVES,), device=keys.device)
    labels = torch.zeros_like(positive)

    def compute_eager_loss() -> Tensor:
        positive_logits = (query * embedding(positive, keys)).sum(1, keepdim=True)
        logits = torch.cat([positive_logits, _compute_logits(query, embedding(negatives, keys))], 1)
        return cross_entropy(logits, labels)

    implementations = {
        KGFAST: lambda: kgfast.info_nce(query, keys, positive, negatives),
        "eager torch": compute_eager_loss,
    }
    return Case("info_nce, shared negatives", (query, keys), implementations)


def _build_all_keys_case(query: Tensor, keys: Tensor, positive: Tensor, include_slow: bool) -> Case:
    implementations = {
        KGFAST: lambda: kgfast.info_nce(query, keys, positive),
        "eager torch": lambda: cross_entropy(_compute_logits(query, keys), positive),
    }
    if include_slow:
        fused_loss = getattr(nn.functional, "linear_cross_entropy", None)  # older versions of torch lack it
        if fused_loss:
            options = nn.LinearCrossEntropyOptions()  # selects the chunked implementation
            implementations["linear_cross_entropy"] = lambda: fused_loss(query, keys, positive, options=options)
        implementations["torch.compile"] = compile_baseline(implementations["eager torch"])
    return Case("info_nce, all keys", (query, keys), implementations)


def build_cases(shape: Shape, edges: Edges, include_slow: bool) -> Iterator[Case]:
    """There is one key per node of the graph. The case with all keys uses a quarter of the queries."""
    options = {"dtype": shape.torch_dtype, "device": edges.device}
    query = torch.randn(NUM_QUERIES, shape.width, **options, requires_grad=True)
    keys = (torch.randn(edges.num_nodes, shape.width, **options) / shape.width**0.5).requires_grad_()
    positive = torch.randint(edges.num_nodes, (NUM_QUERIES,), device=edges.device)
    yield _build_per_query_case(query, keys.detach(), positive, include_slow)
    yield _build_per_query_case(query, keys, positive, include_slow)
    yield _build_shared_negatives_case(query, keys)
    subset = slice(NUM_QUERIES // 4)
    yield _build_all_keys_case(query.detach()[subset].requires_grad_(), keys, positive[subset], include_slow)
