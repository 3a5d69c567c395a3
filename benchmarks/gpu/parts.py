"""The checks, by part, with the most telling first."""

from benchmarks.gpu.runner import SCRATCH, Check
from xbackend.job.engine_spec import engine_names

_DEMO = "examples/demo.toml"
#: The machine's own plug-ins may be for another pytest.
_PYTEST = "pytest -q --disable-plugin-autoload -p pytest_timeout -p no:cacheprovider"
#: One for each family, and both of CogVideoX's models.
_DIFFUSION_EXAMPLES = ("wan_lora", "flux_lora", "cogvideox_t2v", "cogvideox_i2v", "hidream_lora", "pyramid_flow")


def checks_by_part(devices: int, tiny: bool) -> dict[str, list[Check]]:
    on_gpu = f"--platform cuda --devices {devices}"
    size = "--tiny" if tiny else ""
    return {
        "demo": _demo(on_gpu),
        "engines": _engines(on_gpu),
        "resume": [_resume(engine, on_gpu) for engine in engine_names()],
        "diffusion": [_diffusion(example, on_gpu) for example in _DIFFUSION_EXAMPLES],
        "kernels": [
            Check("kernels doctor", [f"xbackend doctor {on_gpu}"]),
            Check("kernels tests", [f"{_PYTEST} -m gpu tests/backends/test_gpu.py"], limit_seconds=600),
        ],
        "memory": [
            Check("memory tensors", ["benchmarks.planner_memory --platform cuda"]),
            Check("memory allocator", [f"benchmarks.gpu.memory {size}"], runs_alone=True),
        ],
        "speed": [_race("llama", size), _race("video-lora", size, needs="av")],
    }


def _demo(on_gpu: str) -> list[Check]:
    """The second is `make demo`, which must not mind that there is a GPU."""
    train = f"xbackend train {_DEMO} --output {SCRATCH}/run"
    sample = f"xbackend sample {SCRATCH}/run 'The for statement' --platform cuda"
    return [
        Check("demo on the GPU", [f"{train} {on_gpu}", sample]),
        Check("demo on the CPU", [f"{train} --platform cpu --set parallel.tp=2 --set train.steps=20"]),
    ]


def _engines(on_gpu: str) -> list[Check]:
    checks = []
    for precision in ("fp32", "bf16"):
        for engine in engine_names():
            settings = f"--set parallel.engine={engine} --set train.precision={precision}"
            checks.append(Check(f"engines {engine} {precision}", [f"xbackend verify {_DEMO} {on_gpu} {settings}"]))
    return checks


def _resume(engine: str, on_gpu: str) -> Check:
    """The unbroken run saves in the background as it goes. A run that began anew would also agree with it."""
    settings = f"--set parallel.engine={engine} --set schedule.warmup_steps=0 --set schedule.kind=constant"
    train = f"xbackend train {_DEMO} {on_gpu} {settings} --set checkpoint.every_steps=2"
    commands = [
        f"{train} --set train.steps=8 --output {SCRATCH}/unbroken",
        f"{train} --set train.steps=3 --output {SCRATCH}/resumed",
        f"{train} --set train.steps=8 --output {SCRATCH}/resumed",
        f"xbackend compare {SCRATCH}/unbroken {SCRATCH}/resumed",
    ]
    return Check(f"resume {engine}", commands, shows="resuming from")


def _diffusion(example: str, on_gpu: str) -> Check:
    """It trains in the example's bf16, and is verified in fp32, which is the sharper test."""
    job = f"{SCRATCH}/job.toml"
    commands = [
        f"benchmarks.gpu.toy_job {example} {job}",
        f"xbackend train {job} {on_gpu} --output {SCRATCH}/run",
        f"xbackend verify {job} {on_gpu} --set train.precision=fp32",
    ]
    return Check(f"diffusion {example}", commands)


def _race(name: str, size: str, needs: str | None = None) -> Check:
    command = f"benchmarks.speed {name} --platform cuda --pairs 1 {size}"
    return Check(f"speed {name}", [command], limit_seconds=540, needs=needs, runs_alone=True)
