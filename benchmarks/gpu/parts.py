"""Defines the GPU checks, grouped into the parts that `ci/gpu` takes as arguments."""

from benchmarks.gpu.runner import SCRATCH, Check
from xbackend.job.engine_spec import engine_names

_DEMO = "examples/demo.toml"
#: Plug-in autoloading is off, because the machine's own plug-ins may be for another version of pytest.
_PYTEST = "pytest -q --disable-plugin-autoload -p pytest_timeout -p no:cacheprovider"
#: There is an example for each family, and for both of CogVideoX's models.
_DIFFUSION_EXAMPLES = ("wan_lora", "flux_lora", "cogvideox_t2v", "cogvideox_i2v", "hidream_lora", "pyramid_flow")


def make_checks_by_part(*, devices: int, tiny: bool) -> dict[str, list[Check]]:
    """Return each part's checks for a machine with `devices` GPUs. The most informative parts come first."""
    gpu_flags = f"--platform cuda --devices {devices}"
    size_flag = "--tiny" if tiny else ""
    return {
        "demo": _demo_checks(gpu_flags),
        "engines": _engine_checks(gpu_flags),
        "resume": [_resume_check(engine, gpu_flags) for engine in engine_names()],
        "diffusion": [_diffusion_check(example, gpu_flags) for example in _DIFFUSION_EXAMPLES],
        "kernels": [
            Check("kernels doctor", [f"xbackend doctor {gpu_flags}"]),
            Check("kernels tests", [f"{_PYTEST} -m gpu tests/backends/test_gpu.py"], limit_seconds=600),
        ],
        "memory": [
            Check("memory tensors", ["benchmarks.planner_memory --platform cuda"]),
            Check("memory allocator", [f"benchmarks.gpu.memory {size_flag}"], runs_alone=True),
        ],
        "speed": [_speed_check("llama", size_flag), _speed_check("video-lora", size_flag, required_module="av")],
    }


def _demo_checks(gpu_flags: str) -> list[Check]:
    """Return checks that train the demo on the GPU, and on the CPU as `make demo` does while a GPU is present."""
    train = f"xbackend train {_DEMO} --output {SCRATCH}/run"
    sample = f"xbackend sample {SCRATCH}/run 'The for statement' --platform cuda"
    return [
        Check("demo on the GPU", [f"{train} {gpu_flags}", sample]),
        Check("demo on the CPU", [f"{train} --platform cpu --set parallel.tp=2 --set train.steps=20"]),
    ]


def _engine_checks(gpu_flags: str) -> list[Check]:
    """Return checks that verify each engine against the stock model, in fp32 and in bf16."""
    checks = []
    for precision in ("fp32", "bf16"):
        for engine in engine_names():
            settings = f"--set parallel.engine={engine} --set train.precision={precision}"
            checks.append(Check(f"engines {engine} {precision}", [f"xbackend verify {_DEMO} {gpu_flags} {settings}"]))
    return checks


def _resume_check(engine: str, gpu_flags: str) -> Check:
    """Return a check that a resumed run agrees with an unbroken one, which saves in the background as it goes.

    A run that restarted from scratch would agree too, so the output must also say that the run has resumed.
    """
    settings = f"--set parallel.engine={engine} --set schedule.warmup_steps=0 --set schedule.kind=constant"
    train = f"xbackend train {_DEMO} {gpu_flags} {settings} --set checkpoint.every_steps=2"
    commands = [
        f"{train} --set train.steps=8 --output {SCRATCH}/unbroken",
        f"{train} --set train.steps=3 --output {SCRATCH}/resumed",
        f"{train} --set train.steps=8 --output {SCRATCH}/resumed",
        f"xbackend compare {SCRATCH}/unbroken {SCRATCH}/resumed",
    ]
    return Check(f"resume {engine}", commands, expected_output="resuming from")


def _diffusion_check(example: str, gpu_flags: str) -> Check:
    """Return a check that trains a toy form of the example in bf16, and then verifies it in fp32."""
    job = f"{SCRATCH}/job.toml"
    commands = [
        f"benchmarks.gpu.toy_job {example} {job}",
        f"xbackend train {job} {gpu_flags} --output {SCRATCH}/run",
        f"xbackend verify {job} {gpu_flags} --set train.precision=fp32",
    ]
    return Check(f"diffusion {example}", commands)


def _speed_check(name: str, size_flag: str, required_module: str | None = None) -> Check:
    command = f"benchmarks.speed {name} --platform cuda --pairs 1 {size_flag}"
    return Check(f"speed {name}", [command], limit_seconds=540, required_module=required_module, runs_alone=True)
