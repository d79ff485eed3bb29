"""The ops under torch.compile."""

import pytest
import torch

import kgfast
from support.comparison import compute_results, move_arguments
from support.op_inputs import make_attention_inputs, make_graph, make_loss_inputs, make_op_cases

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]


@pytest.mark.parametrize("name", ["attention", "mean", "max", "softmax", "rows+smoothing", "shared", "all+smoothing"])
def test_compiles_to_one_graph_for_static_and_dynamic_sizes(native, name):
    for size, dynamic in ((3, False), (4, True), (7, True)):
        op, arguments = make_op_cases(degrees=[size, 0, 140] * size, rows=size, keys=9 + size, count=2 * size)[name]
        # A loss that is not summed has a different backward pass.
        arguments = move_arguments(arguments | ({"reduction": "none"} if name == "shared" else {}), native.device)
        compiled = torch.compile(op, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        native.launched_kernels.clear()
        actual = compute_results(compiled, arguments)
        assert native.launched_kernels
        torch.testing.assert_close(actual, compute_results(op, arguments))
        if not dynamic:
            torch.compiler.reset()


def test_inductor_runs_every_op_in_one_graph(native):
    def run_ops(graph, scores, value, relation):
        # Under torch.compile, an autograd.Function needs aliases to take one tensor as several arguments.
        out = kgfast.neighbor_attention(scores, scores, value, graph, relation=relation, compose="reflect")
        out = (out + kgfast.neighbor_aggregate(value, graph, reduce="max")).flatten(1)
        out = out + kgfast.segment_softmax(out, torch.tensor([0, 2, 6], device=out.device))
        index = torch.arange(6, device=out.device)
        per_row = torch.stack([index.roll(1), index.roll(2)], 1)
        smoothed = kgfast.info_nce(out, out, index.flip(0), exclude=index, label_smoothing=0.1)
        return smoothed + kgfast.info_nce(out, out, index, per_row)

    attention = make_attention_inputs(make_graph([3, 0, 5, 140, 1, 2], sources=6), compose="reflect")
    arguments = {"scores": attention["key_score"]} | {name: attention[name] for name in ("graph", "value", "relation")}
    arguments = move_arguments(arguments, native.device)
    actual = compute_results(torch.compile(run_ops, fullgraph=True), arguments)
    assert {"gather", "gather_max", "segment_softmax", "info_nce_rows", "info_nce_tile"} <= set(native.launched_kernels)
    torch.testing.assert_close(actual, compute_results(run_ops, arguments), rtol=1e-4, atol=1e-4)


def test_compiled_dropout_and_weights(native):
    arguments = move_arguments(make_attention_inputs(), native.device) | {"dropout": 0.5, "return_weights": True}
    compiled = torch.compile(kgfast.neighbor_attention, fullgraph=True, backend="aot_eager")
    torch.manual_seed(1)
    actual = compute_results(compiled, arguments)
    second_call = compute_results(compiled, arguments)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, compute_results(kgfast.neighbor_attention, arguments))
    assert not torch.equal(actual["output 1"], second_call["output 1"])


def test_compiled_code_obeys_use_backend(native):
    op, arguments = make_op_cases()["attention"]
    arguments = move_arguments(arguments, native.device)
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    with kgfast.use_backend("reference"):
        expected = compiled(**arguments)
    assert not native.launched_kernels
    torch.testing.assert_close(compiled(**arguments), expected)


def test_compiled_code_checks_indices():
    arguments = make_loss_inputs("rows")
    arguments["negatives"][0, 0] = 29
    with pytest.raises(IndexError, match="negatives"):
        torch.compile(kgfast.info_nce, fullgraph=True, backend="aot_eager")(**arguments)
