"""Compare the planner's estimates with the step times and memory of published training runs.

The published figures are not ours to redistribute, so they are read from a Markdown file. It has one table under each
of these headings:

- "## A. ...": Llama 13B in many layouts, from Hagemann et al. Only this table decides the exit status.
- "## B. ...": torchtitan's Llama 3.1.
- "## C. ...": Megatron-LM's weak scaling.
- "## E. ...": MindSpeed-MM's CogVideoX on Ascend.
"""

import argparse
import math
import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.runs import Table, resolve_job
from xbackend.hardware.table import GIB, find_hardware_by_name
from xbackend.job.file import JobFile, validate_job
from xbackend.messages import collected_notes
from xbackend.planner.estimate import Estimate, Estimator

#: The cells of one row of a Markdown table, by the column's heading.
_Row = dict[str, str]

_DEVICES_PER_NODE = 8
#: The largest mean relative error in step time with which table A passes.
_ALLOWED_MEAN_ERROR = 0.1
#: The share of runs for which the planner must predict correctly whether they fit in memory.
_REQUIRED_FIT_ACCURACY = 0.85
#: How much slower than the fastest published layout the planner's first choice may be.
_ALLOWED_SLOWDOWN = 0.05

#: Tracing a model is slow, so rows with the same model share an estimator.
_estimators: dict[str, Estimator] = {}


@dataclass(frozen=True)
class _PublishedRun:
    estimate: Estimate
    #: Infinity stands for a run that ran out of memory.
    step_seconds: float
    #: The table's "yes" or "no". Layouts are ranked only against others with the same kernels.
    fused_rms_norm: str

    @property
    def did_fit(self) -> bool:
        return math.isfinite(self.step_seconds)


def _read_table(text: str, *, section: str, first_column: str) -> list[_Row]:
    """Return the rows of the table that begins with `first_column`, under a heading such as "## A. Title"."""
    _, _, after_heading = text.partition(f"\n## {section}. ")
    body = re.split(r"^## ", after_heading, flags=re.MULTILINE)[0]
    table_start = body.index(f"| {first_column} |")
    table, _, _ = body[table_start:].partition("\n\n")

    heading_line, _rule, *row_lines = table.strip().split("\n")
    headings = _split_cells(heading_line)
    return [dict(zip(headings, _split_cells(line), strict=True)) for line in row_lines]


def _split_cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def _estimate(*, hardware: str, devices: int, model: Table, data: Table, settings: Table) -> Estimate:
    """Estimate one job. `settings` has dotted keys, and by default the job runs in bf16 under megatron."""
    cluster = {"nodes": max(devices // _DEVICES_PER_NODE, 1), "devices_per_node": _DEVICES_PER_NODE}
    tables = {"model": model, "data": data, "cluster": cluster}
    settings = {"train.precision": "bf16", "parallel.engine": "megatron"} | settings
    with collected_notes():
        file = JobFile(validate_job(tables, (), settings, str), "job", Path())
    resolved = resolve_job(file)

    key = repr((hardware, model, data, resolved.job.backend, resolved.job.lora))
    if key not in _estimators:
        traced_job = resolved.job.with_values(train={"micro_batch_size": 1})
        _estimators[key] = Estimator(traced_job, resolved.model, find_hardware_by_name(hardware))
    return _estimators[key](resolved.job)


def _make_llama_table(*, layers: int, width: int, heads: int, kv_heads: int, mlp_width: int, vocabulary: int) -> Table:
    config = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp_width,
        "vocab_size": vocabulary,
    }
    return {"family": "llama", "config": config}


def _make_gpt_table(row: _Row, *, vocabulary: int, positions: int) -> Table:
    config = {
        "n_layer": int(row["Layers"]),
        "n_embd": int(row["Hidden"]),
        "n_head": int(row["Heads"]),
        "vocab_size": vocabulary,
        "n_positions": positions,
        "activation_function": "gelu_pytorch_tanh",
    }
    return {"family": "gpt2", "config": config}


def _estimate_hagemann_row(row: _Row) -> _PublishedRun:
    estimate = _estimate(
        hardware="a100-80gb",
        devices=int(row["GPUs"]),
        model=_make_llama_table(layers=40, width=5120, heads=40, kv_heads=40, mlp_width=13824, vocabulary=128_000),
        data={"seq_len": 2048},
        settings={
            "parallel.tp": int(row["TP"]),
            "parallel.pp": int(row["PP"]),
            "train.micro_batch_size": int(row["Micro-batch"]),
            "train.global_batch_size": 2048,
            "train.fp32_gradients": False,
            "memory.recompute": row["Recompute"],
            "backend.fused_kernels": row["Fused RMSNorm"] == "yes",
        },
    )
    step_seconds = math.inf if row["Step s"] == "OOM" else float(row["Step s"])
    return _PublishedRun(estimate, step_seconds, fused_rms_norm=row["Fused RMSNorm"])


def _compare_hagemann(text: str, *, print_rows: bool) -> bool:
    """Print how well the planner predicts table A, Llama 13B in many layouts, and return whether that is enough."""
    runs = []
    for row in _read_table(text, section="A", first_column="GPUs"):
        run = _estimate_hagemann_row(row)
        runs.append(run)
        if print_rows:
            cells = list(row.values())[1:-1]
            print(*cells, f"| {run.estimate.time.total:.2f} s, {run.estimate.peak_memory.total / GIB:.1f} GiB")

    errors = [abs(run.estimate.time.total / run.step_seconds - 1) for run in runs if run.did_fit]
    mean_error = statistics.mean(errors)
    print(f"A. Step time over {len(errors)} runs: off by {mean_error:.1%} on average, and {max(errors):.1%} at worst")

    correct_fit_count = sum(1 for run in runs if run.estimate.fits == run.did_fit)
    print(f"A. Fits or not: right in {correct_fit_count} of {len(runs)} rows ({correct_fit_count / len(runs):.0%})")

    slowdowns = []
    for fused in dict.fromkeys(run.fused_rms_norm for run in runs):
        slowdown = _measure_first_choice_slowdown([run for run in runs if run.fused_rms_norm == fused])
        slowdowns.append(slowdown)
        print(f"A. With fused RMS norm {fused}: the first choice measured {slowdown:.1%} slower than the best")

    return (
        mean_error <= _ALLOWED_MEAN_ERROR
        and correct_fit_count >= _REQUIRED_FIT_ACCURACY * len(runs)
        and max(slowdowns) <= _ALLOWED_SLOWDOWN
    )


def _measure_first_choice_slowdown(runs: list[_PublishedRun]) -> float:
    """Return how much slower than the fastest run the planner's choice among `runs` really was."""
    expected_to_fit = [run for run in runs if run.estimate.fits]
    first_choice = min(expected_to_fit, key=lambda run: run.estimate.time.total)
    fastest_seconds = min(run.step_seconds for run in runs)
    return first_choice.step_seconds / fastest_seconds - 1


def _compare_torchtitan(text: str) -> None:
    seq_len = 8192
    time_ratios = []
    memory_ratios = []
    for row in _read_table(text, section="B", first_column="Llama 3.1"):
        if row["Options"] != "eager":
            continue
        micro_batch_size = int(row["Batch"])
        estimate = _estimate(
            hardware="h100-80gb",
            devices=int(row["GPUs"]),
            model=_make_llama_table(layers=32, width=4096, heads=32, kv_heads=8, mlp_width=14336, vocabulary=128_256),
            data={"seq_len": seq_len},
            settings={
                "parallel.engine": "mesh",
                "parallel.zero": 3,
                "train.micro_batch_size": micro_batch_size,
                "memory.recompute": "selective",
            },
        )
        step_seconds = micro_batch_size * seq_len / float(row["Tokens/s/GPU"])
        time_ratios.append(estimate.time.total / step_seconds)
        memory_ratios.append(estimate.peak_memory.total / GIB / float(row["GiB"]))
    _print_ratios("B. torchtitan, eager, step time", time_ratios)
    _print_ratios("B. torchtitan, eager, memory", memory_ratios)


def _compare_megatron_weak_scaling(text: str) -> None:
    time_ratios = []
    for row in _read_table(text, section="C", first_column="Size"):
        estimate = _estimate(
            hardware="h100-80gb",
            devices=int(row["GPUs"]),
            model=_make_gpt_table(row, vocabulary=131_072, positions=4096),
            data={"seq_len": 4096},
            settings={
                "parallel.tp": int(row["TP"]),
                "parallel.pp": int(row["PP"]),
                "parallel.sequence_parallel": True,
                "train.global_batch_size": int(row["Global batch"]),
            },
        )
        # The table gives MFU, which is inversely proportional to the step time.
        time_ratios.append(float(row["MFU %"]) / 100 / estimate.mfu)
    _print_ratios("C. Megatron-LM on H100, step time", time_ratios)


def _compare_mindspeed(text: str) -> None:
    global_batch_size = 8
    cogvideox_rows = _read_table(text, section="E", first_column="Model")[:4]
    time_ratios = []
    for row in cogvideox_rows:
        source = "cogvideox1.5-5b" if "1.5" in row["Model"] else "cogvideox-5b"
        if "I2V" in row["Model"]:
            source += "-i2v"
        frames = int(row["Frames x height x width"].split()[0])
        estimate = _estimate(
            hardware="ascend-910b2",
            devices=8,
            model={"source": source},
            data={"sizes": "720x480", "frames": frames},
            settings={"parallel.tp": 4, "train.global_batch_size": global_batch_size, "memory.recompute": "full"},
        )
        step_seconds = global_batch_size / float(row["NPU samples/s"])
        time_ratios.append(estimate.time.total / step_seconds)
    _print_ratios("E. MindSpeed-MM on Ascend, step time", time_ratios)


def _print_ratios(title: str, ratios: list[float]) -> None:
    extent = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}: the estimate is {extent} of the measurement, over {len(ratios)} runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="with the sections A to E")
    parser.add_argument("--rows", action="store_true", help="print each row of table A, and no other table")
    options = parser.parse_args()
    text = options.tables.read_text()

    has_passed = _compare_hagemann(text, print_rows=options.rows)
    if not options.rows:
        _compare_torchtitan(text)
        _compare_megatron_weak_scaling(text)
        _compare_mindspeed(text)
    if not has_passed:
        sys.exit(1)


if __name__ == "__main__":
    main()
