"""Functions that trace or export a module, and return a callable that accepts inputs of other sizes."""

import io

import torch


def _make_dynamic_shapes(inputs):
    return tuple(dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in inputs)


def _make_input_names(inputs):
    return [f"input_{index}" for index in range(len(inputs))]


def trace_module(module, inputs):
    """Uses `torch.jit.trace`, then saves and loads the result. Saving fails if the trace calls Python code."""
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, inputs), buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


def export_module(module, inputs, strict=False):
    """Uses `torch.export`, and asserts that the program has none of kgfast's custom ops."""
    program = torch.export.export(module, inputs, dynamic_shapes=_make_dynamic_shapes(inputs), strict=strict)
    assert "torch.ops.kgfast" not in program.graph_module.code
    return program.module()


def _load_onnx_model(serialized_model, input_names):
    """Returns a function that runs the model in ONNX Runtime, and returns its first output as a tensor."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(serialized_model, options)

    def run_model(*inputs):
        arrays = {name: tensor.detach().numpy() for name, tensor in zip(input_names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, arrays)[0])

    return run_model


def export_onnx(module, inputs):
    """Uses the ONNX exporter that is based on `torch.export`."""
    input_names = _make_input_names(inputs)
    dynamic_shapes = _make_dynamic_shapes(inputs)
    program = torch.onnx.export(module, inputs, input_names=input_names, dynamic_shapes=dynamic_shapes, verbose=False)
    return _load_onnx_model(program.model_proto.SerializeToString(), input_names)


def export_onnx_by_tracing(module, inputs):
    """Uses the ONNX exporter that is based on TorchScript."""
    input_names = _make_input_names(inputs)
    dynamic_axes = {name: list(range(tensor.dim())) for name, tensor in zip(input_names, inputs, strict=True)}
    buffer = io.BytesIO()
    torch.onnx.export(module, inputs, buffer, input_names=input_names, dynamic_axes=dynamic_axes, dynamo=False)
    return _load_onnx_model(buffer.getvalue(), input_names)
