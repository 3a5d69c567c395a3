"""The conformance suite: every engine, in every layout, trains as the plain loop does."""

import pytest

from tests.diffusion.stock import TRANSFORMERS
from tests.harness import run_trace
from tests.jobs import GLOBAL_BATCH, LORA, exhaustive, layout
from tests.reference import assert_gradients, assert_parity, plain_loop, samples_for, with_weights

SP = {"sequence_parallel": True}
NO_OVERLAP = {"overlap_grad_reduce": False, "overlap_param_gather": False}
LAYOUTS = {
    "one": {"micro": 2},
    "dp2-zero0": {"dp": 2, "zero": 0},
    "dp2-zero1": {"dp": 2, "micro": 2},
    "dp2-zero1-no-overlap": {"dp": 2, **NO_OVERLAP},
    "tp2": {"tp": 2, "micro": 2},
    "tp2-sp": {"tp": 2, "micro": 2, **SP},
    "tp4-sp-zero0": {"tp": 4, "micro": 2, "zero": 0, **SP},
    "pp2": {"pp": 2},
    "pp3": {"pp": 3, "micro": 2},
    "pp2-interleaved": {"pp": 2, "virtual_stages": 2},
    "cp2": {"cp": 2, "micro": 2},
    "cp4": {"cp": 4, "micro": 2},
    "recompute-full": {"recompute": "full", "tp": 2, "micro": 2},
    "recompute-selective": {"recompute": "selective", "cp": 2, "micro": 2},
    "recompute-first-layer": {"recompute": "full", "recompute_layers": 1, "pp": 2, "micro": 2},
    "dp2-tp2-pp2": {"dp": 2, "tp": 2, "pp": 2, "micro": 2},
    "dp2-tp2-pp2-interleaved-sp": {"dp": 2, "tp": 2, "pp": 2, "virtual_stages": 2, "recompute": "selective", **SP},
    "tp2-pp2-cp2-sp": {"tp": 2, "pp": 2, "cp": 2, "micro": 2, "recompute": "full", **SP},
    "dp2-pp2-cp2-zero0": {"dp": 2, "pp": 2, "cp": 2, "micro": 2, "zero": 0},
    "dp2-pp4": {"dp": 2, "pp": 4, "micro": 2},
}
OFFLOAD = {"offload_optimizer": True}
DEEPSPEED = {
    "dp2-zero0": {"dp": 2, "zero": 0, "micro": 2},
    "dp2-zero1": {"dp": 2, "micro": 2},
    "dp2-zero2": {"dp": 2, "zero": 2, "recompute": "selective"},
    "dp4-zero3": {"dp": 4, "zero": 3, "recompute": "full"},
    "dp2-zero2-offload": {"dp": 2, "zero": 2, "micro": 2, **OFFLOAD},
    "dp2-zero3-offload": {"dp": 2, "zero": 3, "micro": 2, "offload_parameters": True, **OFFLOAD},
    "pp3-zero0-by-parameters": {"pp": 3, "zero": 0, "micro": 2, "partition": "parameters"},
    "dp2-pp2": {"dp": 2, "pp": 2, "micro": 2, "recompute": "full"},
}
MESH = {
    "one": {"micro": 2},
    "dp2-zero0": {"dp": 2, "zero": 0, "micro": 2},
    "dp2-zero2": {"dp": 2, "zero": 2, "micro": 2},
    "dp4-zero3": {"dp": 4, "zero": 3, "recompute": "full"},
    "tp2": {"tp": 2, "micro": 2, "recompute": "selective"},
    "dp2-tp2-sp": {"dp": 2, "tp": 2, "micro": 2, **SP},
    "pp3-by-parameters": {"pp": 3, "micro": 2, "partition": "parameters"},
    "dp2-tp2-pp2-sp-zero3": {"dp": 2, "tp": 2, "pp": 2, "zero": 3, "micro": 2, "recompute": "full", **SP},
}
for _engine, _layouts in (("deepspeed", DEEPSPEED), ("mesh", MESH)):
    LAYOUTS |= {f"{_engine}-{name}": {"engine": _engine, **options} for name, options in _layouts.items()}


def check(pretrained, model, platform="cpu", **options):
    samples = samples_for(model)
    if model in TRANSFORMERS:
        options.pop("sequence_parallel", None)  # As a diffusion job's checks drop it.
    assert_parity(
        model, samples, run_trace(layout(**options), model, samples, pretrained(model), platform, platform != "cpu")
    )


#: Per model, the layouts that `make test` runs. Between them, they have every axis of every engine.
IN_FULL = {
    "llama": ("one", "dp2-zero1", "tp4-sp-zero0", "recompute-selective", "deepspeed-dp2-zero2-offload", "mesh-tp2"),
    "gpt2": ("pp3", "dp2-tp2-pp2-interleaved-sp", "deepspeed-dp4-zero3", "deepspeed-dp2-pp2", "mesh-dp2-zero2"),
    "toy": ("tp2-pp2-cp2-sp", "recompute-first-layer", "deepspeed-dp2-zero0", "mesh-dp2-tp2-pp2-sp-zero3"),
    "cogvideox-i2v": ("recompute-selective",),
    "hidream": ("tp2",),
    "flux": ("tp2", "mesh-pp3-by-parameters"),
    "wan": ("tp2-pp2-cp2-sp", "mesh-dp2-zero2"),
    "pyramid_flow": ("cp4", "deepspeed-dp2-pp2"),
}
WITH_LORA = {
    "llama": ("deepspeed-dp2-zero2",),
    "gpt2": ("tp2-sp", "deepspeed-dp2-zero3-offload"),
    "cogvideox-i2v": ("tp2",),
    "hidream": ("cp2",),
    "flux": ("recompute-full",),
    "wan": ("deepspeed-dp2-zero3-offload",),
    "pyramid_flow": ("mesh-pp3-by-parameters",),
}


def cases(usual):
    """Every model in every layout."""
    return [(model, name) if name in usual[model] else exhaustive(model, name) for model in usual for name in LAYOUTS]


@pytest.mark.parametrize(("model", "name"), cases(IN_FULL))
def test_layout_has_parity(pretrained, model, name):
    check(pretrained, model, **LAYOUTS[name])


@pytest.mark.parametrize(("model", "name"), cases(WITH_LORA))
def test_lora_has_parity(pretrained, model, name):
    check(pretrained, model, lora=LORA, **LAYOUTS[name])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("toy", {"tp": 2, "cp": 2, "lora": LORA | {"targets": ["q", "out", "gate", "embed"]}, **SP}),
        exhaustive("qwen3", {"engine": "mesh", "tp": 2, "dp": 2, "zero": 0}),
        exhaustive("llama-few-words", {"engine": "mesh", "tp": 4}),
        ("llama-tied-biased", {"engine": "mesh", "pp": 4, "dp": 2}),
        ("gpt2", {"engine": "deepspeed", "pp": 2, **OFFLOAD}),
        ("llama", {"engine": "deepspeed", "dp": 2, "zero": 3, "recompute": "selective"}),
        ("mistral", {"tp": 2, "cp": 2}),
        ("qwen2", {"tp": 2, "pp": 2}),
        exhaustive("qwen3", {"tp": 2, "dp": 2}),
        ("qwen3", {"tp": 2, "pp": 2, **SP}),
        ("llama-tied-biased", {"tp": 2, "pp": 2, **SP}),
        ("llama-dynamic-rope", {"cp": 2}),
        ("llama-three-heads", {"cp": 2}),
        ("llama-few-words", {"tp": 4}),
        ("gpt2-untied", {"tp": 2, "pp": 2}),
        exhaustive("cogvideox-2b", {"cp": 4}),
        ("cogvideox-5b-i2v", {"tp": 2, "cp": 2}),
    ],
    ids=str,
)
def test_variant_has_parity(pretrained, model, options):
    check(pretrained, model, micro=2, **options)


EMULATED = ("tp2-pp2-cp2-sp", "dp2-zero1", "deepspeed-dp2-pp2", "deepspeed-dp2-zero3-offload", "mesh-dp2-tp2-sp")
EMULATED += ("recompute-selective", "deepspeed-dp2-zero2", "mesh-dp2-zero2", "mesh-pp3-by-parameters")
#: Those that `make test` runs on Ascend: every family, and every engine.
ON_ASCEND = {
    "llama": "mesh-dp2-tp2-sp",
    "gpt2": "deepspeed-dp2-pp2",
    "cogvideox-i2v": "dp2-zero1",
    "hidream": "deepspeed-dp2-zero2",
    "flux": "mesh-dp2-zero2",
    "wan": "recompute-selective",
    "pyramid_flow": "deepspeed-dp2-zero2",
}


@pytest.mark.parametrize(
    ("platform", "model", "name"),
    [
        *(exhaustive("cuda", "gpt2", name) for name in EMULATED),
        *(("ascend", *case) for case in ON_ASCEND.items()),
        *(exhaustive("ascend", model, name) for model in ON_ASCEND for name in EMULATED if name != ON_ASCEND[model]),
    ],
)
def test_emulated_platform_has_parity(pretrained, platform, model, name):
    """On Ascend, that is with the fused operators, and with no float64 or complex tensor in a step."""
    check(pretrained, model, platform, **LAYOUTS[name])


@pytest.mark.parametrize(("precision", "epsilon"), [("bf16", 2**-7), exhaustive("fp16", 2**-10)])
@pytest.mark.parametrize(
    ("model", "name", "lora"),
    [
        ("llama", "dp2-zero0", None),
        ("gpt2", "dp2-zero1-no-overlap", None),
        exhaustive("llama", "tp2-pp2-cp2-sp", None),
        ("gpt2", "dp2-tp2-pp2", None),
        ("gpt2", "tp2", LORA),
        ("llama", "deepspeed-dp2-zero2", None),
        ("gpt2", "deepspeed-dp2-zero2-offload", None),
        exhaustive("gpt2", "deepspeed-dp4-zero3", None),
        ("gpt2", "deepspeed-dp2-pp2", None),
        ("llama", "deepspeed-dp2-zero3-offload", LORA),
        ("llama", "mesh-one", None),
        exhaustive("gpt2", "mesh-dp2-tp2-pp2-sp-zero3", None),
        ("llama", "mesh-dp2-zero2", LORA),
        ("cogvideox-i2v", "tp2", None),
    ],
    ids=str,
)
def test_half_precision_stays_within_a_few_roundings(pretrained, model, name, lora, precision, epsilon):
    samples = samples_for(model)
    trace = run_trace(layout(precision=precision, lora=lora, **LAYOUTS[name]), model, samples, pretrained(model))
    batches = [samples[start : start + GLOBAL_BATCH] for start in range(0, len(samples), GLOBAL_BATCH)]
    for weights, batch, grads in zip(trace.weights, batches, trace.grads, strict=False):
        assert_gradients(model, weights, batch, grads, relative=8 * epsilon, of_whole=epsilon / 8)
    losses, norms = zip(*plain_loop(with_weights(model, trace.weights[0]), batches), strict=True)
    assert trace.losses == pytest.approx(losses, rel=epsilon)
    if lora:
        # At equal weights, since over updates stock PEFT in fp16 leaves its own fp32 run by more than the bound.
        norms = [next(plain_loop(with_weights(model, w), [b]))[1] for w, b in zip(trace.weights, batches, strict=False)]
    assert [step.grad_norm for step in trace.steps] == pytest.approx(norms, rel=4 * epsilon)


def test_gradients_that_are_added_up_in_bf16_stay_within_a_few_roundings(pretrained):
    job, samples = layout(dp=2, precision="bf16"), samples_for("llama")
    trace = run_trace(job.with_values(train={"fp32_gradients": False}), "llama", samples, pretrained("llama"))
    for step, (weights, grads) in enumerate(zip(trace.weights, trace.grads, strict=False)):
        batch = samples[step * GLOBAL_BATCH :][:GLOBAL_BATCH]
        assert_gradients("llama", weights, batch, grads, relative=8 * 2**-7, of_whole=2**-7 / 8)
        assert all(not (values.view("uint32") & 0xFFFF).any() for values in grads.values())


def test_an_odd_vocabulary_trains_alike_with_and_without_tp_for_twenty_updates(pretrained):
    samples, longer = samples_for("gpt2", 20), {"train": {"steps": 20}, "optimizer": {"lr": 1e-3}}
    whole, split = (
        run_trace(layout(tp=tp, micro=8).with_values(**longer), "gpt2", samples, pretrained("gpt2")) for tp in (1, 2)
    )
    assert split.losses == pytest.approx(whole.losses, rel=1e-5)
    for step, grads in enumerate(split.grads):
        assert_gradients("gpt2", split.weights[step], samples[step * GLOBAL_BATCH :][:GLOBAL_BATCH], grads)
