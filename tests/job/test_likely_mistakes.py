"""Common mistakes in a setting get a warning or an error before the run, and ordinary settings get neither."""

import pytest
from transformers.activations import ACT2CLS

from xbackend.errors import InputError
from xbackend.job.file import open_job
from xbackend.job.model import resolve_model
from xbackend.job.warnings import job_warnings

LLAMA = "llama-7b"
GPT2 = "gpt2-medium"


def warnings_for(settings):
    """Return, as one text, the warnings for a job of 1,000 updates with the space-separated `settings`."""
    file = open_job(None, [f"model={{source='{LLAMA}'}}", "schedule={}", "train.steps=1000", *settings.split()])
    return "\n".join(job_warnings(file.job, resolve_model(file).sizes))


def resolve_with_overrides(preset, settings):
    """Resolve a preset with the space-separated `settings` as overrides in `model.config`."""
    overrides = [f"model.config.{setting}" for setting in settings.split()]
    return resolve_model(open_job(None, [f"model={{source='{preset}'}}", *overrides]))


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ("optimizer.lr=1e4", "Did you mean 1e-4?"),
        ("optimizer.lr=2.5e5 optimizer.name=lion", "Did you mean 2.5e-5?"),
        ("optimizer.lr=1", "optimizer.lr = 1 is far above"),
        ("optimizer.lr=1e-14", "too small"),
        ("optimizer.eps=1e8", "Did you mean 1e-8?"),
        ("optimizer.weight_decay=1e2", "Did you mean 1e-2?"),
        ("optimizer.betas=[0.999,0.9]", "other way round"),
        ("optimizer.betas=[0.1,0.001]", "[0.9, 0.999]"),
        ("schedule.warmup_steps=0.03", "schedule.warmup_ratio = 0.03"),
        ("schedule.warmup_ratio=1", "100% of the run"),
        ("schedule.min_lr=1e-5", "Set schedule.kind"),
        ("schedule.decay_steps=500", "Set schedule.kind"),
        ("schedule.kind=cosine schedule.min_lr=0.1", "not a share"),
        ("schedule.kind=cosine schedule.decay_steps=10", "last 990 of the 1,000 updates"),
        ("ema.decay=0.001", "Did you mean 0.999?"),
        ("ema.start_step=5000", "never averages"),
        ("ema.start_step=999", "never averages"),
        ("lora.dropout=0.9", "Did you mean 0.1?"),
        ("diffusion.caption_dropout=0.9", "Did you mean 0.1?"),
        ("diffusion.noise_offset=10", "drowns"),
        ("data.split=[0.1,0.9]", "only 10% of the data"),
        ("data.split=[0.9]", "[0.9, 0.1]"),
        ("train.global_batch_size=524288 data.seq_len=2048", "use 256"),
    ],
)
def test_a_likely_mistake_gets_a_warning_with_a_suggestion(settings, advice):
    assert advice in warnings_for(settings)


@pytest.mark.parametrize(
    "settings",
    [
        "optimizer.lr=1e-2 optimizer.eps=1e-15 optimizer.weight_decay=1 optimizer.betas=[0.0,0.99]",
        "optimizer.name=prodigy optimizer.lr=1",
        "optimizer.name=sgd optimizer.lr=0.5",
        "optimizer.name=adan optimizer.betas=[0.98,0.92,0.99]",
        "schedule.kind=cosine schedule.warmup_steps=32.5 schedule.decay_steps=900",
        "schedule.kind=cosine schedule.decay_steps=100 schedule.min_lr=1e-5",
        "schedule.kind=constant schedule.min_lr=1e-5",
        "ema.start_step=998",
        "data.split=[949,50,1] train.global_batch_size=4096 lora.dropout=0.5 ema.decay=0.9",
    ],
)
def test_ordinary_settings_get_no_warning(settings):
    assert warnings_for(settings) == ""


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        (LLAMA, "hidden_act=swiglu", 'gated already, so use "silu"'),
        (LLAMA, "hidden_act=SiLU", "Did you mean silu?"),
        (GPT2, "activation_function=gelu-new", "Did you mean gelu_new?"),
        (GPT2, "activation_function=swiglu", "no activation"),
        (LLAMA, "head_dim=15", "must be even"),
        (LLAMA, "hidden_size=60 num_attention_heads=4", "must be even"),
        (LLAMA, "rms_norm_eps=1e5", "Did you mean 1e-5?"),
        (LLAMA, "initializer_range=2e2", "Did you mean 2e-2?"),
        (LLAMA, "attention_dropout=1", "below 1"),
        (LLAMA, "tie_word_embeddings=False", "true or false"),
        (GPT2, "scale_attn_weights=no", "true or false"),
        (LLAMA, "eos_token_id='</s>'", "a token's number"),
        (LLAMA, "pad_token_id=[0,1]", "a token's number"),
        (LLAMA, "rope_theta=1e-6", "above 1"),
        (LLAMA, "rope_scaling={type='yarn',factor=0.25}", "Did you mean 4?"),
        (LLAMA, "rope_scaling={type='yarn',factor=4.0,beta_fast='32'}", "must be a positive number"),
        (LLAMA, "rope_scaling={type='longrope',short_factor=[1.0],long_factor=[2.0]}", "must list 64 numbers"),
        (LLAMA, "rope_scaling={type='llama3',factor=8.0,low_freq_factor=4.0,high_freq_factor=1.0}", "must be above"),
        ("flux.1-dev", "guidance_embeds=False", "true or false"),
        ("flux.1-dev", "axes_dims_rope=[15,57,56]", "must be even"),
        ("wan2.1-t2v-1.3b", "eps=1e6", "Did you mean 1e-6?"),
        ("cogvideox-2b", "dropout=10", "below 1"),
        ("cogvideox-2b", "spatial_interpolation_scale=wide", "must be a number"),
        ("cogvideox-2b", "timestep_activation_fn=swiglu", "no activation"),
    ],
)
def test_an_override_that_would_fail_or_mistrain_is_refused(preset, settings, message):
    with pytest.raises(InputError) as refusal:
        resolve_with_overrides(preset, settings)
    assert message in str(refusal.value)


def test_every_activation_of_transformers_is_accepted():
    for name in ACT2CLS:
        assert resolve_with_overrides(LLAMA, f"hidden_act={name}").config["hidden_act"] == name


def test_random_weights_that_are_all_zero_are_pointed_out():
    model = resolve_with_overrides(LLAMA, "initializer_range=0.0")
    (warning,) = model.family.config_warnings(model.config)
    assert "initializer_range" in warning
