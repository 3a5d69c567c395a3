"""Which axes each causal model type of the installed transformers can take, proved at toy size.

    python -m benchmarks.model_survey [--write-docs] [TYPE ...]

Each type starts from transformers' default config. Its layouts are proved as before a job's first update: CPU workers
train a toy-sized copy, and compare its losses and gradients with the stock model's.
"""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import transformers

from xbackend.errors import InputError
from xbackend.job.engine_spec import engine_spec
from xbackend.job.layout_problems import list_possible_axes
from xbackend.job.schema import Job
from xbackend.launch.processes import preload
from xbackend.launch.proof import PROOF_WORKER, Toy, find_failure, make_proof_job
from xbackend.spec.family import Config
from xbackend.spec.registry import family_spec

_DOCS = Path(__file__).parents[1] / "docs" / "model-types.md"
_TABLE = re.compile(r"(?<=<!-- survey -->\n).*(?=<!-- end of survey -->)", re.DOTALL)
_DEEPSPEED_ZERO_3 = "ZeRO 3 on deepspeed"
_AXIS_NAMES = {"tp": "TP", "sequence_parallel": "SP", "pp": "PP", "cp": "CP", "ep": "EP"}

_EXPERTS = {"n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 6}
_INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
#: Values that transformers' defaults leave out, and without which the model cannot be built or is not causal.
_MISSING_DEFAULTS: dict[str, Config] = {
    "big_bird": {"attention_type": "original_full"},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 50000.0}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 2048}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8, "head_dim": 128},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}


@dataclass
class Result:
    """What the survey has found for one model type."""

    model_type: str
    #: Why the type does not train at all, or None if it does.
    refusal: str | None = None
    #: The axes on which the type has parity, and the reason for each that it cannot take.
    axes: list[str] = field(default_factory=list)
    refused_axes: dict[str, str] = field(default_factory=dict)
    has_tp_with_pp: bool = False


def make_default_config(model_type: str) -> Config:
    """Return transformers' default config, completed where need be. A model such as BERT is made a decoder."""
    config = {"model_type": model_type, **_MISSING_DEFAULTS.get(model_type, {})}
    if getattr(transformers.CONFIG_MAPPING[model_type], "is_decoder", None) is False:
        config["is_decoder"] = True
    return family_spec("causal").merge(config, {})


def _make_job(*, devices: int = 1, lora: bool = False, recompute: str = "none", **parallel: object) -> Job:
    tables = {"parallel": parallel, "cluster": {"devices_per_node": devices}, "memory": {"recompute": recompute}}
    return Job.model_validate(tables | ({"lora": {}} if lora else {}))


def survey(model_type: str) -> Result:
    """Prove data parallelism, ZeRO 3, LoRA and recomputation, and then the axes that the model's code allows."""
    try:
        config = make_default_config(model_type)
        sizes = family_spec("causal").sizes(config)
    except InputError as error:
        return Result(model_type, refusal=str(error).partition(f"{model_type} model: ")[2] or str(error))
    toy_config = family_spec("causal").toy_for_proof(config)
    assert toy_config is not None
    toy = Toy("causal", toy_config)

    failure = find_failure(toy, make_proof_job(_make_job(devices=2, engine="mesh", zero=3, recompute="full"), []))
    if failure:
        return Result(model_type, refusal=f"on mesh, {failure}")

    result = Result(model_type, refused_axes=dict(sizes.refused_axes))
    failure = find_failure(toy, make_proof_job(_make_job(devices=2, engine="deepspeed", zero=3, lora=True), []))
    if failure:
        result.refused_axes[_DEEPSPEED_ZERO_3] = f"the proof refuses it: {failure}"
        failure = find_failure(toy, make_proof_job(_make_job(devices=2, engine="mesh", zero=3, lora=True), []))
    if failure:
        return Result(model_type, refusal=f"with LoRA, {failure}")

    _prove_axes(toy, list_possible_axes(sizes), result)
    return result


def _prove_axes(toy: Toy, candidates: list[str], result: Result) -> None:
    """Prove the axes in a few groups, and singly only where a group fails."""
    job = _make_job(engine="megatron")
    for group in (["tp", "sequence_parallel", "pp"], ["cp", "ep"]):
        axes = [axis for axis in group if axis in candidates]
        failure = find_failure(toy, make_proof_job(job, axes)) if axes else None
        if failure:
            axes = _prove_singly(toy, job, axes, result)
            is_whole = {"tp", "pp"} <= set(axes) and not find_failure(toy, make_proof_job(job, ["tp", "pp"]))
        else:
            is_whole = {"tp", "pp"} <= set(axes)
        result.axes += axes
        result.has_tp_with_pp |= is_whole


def _prove_singly(toy: Toy, job: Job, axes: list[str], result: Result) -> list[str]:
    """Return the axes that pass alone, and add the others to the result's refusals."""
    proved = []
    for axis in axes:
        failure = find_failure(toy, make_proof_job(job, [axis]))
        if failure:
            result.refused_axes[axis] = f"the proof refuses it: {failure}"
        else:
            proved.append(axis)
    return proved


def _format_axes(result: Result) -> str:
    return ", ".join(name for axis, name in _AXIS_NAMES.items() if axis in result.axes) or "none"


def summarize(results: Sequence[Result]) -> str:
    trained = [result for result in results if result.refusal is None]
    with_both = sum(result.has_tp_with_pp for result in trained)
    return (
        f"Of the {len(results)} causal model types of transformers {transformers.__version__}, {len(trained)} train, "
        f"and {with_both} of those take TP and PP together."
    )


def format_table(results: Sequence[Result]) -> str:
    """Return the docs' tables: the types that train, grouped by their axes, and the others by their refusal."""
    by_axes: dict[str, list[str]] = {}
    by_refusal: dict[str, list[str]] = {}
    for result in results:
        if result.refusal is None:
            by_axes.setdefault(_format_axes(result), []).append(result.model_type)
        else:
            reason = re.split(r"[.:] | with \w+\(", result.refusal)[0].rstrip(".")
            by_refusal.setdefault(reason, []).append(result.model_type)

    lines = [summarize(results), "", "| Axes | Model types |", "|---|---|"]
    for axes in sorted(by_axes, key=lambda axes: (axes == "none", -len(axes), axes)):
        lines.append(f"| {axes} | {', '.join(by_axes[axes])} |")
    without_zero_3 = [result.model_type for result in results if _DEEPSPEED_ZERO_3 in result.refused_axes]
    if without_zero_3:
        lines += ["", f"These take ZeRO 3 on `mesh`, but not on `deepspeed`: {', '.join(without_zero_3)}."]
    lines += ["", "| Refusal | Model types |", "|---|---|"]
    lines += [f"| {reason} | {', '.join(model_types)} |" for reason, model_types in sorted(by_refusal.items())]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", metavar="TYPE", help="default: every causal model type")
    parser.add_argument("--write-docs", action="store_true", help=f"replace the tables in docs/{_DOCS.name}")
    parser.add_argument("--results", type=Path, help="a file that keeps each result, so that a survey can resume")
    options = parser.parse_args()

    runtimes = [engine_spec(name).runtime for name in ("megatron", "deepspeed", "mesh")]
    preload([PROOF_WORKER, "xbackend.models.causal.probe", "xbackend.backends.cpu.runtime", *runtimes])

    known = {}
    if options.results and options.results.exists():
        for line in options.results.read_text().splitlines():
            result = Result(**json.loads(line))
            known[result.model_type] = result

    results = []
    for model_type in options.model_types or family_spec("causal").list_fallback_types():
        result = known.get(model_type) or survey(model_type)
        results.append(result)
        if options.results and model_type not in known:
            with options.results.open("a") as file:
                print(json.dumps(asdict(result)), file=file)

        print(f"{model_type}: {'refused: ' + result.refusal if result.refusal else _format_axes(result)}", flush=True)
        for axis, reason in result.refused_axes.items():
            print(f"    no {_AXIS_NAMES.get(axis, axis)}: {reason}", flush=True)

    print(summarize(results))
    if options.write_docs:
        _DOCS.write_text(_TABLE.sub(lambda _: format_table(results), _DOCS.read_text()))


if __name__ == "__main__":
    main()
