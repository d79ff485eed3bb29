"""Random arguments for each op, on the CPU."""

import torch
from torch.nn.functional import normalize

import kgfast

# Around every size at which a kernel takes another code path: a vector, a warp, a chunk, a block.
DEGREES = [0, 1, 2, 3, 5, 0, 8, 17, 33, 128, 129, 1, 300, 0, 0]
NEGATIVE_LAYOUTS = ["rows", "shared", "all"]  # the negatives of `info_nce`: per row, shared, or all keys
COMPOSITIONS = [None, "add", "multiply", "project", "reflect"]


def make_graph(degrees=DEGREES, sources=23, relations=3):
    """Returns edges in random order. Source 0 and relation 0 are hubs, and the last source and relation are unused."""
    target = torch.repeat_interleave(torch.tensor(degrees, dtype=torch.int64))
    target = target[torch.randperm(len(target))]
    source, edge_type = ((torch.rand(len(target)) ** 3 * (count - 1)).long() for count in (sources, relations))
    size = (sources, len(degrees))
    return kgfast.Graph.from_edge_index(torch.stack([source, target]), size, edge_type, num_relations=relations)


def make_attention_inputs(graph=None, heads=2, width=12, dtype=torch.float32, compose=None, per_edge=True):
    graph = graph or make_graph()
    shapes = {
        "query_score": (graph.num_targets, heads),
        "key_score": (graph.num_sources, heads),
        "value": (graph.num_sources, heads, width),
    }
    if per_edge:
        shapes |= dict.fromkeys(("edge_score", "edge_bias"), (graph.num_edges, heads))
    arguments = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    if compose:
        relation = normalize(torch.randn(graph.num_relations, heads, width), dim=2)
        arguments |= {"relation": relation.to(dtype), "compose": compose}
    return arguments | {"graph": graph}


def make_aggregate_inputs(reduce, graph=None, **options):
    attention = make_attention_inputs(graph, **options)
    shared = {name: attention[name] for name in ("value", "graph", "relation", "compose") if name in attention}
    return shared | {"weight": attention["edge_score"], "reduce": reduce}


def make_score_inputs(additive, graph=None, heads=2, width=12, dtype=torch.float32):
    graph = graph or make_graph()
    rows = {"query": (graph.num_targets,), "key": (graph.num_sources,)} | ({"attention": ()} if additive else {})
    return {name: torch.randn(*count, heads, width).to(dtype) for name, count in rows.items()} | {"graph": graph}


def make_softmax_inputs(degrees=DEGREES, heads=2, dtype=torch.float32):
    ptr = torch.tensor([0, *degrees]).cumsum(0)
    return {"scores": (3 * torch.randn(sum(degrees), heads)).to(dtype), "ptr": ptr}


def make_loss_inputs(layout, rows=11, keys=29, count=21, width=12, dtype=torch.float32, has_options=True):
    """With the default of 29 keys, negatives often repeat and often equal a positive."""
    arguments = {
        "query": torch.randn(rows, width).to(dtype),
        "keys": (torch.randn(keys, width) / width**0.5).to(dtype),
        "positive": torch.randint(keys, (rows,)),
        "negatives": None if layout == "all" else torch.randint(keys, (rows, count) if layout == "rows" else (count,)),
    }
    if has_options:
        arguments |= {
            "temperature": (0.5 + torch.rand(rows)).to(dtype),
            "bias": torch.randn(keys).to(dtype),
            "exclude": torch.randint(keys, (rows,)),
        }
    return arguments


def add_extra_entries(arguments, count=7):
    """Adds a sparse term to a loss's arguments. Each row's entries include its positive, and one key twice."""
    query = arguments["query"]
    extra_keys = torch.randint(len(arguments["keys"]), (len(query), count))
    if count >= 4:
        extra_keys[:, 1] = arguments["positive"]
        extra_keys[:, -1] = extra_keys[:, 0]
    return arguments | {"extra_keys": extra_keys, "extra_logits": (2 * torch.randn(extra_keys.shape)).to(query.dtype)}


def make_op_cases(dtype=torch.float32, degrees=DEGREES, width=12, **loss_sizes):
    """Returns `{name: (op, arguments)}`, with every option that has a gradient."""
    attention = make_attention_inputs(make_graph(degrees), width=width, dtype=dtype, compose="reflect")
    losses = {layout: make_loss_inputs(layout, width=width, dtype=dtype, **loss_sizes) for layout in NEGATIVE_LAYOUTS}
    losses |= {f"{layout}+extra": add_extra_entries(arguments) for layout, arguments in losses.items()}
    softmax = make_softmax_inputs(degrees, dtype=dtype)
    losses |= {
        f"{layout}+smoothing": losses[f"{layout}+extra"] | {"label_smoothing": 0.2} for layout in ("rows", "all")
    }
    mean = make_aggregate_inputs("mean", attention["graph"], width=width, dtype=dtype, compose="project")
    # Rounding these values to half precision changes no argmax.
    maximum = mean | {"value": mean["value"].bfloat16().to(dtype), "reduce": "max"}
    # Nor does it change the sign of any of these sums.
    additive = make_score_inputs(True, attention["graph"], width=width, dtype=dtype)
    additive |= {name: additive[name].bfloat16().to(dtype) for name in ("query", "key")}
    return {
        "attention": (kgfast.neighbor_attention, attention),
        "mean": (kgfast.neighbor_aggregate, mean),
        "max": (kgfast.neighbor_aggregate, maximum),
        "dot": (kgfast.edge_scores, make_score_inputs(False, attention["graph"], width=width, dtype=dtype)),
        "gatv2": (kgfast.edge_scores, additive),
        "softmax": (kgfast.segment_softmax, softmax),
        **{name: (kgfast.info_nce, arguments) for name, arguments in losses.items()},
    }


# "all" runs the kernel of "shared", so its case with every option is enough.
OP_NAMES = ["attention", "mean", "max", "dot", "gatv2", "softmax", "rows", "shared", "rows+extra", "shared+extra"]
OP_NAMES += ["rows+smoothing", "all+smoothing"]


def get_loss_kernel_names(layout, device):
    """Returns the kernels of both passes. With all keys, a CPU needs no gather for the keys' gradient."""
    needs_gather = layout != "all" or device.type == "cuda"
    return {"info_nce_rows" if layout == "rows" else "info_nce_tile", *["gather"] * needs_gather}
