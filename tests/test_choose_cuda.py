"""How the build chooses nvcc, tested with fake nvcc scripts."""

import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow

CMAKE = shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake")
SCRIPT = f"""
cmake_minimum_required(VERSION 3.24)
include("{Path(__file__).parents[1]}/csrc/choose_cuda.cmake")
kgfast_choose_cuda()
message("${{nvcc}}|${{architectures}}|${{cuda_note}}")
"""
NVCC = """#!/bin/sh
case "$*" in
  *--version*) echo "Cuda compilation tools, release {version}, V{version}.1"; exit;;
  {required_arguments}) ;;
  *) echo "host_config.h:143:2: error: #error -- unsupported GNU version! [gcc; 14]" >&2; exit 1;;
esac
case "$*" in {unsupported}) echo "nvcc fatal : Unsupported gpu architecture" >&2; exit 1;; esac
"""
ALL_ARCHITECTURES = "75-real;80-real;90;100-real;120-real"


@pytest.fixture
def create_toolkit(tmp_path):
    def write_fake_nvcc(directory, version="13.0", unsupported="*sm_70*", required_arguments="*"):
        nvcc = tmp_path / directory / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(NVCC.format(version=version, unsupported=unsupported, required_arguments=required_arguments))
        nvcc.chmod(0o755)
        return nvcc

    return write_fake_nvcc


@pytest.fixture
def choose_cuda(tmp_path):
    """Returns a function that runs `kgfast_choose_cuda` with search paths only inside `tmp_path`."""
    (tmp_path / "choose.cmake").write_text(SCRIPT)

    def run_cmake(**environment):
        directories = {"CUDA_HOME": "home", "CUDA_PATH": "other path", "KGFAST_CUDA_DEFAULT_ROOT": "default"}
        defaults = {name: tmp_path / directory for name, directory in (directories | {"PATH": "path/bin"}).items()}
        command = [CMAKE, "-P", "choose.cmake"]
        process = subprocess.run(command, cwd=tmp_path, env=defaults | environment, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(" ".join(process.stderr.split()))
        return SimpleNamespace(
            **dict(zip(("nvcc", "architectures", "note"), process.stderr.strip().split("|"), strict=True))
        )

    return run_cmake


def test_nvcc_search_order(create_toolkit, choose_cuda):
    assert choose_cuda().nvcc == "" and "no nvcc was found" in choose_cuda().note
    with pytest.raises(RuntimeError, match="KGFAST_CUDA is ON, but no nvcc was found"):
        choose_cuda(KGFAST_CUDA="ON")
    for directory in ("default", "other path", "home", "path"):
        nvcc = create_toolkit(directory)
        assert vars(choose_cuda()) == {"nvcc": str(nvcc), "architectures": ALL_ARCHITECTURES, "note": ""}
    explicit_nvcc = create_toolkit("explicit_nvcc")
    assert choose_cuda(CUDACXX=f"{explicit_nvcc} -w").nvcc == f"{explicit_nvcc};-w"
    assert vars(choose_cuda(CUDACXX="typo")) == {
        "nvcc": "",
        "architectures": "",
        "note": "CUDACXX is typo, which was not found",
    }
    assert vars(choose_cuda(KGFAST_CUDA="off")) == {"nvcc": "", "architectures": "", "note": "KGFAST_CUDA was OFF"}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"version": "11.5"}, "is version 11.5, and kgfast needs 12.0"),
        ({"version": "?"}, "does not run as nvcc"),
        ({"required_arguments": "*-ccbin=g++-12*"}, "unsupported GNU version"),
        ({"unsupported": "*sm_*"}, "does not know sm_75, sm_80"),
    ],
)
def test_unusable_nvcc_is_skipped_and_the_reason_is_reported(create_toolkit, choose_cuda, fault, reason):
    broken_nvcc = create_toolkit("path", **fault)
    result = choose_cuda()
    assert result.nvcc == "" and result.note.startswith(str(broken_nvcc)) and reason in result.note
    with pytest.raises(RuntimeError, match=f"KGFAST_CUDA is ON, but .*{reason}"):
        choose_cuda(KGFAST_CUDA="ON")
    working_nvcc = create_toolkit("home")
    assert vars(choose_cuda()) == {"nvcc": str(working_nvcc), "architectures": ALL_ARCHITECTURES, "note": ""}


@pytest.mark.parametrize("setting", [{"CUDAHOSTCXX": "g++-12"}, {"CUDAFLAGS": "-w -ccbin=g++-12"}])
def test_nvcc_is_tried_with_the_users_host_compiler(create_toolkit, choose_cuda, setting):
    create_toolkit("path", required_arguments="*-ccbin=g++-12*")
    assert choose_cuda(**setting).architectures == ALL_ARCHITECTURES


def test_unsupported_architectures_are_skipped_unless_explicitly_required(create_toolkit, choose_cuda):
    nvcc = create_toolkit("path", "12.4", unsupported="*sm_100*|*sm_120*")
    expected = {
        "nvcc": str(nvcc),
        "architectures": "75-real;80-real;90",
        "note": f"{nvcc} does not know sm_100, sm_120",
    }
    assert vars(choose_cuda()) == vars(choose_cuda(KGFAST_CUDA="ON")) == expected
    assert choose_cuda(KGFAST_CUDA_ARCHITECTURES="90a-real;120").architectures == "90a-real"
    with pytest.raises(RuntimeError, match="does not know sm_120"):
        choose_cuda(KGFAST_CUDA="ON", KGFAST_CUDA_ARCHITECTURES="90a-real;120")
