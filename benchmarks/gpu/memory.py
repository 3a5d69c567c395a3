"""Hold the planner's memory to what torch's allocator reserves for a Llama of real width on one GPU, in bf16."""

import sys
import tempfile
from pathlib import Path

from benchmarks.runs import command_line, read_metrics, xb
from benchmarks.workloads import changed, lay_out, llama
from xbackend.hardware.table import GIB, named_hardware, present_hardware
from xbackend.job.checks import settle_layout
from xbackend.job.engine_spec import engine_names
from xbackend.job.file import open_job
from xbackend.job.model import resolve_model
from xbackend.messages import collected_notes
from xbackend.planner.estimate import Estimator
from xbackend.spec.registry import backend_spec

_WORST = 0.10
#: Fewer than the race has, since each run ends by writing a checkpoint.
_LAYERS = 6


def _estimated_bytes(path: Path) -> float:
    """Without the driver's own memory, which the allocator does not see. So an unknown card may take another's row."""
    hardware = present_hardware(backend_spec("cuda")) or named_hardware("a100-80gb")
    with collected_notes():
        file = open_job(str(path))
        model = resolve_model(file)
        job = settle_layout(file.job, model.sizes)
    return Estimator(job, model, hardware)(job).fullest.total - hardware.reserved_gib * GIB


def main() -> None:
    options = command_line(__doc__).parse_args()
    tables = llama("cuda", options.tiny)
    tables["model"]["config"]["num_hidden_layers"] = _LAYERS
    errors = []
    for engine in engine_names():
        with tempfile.TemporaryDirectory() as folder:
            path = lay_out(Path(folder), changed(tables, parallel={"engine": engine}), steps=3)
            xb("train", path, "--platform", "cuda", "--output", Path(folder, "run"))
            measured = read_metrics(Path(folder, "run"))[-1]["peak_memory_bytes"]
            error = _estimated_bytes(path) / measured - 1
        errors.append(abs(error))
        print(f"{engine}: the estimate is off by {error:+.1%} of {measured / GIB:.3g} GiB", flush=True)
    if max(errors) > _WORST and not options.tiny:
        sys.exit(f"The planner is off by more than {_WORST:.0%}.")


if __name__ == "__main__":
    main()
