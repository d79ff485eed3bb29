"""The public layers and ops on a fake GPU, and the tile sizes and dtypes that depend on the GPU."""

import copy
from unittest import mock

import pytest
import torch
from nn.cases import EDGE_FORMATS, LAYERS, assert_near, compute_output_and_grads, make_random_edges

import kgfast
import kgfast.pyg
from kgfast import _budgets
from kgfast.alignment.decoders import CosineMatrix
from kgfast.alignment.models.reflection import compute_alignment_loss
from kgfast.data.edges import Adjacency
from kgfast.nn import neighbor_t
from support.comparison import compute_results, move_arguments
from support.fake_cuda import use_fake_cuda
from support.op_inputs import OP_NAMES, make_loss_inputs, make_op_cases


def move_to_gpu(value):
    if isinstance(value, tuple):
        return tuple(map(move_to_gpu, value))
    return value.to("cuda") if isinstance(value, torch.Tensor | kgfast.Graph) else value


@pytest.mark.parametrize("name", [name for name in LAYERS if "EdgeIndex" not in name])
def test_layer_matches_the_cpu(name):
    make_layer, make_arguments = LAYERS[name]
    layer = make_layer()
    arguments = make_arguments(7, 5, 20)

    def compute_results(layer, arguments):
        out = layer(*arguments)
        return compute_output_and_grads(out, layer.parameters()) if out.requires_grad else [out]

    expected = compute_results(layer, arguments)
    with use_fake_cuda():
        actual = compute_results(layer.cuda(), move_to_gpu(arguments))
        assert all(tensor.is_cuda for tensor in actual)
        assert_near(actual, expected, 1e-5)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("edge_format", ["int32", "uncoalesced", "csr", "csc", "Graph"])
def test_layer_accepts_each_edge_format(gpu, edge_format):
    layer = kgfast.DANLayer(4, 3)
    x = torch.randn(7, 4)
    edges = EDGE_FORMATS[edge_format](make_random_edges(7, 7, 20), (7, 7))
    expected = layer(x, edges)
    assert_near([layer.cuda()(x.cuda(), move_to_gpu(edges))], [expected], 1e-5)


@pytest.mark.parametrize(("transition_name", "sync_count"), [("projection", 1), ("tanh", 3)])
def test_transition_does_not_check_its_own_ids(gpu, transition_name, sync_count):
    """The remaining syncs read data-dependent shapes: the distinct messages, and each relation's row count."""
    x, graph = move_to_gpu(LAYERS["Aggregator mean"][1](7, 5, 20))
    transition = kgfast.nn.Transition(4, 3, transition_name).cuda()
    gpu.syncs.clear()
    transition(x, graph).replace_values(x.new_zeros(graph.num_edges, 4))
    assert len(gpu.syncs) == sync_count, gpu.syncs


@pytest.mark.parametrize(("name", "max_op_count"), [("GATConv", 35), ("GATv2Conv", 49), ("TransformerConv", 35)])
def test_a_training_step_on_new_edges_syncs_once(gpu, name, max_op_count):
    layer = getattr(kgfast.pyg, name)(8, 4, heads=2).cuda()
    x = torch.randn(20, 8).cuda().requires_grad_()
    edge_index = torch.tensor([[0, 1, 2, 2, 7], [1, 2, 2, 5, 0]]).cuda()  # with a self-loop
    grad_output = torch.randn(20, 8).cuda()
    gpu.syncs.clear()
    gpu.launched_ops.clear()
    torch.autograd.grad(layer(x, edge_index), [x, *layer.parameters()], grad_output)
    assert len(gpu.syncs) == 1, gpu.syncs
    assert gpu.launched_ops.count("kgfast::sort_edges") == 2
    assert len(gpu.launched_ops) <= max_op_count, gpu.launched_ops


@pytest.mark.parametrize("name", OP_NAMES)
def test_op_does_not_sync(gpu, name):
    op, arguments = make_op_cases()[name]
    expected = compute_results(op, move_arguments(arguments, "cpu"))
    arguments = move_arguments(arguments, "cuda")
    gpu.syncs.clear()
    op(**arguments).sum().backward()
    assert not gpu.syncs
    assert any(op_name.startswith("kgfast::") for op_name in gpu.launched_ops)
    torch.testing.assert_close(compute_results(op, arguments), expected)


@pytest.mark.parametrize("name", ["edge_orders", "cached_graph", "cached_incidence"])
def test_ops_that_sort_edges_are_excluded_from_cuda_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.kgfast, name).default.tags


@pytest.mark.parametrize(("gibibytes", "tile_count"), [(0, 16), (4, 4), (80, 1)])
def test_tiles_grow_with_the_gpus_memory(monkeypatch, gibibytes, tile_count):
    monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", 256 * 256)
    with use_fake_cuda(memory=gibibytes << 30) as gpu:
        kgfast.info_nce(**move_arguments(make_loss_inputs("all", rows=16 * 256, keys=256, width=2), "cuda"))
        vectors = torch.randn(16 * 256, 2, device="cuda")
        ids = torch.arange(16 * 256)
        cosines = CosineMatrix(vectors, ids, vectors, ids[:256])
        adjacency = Adjacency(torch.zeros(0, 3, dtype=torch.int64, device="cuda"), 2048, 1)
        query_tiles = adjacency.split_into_query_tiles(ids[:256].cuda())
        assert gpu.launched_ops.count("kgfast::info_nce_tile") == len([*cosines]) == len([*query_tiles]) == tile_count


def test_half_precision_products_are_aligned_for_tensor_cores(gpu):
    vectors = torch.randn(40, 768).bfloat16()
    index = torch.arange(16)

    def compute_results(device):
        rows = vectors.to(device).requires_grad_()
        device_index = index.to(device)
        loss = compute_alignment_loss(rows, device_index, device_index + 16, device_index + 24, 3.0)
        narrow_rows = rows[:, :99].float().detach()
        [(_, tile)] = CosineMatrix(narrow_rows, index, narrow_rows, index[:5], dtype=torch.bfloat16)
        return [*compute_output_and_grads(loss, [rows]), tile]

    actual = compute_results("cuda")
    products = [operands for operands in gpu.matmul_operands if operands[0].dtype == torch.bfloat16]
    assert len(products) == 4
    assert all(max(matrix.stride()) % 8 == 0 for operands in products for matrix in operands)
    assert_near(actual, compute_results("cpu"), 2e-2)


def test_a_gpu_without_bfloat16_multiplies_in_float32():
    arguments = make_loss_inputs("shared", dtype=torch.bfloat16)
    with use_fake_cuda(capability=(7, 5)) as gpu:
        compute_results(kgfast.info_nce, move_arguments(arguments, "cuda"))
    assert {matrix.dtype for operands in gpu.matmul_operands for matrix in operands} == {torch.float32}


def test_transformer_splits_batches_above_the_cuda_attention_limit(gpu, monkeypatch):
    layer = neighbor_t.NeighborTransformer(2, 2, dropout=1e-9).cuda()
    sequences = torch.randn(65_540, 2, 6, device="cuda")
    mask = torch.rand(65_540, 2, device="cuda") < 0.9
    with torch.no_grad():
        torch.testing.assert_close(
            layer._apply_attention(sequences, mask)[-9:], layer._apply_attention(sequences[-9:], mask[-9:])
        )
        monkeypatch.setattr(neighbor_t, "_MAX_CUDA_BATCH_SIZE", 65_536)
        with pytest.raises(RuntimeError, match="batch size"):
            layer._apply_attention(sequences, mask)


def test_copied_lstm_flattens_its_parameters_for_cudnn():
    layer = kgfast.Aggregator(4, 3, pooling="lstm")
    with mock.patch.object(torch.nn.LSTM, "flatten_parameters", autospec=True) as flatten:
        copied = copy.deepcopy(layer)
    flatten.assert_called_once_with(copied.lstm)
