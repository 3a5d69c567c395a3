"""A toy family with what language models lack: a second stream, varying shapes, a frozen weight and a buffer."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from xbackend.family import Family, Initial, Linear, Region, ShardingPlan, Unit

WIDTH = 16
HEAD_SIZE = 4
FEATURES = 6
BLOCKS = 5


def _split_heads(hidden):
    """Reshape (batch, sequence, width) to (batch, heads, sequence, head size)."""
    return hidden.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)


def _pool(text):
    """Average (batch, words, width) over the words, to (batch, 1, width)."""
    return text.mean(1, keepdim=True)


class Mixer(nn.Module):
    """Attention over the sequence, with queries that the text shifts."""

    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, WIDTH)
        self.k = nn.Linear(WIDTH, WIDTH)
        self.v = nn.Linear(WIDTH, WIDTH)
        self.shift = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.norm_q = nn.LayerNorm(HEAD_SIZE)

    def forward(self, hidden_states, text, attention):
        query = self.q(hidden_states) + _pool(self.shift(text))
        query = self.norm_q(_split_heads(query))
        key = _split_heads(self.k(hidden_states))
        value = _split_heads(self.v(hidden_states))

        attended = attention(query, key, value)
        return self.out(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Updates both streams. The text gates the attention's output."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mixer = Mixer()
        self.gate = nn.Linear(WIDTH, WIDTH)
        self.text_layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, text, attention):
        gate = self.gate(_pool(text))
        hidden = hidden + gate * self.mixer(self.norm(hidden), text, attention)
        text = text + self.text_layer(text).tanh()
        return hidden, text


class Output(nn.Module):
    """The projection and the squared error, summed over the tokens by their weights. Its bias is frozen."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, FEATURES)
        self.project.bias.requires_grad_(False)
        self.register_buffer("gain", torch.ones(FEATURES))

    def forward(self, hidden, text, batch):
        prediction = self.gain * self.project(hidden + _pool(text))
        squared_errors = (prediction - batch["target"]).float().square()
        return (squared_errors.mean(-1) * batch["weight"]).sum()


class ToyModel(nn.Module):
    """The model as an upstream library would have it. Calling it returns a batch's summed loss."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(FEATURES, WIDTH)
        self.embed_text = nn.Linear(FEATURES, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.output = Output()

    def forward(self, batch):
        hidden = self.embed(batch["latents"])
        text = self.embed_text(batch["caption"])
        for block in self.blocks:
            hidden, text = block(hidden, text, F.scaled_dot_product_attention)
        return self.output(hidden, text, batch)


class ToyFamily(Family):
    """ToyModel as units. The stream `hidden` can be sharded by sequence, and the stream `text` is always replicated."""

    plan = ShardingPlan(
        regions=(Region("blocks.*.mixer", whole=("text",)),),
        columns=tuple(Linear(f"blocks.*.mixer.{name}") for name in ("q", "k", "v", "shift")),
        rows=(Linear("blocks.*.mixer.out"),),
        summed=("blocks.*.mixer.norm_q.*",),
        sequence=frozenset({"hidden", "latents", "target", "weight"}),
    )
    # The toy model is never exported.
    write_config = None

    def build(self):
        return ToyModel()

    def units(self, model, kernels):
        def run_input(streams, batch):
            return {"hidden": model.embed(batch["latents"]), "text": model.embed_text(batch["caption"])}

        def run_block(index, streams, batch):
            hidden, text = model.blocks[index](streams["hidden"], streams["text"], kernels.attention)
            return {"hidden": hidden, "text": text}

        def run_output(streams, batch):
            return {"loss": model.output(streams["hidden"], streams["text"], batch)}

        units = [Unit(("embed", "embed_text"), run_input)]
        for index in range(BLOCKS):
            units.append(Unit((f"blocks.{index}",), functools.partial(run_block, index)))
        units.append(Unit(("output",), run_output))
        return units

    def initial(self, name):
        return Initial(std=0.3)

    def plain_loss(self, model, batch):
        return model(batch)

    def make_batch(self, samples):
        batch = {}
        for key in samples[0].values:
            stacked = np.stack([sample.values[key] for sample in samples])
            batch[key] = torch.from_numpy(stacked)
        return batch

    def loss_weight(self, batch):
        return float(batch["weight"].sum())

    def stream_shapes(self, batch):
        samples, tokens, _ = batch["latents"].shape
        words = batch["caption"].shape[1]
        return {"hidden": (samples, tokens, WIDTH), "text": (samples, words, WIDTH)}


def toy_samples(count):
    """Return random samples. Each pair has its own lengths, so shapes vary both between updates and within one."""
    random = np.random.default_rng(0)
    samples = []
    for index in range(count):
        pair = index // 2
        update = index // 8
        # A multiple of 4, so that context and sequence parallelism can both split it.
        tokens = 4 * (2 + pair % 3 + update)
        words = 1 + pair % 5
        samples.append(
            {
                "latents": random.standard_normal((tokens, FEATURES), np.float32),
                "target": random.standard_normal((tokens, FEATURES), np.float32),
                "caption": random.standard_normal((words, FEATURES), np.float32),
                "weight": random.random(tokens, np.float32),
            }
        )
    return samples
