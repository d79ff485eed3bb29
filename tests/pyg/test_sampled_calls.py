"""The drop-in layers against PyG's, on randomly sampled options and inputs."""

import random

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg_nn
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

import kgfast
from kgfast import pyg as drop_ins
from support.drop_ins import LAYER_NAMES, assert_same, compute_results, randomize_biases

SAMPLE_COUNT = 80

pytestmark = pytest.mark.filterwarnings("ignore:Sparse|.*torch-scatter")


class CallSampler:
    """Samples a layer's options and inputs.

    Attributes:
        layer_options: Keyword arguments for the constructor.
        arguments: Positional arguments for `forward`.
        call_options: Keyword arguments for `forward`.
        is_fused: Whether the drop-in must run the kernels for this call.
    """

    def __init__(self, name, seed, dtype, device):
        self.name = name
        self.rng = random.Random(seed)
        self.dtype = dtype
        self.device = device
        self.call_options = {}

        self.sample_graph()
        self.sample_common_options()
        if name == "RGCNConv":
            self.arguments = self.sample_rgcn_arguments()
            return
        self.sample_attention_options()
        edge_attr = self.sample_edge_attr()
        self.call_options["return_attention_weights"] = self.rng.choice([None, None, False, True])
        if name == "GATConv" and (self.x_format == "sources only" or self.flip_coin(0.3)):
            self.call_options["size"] = self.size
        self.arguments = (self.x, self.sample_edge_format(edge_attr), edge_attr)

    def flip_coin(self, probability=0.5):
        return self.rng.random() < probability

    def make_features(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device, requires_grad=True)

    def sample_graph(self):
        """The edges have self-loops, duplicates and isolated nodes. Some graphs have a hub, and some have no edge."""
        extra_format = "sources only" if self.name == "GATConv" else "single"
        self.x_format = self.rng.choice(["single", "single", "pair", "pair", extra_format])
        self.size = (9, 9) if self.x_format == "single" else self.rng.choice([(9, 5), (6, 11)])
        self.target_width = 6 if self.x_format == "pair" and self.flip_coin() else 4
        num_sources, num_targets = self.size
        x_src = self.make_features(num_sources, 4)
        x_dst = self.make_features(num_targets, self.target_width)
        self.x = {"single": x_src, "pair": (x_src, x_dst), "sources only": (x_src, None)}[self.x_format]

        num_edges = self.rng.choice([0, 1, 30, 30, 30, 30, 400])
        source = torch.randint(num_sources, (num_edges,))
        target = (torch.rand(num_edges) ** 3 * num_targets).long()
        self.edge_index = torch.stack([source, target]).to(self.device)

    def sample_common_options(self):
        options = self.layer_options = {}
        options["in_channels"] = (4, self.target_width) if self.target_width != 4 or self.flip_coin(0.3) else 4
        options["bias"] = self.flip_coin(0.7)
        if self.flip_coin(0.3):
            options["aggr"] = self.rng.choice(["add", "sum", "mean", "mean", "max"])
        if self.x_format == "single" and self.flip_coin(0.15):
            options["flow"] = "target_to_source"
        self.is_fused = options.get("aggr") != "max" and "flow" not in options

    def sample_rgcn_arguments(self):
        options = self.layer_options
        options |= {"out_channels": 6, "num_relations": 5}
        options |= {"root_weight": self.flip_coin(0.7), "is_sorted": self.flip_coin()}
        options |= self.rng.choice([{}, {"num_bases": 3}, {"num_blocks": 2}])
        is_single = self.x_format == "single"
        x = self.x
        if "num_blocks" not in options and self.flip_coin(0.3):  # featureless nodes
            options["in_channels"] = self.size[0] if is_single else self.size
            source_ids, target_ids = (torch.randint(count, (count,), device=self.device) for count in self.size)
            x_src = self.rng.choice([None, source_ids])
            x = x_src if is_single else (x_src, target_ids)
        edges = self.edge_index
        if is_single and self.flip_coin():  # the hubs become sources, so grouping by source gives fewer pairs
            edges = edges.flip(0)
        edges = self.rng.choice([edges, edges, EdgeIndex(edges, sparse_size=self.size)])
        return x, edges, torch.randint(4, edges.shape[1:], device=self.device).sort().values

    def sample_attention_options(self):
        options = self.layer_options
        options["out_channels"] = self.rng.choice([1, 3, 8, 32])
        options["heads"] = self.rng.choice([1, 2, 4])
        options["concat"] = self.flip_coin(0.7)
        options["dropout"] = self.rng.choice([0.0, 0.0, 0.4, 0.4, 1.0])
        options["edge_dim"] = self.rng.choice([None, None, None, 1, 3, -1])
        if self.flip_coin(0.2):
            options["in_channels"] = -1 if self.target_width == 4 else (-1, -1)
        if self.name == "TransformerConv":
            options["beta"] = self.flip_coin()
            options["root_weight"] = self.flip_coin(0.7)
            return
        options["negative_slope"] = self.rng.choice([0.2, 0.0, -0.5, 2.0])
        options["add_self_loops"] = self.flip_coin(0.6)
        options["residual"] = self.flip_coin()
        # PyG fails on a reduction if there are more targets than sources.
        reductions = ["mean", "add", "max", "min", "mul"] if self.size[0] >= self.size[1] else []
        options["fill_value"] = self.rng.choice([*reductions, 0.5, torch.tensor([2.0], dtype=self.dtype)])
        if self.name == "GATv2Conv":
            options["share_weights"] = self.target_width == 4 and self.flip_coin()

    def sample_edge_attr(self):
        edge_dim = self.layer_options["edge_dim"]
        is_transformer = self.name == "TransformerConv"  # it requires a 2-D `edge_attr` if it has an `edge_dim`
        if not edge_dim or not (is_transformer or self.flip_coin(0.8)):
            return None
        num_edges = self.edge_index.shape[1]
        self.is_fused &= self.name != "GATv2Conv" and num_edges > 0
        if edge_dim == 1 and not is_transformer and self.flip_coin():
            return self.make_features(num_edges)
        return self.make_features(num_edges, max(edge_dim, 1))

    def sample_edge_format(self, edge_attr):
        """Returns `edge_index` as a tensor, an `EdgeIndex` or a sparse matrix."""
        edge_format = self.rng.choice(["tensor"] * 5 + ["EdgeIndex", "csr", "coo"])
        if edge_format == "EdgeIndex":
            self.is_fused &= self.x_format != "sources only"
            return EdgeIndex(self.edge_index, sparse_size=self.size)
        allows_matrix = self.x_format == "single" and edge_attr is None and "flow" not in self.layer_options
        if edge_format == "tensor" or not allows_matrix:
            return self.edge_index
        self.call_options["return_attention_weights"] = None
        self.is_fused &= edge_format == "csr" and self.layer_options["dropout"] == 0
        to_matrix = to_torch_csr_tensor if edge_format == "csr" else to_torch_coo_tensor
        return to_matrix(self.edge_index.flip(0), size=self.size)


def make_layers(name, options, seed):
    """Returns PyG's layer and the drop-in, with equal parameters."""
    layers = []
    for module in (pyg_nn, drop_ins):
        torch.manual_seed(seed)
        layers.append(randomize_biases(getattr(module, name)(**options)))
    return layers


def check_sampled_calls(name, dtype, device, pyg_forward_calls):
    for seed in range(SAMPLE_COUNT):
        call = CallSampler(name, seed, dtype, device)
        original, layer = make_layers(name, call.layer_options, seed)
        try:
            expected = compute_results(original.to(device, dtype), call.arguments, call.call_options)
            actual = compute_results(layer.to(device, dtype), call.arguments, call.call_options)
            assert_same(actual, expected, dtype)
            assert (layer not in pyg_forward_calls) == call.is_fused
        except Exception as error:
            error.add_note(f"seed {seed}: {call.layer_options}, {call.call_options}")
            raise


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_sampled_calls_match_pyg_on_the_kernels(name, native, pyg_forward_calls):
    check_sampled_calls(name, torch.float32, native.device, pyg_forward_calls)
    assert ("edge_scores" in native.launched_kernels) == (name in ("GATv2Conv", "TransformerConv"))
    assert "gather" in native.launched_kernels


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_sampled_calls_match_pyg_in_float64(name, pyg_forward_calls):
    check_sampled_calls(name, torch.float64, "cpu", pyg_forward_calls)


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_graph_input_matches_pyg_on_its_edge_index(name, pyg_forward_calls):
    for seed in range(SAMPLE_COUNT // 2):
        call = CallSampler(name, seed, torch.float32, "cpu")
        x, edge_index, edge_input = call.arguments  # `edge_input` is `edge_attr` or `edge_type`
        if type(edge_index) is not torch.Tensor or edge_index.layout != torch.strided:
            continue
        edge_type = edge_input if name == "RGCNConv" and seed % 2 else None
        graph = kgfast.Graph.from_edge_index(edge_index, call.size, edge_type)
        original, layer = make_layers(name, call.layer_options, seed)
        expected = compute_results(original, call.arguments, call.call_options)
        call.call_options.pop("size", None)  # the graph has it
        actual = compute_results(layer, (x, graph, edge_input if edge_type is None else None), call.call_options)
        assert_same(actual, expected)
        assert (layer not in pyg_forward_calls) == call.is_fused
