"""The plain loop that every layout is held to: the stock model and torch's AdamW, in one process."""

import copy

import diffusers
import numpy as np
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.diffusion.stock import TRANSFORMERS, Latents, diffusion_loss, stock_transformer
from tests.jobs import CONFIGS, GLOBAL_BATCH, LORA, OPTIMIZER, SEQ_LEN
from tests.toy_family import ToyModel, toy_samples


def stock_model(model):
    if model == "toy":
        return ToyModel()
    if isinstance(model, str) and model in TRANSFORMERS:
        return stock_transformer(model)
    config = copy.deepcopy(CONFIGS[model] if isinstance(model, str) else model)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), attn_implementation="eager")


def scattered(model, seed=0):
    """No weight is left at 0 or 1, and all are large enough for attention to matter."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn(parameter.shape, generator=generator))
    return model


def samples_for(model, updates=3):
    """Token counts are unequal: one sample has no label at all, and another none in its second half."""
    if model == "toy":
        return toy_samples(updates * GLOBAL_BATCH)
    if model in TRANSFORMERS:
        return Latents(model, updates * GLOBAL_BATCH, GLOBAL_BATCH)
    random = np.random.default_rng(1)
    samples = []
    for index, row in enumerate(
        random.integers(CONFIGS[model]["vocab_size"], size=(updates * GLOBAL_BATCH, SEQ_LEN + 1))
    ):
        labels = row[1:].copy()
        labels[{1: 0, 2: SEQ_LEN // 2, 5: SEQ_LEN - 3}.get(index % GLOBAL_BATCH, SEQ_LEN) :] = -100
        samples.append({"tokens": row[:-1], "labels": labels})
    return samples


def mean_loss(model, samples):
    if isinstance(model, diffusers.ModelMixin):
        return diffusion_loss(model, samples)
    if isinstance(model, ToyModel):
        batches = [{key: torch.from_numpy(value)[None] for key, value in sample.items()} for sample in samples]
        return sum(map(model, batches)) / sum(batch["weight"].sum() for batch in batches)
    tokens, labels = (torch.from_numpy(np.stack([s[key] for s in samples])) for key in ("tokens", "labels"))
    return torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())


def parameters(model):
    return {key.replace(".base_layer", "").replace(".default", ""): p for key, p in model.named_parameters()}


def with_weights(name, weights):
    model = stock_model(name)
    if targets := [key.removesuffix(".lora_A.weight") for key in weights if key.endswith(".lora_A.weight")]:
        config = peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules=targets)
        config.fan_in_fan_out = "gpt2" in name
        model = peft.get_peft_model(model, config).get_base_model()
    tensors = parameters(model) | {k: v for k, v in model.named_buffers() if k in model.state_dict()}
    assert tensors.keys() == weights.keys()
    with torch.no_grad():
        for key, tensor in tensors.items():
            tensor.copy_(torch.from_numpy(weights[key]))
    return model


def plain_loop(model, batches, rates=None, settings=OPTIMIZER):
    """Trains `model`, and yields each update's loss and gradient norm."""
    trained = [p for p in model.parameters() if p.requires_grad]
    exempt = {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0}
    groups = [{"params": [p for p in trained if p.ndim >= 2]}, exempt]
    optimizer = torch.optim.AdamW(groups, settings["lr"], settings["betas"], settings["eps"], settings["weight_decay"])
    for index, batch in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = rates[index] if rates else settings["lr"]
        optimizer.zero_grad()
        loss = mean_loss(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, settings["clip_grad_norm"])
        optimizer.step()
        yield loss.item(), norm.item()


def assert_gradients(name, weights, batch, grads, relative=1e-5, of_whole=1e-7):
    model = with_weights(name, weights)
    mean_loss(model, batch).backward()
    expected = {key: p.grad.numpy() for key, p in parameters(model).items() if p.requires_grad}
    assert grads.keys() == expected.keys()
    whole = np.sqrt(sum(np.square(grad, dtype=np.float64).sum() for grad in expected.values()))
    for key, grad in expected.items():
        assert np.linalg.norm(grads[key] - grad) <= relative * np.linalg.norm(grad) + of_whole * whole, key


def assert_parity(name, samples, trace):
    """At equal weights every gradient agrees, at every update; and the two runs stay together."""
    batches = [samples[start : start + GLOBAL_BATCH] for start in range(0, len(samples), GLOBAL_BATCH)]
    for weights, batch, grads in zip(trace.weights, batches, trace.grads, strict=False):
        assert_gradients(name, weights, batch, grads)
    model = with_weights(name, trace.weights[0])
    losses, norms = zip(*plain_loop(model, batches), strict=True)
    assert trace.losses == pytest.approx(losses, rel=1e-4)
    assert [step.grad_norm for step in trace.steps] == pytest.approx(norms, rel=1e-4)
    for key, parameter in parameters(model).items():
        # Tighter than one update's weight decay, which is 1e-3 of the weight.
        assert np.linalg.norm(trace.weights[-1][key] - parameter.detach().numpy()) <= 3e-4 * parameter.norm(), key
    assert trace.eval_loss == pytest.approx(
        mean_loss(with_weights(name, trace.weights[2]), batches[0]).item(), rel=1e-5
    )
