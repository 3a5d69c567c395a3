"""Intents to variables, under each platform's rules."""

import os

import pytest

from xbackend.errors import InputError
from xbackend.launch.environment import apply_environment, plan_environment
from xbackend.spec.backend import Request
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

NPU, GPU = "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
SPLIT = {"allocator": {"max_split_size_mb": 512}}
# Platform, intents, variables (None: not set), and a part of the note (None: there is none).
CASES = [
    ("cuda", {}, {GPU: "expandable_segments:True", "PYTORCH_ALLOC_CONF": None, "NCCL_IB_TIMEOUT": "20"}, None),
    ("cuda", {"expandable_segments": False, **SPLIT}, {GPU: "expandable_segments:False,max_split_size_mb:512"}, None),
    (
        "cuda",
        {"allocator": {"page_size": "1g"}},
        {GPU: "expandable_segments:True"},
        "dropped backend.allocator.page_size",
    ),
    ("cuda", {"interface": "^docker"}, {"NCCL_SOCKET_IFNAME": "^docker"}, None),
    ("cuda", {"rdma_traffic_class": 162, "rdma_timeout": 22}, {"NCCL_IB_TC": "162", "NCCL_IB_TIMEOUT": "22"}, None),
    ("cuda", {"rdma_timeout": 0, "rdma_retries": 0}, {"NCCL_IB_TIMEOUT": "0", "NCCL_IB_RETRY_CNT": "0"}, None),
    ("cuda", {"rdma_adapters": ["mlx5_1", "mlx5_2:1"]}, {"NCCL_IB_HCA": "=mlx5_1,mlx5_2:1"}, "mlx5_10"),
    ("cuda", {"rdma_adapters": ["mlx5"]}, {"NCCL_IB_HCA": "mlx5"}, None),
    ("cuda", {"algorithm": "tree"}, {"NCCL_ALGO": "Tree,Ring"}, "changed backend.algorithm"),
    ("cuda", {"visible_devices": [1, 0]}, {"CUDA_VISIBLE_DEVICES": "1,0"}, None),
    ("cuda", {"connect_timeout_seconds": 59}, {"NCCL_SOCKET_RETRY_CNT": "34"}, None),
    ("cuda", {"deterministic": True}, {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring"}, None),
    ("cuda", {"tf32": False, "log_level": "warning"}, {"NVIDIA_TF32_OVERRIDE": "0", "NCCL_DEBUG": "WARN"}, None),
    ("cuda", {"blocking_wait": True}, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": None}, "asynchronous error"),
    ("ascend", {}, {NPU: "expandable_segments:True", "HCCL_EXEC_TIMEOUT": "1800", "HCCL_CONNECT_TIMEOUT": "600"}, None),
    (
        "ascend",
        {"expandable_segments": True, **SPLIT},
        {NPU: "expandable_segments:True"},
        "dropped backend.allocator.max",
    ),
    ("ascend", SPLIT, {NPU: "expandable_segments:False,max_split_size_mb:512"}, "left expandable segments off"),
    (
        "ascend",
        {"allocator": {"release_lock_on_cudamalloc": True}},
        {NPU: "expandable_segments:True,release_lock_on_npumalloc:True"},
        "its name on ascend",
    ),
    (
        "ascend",
        {"allocator": {"backend": "native"}},
        {NPU: "expandable_segments:True"},
        "dropped backend.allocator.backend",
    ),
    ("ascend", {"interface": "=bond0"}, {"HCCL_SOCKET_IFNAME": "=bond0"}, None),
    ("ascend", {"rdma_traffic_class": 162}, {"HCCL_RDMA_TC": "160"}, "switches"),
    (
        "ascend",
        {"rdma_traffic_class": 160, "rdma_timeout": 18},
        {"HCCL_RDMA_TC": "160", "HCCL_RDMA_TIMEOUT": "18"},
        None,
    ),
    ("ascend", {"rdma_timeout": 22}, {"HCCL_RDMA_TIMEOUT": "20"}, "from 22 to 20"),
    ("ascend", {"rdma_timeout": 0}, {"HCCL_RDMA_TIMEOUT": "20"}, "from 0 to 20"),
    ("ascend", {"rdma_timeout": 2}, {"HCCL_RDMA_TIMEOUT": "5"}, "from 2 to 5"),
    ("ascend", {"rdma_retries": 0}, {"HCCL_RDMA_RETRY_CNT": "1"}, "from 0 to 1"),
    ("ascend", {"connect_timeout_seconds": 30}, {"HCCL_CONNECT_TIMEOUT": "120"}, "from 30 to 120"),
    (
        "ascend",
        {"rdma_adapters": ["mlx5_1"], "rdma_gid_index": 3},
        {"NCCL_IB_HCA": None},
        "rdma_adapters, backend.rdma_gid",
    ),
    ("ascend", {"algorithm": "ring"}, {"HCCL_ALGO": "level0:NA;level1:ring"}, "between servers"),
    ("ascend", {"algorithm": "tree"}, {"HCCL_ALGO": None}, "no tree"),
    ("ascend", {"visible_devices": [1, 0]}, {"ASCEND_RT_VISIBLE_DEVICES": "0,1"}, "ascending"),
    ("ascend", {"deterministic": True}, {"HCCL_DETERMINISTIC": "true", "CLOSE_MATMUL_K_SHIFT": "1"}, None),
    (
        "ascend",
        {"tf32": False, "log_level": "error"},
        {"NVIDIA_TF32_OVERRIDE": None, "ASCEND_GLOBAL_LOG_LEVEL": "3"},
        None,
    ),
    ("cpu", {"interface": "=eth0", "threads": 3}, {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "3"}, None),
    ("cpu", {"interface": "^docker"}, {"GLOO_SOCKET_IFNAME": None}, "dropped backend.interface"),
    ("cpu", {"rdma_traffic_class": 162}, {"NCCL_IB_TC": None}, "dropped backend.rdma_traffic_class"),
    ("cpu", {"expandable_segments": False}, {"MALLOC_MMAP_MAX_": None}, None),
]


def plan(platform, given=None, ordered_launches=False, **intents):
    return plan_environment(backend_spec(platform), Request(Intents(**intents), given or {}, ordered_launches))


@pytest.mark.parametrize(("platform", "intents", "variables", "note"), CASES, ids=lambda value: str(value)[:40])
def test_intent_becomes_the_platforms_variable(platform, intents, variables, note):
    environment = plan(platform, **intents)
    assert {name: environment.variables.get(name) for name in variables} == variables
    assert [note in text for text in environment.notes] == ([True] if note else [])


STATED = {key: value for _, intents, _, _ in CASES for key, value in intents.items()}
STATED |= {"rdma_service_level": 3, "rdma_queue_pairs": 4, "timeout_seconds": 60, "blocking_launch": True}
STATED |= {"allocator": {"max_non_split_rounding_mb": 64}, "fused_kernels": False}


@pytest.mark.parametrize("platform", ["cuda", "ascend", "cpu"])
def test_no_intent_vanishes(platform):
    assert STATED.keys() == Intents.model_fields.keys()
    # These are calls in the process, which test_runtime.py checks.
    for key in STATED.keys() - {"tf32", "deterministic", "timeout_seconds", "fused_kernels"}:
        environment = plan(platform, **{key: STATED[key]})
        assert environment.variables != plan(platform).variables or key in " ".join(environment.notes), key


def test_one_hardware_queue_is_for_cuda_with_tp_or_cp_only(xb):
    def script(platform, *options):
        return xb("render", "--platform", platform, *options).out

    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in script("cuda", "--set", "parallel.tp=2")
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in script("cuda", "--set", "parallel.cp=2")
    assert "MAX_CONNECTIONS" not in script("cuda", "--set", "parallel.pp=2") + script(
        "ascend", "--set", "parallel.tp=2"
    )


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


def test_ascend_never_gets_both_allocator_variables():
    assert NPU not in plan("ascend", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}).variables
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    notes = apply_environment(backend_spec("ascend"), Request(Intents()))
    assert NPU in os.environ
    assert "PYTORCH_ALLOC_CONF" not in os.environ
    assert "PYTORCH_ALLOC_CONF" in notes[0]


def test_the_job_beats_the_shell_and_the_shell_beats_a_default():
    os.environ.update(NCCL_IB_TC="8", NCCL_IB_TIMEOUT="22")
    notes = apply_environment(backend_spec("cuda"), Request(Intents(rdma_traffic_class=160)))
    assert (os.environ["NCCL_IB_TC"], os.environ["NCCL_IB_TIMEOUT"]) == ("160", "22")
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
    spec, rendered = backend_spec("ascend"), Request(Intents(blocking_launch=True), {"MINE": "old"})
    os.environ.update(MINE="old", HCCL_EXEC_TIMEOUT="1800", HCCL_CONNECT_TIMEOUT="999", ASCEND_LAUNCH_BLOCKING="1")
    changed = Request(Intents(timeout_seconds=7200, rdma_traffic_class=162), {"MINE": "new"})
    (said,) = apply_environment(spec, changed, rendered)
    assert "from 162 to 160" in said
    names = ("MINE", "HCCL_EXEC_TIMEOUT", "HCCL_CONNECT_TIMEOUT", "ASCEND_LAUNCH_BLOCKING")
    assert [os.environ.get(name) for name in names] == ["new", "7200", "999", None]


def test_the_cpu_returns_freed_memory_where_the_job_shards_to_save_it():
    variables = backend_spec("cpu").environment(Request(Intents(), transient_state=True)).variables
    assert list(variables) == ["MALLOC_MMAP_THRESHOLD_"]
