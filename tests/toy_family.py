"""A family with what language models lack: a second stream, shapes that vary, a frozen weight and a buffer."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from xbackend.family import Family, Initial, Linear, Region, ShardingPlan, Unit

WIDTH, HEAD_SIZE, FEATURES, BLOCKS = 16, 4, 6, 5


def _heads(x):
    return x.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)


class Mixer(nn.Module):
    """Attention over the sequence, with queries shifted by the text."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.shift, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.norm_q = nn.LayerNorm(HEAD_SIZE)

    def forward(self, hidden_states, text, attention):
        query = self.norm_q(_heads(self.q(hidden_states) + self.shift(text).mean(1, keepdim=True)))
        mixed = attention(query, _heads(self.k(hidden_states)), _heads(self.v(hidden_states)))
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(WIDTH), Mixer()
        self.gate, self.text_layer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, text, attention):
        hidden = hidden + self.gate(text.mean(1, keepdim=True)) * self.mixer(self.norm(hidden), text, attention)
        return hidden, text + self.text_layer(text).tanh()


class Output(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, FEATURES)
        self.project.bias.requires_grad_(False)
        self.register_buffer("gain", torch.ones(FEATURES))

    def forward(self, hidden, text, batch):
        errors = (self.gain * self.project(hidden + text.mean(1, keepdim=True)) - batch["target"]).float().square()
        return (errors.mean(-1) * batch["weight"]).sum()


class ToyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.embed_text = nn.Linear(FEATURES, WIDTH), nn.Linear(FEATURES, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.output = Output()

    def forward(self, batch):
        hidden, text = self.embed(batch["latents"]), self.embed_text(batch["caption"])
        for block in self.blocks:
            hidden, text = block(hidden, text, F.scaled_dot_product_attention)
        return self.output(hidden, text, batch)


class ToyFamily(Family):
    plan = ShardingPlan(
        regions=(Region("blocks.*.mixer", whole=("text",)),),
        columns=tuple(Linear(f"blocks.*.mixer.{name}") for name in ("q", "k", "v", "shift")),
        rows=(Linear("blocks.*.mixer.out"),),
        summed=("blocks.*.mixer.norm_q.*",),
        sequence=frozenset({"hidden", "latents", "target", "weight"}),
    )

    def build(self):
        return ToyModel()

    def units(self, model, kernels):
        def embed(streams, batch):
            return {"hidden": model.embed(batch["latents"]), "text": model.embed_text(batch["caption"])}

        def block(index, streams, batch):
            hidden, text = model.blocks[index](streams["hidden"], streams["text"], kernels.attention)
            return {"hidden": hidden, "text": text}

        return [
            Unit(("embed", "embed_text"), embed),
            *(Unit((f"blocks.{index}",), functools.partial(block, index)) for index in range(BLOCKS)),
            Unit(("output",), lambda streams, batch: {"loss": model.output(streams["hidden"], streams["text"], batch)}),
        ]

    def initial(self, name):
        return Initial(std=0.3)

    def plain_loss(self, model, batch):
        return model(batch)

    # It is never exported.
    write_config = None

    def make_batch(self, samples):
        return {key: torch.from_numpy(np.stack([s.values[key] for s in samples])) for key in samples[0].values}

    def loss_weight(self, batch):
        return float(batch["weight"].sum())

    def stream_shapes(self, batch):
        return {"hidden": (*batch["latents"].shape[:2], WIDTH), "text": (*batch["caption"].shape[:2], WIDTH)}


def toy_samples(count):
    """Each pair of samples has its own lengths, so shapes vary between updates and within one."""
    random = np.random.default_rng(0)
    samples = []
    for index in range(count):
        length, words = 4 * (2 + index // 2 % 3 + index // 8), 1 + index // 2 % 5
        shapes = {"latents": (length, FEATURES), "target": (length, FEATURES), "caption": (words, FEATURES)}
        sample = {key: random.standard_normal(shape, np.float32) for key, shape in shapes.items()}
        samples.append(sample | {"weight": random.random(length, np.float32)})
    return samples
