"""Every name and signature of torch_npu that is used here, against the real wheel. It is read, and never imported."""

import ast
import functools
import inspect
import os
import re
import zipfile
from pathlib import Path

import pytest
import torch
from xbackend.backends.ascend.emulator.library import stand_in

ROOT = Path(__file__).parents[2]
WHEELS = sorted(Path(os.environ.get("TORCH_NPU_WHEELS", ROOT / ".wheels")).glob("torch_npu-*.whl"))
pytestmark = pytest.mark.skipif(not WHEELS, reason="`make test` downloads the wheel")
LIBRARY = stand_in()[0]
OPERATORS = [name for name in vars(LIBRARY) if name.startswith("npu_")]


@functools.cache
def read(name):
    with zipfile.ZipFile(WHEELS[-1]) as wheel:
        return wheel.read(f"torch_npu/{name}").decode()


def exported(module):
    assignments = (node for node in ast.parse(read(module)).body if isinstance(node, ast.Assign))
    return next(ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "__all__")


def definitions(*modules):
    nodes = (node for module in modules for node in ast.parse(read(module)).body)
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def public(namespace):
    return {name for name in dir(namespace) if not name.startswith("_")}


def assert_takes_the_same_calls(ours, theirs):
    """`theirs` is a function's syntax tree."""
    positional = [argument.arg for argument in theirs.args.args if argument.arg != "self"]
    parameters = inspect.signature(ours).parameters
    assert len(positional) - len(theirs.args.defaults) <= len(parameters)
    for index, (name, parameter) in enumerate(parameters.items()):
        if parameter.kind == parameter.KEYWORD_ONLY:
            assert name in [argument.arg for argument in theirs.args.kwonlyargs] + positional
        else:
            assert name == positional[index] or (parameter.kind == parameter.POSITIONAL_ONLY and positional[index])


def test_the_backend_uses_only_what_the_stand_in_has():
    files = (ROOT / "backends/accelerator.py", *(ROOT / "backends/ascend").glob("*.py"))
    code = "\n".join(file.read_text() for file in files)
    owners = {"api": LIBRARY.npu, "library": LIBRARY, "torch_npu": LIBRARY, "profiler": LIBRARY.profiler}
    used = re.findall(r"(?<![.\w])(?:self\._|driver\.)?(api|library|torch_npu|profiler)((?:\.\w+)+)", code)
    assert len(used) > 20
    for owner, names in used:
        functools.reduce(getattr, names.split(".")[1:], owners[owner])
    assert "import transfer_to_npu" not in code


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_has_the_real_schema(name):
    assert f"'{name}'" in read("utils/exposed_api.py").replace('"', "'")
    schemas = read("csrc/aten/npu_native_functions_by_codegen.yaml")
    real = torch._C.parse_schema(re.search(rf"func: ({name}\(.*)", schemas)[1])
    ours = inspect.signature(getattr(LIBRARY, name)).parameters
    in_order = [name for name, parameter in ours.items() if parameter.kind != parameter.KEYWORD_ONLY]
    assert in_order == [argument.name for argument in real.arguments[: len(in_order)]]
    defaults = {a.name: a.default_value if a.has_default_value() else inspect.Parameter.empty for a in real.arguments}
    assert {key: parameter.default for key, parameter in ours.items()}.items() <= defaults.items()
    assert all(argument.has_default_value() for argument in real.arguments if argument.name not in ours)
    x = torch.ones(1, 1, 2, 4)
    given = {"head_num": 1, "input_layout": "BNSD", "gamma": x[0, 0, 0]}
    result = getattr(LIBRARY, name)(*(given.get(a.name, x) for a in real.arguments if not a.has_default_value()))
    assert (len(result) if isinstance(result, tuple) else 1) == len(real.returns)


def test_the_devices_functions_and_switches_exist():
    assert public(LIBRARY.npu) - {*exported("npu/__init__.py")} <= {"default_generators"}
    assert re.search("^default_generators", read("npu/__init__.py"), re.M)
    real = definitions(*(f"npu/{name}.py" for name in ("utils", "memory", "npu_config", "__init__")))
    for name in public(LIBRARY.npu):
        if callable(ours := getattr(LIBRARY.npu, name)):
            assert_takes_the_same_calls(ours, real[name])
    for name in ("matmul", "conv", "config"):
        kind = re.search(rf"^{name} = npu_config\.(\w+)\(\)", read("npu/__init__.py"), re.M)[1]
        assert all(f"name == '{switch}'" in ast.unparse(real[kind]) for switch in public(getattr(LIBRARY.npu, name)))


def test_the_profiler_and_fused_adamw_exist():
    assert public(LIBRARY.profiler) <= {*exported("profiler/__init__.py")}
    real = definitions("profiler/profiler.py")
    constructor = next(node for node in real["profile"].body if getattr(node, "name", "") == "__init__")
    assert_takes_the_same_calls(LIBRARY.profiler.profile, constructor)
    assert_takes_the_same_calls(LIBRARY.profiler.tensorboard_trace_handler, real["tensorboard_trace_handler"])
    for name in public(LIBRARY.profiler.ProfilerActivity):
        assert f"ProfilerActivity.{name}" in read("profiler/profiler_interface.py")
    assert "func: _fused_adamw_(" in read("csrc/aten/npu_native_functions_by_codegen.yaml")
    assert "distributed.distributed_c10d._batch_isend_irecv" in read("_init/patches/distributed_patches.py")
