"""Runs the kernel tests under AddressSanitizer and UBSan: each CPU instruction set, and the CUDA source on fibers.

    python tests/simt/run.py [pytest arguments, such as -k simt]
    python tests/simt/run.py --build    # and run nothing

It needs Linux and GCC 12 or later, but no GPU and no CUDA toolkit. The build directory is build/sanitized.
"""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIRECTORY = ROOT / "build" / "sanitized" / sys.implementation.cache_tag
COMPILER = "g++"


def build_extension():
    # cmake and ninja may have come from pip, into an environment that is not activated.
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    settings = {
        "CMAKE_CXX_COMPILER": COMPILER,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(
        ["cmake", "-S", Path(__file__).parent, "-B", BUILD_DIRECTORY, "-GNinja", *definitions],
        check=True,
        env=environment,
    )
    subprocess.run(
        ["cmake", "--build", BUILD_DIRECTORY, "--parallel", str(os.cpu_count())], check=True, env=environment
    )


def restart_with_sanitizers():
    # Unless libstdc++ is preloaded too, AddressSanitizer aborts at the first C++ exception.
    libraries = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "LD_PRELOAD": " ".join(libraries),
        # Every array comes from torch's allocator, so allocation stack traces cost time and are all alike.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | environment)


def run_tests():
    import pytest  # not yet installed when CI starts the build

    spec = importlib.util.spec_from_file_location(
        "kgfast._C", BUILD_DIRECTORY / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    )
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    # A sanitizer's report would be lost if pytest captured the file descriptors.
    return pytest.main(
        [
            *(str(ROOT / "tests" / name) for name in ("ops", "test_batches.py", "prediction/test_fused_step.py")),
            "-m",
            "kernels",
            "--capture=sys",
            *sys.argv[1:],
        ]
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["--build"]:
        sys.exit(build_extension())
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        build_extension()
        restart_with_sanitizers()
    sys.exit(run_tests())
