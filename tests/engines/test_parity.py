"""The conformance suite: every engine, in every layout, trains every family as the plain loop does.

parity_cases.py has the layouts, and says which cases `make test` runs.
"""

import pytest

from tests.diffusion.stock import TRANSFORMERS
from tests.engines.parity_cases import DEFAULT_CASES, OFFLOAD, SEQUENCE_PARALLEL, Case, fp32_cases, half_precision_cases
from tests.harness import run_trace
from tests.jobs import LORA, exhaustive, layout
from tests.reference import (
    EPSILON,
    assert_gradients,
    assert_parity,
    backward_in_bf16,
    global_batches,
    plain_loop,
    samples_for,
    with_weights,
)


def as_parameters(cases, default_cases=DEFAULT_CASES):
    """Return the cases as parameters of a test, with all but the default ones left to the exhaustive suite."""
    parameters = []
    for case in cases:
        marks = () if case in default_cases else pytest.mark.exhaustive
        parameters.append(pytest.param(case, marks=marks, id=str(case)))
    return parameters


def check_parity(pretrained, model, job, platform="cpu"):
    """Run an fp32 job, and compare it with the plain loop. A platform other than the CPU is emulated."""
    samples = samples_for(model)
    trace = run_trace(job, model, samples, pretrained(model), platform=platform, emulate=platform != "cpu")
    assert_parity(model, samples, trace)


@pytest.mark.parametrize("case", as_parameters(fp32_cases()))
def test_layout_has_parity(pretrained, case):
    check_parity(pretrained, case.model, case.job())


TOY_LORA = LORA | {"targets": ["q", "out", "gate", "embed"]}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("toy", {"tp": 2, "cp": 2, "lora": TOY_LORA, **SEQUENCE_PARALLEL}),
        exhaustive("qwen3", {"engine": "mesh", "tp": 2, "dp": 2, "zero": 0}),
        exhaustive("llama-few-words", {"engine": "mesh", "tp": 4}),
        ("llama-tied-biased", {"engine": "mesh", "pp": 4, "dp": 2}),
        ("gpt2", {"engine": "deepspeed", "pp": 2, **OFFLOAD}),
        ("llama", {"engine": "deepspeed", "dp": 2, "zero": 3, "recompute": "selective"}),
        ("mistral", {"tp": 2, "cp": 2}),
        ("qwen2", {"tp": 2, "pp": 2}),
        exhaustive("qwen3", {"tp": 2, "dp": 2}),
        ("qwen3", {"tp": 2, "pp": 2, **SEQUENCE_PARALLEL}),
        ("llama-tied-biased", {"tp": 2, "pp": 2, **SEQUENCE_PARALLEL}),
        ("llama-dynamic-rope", {"cp": 2}),
        ("llama-three-heads", {"cp": 2}),
        ("llama-few-words", {"tp": 4}),
        ("gpt2-untied", {"tp": 2, "pp": 2}),
        exhaustive("cogvideox-2b", {"cp": 4}),
        ("cogvideox-5b-i2v", {"tp": 2, "cp": 2}),
    ],
    ids=str,
)
def test_variant_has_parity(pretrained, model, settings):
    check_parity(pretrained, model, layout(micro=2, **settings))


EMULATED_LAYOUTS = (
    "tp2-pp2-cp2-sp",
    "dp2-zero1",
    "recompute-selective",
    "deepspeed-dp2-pp2",
    "deepspeed-dp2-zero2",
    "deepspeed-dp2-zero3-offload",
    "mesh-dp2-tp2-sp",
    "mesh-dp2-zero2",
    "mesh-pp3-by-parameters",
)
#: The cases that `make test` runs on the Ascend emulator. They have every family and every engine.
DEFAULT_ASCEND_CASES = (
    Case("llama", "mesh-dp2-tp2-sp"),
    Case("gpt2", "deepspeed-dp2-pp2"),
    Case("cogvideox-i2v", "dp2-zero1"),
    Case("hidream", "deepspeed-dp2-zero2"),
    Case("flux", "mesh-dp2-zero2"),
    Case("wan", "recompute-selective"),
    Case("pyramid_flow", "deepspeed-dp2-zero2"),
)


def make_emulated_cases(models):
    cases = []
    for model in models:
        cases.extend(Case(model, layout_name) for layout_name in EMULATED_LAYOUTS)
    return cases


ASCEND_CASES = make_emulated_cases(case.model for case in DEFAULT_ASCEND_CASES)


@pytest.mark.parametrize("case", as_parameters(ASCEND_CASES, DEFAULT_ASCEND_CASES))
def test_emulated_ascend_has_parity(pretrained, case):
    """The emulator runs the fused operators, and refuses any float64 or complex tensor in an update."""
    check_parity(pretrained, case.model, case.job(), platform="ascend")


@pytest.mark.parametrize("case", as_parameters(make_emulated_cases(["gpt2"]), default_cases=()))
def test_emulated_cuda_has_parity(pretrained, case):
    check_parity(pretrained, case.model, case.job(), platform="cuda")


#: With the scattered weights, these tiny models amplify rounding beyond the bounds, also in stock diffusers. They
#: therefore start from their family's own random weights, and are compared with the plain loop at equal weights.
SENSITIVE_TO_ROUNDING = ("flux", "hidream", "pyramid_flow")
#: Rounding moves the weights, and at the tests' learning rate the third gradient norm of stock Llama in bf16 is then
#: 2.5 to 2.8% above that in fp32, which is nearly all of the bound. This case strays the same way, by 3.7%. Its norms
#: are therefore held to the plain loop in bf16, and at equal weights to fp32 within a single rounding.
FOLLOWS_THE_BF16_LOOP = Case("llama", "tp2-pp2-cp2-sp", precision="bf16")
ALL_EXPERTS = {"num_routed_experts": 4, "num_activated_experts": 4}


def use_all_of_hidreams_experts():
    TRANSFORMERS["hidream"] = TRANSFORMERS["hidream"] | ALL_EXPERTS


@pytest.mark.parametrize("case", as_parameters(half_precision_cases()))
def test_half_precision_stays_within_a_few_roundings(pretrained, monkeypatch, case):
    epsilon = EPSILON[case.precision]
    samples = samples_for(case.model)
    batches = global_batches(samples)
    is_sensitive = case.model in SENSITIVE_TO_ROUNDING
    weights = None if is_sensitive else pretrained(case.model)

    # Rounding can route a token to another expert, and no bound holds for that expert's gradient. So HiDream uses all
    # of its experts for every token, both in this process and in the ranks.
    monkeypatch.setitem(TRANSFORMERS, "hidream", TRANSFORMERS["hidream"] | ALL_EXPERTS)
    trace = run_trace(case.job(), case.model, samples, weights, fault=use_all_of_hidreams_experts)

    assert_gradients(case.model, samples, trace, case.precision)

    if is_sensitive:
        plain_updates = run_plain_updates_from_trace(case.model, trace, batches)
    else:
        plain_updates = list(plain_loop(with_weights(case.model, trace.weights[0]), batches))
    assert trace.losses == pytest.approx([update.loss for update in plain_updates], rel=epsilon)

    grad_norms = [step.grad_norm for step in trace.steps]
    if case.lora:
        # Over several updates, even stock PEFT in fp16 strays from its own fp32 run by more than the bound.
        plain_updates = run_plain_updates_from_trace(case.model, trace, batches)
    elif case == FOLLOWS_THE_BF16_LOOP:
        at_equal_weights = run_plain_updates_from_trace(case.model, trace, batches)
        assert grad_norms == pytest.approx([update.grad_norm for update in at_equal_weights], rel=epsilon)
        model = with_weights(case.model, trace.weights[0])
        plain_updates = list(plain_loop(model, batches, backward=backward_in_bf16))
    assert grad_norms == pytest.approx([update.grad_norm for update in plain_updates], rel=4 * epsilon)


def run_plain_updates_from_trace(model, trace, batches):
    """Run each update of the plain loop from the weights that the trace had before that update."""
    updates = []
    for weights, batch in zip(trace.weights, batches, strict=False):
        updates.extend(plain_loop(with_weights(model, weights), [batch]))
    return updates


def test_gradients_that_are_added_up_in_bf16_stay_within_a_few_roundings(pretrained):
    job = layout(dp=2, precision="bf16").with_values(train={"fp32_gradients": False})
    samples = samples_for("llama")

    trace = run_trace(job, "llama", samples, pretrained("llama"))

    assert_gradients("llama", samples, trace, "bf16")
    for grads in trace.grads:
        for values in grads.values():
            # A bf16 number is an fp32 number whose low 16 bits are zero.
            low_bits = values.view("uint32") & 0xFFFF
            assert not low_bits.any()


def test_an_odd_vocabulary_trains_alike_with_and_without_tp_for_twenty_updates(pretrained):
    samples = samples_for("gpt2", updates=20)

    def train(tp):
        job = layout(tp=tp, micro=8).with_values(train={"steps": 20}, optimizer={"lr": 1e-3})
        return run_trace(job, "gpt2", samples, pretrained("gpt2"))

    unsharded = train(tp=1)
    sharded = train(tp=2)

    assert sharded.losses == pytest.approx(unsharded.losses, rel=1e-5)
    assert_gradients("gpt2", samples, sharded)
