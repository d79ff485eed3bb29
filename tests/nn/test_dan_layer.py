"""`DANLayer`: numerics, degenerate graphs, lazy initialization and argument checks."""

import copy
import pickle

import pytest
import torch
from nn.cases import (
    EDGE_FORMATS,
    assert_near,
    compute_output_and_grads,
    make_distinct_edges,
    make_random_edges,
    randomize_parameters,
)
from torch.testing import assert_close

from kgfast import DANLayer, Graph
from kgfast.nn._linear_maps import apply_linear_maps

ALL_OPTIONS = {"heads": 2, "edge_dim": 3, "residual": True, "add_self_loops": True}


def compute_results(layer, x, edges, edge_attr, device, dtype):
    layer = copy.deepcopy(layer).to(device, dtype)
    x, edge_attr = (tensor.to(device, dtype).requires_grad_() for tensor in (x, edge_attr))
    out, (_, weights) = layer(x, edges.to(device), edge_attr, return_attention_weights=True)
    return [*compute_output_and_grads(out, [x, edge_attr, *layer.parameters()]), weights]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 0.01), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("options", [{}, {"heads": 3, "concat": False}, {"aggr": "mean"}, ALL_OPTIONS], ids=str)
def test_kernels_agree_with_float64(native, options, dtype, tolerance):
    # With a slope of 1 the LeakyReLU is linear, so rounding a score across zero cannot change its gradient.
    slope = 0.2 if dtype == torch.float32 else 1.0
    case = (
        randomize_parameters(DANLayer(5, 7, negative_slope=slope, **options)),
        torch.randn(9, 5),
        make_random_edges(),
    )
    edge_attr = torch.randn(30, 3)
    actual = compute_results(*case, edge_attr.clone(), native.device, dtype)
    assert {tensor.dtype for tensor in actual} == {dtype}
    assert_near(actual, compute_results(*case, edge_attr, "cpu", torch.float64), tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(native, dtype):
    layer = randomize_parameters(DANLayer(5, 4, negative_slope=1.0, bias=False, **ALL_OPTIONS)).to(native.device)
    inputs = [tensor.to(native.device) for tensor in (torch.randn(9, 5), make_random_edges(), torch.randn(30, 3))]
    with torch.autocast(native.device.type, dtype):
        out = layer(*inputs)
    assert out.dtype == dtype
    assert_near(
        compute_output_and_grads(out, layer.parameters()),
        compute_output_and_grads(layer(*inputs), layer.parameters()),
        0.06,
    )


def test_single_x_uses_the_mean_of_the_neighbours_as_query():
    layer = randomize_parameters(DANLayer(5, 4, heads=2, residual=True)).double()
    x = torch.randn(9, 5, dtype=torch.float64)
    edges = make_random_edges()
    mean = torch.stack([x[edges[0, edges[1] == node]].mean(0).nan_to_num() for node in range(9)])
    assert_close(layer(x, edges), layer((x, mean), edges))
    assert_close(layer((x, None), edges), layer((x, mean), edges))


def test_single_x_makes_each_row_independent_of_its_own_input(native):
    layer = randomize_parameters(DANLayer(5, 4, heads=2, residual=True)).to(native.device)
    x = torch.randn(9, 5, device=native.device)
    edges = make_random_edges().to(native.device)
    edges = edges[:, edges[0] != edges[1]]
    out = layer(x, edges)
    for node in range(8):
        changed = layer(x.index_fill(0, torch.tensor(node, device=native.device), 7.0), edges)
        assert torch.equal(changed[node], out[node])
        assert torch.equal(changed, out) == (node not in edges[0])


def test_no_edges_give_the_bias_and_zero_gradients(native):
    layer = randomize_parameters(DANLayer(5, 4, heads=2, edge_dim=3, residual=True)).to(native.device)
    x = torch.randn(9, 5, device=native.device, requires_grad=True)
    out, (edges, weights) = layer(x, x.new_empty((2, 0), dtype=torch.long), x.new_empty((0, 3)), None, True)
    assert torch.equal(out, layer.bias.expand(9, 8))
    assert (edges.shape, weights.shape) == ((2, 0), (0, 2))
    other_parameters = [parameter for parameter in layer.parameters() if parameter is not layer.bias]
    assert not any(gradient.any() for gradient in compute_output_and_grads(out, [x, *other_parameters])[1:])


def test_no_edges_but_self_loops(native):
    layer = DANLayer(5, 4, edge_dim=3, add_self_loops=True).to(native.device)
    x = torch.randn(9, 5).to(native.device)
    assert_close(layer(x, x.new_empty((2, 0), dtype=torch.long), x.new_empty((0, 3))), layer.lin_src(x))


@pytest.mark.parametrize("size", [(0, 0), (0, 3), (3, 0)])
def test_no_nodes(size):
    layer = DANLayer(5, 4, **ALL_OPTIONS)
    x = tuple(torch.zeros(count, 5, requires_grad=True) for count in size)
    out = layer(x, torch.empty(2, 0, dtype=torch.long), torch.empty(0, 3))
    out.sum().backward()
    assert torch.equal(out, torch.zeros(size[1], 8))


def test_isolated_last_nodes_keep_their_rows(native):
    layer = randomize_parameters(DANLayer(5, 4)).to(native.device)
    x = torch.randn(12, 5, device=native.device)
    edges = make_random_edges().to(native.device)
    assert_close(layer(x, edges), torch.cat([layer(x[:8], edges), layer.bias.expand(4, 4)]))


def test_dropout_scales_or_zeroes_weights_in_training_only(native):
    layer = DANLayer(5, 1, heads=4, dropout=0.25).to(native.device)
    x = torch.randn(40, 5, device=native.device)
    edges = make_random_edges(40, 40, 500).to(native.device)
    out, (_, dropped_weights) = layer(x, edges, return_attention_weights=True)
    assert_close(out, torch.zeros_like(out).index_add(0, edges[1], dropped_weights * layer.lin_src(x)[edges[0]]))
    assert not torch.equal(layer(x, edges), out)

    out, (_, weights) = layer.eval()(x, edges, return_attention_weights=True)
    assert torch.equal(layer(x, edges), out)
    assert weights.all()
    assert_close(dropped_weights, weights / 0.75 * (dropped_weights != 0))
    assert 0.2 < (dropped_weights == 0).float().mean() < 0.3


def test_output_is_differentiable_by_the_returned_weights(native):
    layer = DANLayer(5, 4, heads=2).to(native.device)
    x = torch.randn(9, 5, device=native.device)
    out, ((source, target), weights) = layer(
        x, make_random_edges(9, 9).to(native.device), return_attention_weights=True
    )
    grad_output = torch.randn_like(out)
    expected = (grad_output[target] * layer.lin_src(x)[source]).view(-1, 2, 4).sum(2)
    torch.testing.assert_close(torch.autograd.grad(out, weights, grad_output)[0], expected)


def test_gradient_retained_by_a_hook_is_not_modified():
    layer = DANLayer(5, 4)
    retained_gradients = []
    layer.lin_src.register_full_backward_hook(
        lambda _, grads, __: retained_gradients.extend([grads[0], grads[0].clone()])
    )
    layer(torch.randn(9, 5, requires_grad=True), make_random_edges(9, 9)).square().sum().backward()
    assert torch.equal(*retained_gradients)


@pytest.mark.parametrize("num_nodes", [5, 64, 77])
@pytest.mark.parametrize("passes_input_through", [False, True])
def test_fused_linear_maps_match_separate_ones(num_nodes, passes_input_through):
    x, wide_weight, bias, narrow_weight = (
        torch.randn(shape, requires_grad=True) for shape in ((num_nodes, 6), (40, 6), (40,), (2, 6))
    )
    actual = apply_linear_maps(x, *[(None, None)] * passes_input_through, (wide_weight, bias), (narrow_weight, None))
    expected = (*[x] * passes_input_through, x @ wide_weight.T + bias, x @ narrow_weight.T)

    def compute_gradients(outputs):
        loss = sum(output.sin().sum() for output in outputs)
        return torch.autograd.grad(loss, (x, wide_weight, bias, narrow_weight))

    assert_near(compute_gradients(actual), compute_gradients(expected), 1e-5)


def test_return_attention_weights_false_returns_only_the_output():
    assert DANLayer(5, 4)(torch.randn(9, 5), make_random_edges(), return_attention_weights=False).shape == (9, 4)


@pytest.mark.parametrize("in_channels", [-1, (-1, -1), (5, -1), (-1, 6)])
def test_lazy_widths_come_from_the_first_call(in_channels):
    layer = DANLayer(in_channels, 4, heads=2, edge_dim=-1, residual=True)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    inputs = ((torch.randn(9, 5), torch.randn(7, 6)), make_random_edges(9, 7), torch.randn(30, 3))
    layer(*inputs).square().sum().backward()
    before = copy.deepcopy(layer.state_dict())
    optimizer.step()
    assert not any(torch.equal(before[name], parameter) for name, parameter in layer.named_parameters())

    non_lazy = DANLayer((5, 6), 4, heads=2, edge_dim=3, residual=True)
    non_lazy.load_state_dict(layer.state_dict())
    assert torch.equal(non_lazy(*inputs), layer(*inputs))


@pytest.mark.parametrize("widths", [(5, 5), (5, 6)])
def test_loading_into_a_lazy_layer(widths):
    trained = randomize_parameters(DANLayer(widths, 4, residual=True))
    lazy = DANLayer(-1, 4, residual=True)
    lazy.load_state_dict(trained.state_dict())
    inputs = ((torch.randn(9, 5), None), make_random_edges())
    assert torch.equal(lazy(*inputs), trained(*inputs))


@pytest.mark.parametrize("in_channels", [-1, (-1, -1), (5, -1), (-1, 6)])
def test_lazy_layer_without_target_features(in_channels):
    layer = DANLayer(in_channels, 4, residual=True)
    inputs = ((torch.randn(9, 5), None), make_random_edges(9, 7), None, (9, 7))
    out = layer(*inputs)
    non_lazy = DANLayer((5, 6) if in_channels == (-1, 6) else 5, 4, residual=True)
    non_lazy.load_state_dict(layer.state_dict())
    assert torch.equal(out, non_lazy(*inputs))


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("edge_format", ["int64", "EdgeIndex", "csr", "Graph"])
def test_reversed_flow_is_the_layer_on_reversed_edges(native, edge_format, bounded):
    default_layer = randomize_parameters(DANLayer(5, 4, residual=True, bounded=bounded)).to(native.device)
    reversed_layer = DANLayer(5, 4, residual=True, bounded=bounded, flow="target_to_source").to(native.device)
    reversed_layer.load_state_dict(default_layer.state_dict())
    x = torch.randn(9, 5, device=native.device)
    edges = make_distinct_edges(7, 9).to(native.device)
    assert_close(
        reversed_layer(x, EDGE_FORMATS[edge_format](edges, (7, 9)), size=(9, 7)),
        default_layer(x, edges.flip(0), size=(9, 7)),
    )
    assert_close(reversed_layer(x, EDGE_FORMATS[edge_format](edges, (9, 9))), default_layer(x, edges.flip(0)))


def test_single_sparse_x():
    layer = randomize_parameters(DANLayer(5, 4, residual=True, bounded=True))
    x = torch.randn(9, 5).relu()
    edges = make_random_edges()
    assert_close(layer(x.to_sparse(), edges), layer(x, edges))


def test_a_lazy_layer_can_be_saved_and_converted_before_its_first_call():
    layer = DANLayer(-1, 4)
    layer.load_state_dict(DANLayer(-1, 4).state_dict())
    assert layer.double()(torch.randn(9, 5, dtype=torch.float64), make_random_edges()).dtype == torch.float64


def test_a_lazy_layer_first_called_under_inference_mode_can_train():
    layer = DANLayer(-1, 4)
    x = torch.randn(9, 5, requires_grad=True)
    edges = make_random_edges()
    with torch.inference_mode():
        layer(x, edges)
    layer(x, edges).square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("in_channels", [5, -1])
def test_reset_parameters_changes_every_parameter(in_channels):
    layer = DANLayer(in_channels, 4, **ALL_OPTIONS)
    original = randomize_parameters(DANLayer(5, 4, **ALL_OPTIONS))
    layer.load_state_dict(original.state_dict())
    layer.reset_parameters()
    assert not any(map(torch.equal, layer.parameters(), original.parameters()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("in_channels", [5, -1])
def test_copies_are_independent(duplicate, in_channels):
    layer = DANLayer(in_channels, 4, **ALL_OPTIONS)
    x = torch.randn(9, 5)
    edges = make_random_edges()
    copy_before_call = duplicate(layer)
    out = layer(x, edges)
    copy_after_call = duplicate(layer)
    assert torch.equal(copy_after_call(x, edges), out)
    for layer_copy in (copy_before_call, copy_after_call):
        layer_copy(x, edges)
        layer_copy.reset_parameters()
        assert not torch.equal(layer_copy(x, edges), out)
    assert torch.equal(layer(x, edges), out)


@pytest.mark.parametrize(
    ("error", "name", "options"),
    [
        (ValueError, "in_channels", {"in_channels": 0}),
        (ValueError, "in_channels", {"in_channels": (5, -2)}),
        (ValueError, "in_channels", {"in_channels": (5, 5, 5)}),
        (ValueError, "out_channels", {"out_channels": 0}),
        (ValueError, "heads", {"heads": 0}),
        (ValueError, "dropout", {"dropout": 1.5}),
        (ValueError, "edge_dim", {"edge_dim": -3}),
        (ValueError, "fill_value", {"fill_value": "median"}),
        (ValueError, "maximum", {"aggr": "maximum"}),
        (ValueError, "flow", {"flow": "backwards"}),
    ],
)
def test_bad_constructor_arguments(error, name, options):
    with pytest.raises(error, match=name):
        DANLayer(**{"in_channels": 5, "out_channels": 4, **options})


@pytest.mark.parametrize("add_self_loops", [False, True])
@pytest.mark.parametrize(
    ("error", "name", "arguments"),
    [
        (TypeError, "x", {"x": None}),
        (TypeError, "x", {"x": (torch.ones(9, 5),)}),
        (TypeError, "x", {"x": torch.ones(9, 5, dtype=torch.long)}),
        (TypeError, "x", {"x": torch.ones(9, 5, dtype=torch.float64)}),
        (ValueError, "x", {"x": torch.ones(2, 9, 5)}),
        (ValueError, "x", {"x": torch.ones(9, 6)}),
        (ValueError, r"x\[1\]", {"x": (torch.ones(9, 5), torch.ones(9, 6))}),
        (TypeError, "edge_index", {"edge_index": [[0, 1], [1, 2]]}),
        (TypeError, "edge_index", {"edge_index": torch.ones(2, 2)}),
        (ValueError, "edge_index", {"edge_index": torch.ones(3, 2, dtype=torch.long)}),
        (ValueError, "edge_index", {"edge_index": torch.ones(9).to_sparse()}),
        (ValueError, "edge_index", {"edge_index": torch.eye(8).to_sparse()}),
        (TypeError, "edge_index", {"edge_index": torch.eye(9).to_sparse_bsr((3, 3))}),
        (ValueError, "edge_index", {"edge_index": Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]))}),
        (IndexError, "edge_index", {"edge_index": torch.tensor([[0, 9], [1, 2]])}),
        (IndexError, "edge_index", {"edge_index": torch.tensor([[0, 1], [1, -1]])}),
        (IndexError, "edge_index", {"edge_index": torch.tensor([[0, 9], [1, 9]])}),
        (ValueError, "edge_attr", {"edge_attr": torch.ones(5, 3)}),
        (ValueError, "edge_attr", {"edge_attr": torch.ones(2, 4)}),
        (ValueError, "edge_attr", {"edge_attr": torch.ones(2)}),
        (TypeError, "edge_attr", {"edge_attr": torch.ones(2, 3, dtype=torch.long)}),
        (ValueError, "size", {"size": (8, 9)}),
        (TypeError, "size", {"size": 9}),
    ],
)
def test_bad_forward_arguments(error, name, arguments, add_self_loops):
    layer = DANLayer(5, 4, edge_dim=3, add_self_loops=add_self_loops)
    with pytest.raises(error, match=f"^{name}"):
        layer(**{"x": torch.ones(9, 5), "edge_index": torch.tensor([[0, 1], [1, 2]]), **arguments})


def test_single_x_must_fit_both_widths():
    with pytest.raises(ValueError, match=r"^x must"):
        DANLayer((5, 6), 4)(torch.ones(9, 5), make_random_edges())


@pytest.mark.parametrize("options", [{}, {"concat": False, "residual": True}, {"heads": 2}, {"bounded": True}], ids=str)
def test_projecting_after_the_sum_gives_the_same_result(native, options):
    layer = randomize_parameters(DANLayer(4, 6, **options)).to(native.device)
    x = [torch.randn(row_count, 4, device=native.device, requires_grad=True) for row_count in (9, 3)]
    edges = torch.stack([torch.randint(9, (20,)), torch.randint(2, (20,))]).to(native.device)
    assert layer._should_project_after_sum(*x) == options.keys().isdisjoint({"heads", "bounded"})
    actual = compute_output_and_grads(layer(tuple(x), edges), [*x, *layer.parameters()])
    projected_inputs = []
    layer.lin_src.register_forward_hook(lambda _, inputs, out: projected_inputs.append(inputs[0]))
    assert_close(actual, compute_output_and_grads(layer(tuple(x), edges), [*x, *layer.parameters()]))
    assert projected_inputs[0] is x[0]
