"""Compare the planner's memory with what torch's allocator reserves for a Llama of real width on one GPU, in bf16."""

import sys
import tempfile
from pathlib import Path

from benchmarks.runs import make_parser, read_metrics, resolve_job, run_xb
from benchmarks.workloads import make_llama_job, with_changes, write_job_and_data
from xbackend.hardware.table import GIB, detect_hardware, find_hardware_by_name
from xbackend.job.engine_spec import engine_names
from xbackend.job.file import open_job
from xbackend.messages import collected_notes
from xbackend.planner.estimate import Estimator
from xbackend.spec.registry import backend_spec

_ALLOWED_ERROR = 0.10
#: The model has fewer layers than in the speed comparison, since each run ends by writing a checkpoint.
_LAYERS = 6


def _estimated_bytes(path: Path) -> float:
    """Return the job's estimated peak without the driver's own memory, which the allocator does not see.

    Nothing else in that figure depends on the GPU, so the row of an A100 serves for a GPU that the table lacks.
    """
    hardware = detect_hardware(backend_spec("cuda")) or find_hardware_by_name("a100-80gb")
    with collected_notes():
        file = open_job(str(path))
    resolved = resolve_job(file)
    estimator = Estimator(resolved.job, resolved.model, hardware)
    return estimator(resolved.job).peak_memory.total - hardware.reserved_gib * GIB


def main() -> None:
    options = make_parser(__doc__).parse_args()
    tables = make_llama_job("cuda", tiny=options.tiny)
    tables["model"]["config"]["num_hidden_layers"] = _LAYERS

    errors = []
    for engine in engine_names():
        with tempfile.TemporaryDirectory() as folder:
            path = write_job_and_data(Path(folder), with_changes(tables, parallel={"engine": engine}), steps=3)
            run_xb("train", path, "--platform", "cuda", "--output", Path(folder, "run"))
            measured = read_metrics(Path(folder, "run"))[-1]["peak_memory_bytes"]
            error = _estimated_bytes(path) / measured - 1
        errors.append(abs(error))
        print(f"{engine}: the estimate is off by {error:+.1%} of {measured / GIB:.3g} GiB", flush=True)
    if max(errors) > _ALLOWED_ERROR and not options.tiny:
        sys.exit(f"The planner is off by more than {_ALLOWED_ERROR:.0%}.")


if __name__ == "__main__":
    main()
