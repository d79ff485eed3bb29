"""The modules against decentRL's equations, written out one entity at a time."""

import copy

import pytest
import torch
from nn.cases import assert_near, compute_output_and_grads, make_random_edges, randomize_parameters
from torch.nn.functional import leaky_relu

from kgfast import DAN, AutoDistiller
from kgfast.nn import RelationPooling, build_relation_incidence


def attend(scores, values, zero):
    weights = [leaky_relu(score, 0.2).exp() for score in scores]
    return sum((weight / sum(weights) * value for weight, value in zip(weights, values, strict=True)), zero)


def compute_attention(layer, query, neighbors):
    """Equations 3 and 4, once for each head."""
    heads = []
    for head in range(layer.heads):
        rows = slice(head * layer.out_channels, (head + 1) * layer.out_channels)
        w, w1, w2 = (linear.weight[rows] for linear in (layer.lin_src, layer.lin_dst, layer.lin_key))
        a = torch.cat([layer.att_dst[0, head], layer.att_src[0, head]])
        scores = [a @ torch.cat([w1 @ query, w2 @ neighbor]) for neighbor in neighbors]
        heads.append(attend(scores, [w @ neighbor for neighbor in neighbors], w.new_zeros(layer.out_channels)))
    return torch.cat(heads)


def pool_relations(pooling, hidden, relations):
    """Appendix A.1, which gives no formula: this is the one that `RelationPooling` documents."""
    scores = [pooling.query.weight[0] @ hidden + pooling.key.weight[0] @ relation for relation in relations]
    values = [pooling.value.weight @ relation + pooling.value.bias for relation in relations]
    return attend(scores, values, torch.zeros_like(hidden))


def compute_dan(model, x, edges, edge_type, options):
    """Equations 5 and 10 to 12."""
    nodes = range(len(x))
    num_layers = options.get("num_layers", 3)
    neighbor_ids = [edges[0, edges[1] == i].tolist() for i in nodes]
    if options.get("add_self_loops"):
        neighbor_ids = [[j for j in neighbor_ids[i] if j != i] + [i] for i in nodes]

    def normalize(k, vector):
        if not options.get("norm", True):
            return vector
        standardized = (vector - vector.mean()) / (vector.var(correction=0) + 1e-5).sqrt()
        return standardized * model.norms[k + 1].weight + model.norms[k + 1].bias

    g = {-1: [normalize(-1, e) for e in x]}
    zero = torch.zeros_like(x[0])
    g[0] = [normalize(0, sum((model.lin_mean.weight @ g[-1][j] / len(ids) for j in ids), zero)) for ids in neighbor_ids]
    for k in range(1, num_layers + 1):
        g[k] = []
        for i in nodes:
            neighbors = [g[k - options.get("value_lag", 2)][j] for j in neighbor_ids[i]]
            hidden = compute_attention(model.layers[k - 1], g[k - 1][i], neighbors)
            if options.get("num_relations"):
                relations = [model.relations[r] for r in set(edge_type[edges[1] == i].tolist())]
                summary = pool_relations(model.poolings[k - 1], hidden, relations)
                hidden = hidden * summary if options.get("combine") == "multiply" else hidden + summary
            g[k].append(normalize(k, g[0][i] + g[k - 1][i] + hidden if options.get("residual", True) else hidden))
    output_layers = [num_layers] if options.get("output") == "last" else range(1, num_layers + 1)
    return torch.stack([torch.cat([g[k][i] for k in output_layers]) for i in nodes])


def assert_matches_reference(module, compute_reference, inputs, native):
    """Compares the outputs and all gradients with `compute_reference`: in float64, and in float32 on the kernels."""

    def compute_results(run, device, dtype):
        module_copy = copy.deepcopy(module).to(device, dtype)
        device_inputs = [
            tensor.to(device, dtype).requires_grad_() if tensor.is_floating_point() else tensor.to(device)
            for tensor in inputs
        ]
        return compute_output_and_grads(run(module_copy, *device_inputs), [device_inputs[0], *module_copy.parameters()])

    expected = compute_results(compute_reference, "cpu", torch.float64)
    assert_near(compute_results(type(module).forward, "cpu", torch.float64), expected, 1e-10)
    assert_near(compute_results(type(module).forward, native.device, torch.float32), expected, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm": False, "residual": False},
        {"num_layers": 1, "heads": 2},
        {"value_lag": 1, "output": "last"},
        {"num_layers": 2, "num_relations": 5},
        {"num_layers": 2, "num_relations": 5, "combine": "multiply", "output": "last"},
        {"num_layers": 2, "num_relations": 5, "add_self_loops": True},
    ],
    ids=str,
)
def test_dan(native, options):
    inputs = (torch.randn(9, 6, dtype=torch.float64), make_random_edges(), torch.randint(4, (30,)))
    model = randomize_parameters(DAN(6, **options))
    assert_matches_reference(model, lambda *arguments: compute_dan(*arguments, options), inputs, native)
    assert model(inputs[0].float(), *inputs[1:]).shape == (9, model.out_channels)


def test_relation_pooling_counts_each_relation_once(native):
    class Pooling(RelationPooling):
        def forward(self, hidden, relations, target, edge_type):
            return super().forward(hidden, relations, build_relation_incidence(target, edge_type, 4, 5))

    def compute_reference(pooling, hidden, relations, target, edge_type):
        distinct_relations = [[1, 3], [], [0, 1, 2], []]
        return torch.stack(
            [pool_relations(pooling, row, relations[ids]) for row, ids in zip(hidden, distinct_relations, strict=True)]
        )

    target, edge_type = torch.tensor([[2, 0, 0, 2, 0, 2], [1, 3, 1, 0, 3, 2]])
    inputs = (torch.randn(4, 6).double(), torch.randn(5, 6).double(), target, edge_type)
    assert_matches_reference(randomize_parameters(Pooling(6)), compute_reference, inputs, native)


def compute_distillation_loss(distiller, outputs, embeddings, index, negatives=None):
    """Equations 6 and 7, with a bias."""
    losses = []
    for row, (g, i) in enumerate(zip(outputs, index.tolist(), strict=True)):
        f = [(g @ distiller.lin.weight.T @ e + 0.3).exp() for e in embeddings]
        negative_ids = range(len(f)) if negatives is None else negatives.expand(len(index), -1)[row].tolist()
        losses.append(-(f[i] / (f[i] + sum(f[j] for j in negative_ids if j != i))).log())
    return sum(losses) / len(losses)


@pytest.mark.parametrize("shape", [None, (7,), (5, 7)], ids=["all", "shared", "per row"])
def test_auto_distiller(native, shape):
    inputs = [torch.randn(5, 6).double(), torch.randn(9, 4).double(), torch.tensor([8, 0, 3, 3, 5])]
    negatives = [] if shape is None else [torch.randint(9, shape)]
    assert_matches_reference(
        AutoDistiller(6, 4, num_negatives=None), compute_distillation_loss, inputs + negatives, native
    )


def test_auto_distiller_draws_new_negatives_from_the_whole_table():
    distiller = AutoDistiller(6, 4, num_negatives=7)
    outputs = torch.randn(9, 6)
    embeddings = torch.randn(9, 4)
    torch.manual_seed(1)
    losses = [distiller(outputs, embeddings) for _ in range(2)]
    torch.manual_seed(1)
    expected = [
        compute_distillation_loss(distiller, outputs, embeddings, torch.arange(9), torch.randint(9, (7,)))
        for _ in range(2)
    ]
    assert_near(losses, expected, 1e-5)


def test_the_teacher_gets_no_gradient(native):
    outputs, embeddings = (torch.randn(9, width, device=native.device, requires_grad=True) for width in (6, 4))
    AutoDistiller(6, 4).to(native.device)(outputs, embeddings).backward()
    assert embeddings.grad is None
    assert outputs.grad.any()


def test_an_embedding_learns_only_as_a_neighbour(native):
    """Equation 8: entity 0's loss reaches its neighbours 1 and 2, and neither itself nor the negatives."""
    model = DAN(6, 1).to(native.device)
    distiller = AutoDistiller(6, 6, num_negatives=None).to(native.device)
    embeddings = torch.randn(5, 6, device=native.device, requires_grad=True)
    outputs = model(embeddings, torch.tensor([[1, 2, 0, 0, 3], [0, 0, 1, 2, 4]], device=native.device))
    distiller(outputs[:1], embeddings, torch.tensor([0], device=native.device)).backward()
    assert embeddings.grad.any(1).tolist() == [False, True, True, False, False]
