"""Jobs with added tokens, trained modules or frozen parameters, and the same models from transformers and PEFT."""

from pathlib import Path

import peft
import torch
from safetensors.torch import load_file

from tests.jobs import write_job
from tests.reference import parameters
from tests.sources.folders import load_with_transformers

#: The byte tokenizer has 256 tokens and the models have 259 rows, so three of these fit and two need new rows.
ADDED_TOKENS = ["<|a|>", "<b>", "<c>", "<d>", "<e>"]
OLD_TOKENS = 256
#: With the end token, this text is exactly one sample.
TEXT_WITH_ADDED_TOKENS = "six<|a|>teen<e> let<b>te"
TOKENS_WITH_ADDED_TOKENS = torch.tensor([[*b"six", 256, *b"teen", 260, *b" let", 257, *b"te", 0]])


def write_job_on_base(text, *, model=None, **tables):
    """Write ./job.toml on the model in ./base, with a corpus of one sample. `model` has further keys of `[model]`."""
    Path("text.txt").write_text(text)
    write_job(model={"source": "base", "config": None} | (model or {}), data={"path": "text.txt"}, **tables)


def add_rows_with_transformers(model, count, old_tokens=OLD_TOKENS):
    """Give a stock model rows for `count` more tokens, each the mean of the old tokens' rows, and return it."""
    if old_tokens + count > model.config.vocab_size:
        model.resize_token_embeddings(old_tokens + count, mean_resizing=False)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[old_tokens : old_tokens + count] = layer.weight[:old_tokens].mean(dim=0)
    return model


def adapt_with_peft(model, modules_to_save):
    """Put the LoRA of ./adapter on `model` with PEFT, and let PEFT train `modules_to_save` too."""
    config = peft.LoraConfig.from_pretrained("adapter")
    config.inference_mode = False
    config.modules_to_save = list(modules_to_save)
    config.ensure_weight_tying = model.config.tie_word_embeddings and "lm_head" in modules_to_save
    adapted = peft.get_peft_model(model, config)

    matrices = load_file("adapter/adapter_model.safetensors")
    with torch.no_grad():
        for name, parameter in parameters(adapted).items():
            if name in matrices:
                parameter.copy_(matrices[name])
    return adapted


def load_with_peft(folder="adapter", rows=None):
    """Load an adapter on ./base with PEFT alone, for training. `rows` is the size of a resized vocabulary."""
    base = load_with_transformers()
    if rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)


def trained_parameters(model):
    """Return a stock model's trained parameters, by their names without any of PEFT's additions."""
    trained = {}
    for name, parameter in parameters(model).items():
        if parameter.requires_grad:
            trained[name.removeprefix("base_model.model.").replace(".modules_to_save", "")] = parameter
    return trained


def assert_same_gradients(gradients, expected):
    """Assert that two dicts have the same names, and gradients that agree within the tolerances of parity."""
    assert gradients.keys() == expected.keys()
    total_norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    for name, wanted in expected.items():
        assert (gradients[name] - wanted).norm() <= 1e-5 * wanted.norm() + 1e-7 * total_norm, name


def assert_same_training(ours, expected, tokens):
    """Assert that two models train the same parameters, and have the same loss and gradients on `tokens`."""
    losses = []
    gradients = []
    for model in (ours, expected):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        losses.append(loss.item())
        gradients.append({name: parameter.grad for name, parameter in trained_parameters(model).items()})

    torch.testing.assert_close(*losses, rtol=1e-6, atol=0)
    assert_same_gradients(*gradients)
