"""The cases of the conformance suite, and which of them `make test` runs. This module loads no torch.

The default cases are a covering design: every pair of engine, family, parallel axis and precision that can run
together occurs in at least one. test_parity_cases.py checks that, and names any pair that is missing.

Only fp32 allows a tight comparison. A diffusion family therefore has its tensor and context parallelism, which depend
on the family's own code, in fp32, and its data and pipeline parallelism in half precision.
"""

from typing import NamedTuple

from tests.jobs import LORA, layout

SEQUENCE_PARALLEL = {"sequence_parallel": True}
OFFLOAD = {"offload_optimizer": True}
_NO_OVERLAP = {"overlap_grad_reduce": False, "overlap_param_gather": False}

_MEGATRON_LAYOUTS = {
    "one": {"micro": 2},
    "dp2-zero0": {"dp": 2, "zero": 0},
    "dp2-zero1": {"dp": 2, "micro": 2},
    "dp2-zero1-no-overlap": {"dp": 2, **_NO_OVERLAP},
    "tp2": {"tp": 2, "micro": 2},
    "tp2-sp": {"tp": 2, "micro": 2, **SEQUENCE_PARALLEL},
    "tp4-sp-zero0": {"tp": 4, "micro": 2, "zero": 0, **SEQUENCE_PARALLEL},
    "pp2": {"pp": 2},
    "pp3": {"pp": 3, "micro": 2},
    "pp2-interleaved": {"pp": 2, "virtual_stages": 2},
    "cp2": {"cp": 2, "micro": 2},
    "cp4": {"cp": 4, "micro": 2},
    "recompute-full": {"recompute": "full", "tp": 2, "micro": 2},
    "recompute-selective": {"recompute": "selective", "cp": 2, "micro": 2},
    "recompute-first-layer": {"recompute": "full", "recompute_layers": 1, "pp": 2, "micro": 2},
    "dp2-tp2-pp2": {"dp": 2, "tp": 2, "pp": 2, "micro": 2},
    "dp2-tp2-pp2-interleaved-sp": {
        "dp": 2,
        "tp": 2,
        "pp": 2,
        "virtual_stages": 2,
        "recompute": "selective",
        **SEQUENCE_PARALLEL,
    },
    "tp2-pp2-cp2-sp": {"tp": 2, "pp": 2, "cp": 2, "micro": 2, "recompute": "full", **SEQUENCE_PARALLEL},
    "dp2-pp2-cp2-zero0": {"dp": 2, "pp": 2, "cp": 2, "micro": 2, "zero": 0},
    "dp2-pp4": {"dp": 2, "pp": 4, "micro": 2},
}
_DEEPSPEED_LAYOUTS = {
    "dp2-zero0": {"dp": 2, "zero": 0, "micro": 2},
    "dp2-zero1": {"dp": 2, "micro": 2},
    "dp2-zero2": {"dp": 2, "zero": 2, "recompute": "selective"},
    "dp4-zero3": {"dp": 4, "zero": 3, "recompute": "full"},
    "dp2-zero2-offload": {"dp": 2, "zero": 2, "micro": 2, **OFFLOAD},
    "dp2-zero3-offload": {"dp": 2, "zero": 3, "micro": 2, "offload_parameters": True, **OFFLOAD},
    "pp3-zero0-by-parameters": {"pp": 3, "zero": 0, "micro": 2, "partition": "parameters"},
    "dp2-pp2": {"dp": 2, "pp": 2, "micro": 2, "recompute": "full"},
}
_MESH_LAYOUTS = {
    "one": {"micro": 2},
    "dp2-zero0": {"dp": 2, "zero": 0, "micro": 2},
    "dp2-zero2": {"dp": 2, "zero": 2, "micro": 2},
    "dp4-zero3": {"dp": 4, "zero": 3, "recompute": "full"},
    "tp2": {"tp": 2, "micro": 2, "recompute": "selective"},
    "dp2-tp2-sp": {"dp": 2, "tp": 2, "micro": 2, **SEQUENCE_PARALLEL},
    "pp3-by-parameters": {"pp": 3, "micro": 2, "partition": "parameters"},
    "dp2-tp2-pp2-sp-zero3": {
        "dp": 2,
        "tp": 2,
        "pp": 2,
        "zero": 3,
        "micro": 2,
        "recompute": "full",
        **SEQUENCE_PARALLEL,
    },
}


def _on_engine(engine, layouts):
    return {f"{engine}-{name}": {"engine": engine, **settings} for name, settings in layouts.items()}


#: The arguments of `tests.jobs.layout`, by name. A name that does not begin with an engine is megatron's.
LAYOUTS = _MEGATRON_LAYOUTS | _on_engine("deepspeed", _DEEPSPEED_LAYOUTS) | _on_engine("mesh", _MESH_LAYOUTS)

#: One tiny model of each family. A model's name begins with its family's.
LANGUAGE_MODELS = ("llama", "gpt2")
#: The general family's models, each with the settings of `[parallel]` that it refuses.
GENERAL_MODELS = {
    "causal-qwen3_moe": (),
    "causal-mixtral": (),
    "causal-deepseek_v3": (),
    "causal-gpt_oss": ("tp",),
    "causal-gemma3": (),
    "causal-qwen3_5": ("cp", "sequence_parallel"),
}
DIFFUSION_MODELS = ("cogvideox-i2v", "hidream", "flux", "wan", "pyramid_flow")


def is_diffusion(model):
    diffusion_families = {family_name(name) for name in DIFFUSION_MODELS}
    return family_name(model) in diffusion_families


def family_name(model):
    return model.partition("-")[0]


class Case(NamedTuple):
    """A tiny model in one of LAYOUTS."""

    model: str
    layout_name: str
    precision: str = "fp32"
    lora: bool = False

    def __str__(self):
        parts = [self.model, self.layout_name, self.precision]
        if self.lora:
            parts.append("lora")
        return "-".join(parts)

    def job(self):
        settings = dict(LAYOUTS[self.layout_name])
        if is_diffusion(self.model):
            # The checks of a diffusion job drop this setting too.
            settings.pop("sequence_parallel", None)
        lora = LORA
        if self.model in GENERAL_MODELS:
            # PEFT adapts stacked experts in another way, which tests/experts compares.
            lora = LORA | {"targets": ["self_attn.*_proj"]}
        return layout(precision=self.precision, lora=lora if self.lora else None, **settings)


#: The cases that `make test` runs.
DEFAULT_CASES = (
    Case("llama", "dp2-zero1"),
    Case("llama", "deepspeed-dp2-zero2-offload"),
    Case("llama", "mesh-dp2-tp2-sp"),
    Case("llama", "dp2-zero0", "bf16"),
    Case("llama", "mesh-dp2-zero2", "bf16", lora=True),
    Case("llama", "tp2-pp2-cp2-sp", "fp16"),
    Case("gpt2", "dp2-tp2-pp2-interleaved-sp"),
    Case("gpt2", "deepspeed-dp4-zero3"),
    Case("gpt2", "mesh-dp2-zero2"),
    Case("gpt2", "deepspeed-dp2-zero3-offload", lora=True),
    Case("gpt2", "deepspeed-dp2-pp2", "bf16"),
    Case("gpt2", "cp2", "bf16"),
    Case("gpt2", "tp2-sp", "bf16", lora=True),
    Case("gpt2", "dp2-zero1-no-overlap", "fp16"),
    Case("causal-qwen3_moe", "tp2-sp"),
    Case("causal-mixtral", "deepspeed-dp2-zero2"),
    Case("causal-deepseek_v3", "mesh-tp2", lora=True),
    Case("causal-gpt_oss", "cp2"),
    Case("causal-qwen3_5", "dp2-zero1"),
    Case("causal-gemma3", "mesh-pp3-by-parameters"),
    # In half precision, rounding changes a token's experts, and stock Gemma 3 exceeds the bounds by itself.
    Case("causal-granite", "pp2", "bf16"),
    Case("causal-granite", "tp2", "fp16"),
    Case("cogvideox-i2v", "recompute-selective"),
    Case("cogvideox-i2v", "tp2", lora=True),
    Case("cogvideox-i2v", "deepspeed-dp2-zero2-offload", "bf16"),
    Case("cogvideox-i2v", "mesh-pp3-by-parameters", "fp16"),
    Case("hidream", "mesh-tp2"),
    Case("hidream", "cp2", lora=True),
    Case("hidream", "pp2", "bf16"),
    Case("hidream", "deepspeed-dp2-zero1", "fp16"),
    Case("flux", "tp2"),
    Case("flux", "cp2", lora=True),
    Case("flux", "mesh-pp3-by-parameters", "bf16"),
    Case("flux", "deepspeed-dp2-zero2", "fp16"),
    Case("wan", "mesh-tp2"),
    Case("wan", "cp2", lora=True),
    Case("wan", "deepspeed-dp2-zero3-offload", "bf16"),
    Case("wan", "pp2", "fp16"),
    Case("pyramid_flow", "cp4"),
    Case("pyramid_flow", "mesh-tp2", lora=True),
    Case("pyramid_flow", "deepspeed-dp2-zero2", "bf16"),
    Case("pyramid_flow", "pp2", "fp16"),
    # The toy model is not a family of the product. It has two streams and varying shapes, and runs only in fp32.
    Case("toy", "tp2-pp2-cp2-sp"),
    Case("toy", "recompute-first-layer"),
    Case("toy", "deepspeed-dp2-zero0"),
    Case("toy", "mesh-dp2-tp2-pp2-sp-zero3"),
)

#: The exhaustive suite runs these, and the default half-precision cases, in both bf16 and fp16.
_FURTHER_HALF_PRECISION_CASES = (
    Case("gpt2", "dp2-tp2-pp2"),
    Case("gpt2", "tp2", lora=True),
    Case("llama", "deepspeed-dp2-zero2"),
    Case("gpt2", "deepspeed-dp2-zero2-offload"),
    Case("gpt2", "deepspeed-dp4-zero3"),
    Case("llama", "deepspeed-dp2-zero3-offload", lora=True),
    Case("llama", "mesh-one"),
    Case("gpt2", "mesh-dp2-tp2-pp2-sp-zero3"),
    Case("cogvideox-i2v", "tp2"),
)


#: The layouts of each of the general family's models, and whether they have LoRA.
_GENERAL_LAYOUTS = (
    ("dp2-zero1", False),
    ("tp2-sp", False),
    ("cp2", False),
    ("pp2-interleaved", False),
    ("recompute-full", True),
    ("deepspeed-dp2-zero2", False),
    ("deepspeed-dp2-zero3-offload", False),
    ("deepspeed-dp2-pp2", True),
    ("mesh-tp2", True),
    ("mesh-dp4-zero3", False),
    ("mesh-pp3-by-parameters", False),
)


def fp32_cases():
    """Return every model in every layout, both with and without LoRA. The general family's share a set of layouts."""
    cases = [Case("toy", layout_name) for layout_name in LAYOUTS]
    for model in (*LANGUAGE_MODELS, *DIFFUSION_MODELS):
        for layout_name in LAYOUTS:
            cases.append(Case(model, layout_name))
            cases.append(Case(model, layout_name, lora=True))

    for model, refused in GENERAL_MODELS.items():
        for case in (Case(model, name, lora=lora) for name, lora in _GENERAL_LAYOUTS):
            if not any(setting in LAYOUTS[case.layout_name] for setting in refused):
                cases.append(case)
    return cases


def half_precision_cases():
    """Return every case in bf16 or fp16."""
    default_cases = [case for case in DEFAULT_CASES if case.precision != "fp32"]
    cases = []
    for case in (*default_cases, *_FURTHER_HALF_PRECISION_CASES):
        cases.append(case._replace(precision="bf16"))
        cases.append(case._replace(precision="fp16"))
    return cases
