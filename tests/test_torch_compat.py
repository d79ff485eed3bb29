"""Private torch APIs, which a release of torch may remove, are confined to kgfast/_torch_compat.py."""

import ast
import operator
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kgfast
from kgfast import _torch_compat

PACKAGE_DIRECTORY = Path(kgfast.__file__).parent
COMPAT_PATH = Path(_torch_compat.__file__)
CUDA_API = "_C._cuda_getCurrentRawStream"
REQUIRED_APIS = [
    "_C._are_functorch_transforms_active",
    "_C._dispatch_key_parse",
    "_C._dispatch_tls_is_dispatch_key_included",
    "_C._len_torch_dispatch_stack",
    "autograd.forward_ad._current_level",
    "compiler._is_exporting_flag",
    "ops.aten._unsafe_view.default",
    "utils._python_dispatch._get_current_dispatch_mode_stack",
    "utils._python_dispatch._pop_mode",
    "utils._python_dispatch._push_mode",
    "utils.checkpoint._CachedTorchDispatchMode",
    "utils.checkpoint._CachingTorchDispatchMode",
    *([CUDA_API] if torch.version.cuda else []),
]
OPTIONAL_APIS = ["_C.__file__", "_assert_async", "_check", "_foreach_lerp_", "nn.modules.module._has_any_global_hook"]


def is_private(dotted_name):
    return any(name.startswith("_") and not name.endswith("__") for name in dotted_name.split("."))


def find_private_apis(source):
    """Returns the private names under `torch` that `source` imports or uses, without the prefix `torch.`."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = {}  # from a local name to its dotted name
    used_names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            imports |= {alias.asname: alias.name for alias in node.names if alias.asname}
            used_names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imports |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    used_names |= set(imports.values())

    # Only the longest chain of attributes counts: `torch._C._x` is not also a use of `torch._C`.
    prefixes = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and node not in prefixes and re.fullmatch(r"[\w.]+", ast.unparse(node)):
            root, _, attributes = ast.unparse(node).partition(".")
            used_names.add(f"{imports.get(root, root)}.{attributes}")
    return {name.removeprefix("torch.") for name in used_names if name.startswith("torch.") and is_private(name)}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch; torch._check(torch.__version__)", {"_check"}),
        ("import torch; torch._C._get(x).y; torch.ones(self._size).to", {"_C._get"}),
        ("import torch.utils._pytree", {"utils._pytree"}),
        ("from torch._dynamo import config", {"_dynamo.config"}),
        ("from torch.autograd import forward_ad as ad; ad._current_level", {"autograd.forward_ad._current_level"}),
        ("import torch; from kgfast import _native; _native._C; torch.nn.Module.__init__", set()),
    ],
)
def test_private_apis_are_detected(source, expected):
    assert find_private_apis(source) == expected


def test_the_compatibility_module_lists_every_private_api_that_it_uses():
    assert list(_torch_compat.REQUIRED_APIS) == REQUIRED_APIS
    assert list(_torch_compat.OPTIONAL_APIS) == OPTIONAL_APIS
    assert find_private_apis(COMPAT_PATH.read_text()) == {*REQUIRED_APIS, *OPTIONAL_APIS, CUDA_API, "_C"}


@pytest.mark.parametrize("api", REQUIRED_APIS + OPTIONAL_APIS)
def test_the_installed_torch_has_the_api(api):
    assert operator.attrgetter(api)(torch) is not None


def test_no_other_module_uses_a_private_api():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if path != COMPAT_PATH]
    assert PACKAGE_DIRECTORY / "graph.py" in paths
    uses = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}: torch.{api}"
        for path in paths
        for api in find_private_apis(path.read_text(encoding="utf-8"))
    ]
    assert not uses


# `torch.ops` would look up a deleted operator again.
@pytest.mark.parametrize("api", [api for api in REQUIRED_APIS if not api.startswith("ops.")])
def test_a_missing_required_api_is_reported(monkeypatch, api):
    with monkeypatch.context() as patch:
        patch.delattr(f"torch.{api}")
        missing_apis = _torch_compat.find_missing_apis()
    assert missing_apis == [f"torch.{api}"]


@pytest.mark.slow
def test_without_a_required_api_kgfast_imports_and_an_op_warns_and_is_correct(tmp_path):
    code = """
import torch
del torch._C._dispatch_tls_is_dispatch_key_included
import kgfast

graph = kgfast.Graph.from_edge_index(torch.tensor([[0, 1, 1], [0, 0, 1]]))
value = torch.tensor([[[1.0]], [[10.0]]], requires_grad=True)
out = kgfast.neighbor_aggregate(value, graph)
out.sum().backward()
print(kgfast.backend_info()["backend"], out.flatten().tolist(), value.grad.flatten().tolist())
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "reference [11.0, 10.0] [1.0, 2.0]\n", process.stderr
    assert "RuntimeWarning: kgfast is running on plain torch" in process.stderr
    assert "lacks torch._C._dispatch_tls_is_dispatch_key_included" in process.stderr


@pytest.mark.parametrize("has_optional_apis", [True, False])
def test_the_wrappers_of_optional_apis(monkeypatch, has_optional_apis):
    tensors = [torch.zeros(2), torch.ones(1)]
    with monkeypatch.context() as patch:
        if not has_optional_apis:
            for api in OPTIONAL_APIS:
                patch.delattr(f"torch.{api}")
        assert bool(_torch_compat.find_parallel_for()) == has_optional_apis
        assert _torch_compat.has_hooks(torch.nn.Identity()) == (not has_optional_apis)
        _torch_compat.lerp_tensors_(tensors, [torch.tensor([4.0, 8.0]), torch.tensor([5.0])], 0.25)
        _torch_compat.assert_size_condition(True)
        _torch_compat.assert_on_device(torch.tensor(True), "out of range")
        with pytest.raises(RuntimeError):
            _torch_compat.assert_size_condition(False)
        with pytest.raises(RuntimeError, match="out of range"):
            _torch_compat.assert_on_device(torch.tensor(False), "out of range")
    assert [tensor.tolist() for tensor in tensors] == [[1, 2], [2]]


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiler_assumes_an_asserted_size_condition():
    def double_if_two_are_positive(values, asserts_count):
        positives = values[values > 0]
        if asserts_count:
            _torch_compat.assert_size_condition(positives.shape[0] == 2)
        return 2 * positives if positives.shape[0] == 2 else positives

    compiled = torch.compile(double_if_two_are_positive, fullgraph=True, backend="aot_eager")
    values = torch.tensor([1.0, -1.0, 3.0])
    assert compiled(values, asserts_count=True).tolist() == [2, 6]
    with pytest.raises(RuntimeError, match="data-dependent"):
        compiled(values, asserts_count=False)
