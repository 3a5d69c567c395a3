"""Every engine trains a Llama on each simulated device as it does on the CPU, and resumes there."""

import pytest

from tests.jobs import CONFIGS, LORA, column, write_job

OFFLOAD = {"offload_optimizer": True}
#: By engine and name: the number of devices, and the job's tables.
LAYOUTS = {
    "megatron-one": (1, {}),
    "megatron-zero1": (2, {}),
    "megatron-tp": (2, {"parallel": {"tp": 2, "sequence_parallel": True}}),
    "megatron-pp": (2, {"parallel": {"pp": 2, "virtual_stages": 2}}),
    "megatron-cp": (2, {"parallel": {"cp": 2}, "memory": {"recompute": "selective"}}),
    "megatron-lora-swapped": (2, {"lora": LORA, "memory": {"swap_blocks": 2, "recompute": "full"}}),
    "deepspeed-one": (1, {}),
    "deepspeed-zero2-offload": (2, {"parallel": {"zero": 2}, "memory": OFFLOAD}),
    "deepspeed-zero3-offload": (2, {"parallel": {"zero": 3}, "memory": OFFLOAD | {"offload_parameters": True}}),
    "deepspeed-pp": (2, {"parallel": {"pp": 2}}),
    "deepspeed-lora-zero3": (2, {"lora": LORA, "parallel": {"zero": 3}}),
    "mesh-one": (1, {}),
    "mesh-zero3": (2, {"parallel": {"zero": 3}, "memory": {"recompute": "full"}}),
    "mesh-tp": (2, {"parallel": {"tp": 2, "sequence_parallel": True}}),
    "mesh-pp": (2, {"parallel": {"pp": 2}}),
    "mesh-lora-zero2": (2, {"lora": LORA, "parallel": {"zero": 2}}),
}
#: What `make test` runs. Its other tests here take every engine through a resume on the NPU, and megatron on the GPU.
IN_MAKE_TEST = {
    ("cuda", "deepspeed-zero2-offload", "bf16"),
    ("ascend", "megatron-tp", "bf16"),
}
#: Relative, for the loss. The gradient norm has four times as much. In bf16 it is one rounding.
TOLERANCES = {"fp32": 1e-5, "bf16": 2**-7}


def cases():
    for platform in ("cuda", "ascend"):
        for layout in LAYOUTS:
            for precision in TOLERANCES:
                case = (platform, layout, precision)
                yield pytest.param(*case, marks=() if case in IN_MAKE_TEST else pytest.mark.exhaustive)


def write_llama(layout, precision):
    devices, tables = LAYOUTS[layout]
    parallel = tables.get("parallel", {}) | {"engine": layout.partition("-")[0]}
    common = {
        "model": {"config": CONFIGS["llama"] | {"vocab_size": 259, "num_hidden_layers": 4}},
        "train": {"steps": 5, "precision": precision},
        "optimizer": {"lr": 1e-3},
        "checkpoint": {"every_steps": 1},  # All but a run's last are written in the background, from pinned memory.
        "cluster": {"devices_per_node": devices},
    }
    return write_job(**common | tables | {"parallel": parallel})


@pytest.mark.parametrize(("platform", "layout", "precision"), list(cases()))
def test_a_resumed_run_has_the_cpus_losses_and_gradient_norms(xb, simulated, platform, layout, precision):
    job = write_llama(layout, precision)
    assert xb("train", job, "--platform", "cpu", "--output", "cpu").status == 0

    machine = simulated(platform)
    machine.xb("train", job, "--set", "train.steps=2")
    resumed = machine.xb("train", job)

    assert "step 2/" not in resumed.stdout + resumed.stderr
    assert column("loss") == pytest.approx(column("loss", "cpu"), rel=TOLERANCES[precision])
    assert column("grad_norm") == pytest.approx(column("grad_norm", "cpu"), rel=4 * TOLERANCES[precision])
