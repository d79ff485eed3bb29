import os
import subprocess
import sys

import pytest
import torch

import kgfast
from kgfast import _native
from support.op_inputs import make_softmax_inputs


def run_python(code, directory, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)


def test_python_and_the_extension_agree_on_constants():
    for name in ("CHUNK_EDGES", "TILE_ALIGNMENT", "CHANNELS_PER_BLOCK"):
        assert getattr(_native, name) == getattr(_native._C, name)


def test_backend_info():
    info = kgfast.backend_info()
    assert info["native"] and info["cpu_isa"] in info["cpu_isas"]
    assert info["threads"] == torch.get_num_threads()
    assert info["cuda_usable"] == (info["cuda_reason"] is None)
    assert info["cuda_compiled"] or os.environ.get("KGFAST_CUDA") != "ON"


def test_kernels_use_torchs_thread_pool():
    assert _native._parallel_for


def test_use_backend_nests_and_restores(native):
    arguments = [tensor.to(native.device) for tensor in make_softmax_inputs().values()]
    with pytest.raises(KeyError), kgfast.use_backend("reference"):
        with kgfast.use_backend("native"):
            kgfast.segment_softmax(*arguments)
        kgfast.segment_softmax(*arguments)
        assert len(native.launched_kernels) == 1
        raise KeyError
    assert kgfast.backend_info()["backend"] == "native"
    with pytest.raises(ValueError, match="'fast'"), kgfast.use_backend("fast"):
        pass


@pytest.mark.slow
def test_a_new_process_uses_the_forced_instruction_set_and_does_not_import_pyg(tmp_path):
    code = "import sys, kgfast; print(kgfast.backend_info()['cpu_isa'], 'torch_geometric' in sys.modules)"
    assert run_python(code, tmp_path, KGFAST_CPU_ISA="baseline").stdout == "baseline False\n"


def test_an_unknown_instruction_set_is_rejected(monkeypatch):
    monkeypatch.setenv("KGFAST_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match="can run only: baseline"):
        _native._select_cpu_backend()


@pytest.mark.slow
def test_without_the_extension_ops_warn_and_run_on_torch(tmp_path):
    process = run_python(
        "import sys; sys.modules['kgfast._C'] = None; import kgfast, torch;"
        "print(kgfast.backend_info()['native'], kgfast.segment_softmax(torch.ones(2), torch.tensor([0, 2])).tolist())",
        tmp_path,
    )
    assert process.stdout == "False [0.5, 0.5]\n"
    assert "running on plain torch" in process.stderr


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.empty(3), "out has the wrong size"),
        (torch.empty(4).half(), "out has the wrong dtype"),
        (torch.empty(5)[1:], "out must be contiguous and aligned"),
        (torch.empty(4, device="meta"), "out is on meta"),
    ],
)
def test_launch_rejects_an_invalid_output_tensor(out, message):
    inputs = {"input": torch.ones(4), "ptr": torch.tensor([0, 4]), "edges": 4, "heads": 1}
    with pytest.raises(ValueError, match=message):
        _native.launch_kernel("segment_softmax", torch.device("cpu"), {"out": out}, **inputs)


@pytest.mark.skipif(not kgfast.backend_info()["cuda_compiled"], reason="built without CUDA")
def test_cuda_launch_with_no_device_raises(tmp_path):
    process = run_python(
        "import torch; from kgfast import _native, segment_softmax; _native._cpu_backend = _native._cuda_backend;"
        "segment_softmax(torch.ones(2), torch.tensor([0, 2]))",
        tmp_path,
        CUDA_VISIBLE_DEVICES="",
    )
    assert "RuntimeError: CUDA error" in process.stderr
