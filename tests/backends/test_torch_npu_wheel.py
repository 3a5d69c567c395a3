"""Checks every name and signature of torch_npu that xbackend uses against the real wheel.

The wheel's files are parsed and never imported, because importing torch_npu needs CANN.
"""

import ast
import functools
import inspect
import operator
import os
import re
import zipfile
from pathlib import Path

import pytest
import torch
from xbackend.backends.ascend.emulator.library import emulated_torch_npu

ROOT = Path(__file__).parents[2]
WHEEL_FOLDER = Path(os.environ.get("TORCH_NPU_WHEELS", ROOT / ".wheels"))
WHEELS = sorted(WHEEL_FOLDER.glob("torch_npu-*.whl"))
SCHEMAS_FILE = "csrc/aten/npu_native_functions_by_codegen.yaml"

EMULATED = emulated_torch_npu()
OPERATORS = [name for name in vars(EMULATED) if name.startswith("npu_")]
#: Matches the backend's uses of torch_npu, such as `self._api.matmul.allow_hf32`.
ATTRIBUTE_CHAIN = re.compile(
    r"(?<![.\w])(?:self\._|driver\.)?(?P<root>api|torch_npu|profiler)\.(?P<attributes>\w+(?:\.\w+)*)"
)

pytestmark = pytest.mark.skipif(not WHEELS, reason="`make test` downloads the wheel")


@functools.cache
def read_from_wheel(path):
    with zipfile.ZipFile(WHEELS[-1]) as wheel:
        return wheel.read(f"torch_npu/{path}").decode()


def exported_names(path):
    """Return the `__all__` of a module in the wheel."""
    for node in ast.parse(read_from_wheel(path)).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return set(ast.literal_eval(node.value))
    raise AssertionError(f"{path} has no __all__")


def definitions_in(nodes):
    """Return the functions and classes among syntax nodes, by name."""
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def wheel_definitions(*paths):
    """Return the top-level functions and classes of modules in the wheel, by name."""
    definitions = {}
    for path in paths:
        module = ast.parse(read_from_wheel(path))
        definitions |= definitions_in(module.body)
    return definitions


def public_names(namespace):
    return {name for name in dir(namespace) if not name.startswith("_")}


def assert_real_function_takes_the_same_calls(emulated, real):
    """Assert that any call to the emulated function is also valid for `real`, which is a function's syntax tree."""
    real_positional = [argument.arg for argument in real.args.args if argument.arg != "self"]
    real_keyword_only = [argument.arg for argument in real.args.kwonlyargs]
    parameters = inspect.signature(emulated).parameters

    required_count = len(real_positional) - len(real.args.defaults)
    assert required_count <= len(parameters)
    for index, parameter in enumerate(parameters.values()):
        if parameter.kind == parameter.KEYWORD_ONLY:
            assert parameter.name in real_keyword_only + real_positional
        elif parameter.kind == parameter.POSITIONAL_ONLY:
            assert index < len(real_positional)
        else:
            assert parameter.name == real_positional[index]


def real_schema(name):
    declaration = re.search(rf"func: ({name}\(.*)", read_from_wheel(SCHEMAS_FILE))[1]
    return torch._C.parse_schema(declaration)


def test_the_backend_uses_only_what_the_emulator_has():
    files = [ROOT / "backends/accelerator.py", *(ROOT / "backends/ascend").glob("*.py")]
    code = "\n".join(file.read_text() for file in files)
    roots = {"api": EMULATED.npu, "torch_npu": EMULATED, "profiler": EMULATED.profiler}

    uses = list(ATTRIBUTE_CHAIN.finditer(code))

    assert len(uses) > 20
    for use in uses:
        look_up = operator.attrgetter(use["attributes"])
        look_up(roots[use["root"]])  # This raises AttributeError for a name that the emulator lacks.
    assert "import transfer_to_npu" not in code


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_has_the_real_arguments(name):
    exposed = read_from_wheel("utils/exposed_api.py").replace('"', "'")
    assert f"'{name}'" in exposed

    real_arguments = {argument.name: argument for argument in real_schema(name).arguments}
    parameters = inspect.signature(getattr(EMULATED, name)).parameters
    positional = [parameter.name for parameter in parameters.values() if parameter.kind != parameter.KEYWORD_ONLY]
    assert positional == list(real_arguments)[: len(positional)]
    assert parameters.keys() <= real_arguments.keys()

    for argument in real_arguments.values():
        if argument.name not in parameters:
            assert argument.has_default_value()
        elif argument.has_default_value():
            assert parameters[argument.name].default == argument.default_value
        else:
            assert parameters[argument.name].default is inspect.Parameter.empty


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_has_as_many_results_as_the_real_one(name):
    schema = real_schema(name)
    states = torch.ones(1, 1, 2, 4)
    other_values = {"head_num": 1, "input_layout": "BNSD", "gamma": torch.ones(4)}
    options = {}
    if name == "npu_grouped_matmul":
        other_values |= {"x": [torch.ones(2, 4)], "weight": [torch.ones(1, 4, 4)]}
        options = {"group_list": torch.tensor([2]), "split_item": 2, "group_type": 0}
    required = [argument.name for argument in schema.arguments if not argument.has_default_value()]
    arguments = [other_values.get(argument, states) for argument in required]

    result = getattr(EMULATED, name)(*arguments, **options)

    result_count = len(result) if isinstance(result, tuple) else 1
    assert result_count == len(schema.returns)


def test_the_devices_functions_exist():
    # torch_npu has this one name without exporting it.
    assert re.search("^default_generators", read_from_wheel("npu/__init__.py"), re.MULTILINE)
    assert public_names(EMULATED.npu) <= exported_names("npu/__init__.py") | {"default_generators"}

    real = wheel_definitions("npu/utils.py", "npu/memory.py", "npu/npu_config.py", "npu/__init__.py")
    for name in public_names(EMULATED.npu):
        emulated = getattr(EMULATED.npu, name)
        if callable(emulated):
            assert_real_function_takes_the_same_calls(emulated, real[name])


@pytest.mark.parametrize("group", ["matmul", "conv", "config"])
def test_the_devices_switches_exist(group):
    class_name = re.search(rf"^{group} = npu_config\.(\w+)\(\)", read_from_wheel("npu/__init__.py"), re.MULTILINE)[1]
    class_source = ast.unparse(wheel_definitions("npu/npu_config.py")[class_name])

    # The real classes compare an attribute's name with each switch that they know.
    for switch in public_names(getattr(EMULATED.npu, group)):
        assert f"name == '{switch}'" in class_source


def test_the_profiler_exists():
    profiler = EMULATED.profiler
    assert public_names(profiler) <= exported_names("profiler/__init__.py")

    real = wheel_definitions("profiler/profiler.py")
    constructor = definitions_in(real["profile"].body)["__init__"]
    assert_real_function_takes_the_same_calls(profiler.profile, constructor)
    assert_real_function_takes_the_same_calls(profiler.tensorboard_trace_handler, real["tensorboard_trace_handler"])
    for name in public_names(profiler.ProfilerActivity):
        assert f"ProfilerActivity.{name}" in read_from_wheel("profiler/profiler_interface.py")


def test_attention_keeps_its_sinks_for_the_backward_pass_and_the_grouped_product_has_none():
    backward_nodes = read_from_wheel("include/torch_npu/csrc/aten/Functions.h")
    attention_node = backward_nodes.split("struct TORCH_API NpuFusionAttentionBackward0")[1].split("struct ")[0]
    assert "SavedVariable sink_;" in attention_node
    assert "NpuGroupedMatmulBackward" not in backward_nodes


def test_torch_npu_has_fused_adamw_and_replaces_batched_transfers():
    assert "func: _fused_adamw_(" in read_from_wheel(SCHEMAS_FILE)
    assert "distributed.distributed_c10d._batch_isend_irecv" in read_from_wheel("_init/patches/distributed_patches.py")
