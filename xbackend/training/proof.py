"""The worker side of the proof before training: two updates of a toy-sized model, beside its stock `forward`.

The first update has sequences of one length. The second has documents of several, as conversations and preference pairs
do, and runs on the weights that the first has changed. Every rank holds the unsharded stock model too.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from xbackend.data.samples import IGNORED_LABEL, Sample, Values
from xbackend.engines.base import Engine
from xbackend.family import Family, named_tensors
from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import JobFile
from xbackend.job.lora import resolve_lora
from xbackend.job.schema import Job
from xbackend.libraries.quiet import quiet_transformers
from xbackend.modeling.lora import LoraFamily
from xbackend.modeling.weights import fill_random
from xbackend.pieces import Piece
from xbackend.ranks import RankInfo
from xbackend.spec.family import Config
from xbackend.spec.registry import backend_spec, family_spec
from xbackend.training.batches import build_micro_batches

#: Parity: a gradient may differ by these fractions of its own norm and of the whole gradient's norm.
_OWN_NORM_TOLERANCE = 1e-5
_WHOLE_NORM_TOLERANCE = 1e-7
_LOSS_TOLERANCE = 1e-5
_LEARNING_RATE = 3e-3
#: Every toy's vocabulary has these tokens.
_TOKENS = range(3, 250)
_SHARED_PREFIX = 3


def compare_with_stock(rank_info: RankInfo, job: Job, family_name: str, config: Config) -> str | None:
    """Return a clause that says where this rank's results differ from the stock model's, or None if they do not."""
    # The job's own interface may not exist for a CPU's collectives, and these ranks are all on one machine.
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    with quiet_transformers(), backend_spec("cpu").load(job.backend) as backend:
        family = family_spec(family_name).load(config, job.train.precision)
        lora = resolve_lora(JobFile(job, "the proof", Path()))
        if lora:
            family = LoraFamily(family, lora)

        backend.start(rank_info)
        engine = engine_spec(job.parallel.engine).load(job, family, backend)
        fill_random(engine.pieces("weight"), family, job.train.seed, no_zeros=True)
        engine.weights_changed()

        # Apertus makes a few of its parameters in bf16, whatever precision is asked for.
        stock = family.build_plain().float().train()
        samples = [Sample(values, seed=0) for values in _make_rows(job)]
        failures = []
        for step in (1, 2):
            _copy_weights(engine.pieces("weight"), named_tensors(stock, family))
            failures.append(_compare_update(engine, stock, job=job, family=family, samples=samples, step=step))
            engine.step(_LEARNING_RATE)
    return next(filter(None, failures), None)


def _make_rows(job: Job) -> list[Values]:
    """Return a global batch of plain sequences, and then one of pairs of documents that begin alike.

    No token comes twice in a document. A sparse attention would score the two alike, and break the tie by chance.
    """
    generator = np.random.default_rng(job.train.seed)
    length = job.data.seq_len
    rows: list[Values] = []
    for _ in range(job.global_batch_size):
        tokens = generator.choice(_TOKENS, length + 1, replace=False)
        rows.append({"tokens": tokens[:-1], "labels": tokens[1:]})

    for _ in range(job.global_batch_size):
        lengths = generator.integers(_SHARED_PREFIX + 2, length, size=2)
        tokens, labels = generator.choice(_TOKENS, (2, lengths.sum()), replace=False)
        second_prefix = slice(lengths[0], lengths[0] + _SHARED_PREFIX)
        tokens[second_prefix] = tokens[:_SHARED_PREFIX]
        labels[second_prefix] = IGNORED_LABEL
        labels[:_SHARED_PREFIX] = IGNORED_LABEL
        prefixes = np.array([0, _SHARED_PREFIX])
        rows.append({"tokens": tokens, "labels": labels, "document_lengths": lengths, "shared_prefixes": prefixes})
    return rows


def _copy_weights(own_pieces: Iterable[Piece], stock_tensors: dict[str, Tensor]) -> None:
    """Write the pieces of all ranks into the stock model."""
    own = [(piece.name, piece.slices, piece.view.clone()) for piece in own_pieces if not piece.is_replica]
    # The list only gives the gather its length. Every element is replaced.
    by_rank = [own] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    for rank_pieces in by_rank:
        for name, slices, values in rank_pieces:
            stock_tensors[name].detach()[slices] = values


def _compare_update(
    engine: Engine, stock: nn.Module, *, job: Job, family: Family, samples: list[Sample], step: int
) -> str | None:
    loss = float(engine.backward(build_micro_batches(job, family, samples, engine.dp_rank, step)))

    batches = []
    for dp_rank in range(job.dp):
        batches += build_micro_batches(job, family, samples, dp_rank, step)
    summed_loss = torch.stack([family.plain_loss(stock, micro_batch.batch) for micro_batch in batches]).sum()
    stock_loss = summed_loss / sum(micro_batch.loss_weight for micro_batch in batches)
    stock.zero_grad()
    stock_loss.backward()

    if not abs(loss - stock_loss.item()) <= _LOSS_TOLERANCE * stock_loss.item():
        return f"its loss is {loss:.6f} and not {stock_loss.item():.6f}"
    return _compare_gradients(engine, named_tensors(stock, family))


def _compare_gradients(engine: Engine, stock_tensors: dict[str, Tensor]) -> str | None:
    gradients = {}
    for name, tensor in stock_tensors.items():
        gradients[name] = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    whole_norm = torch.cat([gradient.flatten().double() for gradient in gradients.values()]).norm()

    for piece in engine.pieces("grad"):
        expected = gradients[piece.name]
        difference = (piece.view / engine.gradient_scale - expected[piece.slices]).norm()
        if not difference <= _OWN_NORM_TOLERANCE * expected.norm() + _WHOLE_NORM_TOLERANCE * whole_norm:
            return f"the gradient of {piece.name} is off by {difference / expected.norm():.1e} of its norm"
    return None
