"""Each platform turns a job's intents into its own environment variables, under its own rules."""

import os
from typing import NamedTuple

import pytest
from xbackend.backends.allocator import parse_allocator_variable
from xbackend.backends.ascend.variables import find_variable_problems, longest_wait_seconds

from xbackend.errors import InputError
from xbackend.launch.environment import apply_environment, plan_environment
from xbackend.spec.backend import Request
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

NPU_ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"
GPU_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
SPLIT = {"allocator": {"max_split_size_mb": 512}}


class Case(NamedTuple):
    platform: str
    intents: dict
    #: The expected values of some variables. None means that the variable is not set.
    variables: dict
    #: A part of the only expected note. None means that there is no note.
    note: str | None = None


CASES = [
    Case("cuda", {}, {GPU_ALLOCATOR: "expandable_segments:True", "PYTORCH_ALLOC_CONF": None, "NCCL_IB_TIMEOUT": "20"}),
    Case(
        "cuda",
        {"expandable_segments": False, **SPLIT},
        {GPU_ALLOCATOR: "expandable_segments:False,max_split_size_mb:512"},
    ),
    Case(
        "cuda",
        {"allocator": {"page_size": "1g"}},
        {GPU_ALLOCATOR: "expandable_segments:True"},
        "dropped backend.allocator.page_size",
    ),
    Case("cuda", {"interface": "^docker"}, {"NCCL_SOCKET_IFNAME": "^docker"}),
    Case("cuda", {"rdma_traffic_class": 162, "rdma_timeout": 22}, {"NCCL_IB_TC": "162", "NCCL_IB_TIMEOUT": "22"}),
    Case("cuda", {"rdma_timeout": 0, "rdma_retries": 0}, {"NCCL_IB_TIMEOUT": "0", "NCCL_IB_RETRY_CNT": "0"}),
    Case("cuda", {"rdma_adapters": ["mlx5_1", "mlx5_2:1"]}, {"NCCL_IB_HCA": "=mlx5_1,mlx5_2:1"}, "mlx5_10"),
    Case("cuda", {"rdma_adapters": ["mlx5"]}, {"NCCL_IB_HCA": "mlx5"}),
    Case("cuda", {"algorithm": "tree"}, {"NCCL_ALGO": "Tree,Ring"}, "changed backend.algorithm"),
    Case("cuda", {"visible_devices": [1, 0]}, {"CUDA_VISIBLE_DEVICES": "1,0"}),
    Case("cuda", {"connect_timeout_seconds": 59}, {"NCCL_SOCKET_RETRY_CNT": "34"}),
    Case("cuda", {"deterministic": True}, {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring"}),
    Case("cuda", {"tf32": False, "log_level": "warning"}, {"NVIDIA_TF32_OVERRIDE": "0", "NCCL_DEBUG": "WARN"}),
    Case("cuda", {"blocking_wait": True}, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": None}, "asynchronous error"),
    Case(
        "ascend",
        {},
        {NPU_ALLOCATOR: "expandable_segments:True", "HCCL_EXEC_TIMEOUT": "1800", "HCCL_CONNECT_TIMEOUT": "600"},
    ),
    Case(
        "ascend",
        {"expandable_segments": True, **SPLIT},
        {NPU_ALLOCATOR: "expandable_segments:True"},
        "dropped backend.allocator.max",
    ),
    Case(
        "ascend",
        SPLIT,
        {NPU_ALLOCATOR: "expandable_segments:False,max_split_size_mb:512"},
        "left expandable segments off",
    ),
    Case(
        "ascend",
        {"allocator": {"release_lock_on_cudamalloc": True}},
        {NPU_ALLOCATOR: "expandable_segments:True,release_lock_on_npumalloc:True"},
        "its name on ascend",
    ),
    Case(
        "ascend",
        {"allocator": {"backend": "native"}},
        {NPU_ALLOCATOR: "expandable_segments:True"},
        "dropped backend.allocator.backend",
    ),
    Case("ascend", {"interface": "=bond0"}, {"HCCL_SOCKET_IFNAME": "=bond0"}),
    Case("ascend", {"rdma_traffic_class": 162}, {"HCCL_RDMA_TC": "160"}, "switches"),
    Case(
        "ascend",
        {"rdma_traffic_class": 160, "rdma_timeout": 18},
        {"HCCL_RDMA_TC": "160", "HCCL_RDMA_TIMEOUT": "18"},
    ),
    Case("ascend", {"rdma_timeout": 22}, {"HCCL_RDMA_TIMEOUT": "20"}, "from 22 to 20"),
    Case("ascend", {"rdma_timeout": 0}, {"HCCL_RDMA_TIMEOUT": "20"}, "from 0 to 20"),
    Case("ascend", {"rdma_timeout": 2}, {"HCCL_RDMA_TIMEOUT": "5"}, "from 2 to 5"),
    Case("ascend", {"rdma_retries": 0}, {"HCCL_RDMA_RETRY_CNT": "1"}, "from 0 to 1"),
    Case("ascend", {"connect_timeout_seconds": 30}, {"HCCL_CONNECT_TIMEOUT": "120"}, "from 30 to 120"),
    Case(
        "ascend",
        {"rdma_adapters": ["mlx5_1"], "rdma_gid_index": 3},
        {"NCCL_IB_HCA": None},
        "rdma_adapters, backend.rdma_gid",
    ),
    Case("ascend", {"algorithm": "ring"}, {"HCCL_ALGO": "level0:NA;level1:ring"}, "between servers"),
    Case("ascend", {"algorithm": "tree"}, {"HCCL_ALGO": None}, "no tree"),
    Case("ascend", {"visible_devices": [1, 0]}, {"ASCEND_RT_VISIBLE_DEVICES": "0,1"}, "ascending"),
    Case("ascend", {"deterministic": True}, {"HCCL_DETERMINISTIC": "true", "CLOSE_MATMUL_K_SHIFT": "1"}),
    Case(
        "ascend",
        {"tf32": False, "log_level": "error"},
        {"NVIDIA_TF32_OVERRIDE": None, "ASCEND_GLOBAL_LOG_LEVEL": "3"},
    ),
    Case("cpu", {"interface": "=eth0", "threads": 3}, {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "3"}),
    Case("cpu", {"interface": "^docker"}, {"GLOO_SOCKET_IFNAME": None}, "dropped backend.interface"),
    Case("cpu", {"rdma_traffic_class": 162}, {"NCCL_IB_TC": None}, "dropped backend.rdma_traffic_class"),
    Case("cpu", {"expandable_segments": False}, {"MALLOC_MMAP_MAX_": None}),
]


def plan(platform, given=None, **intents):
    """Return the environment for a job with these intents, whose `[env]` table is `given`."""
    request = Request(Intents(**intents), given or {})
    return plan_environment(backend_spec(platform), request)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.platform}-{case.intents}"[:60])
def test_an_intent_becomes_the_platforms_variable(case):
    environment = plan(case.platform, **case.intents)

    variables = {name: environment.variables.get(name) for name in case.variables}
    assert variables == case.variables
    if case.note is None:
        assert environment.notes == []
    else:
        (note,) = environment.notes
        assert case.note in note


def a_value_for_every_intent():
    values = {}
    for case in CASES:
        values |= case.intents
    return values | {
        "rdma_service_level": 3,
        "rdma_queue_pairs": 4,
        "timeout_seconds": 60,
        "blocking_launch": True,
        "allocator": {"max_non_split_rounding_mb": 64},
        "fused_kernels": False,
    }


@pytest.mark.parametrize("platform", ["cuda", "ascend", "cpu"])
def test_every_intent_changes_a_variable_or_gets_a_note(platform):
    values = a_value_for_every_intent()
    assert values.keys() == Intents.model_fields.keys()
    # A backend applies these by calls in the process, which test_runtime.py checks.
    applied_by_calls = {"tf32", "deterministic", "timeout_seconds", "fused_kernels"}
    default_variables = plan(platform).variables

    for key in values.keys() - applied_by_calls:
        environment = plan(platform, **{key: values[key]})
        is_noted = key in " ".join(environment.notes)
        assert environment.variables != default_variables or is_noted, key


def test_one_hardware_queue_is_for_cuda_with_tp_or_cp_only(xb):
    def script(platform, setting):
        return xb("render", "--platform", platform, "--set", setting).out

    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in script("cuda", "parallel.tp=2")
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in script("cuda", "parallel.cp=2")
    assert "MAX_CONNECTIONS" not in script("cuda", "parallel.pp=2")
    assert "MAX_CONNECTIONS" not in script("ascend", "parallel.tp=2")


@pytest.mark.parametrize(
    ("given", "intents", "note"),
    [
        ({"NCCL_BUFFSIZE": "4194304"}, {}, "NCCL_BUFFSIZE: no effect"),
        ({"HCCL_RDMA_TC": "162"}, {}, "multiples of 4"),
        ({"HCCL_DETERMINISTIC": "1"}, {}, "true, false or strict"),
        ({"TASK_QUEUE_ENABLE": "2"}, {"blocking_launch": True}, "task queue off"),
        ({"CPU_AFFINITY_CONF": "1"}, {}, "force:1"),
        ({"ASCEND_VISIBLE_DEVICES": "0"}, {}, "container runtime"),
        ({"HCCL_OP_EXPANSION_MODE": "AIV"}, {}, "from 1800 to 1091"),
        ({"HCCL_EXEC_TIMEOUT": "99"}, {}, "in place of 1800"),
    ],
)
def test_env_passes_as_written_with_a_warning(given, intents, note):
    environment = plan("ascend", given, **intents)
    assert given.items() <= environment.variables.items()
    assert "HCCL_BUFFSIZE" not in environment.variables
    assert note in " ".join(environment.notes)


@pytest.mark.parametrize(
    ("variables", "seconds"),
    [
        # By default, HCCL waits 1836 s for a collective and 120 s to connect. Each figure has 30 s added.
        ({}, 1866),
        ({"HCCL_EXEC_TIMEOUT": "", "HCCL_CONNECT_TIMEOUT": "600"}, 1866),
        ({"HCCL_EXEC_TIMEOUT": "60"}, 150),
        ({"HCCL_EXEC_TIMEOUT": "600", "HCCL_EVENT_TIMEOUT": "900"}, 930),
        # A collective that never times out logs nothing, so only the wait to connect is left.
        ({"HCCL_EXEC_TIMEOUT": "0", "HCCL_CONNECT_TIMEOUT": "600"}, 630),
    ],
    ids=str,
)
def test_an_unset_hccl_timeout_counts_with_its_default(variables, seconds):
    assert longest_wait_seconds(variables) == seconds


@pytest.mark.parametrize(
    ("key", "lowest"), [("max_split_size_mb", 21), ("large_segment_size_mb", 11), ("segment_size_mb", 20)]
)
def test_an_allocator_size_of_zero_is_below_ascends_minimum(key, lowest):
    problems = find_variable_problems({NPU_ALLOCATOR: f"{key}:0"})
    assert list(problems) == [f"{NPU_ALLOCATOR}: {key} must be at least {lowest}"]


@pytest.mark.parametrize("value", ["true", "1", ""])
def test_a_misspelt_flag_in_the_allocators_variable_is_not_read_as_false(value):
    with pytest.raises(ValueError, match="True or False"):
        parse_allocator_variable(f"expandable_segments:{value}")


def test_ascend_never_gets_both_allocator_variables():
    assert NPU_ALLOCATOR not in plan("ascend", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}).variables
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    notes = apply_environment(backend_spec("ascend"), Request(Intents()))
    assert NPU_ALLOCATOR in os.environ
    assert "PYTORCH_ALLOC_CONF" not in os.environ
    assert "PYTORCH_ALLOC_CONF" in notes[0]


def test_the_job_beats_the_shell_and_the_shell_beats_a_default():
    os.environ.update(NCCL_IB_TC="8", NCCL_IB_TIMEOUT="22")
    notes = apply_environment(backend_spec("cuda"), Request(Intents(rdma_traffic_class=160)))
    assert os.environ["NCCL_IB_TC"] == "160"
    assert os.environ["NCCL_IB_TIMEOUT"] == "22"
    assert len(notes) == 2


@pytest.mark.parametrize(
    ("allocator", "message"),
    [
        ({"max_split_size": 1}, "Did you mean max_split_size_mb"),
        ({"garbage_collection_threshold": 1.5}, "strictly between 0 and 1"),
        ({"max_split_size_mb": "1,backend:x"}, "whole number"),
        ({"expandable_segments": 1}, "true or false"),
    ],
)
def test_bad_allocator_settings_are_refused(allocator, message):
    with pytest.raises(InputError, match=message):
        plan("cuda", allocator=allocator)


def test_under_a_script_only_what_was_set_since_rendering_beats_the_shell():
    rendered = Request(Intents(blocking_launch=True), {"MINE": "old"})
    os.environ.update(MINE="old", HCCL_EXEC_TIMEOUT="1800", HCCL_CONNECT_TIMEOUT="999", ASCEND_LAUNCH_BLOCKING="1")
    changed = Request(Intents(timeout_seconds=7200, rdma_traffic_class=162), {"MINE": "new"})

    (note,) = apply_environment(backend_spec("ascend"), changed, rendered)

    assert "from 162 to 160" in note
    assert os.environ["MINE"] == "new"
    assert os.environ["HCCL_EXEC_TIMEOUT"] == "7200"
    assert os.environ["HCCL_CONNECT_TIMEOUT"] == "999"
    assert "ASCEND_LAUNCH_BLOCKING" not in os.environ


def test_the_cpu_returns_freed_memory_where_the_job_shards_to_save_it():
    variables = backend_spec("cpu").environment(Request(Intents(), transient_state=True)).variables
    assert list(variables) == ["MALLOC_MMAP_THRESHOLD_"]
