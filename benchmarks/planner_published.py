"""Hold the planner to published runs. Their tables are not ours to copy, so they are read from a Markdown file."""

import argparse
import re
import statistics
import sys
from pathlib import Path
from typing import Any

from xbackend.hardware.table import GIB, named_hardware
from xbackend.job.checks import settle_layout
from xbackend.job.file import JobFile, validate_job
from xbackend.job.model import resolve_model
from xbackend.messages import collected_notes
from xbackend.planner.estimate import Estimate, Estimator

_Row = dict[str, str]
_ESTIMATORS: dict[str, Estimator] = {}


def _rows(text: str, section: str, first_column: str) -> list[_Row]:
    body = re.split(r"^## ", text.partition(f"\n## {section}. ")[2], flags=re.M)[0]
    lines = body[body.index(f"| {first_column} |") :].partition("\n\n")[0].split("\n")
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines if line)
    return [dict(zip(header, row, strict=True)) for row in rows]


def _estimate(hardware: str, devices: int, model: dict[str, Any], data: dict[str, Any], **keys: Any) -> Estimate:
    tables = {"model": model, "data": data, "cluster": {"nodes": max(devices // 8, 1), "devices_per_node": 8}}
    options = {"train.precision": "bf16", "parallel.engine": "megatron"} | {
        k.replace("__", "."): v for k, v in keys.items()
    }
    with collected_notes():
        resolved = resolve_model(file := JobFile(validate_job(tables, (), options, str), "job", Path()))
        job = settle_layout(file.job, resolved.sizes)
    if (key := repr((hardware, model, data, job.backend, job.lora))) not in _ESTIMATORS:
        _ESTIMATORS[key] = Estimator(job.with_values(train={"micro_batch_size": 1}), resolved, named_hardware(hardware))
    return _ESTIMATORS[key](job)


def _llama(layers: int, width: int, heads: int, kv_heads: int, inner: int, words: int) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    return {
        "family": "llama",
        "config": dict(zip(names, (layers, width, heads, kv_heads, inner), strict=True)) | {"vocab_size": words},
    }


def _gpt(row: _Row, words: int, positions: int) -> dict[str, Any]:
    sizes = {"n_layer": int(row["Layers"]), "n_embd": int(row["Hidden"]), "n_head": int(row["Heads"])}
    others = {"vocab_size": words, "n_positions": positions, "activation_function": "gelu_pytorch_tanh"}
    return {"family": "gpt2", "config": sizes | others}


def _hagemann(rows: list[_Row], is_verbose: bool) -> bool:
    errors, right, groups = [], 0, dict[str, list[tuple[Estimate, float]]]()
    for row in rows:
        estimate = _estimate(
            *("a100-80gb", int(row["GPUs"]), _llama(40, 5120, 40, 40, 13824, 128_000), {"seq_len": 2048}),
            parallel__tp=int(row["TP"]),
            parallel__pp=int(row["PP"]),
            train__micro_batch_size=int(row["Micro-batch"]),
            train__global_batch_size=2048,
            train__fp32_gradients=False,
            memory__recompute=row["Recompute"],
            backend__fused_kernels=row["Fused RMSNorm"] == "yes",
        )
        measured = float(row["Step s"].replace("OOM", "inf"))
        right += estimate.fits == (row["Step s"] != "OOM")
        errors += [estimate.time.total / measured - 1] * (row["Step s"] != "OOM")
        groups.setdefault(row["Fused RMSNorm"], []).append((estimate, measured))
        if is_verbose:
            print(*list(row.values())[1:-1], f"| {estimate.time.total:.2f} s, {estimate.fullest.total / GIB:.1f} GiB")
    mean, worst = statistics.mean(map(abs, errors)), max(map(abs, errors))
    print(f"A. Step time over {len(errors)} runs: off by {mean:.1%} on average, and {worst:.1%} at worst")
    print(f"A. Fits or not: right in {right} of {len(rows)} rows ({right / len(rows):.0%})")
    regrets = []
    for fused, group in groups.items():
        _, chosen = min((pair for pair in group if pair[0].fits), key=lambda pair: pair[0].time.total)
        regrets.append(chosen / min(measured for _, measured in group) - 1)
        print(f"A. With fused RMS norm {fused}: the first choice measured {regrets[-1]:.1%} slower than the best")
    return mean <= 0.1 and right >= 0.85 * len(rows) and max(regrets) <= 0.05


def _say(table: str, ratios: list[float]) -> None:
    print(
        f"{table}: the estimate is {min(ratios):.2f} to {max(ratios):.2f} of the measurement, over {len(ratios)} runs"
    )


def _others(text: str) -> None:
    times, sizes = [], []
    for row in (row for row in _rows(text, "B", "Llama 3.1") if row["Options"] == "eager"):
        devices, micro = int(row["GPUs"]), int(row["Batch"])
        estimate = _estimate(
            *("h100-80gb", devices, _llama(32, 4096, 32, 8, 14336, 128_256), {"seq_len": 8192}),
            parallel__engine="mesh",
            parallel__zero=3,
            train__micro_batch_size=micro,
            memory__recompute="selective",
        )
        times.append(estimate.time.total * float(row["Tokens/s/GPU"]) / (micro * 8192))
        sizes.append(estimate.fullest.total / GIB / float(row["GiB"]))
    _say("B. torchtitan, eager, step time", times)
    _say("B. torchtitan, eager, memory", sizes)
    times = []
    for row in _rows(text, "C", "Size"):
        estimate = _estimate(
            *("h100-80gb", int(row["GPUs"]), _gpt(row, 131_072, 4096), {"seq_len": 4096}),
            parallel__tp=int(row["TP"]),
            parallel__pp=int(row["PP"]),
            parallel__sequence_parallel=True,
            train__global_batch_size=int(row["Global batch"]),
        )
        times.append(float(row["MFU %"]) / 100 / estimate.mfu)
    _say("C. Megatron-LM on H100, step time", times)
    times = []
    for row in _rows(text, "D", "Size"):
        estimate = _estimate(
            *("a100-80gb", int(row["GPUs"]), _gpt(row, 51_200, 2048), {"seq_len": 2048}),
            parallel__tp=8,
            parallel__pp=int(row["PP"]),
            memory__recompute="full",
            train__global_batch_size=int(row["Global batch"]),
            train__micro_batch_size=int(row["Micro-batch"]),
        )
        times.append(estimate.time.total / float(row["Step s, full"]))
    _say("D. Korthikanti et al., full recompute, step time", times)
    times = []
    for row in _rows(text, "E", "Model")[:4]:
        source = f"cogvideox{'1.5' * ('1.5' in row['Model'])}-5b{'-i2v' * ('I2V' in row['Model'])}"
        data = {"sizes": "720x480", "frames": int(row["Frames x height x width"].split()[0])}
        keys = {"parallel__tp": 4, "train__global_batch_size": 8, "memory__recompute": "full"}
        times.append(
            _estimate("ascend-910b2", 8, {"source": source}, data, **keys).time.total * float(row["NPU samples/s"]) / 8
        )
    _say("E. MindSpeed-MM on Ascend, step time", times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="with the sections A to E")
    parser.add_argument("--rows", action="store_true", help="print each row of table A, and no other table")
    options = parser.parse_args()
    text = options.tables.read_text()
    passed = _hagemann(_rows(text, "A", "GPUs"), options.rows)
    if not options.rows:
        _others(text)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
