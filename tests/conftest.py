import gc
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kgfast.cli import main
from support import backends
from support.prediction_schedules import set_min_steps_per_epoch


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Starts slow tests first, so that a parallel run does not end with one process running one of them."""
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    # The slow torch.compile tests are many and relatively short, so they come after the other slow tests.
    items.sort(key=lambda item: (item.get_closest_marker("slow") is None, item.path.name == "test_compile.py"))


def pytest_collection_finish():
    """Excludes the imported modules from garbage collection, which would otherwise traverse them each time."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def few_steps(monkeypatch):
    """Shortens the epochs, for tests that do not depend on a model's accuracy."""
    set_min_steps_per_epoch(monkeypatch, 4)


@pytest.fixture(params=["cpu", backends.CUDA])
def native(request):
    """The default backend of each device. Put tensors on `native.device`. The test fails if no kernel runs."""
    with backends.use_installed_backend(request.param) as backend:
        yield backend


@pytest.fixture(params=backends.list_backends())
def kernels(request):
    """Like `native`, for every backend that this machine can run."""
    with (
        backends.use_emulated_cuda()
        if request.param == "simt"
        else backends.use_installed_backend(request.param) as backend
    ):
        yield backend


@pytest.fixture(params=backends.list_instruction_sets())
def simd(request):
    """Like `kernels`, for the CPU's instruction sets."""
    with backends.use_installed_backend(request.param) as backend:
        yield backend


@pytest.fixture
def threads():
    """A function that sets torch's thread count until the test ends."""
    thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(thread_count)


@pytest.fixture
def gpu():
    """A fake GPU: the device `"cuda"` runs on the CPU, enforces CUDA's rules, and records launches and syncs."""
    from support.fake_cuda import use_fake_cuda  # imported late, because it is slow

    with use_fake_cuda() as fake_gpu:
        yield fake_gpu


@pytest.fixture
def fresh_compiler(monkeypatch):
    """Resets torch.compile and disables its vectorisation, whose headers would take most of a test's time."""
    from torch._inductor import config

    # pytest's log handler would enable the compiler's trace log, which prints every graph.
    trace_log = logging.getLogger("torch.__trace")
    monkeypatch.setattr(trace_log, "handlers", [])
    monkeypatch.setattr(trace_log, "addHandler", lambda _: None)
    torch.compiler.reset()
    with config.patch("cpp.vec_isa_ok", False):
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory that contains the public data sets."""
    if not os.environ.get("KGFAST_DATA"):
        pytest.skip("KGFAST_DATA is not set")
    return Path(os.environ["KGFAST_DATA"])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """A function that runs `kgfast` in `tmp_path`. It splits its first argument at spaces, but not the others."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run_command(command_line, *extra_arguments):
        monkeypatch.setattr(sys, "argv", ["kgfast", *command_line.split(), *extra_arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        # The status is 0, or 2 for bad usage, or the message that Python prints as it exits with 1.
        return SimpleNamespace(status=exit_info.value.code, out=out, err=err)

    return run_command
