"""Every engine trains a Llama on each simulated device as it does on the CPU, and resumes there."""

from dataclasses import dataclass, field

import pytest

from tests.jobs import CONFIGS, LORA, column, write_job


@dataclass(frozen=True)
class Layout:
    """A number of devices, and the tables of a job that uses them."""

    devices: int
    parallel: dict = field(default_factory=dict)
    memory: dict = field(default_factory=dict)
    lora: dict | None = None


OFFLOAD = {"offload_optimizer": True}
#: Each name begins with the layout's engine.
LAYOUTS = {
    "megatron-one": Layout(devices=1),
    "megatron-zero1": Layout(devices=2),
    "megatron-tp": Layout(devices=2, parallel={"tp": 2, "sequence_parallel": True}),
    "megatron-pp": Layout(devices=2, parallel={"pp": 2, "virtual_stages": 2}),
    "megatron-cp": Layout(devices=2, parallel={"cp": 2}, memory={"recompute": "selective"}),
    "megatron-lora-swapped": Layout(devices=2, lora=LORA, memory={"swap_blocks": 2, "recompute": "full"}),
    "deepspeed-one": Layout(devices=1),
    "deepspeed-zero2-offload": Layout(devices=2, parallel={"zero": 2}, memory=OFFLOAD),
    "deepspeed-zero3-offload": Layout(devices=2, parallel={"zero": 3}, memory=OFFLOAD | {"offload_parameters": True}),
    "deepspeed-pp": Layout(devices=2, parallel={"pp": 2}),
    "deepspeed-lora-zero3": Layout(devices=2, lora=LORA, parallel={"zero": 3}),
    "mesh-one": Layout(devices=1),
    "mesh-zero3": Layout(devices=2, parallel={"zero": 3}, memory={"recompute": "full"}),
    "mesh-tp": Layout(devices=2, parallel={"tp": 2, "sequence_parallel": True}),
    "mesh-pp": Layout(devices=2, parallel={"pp": 2}),
    "mesh-lora-zero2": Layout(devices=2, lora=LORA, parallel={"zero": 2}),
}
#: The cases that `make test` runs. Other tests in this folder take every engine through a resume on the NPU, and
#: megatron through one on the GPU.
IN_MAKE_TEST = {
    ("cuda", "deepspeed-zero2-offload", "bf16"),
    ("ascend", "megatron-tp", "bf16"),
}
#: The loss's relative tolerance, which in bf16 is one rounding. The gradient norm gets four times as much.
TOLERANCES = {"fp32": 1e-5, "bf16": 2**-7}


def cases():
    """Yield every combination of a platform, a layout and a precision, as a pytest parameter."""
    for platform in ("cuda", "ascend"):
        for layout in LAYOUTS:
            for precision in TOLERANCES:
                case = (platform, layout, precision)
                marks = () if case in IN_MAKE_TEST else pytest.mark.exhaustive
                yield pytest.param(*case, marks=marks)


def write_llama(layout_name, precision, **changes):
    """Write the job of a tiny Llama in one of `LAYOUTS`, and return the job's path. `changes` are merged by table."""
    layout = LAYOUTS[layout_name]
    engine = layout_name.partition("-")[0]
    tables = {
        "model": {"config": CONFIGS["llama"] | {"vocab_size": 259, "num_hidden_layers": 4}},
        "train": {"steps": 5, "precision": precision},
        "optimizer": {"lr": 1e-3},
        "checkpoint": {"every_steps": 1},  # All but a run's last are written in the background, from pinned memory.
        "cluster": {"devices_per_node": layout.devices},
        "parallel": layout.parallel | {"engine": engine},
    }
    if layout.memory:
        tables["memory"] = layout.memory
    if layout.lora is not None:
        tables["lora"] = layout.lora
    for name, values in changes.items():
        tables[name] = tables.get(name, {}) | values
    return write_job(**tables)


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
