import re
import subprocess
import sys
from pathlib import Path

import pytest

import kgfast


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux and GCC")
def test_every_kernel_passes_under_sanitizers_and_cuda_source_passes_on_fibers():
    process = subprocess.run([sys.executable, Path(__file__).with_name("run.py"), "-v"], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-6000:]
    for backend in (*kgfast.backend_info()["cpu_isas"], "simt"):
        for op in ("neighbor_attention", "neighbor_aggregate", "segment_softmax", "info_nce", "sort_edges"):
            assert re.search(rf"test_{op}\.py::.*\[{backend}\b.* PASSED", process.stdout), (
                f"{op} did not run on {backend}"
            )
    for backend in kgfast.backend_info()["cpu_isas"]:
        assert re.search(rf"test_fused_step\.py::.*\[{backend}\b.* PASSED", process.stdout), f"no dan_step on {backend}"
