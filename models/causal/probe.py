"""Finds a model's `Traits`, by running a toy-sized copy in each way until one gives the stock model's losses.

The ways are tried from the one that allows the most to the one that allows the least. This takes a second or two, in
one process. The proof before training then holds the engine's gradients to the stock model's too.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from xbackend.data.cache import cache_key
from xbackend.data.samples import Sample
from xbackend.errors import InputError
from xbackend.family import Batch, Kernels, StockModel, Streams
from xbackend.files.atomic import atomic_write
from xbackend.files.digests import user_cache
from xbackend.kernels.documents import Document
from xbackend.libraries.quiet import quiet_transformers
from xbackend.libraries.torch_compat import disable_dispatch_modes
from xbackend.libraries.versions import list_library_versions
from xbackend.spec.family import Config

from ..causal_lm import build_stock_model
from ..engine_attention import ENGINE_ATTENTION
from .configs import get_text_values, make_stock_config
from .faithful_toy import make_faithful_toy
from .family import CausalFamily
from .loose_weights import has_loose_weights, restore_name
from .structure import Structure, run_forward, to_pattern, trace_structure
from .traits import Traits

_ROWS = 2
_LENGTH = 13
_DOCUMENT_LENGTHS = (9, 3, 12)
#: Noise of this size is added to every weight. It is large, so that each part of the model shows in the losses.
_NOISE = 0.1
_TOLERANCE = 5e-5
_TRAITS_JSON = TypeAdapter(Traits)


def find_traits(config: Config) -> Traits:
    """Return how the model can be run. Raises InputError if it cannot be trained to predict the next token."""
    return _find_traits_once(json.dumps(config, sort_keys=True))


@functools.cache
def _find_traits_once(config_json: str) -> Traits:
    """Probe the model, unless the user's cache has the result, as it has for the workers of a checked job."""
    config = json.loads(config_json)
    with contextlib.suppress(OSError, ValidationError):
        return _TRAITS_JSON.validate_json(_locate_record(config).read_bytes())

    try:
        with _isolated():
            toy_config = make_faithful_toy(config)
            traits = _Probe(toy_config).find_traits()
    except Exception as error:  # The model's own code can raise anything.
        reason = str(error) if isinstance(error, InputError) else f"a toy-sized copy of it fails with {error!r}"
        raise InputError(f"xbackend cannot train this {config['model_type']} model: {reason.rstrip('.')}.") from error

    for described in (config, toy_config):
        with contextlib.suppress(OSError), atomic_write(_locate_record(described)) as temporary:
            temporary.write_bytes(_TRAITS_JSON.dump_json(traits))
    return traits


def _locate_record(config: Config) -> Path:
    return user_cache() / "traits" / cache_key(json.dumps(config, sort_keys=True), list_library_versions())


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Compute on the host, on one thread and with a fixed seed, whatever the caller has switched on."""
    with contextlib.ExitStack() as stack:
        for context in (disable_dispatch_modes(), torch.device("cpu"), quiet_transformers()):
            stack.enter_context(context)
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(0)
        yield


class _Probe:
    """A toy-sized stock model with random weights, and the comparisons of a family with it."""

    def __init__(self, toy_config: Config) -> None:
        self._config = toy_config
        self._stock = build_stock_model(make_stock_config(toy_config), "eager", torch.float32).eval()
        with torch.no_grad():
            for parameter in self._stock.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=_NOISE)

        text_values = get_text_values(toy_config)
        self._tokens = torch.randint(3, text_values["vocab_size"] - 2, (_ROWS, _LENGTH + 1))
        # Some models treat the padding token specially.
        self._tokens[0, _LENGTH // 2] = max(text_values.get("pad_token_id") or 0, 0)

    def find_traits(self) -> Traits:
        structure = trace_structure(self._stock.train(), self._tokens)
        self._stock.eval()
        gradientless = self._list_gradientless(structure)
        with torch.no_grad():
            self._require_causal()
            traits = Traits(structure=structure, takes_positions=self._takes_positions(), gradientless=gradientless)
            traits = self._choose_way(traits)
            traits = replace(traits, joins_documents=self._joins_documents(traits))
            return self._try_half_precision(traits)

    def _list_gradientless(self, structure: Structure) -> tuple[str, ...]:
        """Return the patterns of the parts' parameters that got no gradient, in any block, while they were traced."""
        with_gradient: set[str] = set()
        without_gradient: set[str] = set()
        for part in (*structure.input_modules, structure.blocks, *structure.output_modules):
            for name, parameter in self._stock.get_submodule(part).named_parameters(part):
                patterns = without_gradient if parameter.grad is None else with_gradient
                patterns.add(to_pattern(name))
        return tuple(sorted(without_gradient - with_gradient))

    def _require_causal(self) -> None:
        changed = self._tokens.clone()
        changed[:, _LENGTH // 2 :] = self._tokens[:, _LENGTH // 2 :].flip(0)
        before = run_forward(self._stock, self._tokens, None)[:, : _LENGTH // 2]
        after = run_forward(self._stock, changed, None)[:, : _LENGTH // 2]
        if not _agree(before, after):
            advice = ""
            if self._config.get("is_decoder") is False:
                advice = ". Set model.config.is_decoder = true"
            raise InputError(f"its tokens see later ones, so it cannot learn to predict them{advice}")

    def _takes_positions(self) -> bool:
        expected = run_forward(self._stock, self._tokens, None)
        positions = torch.arange(self._tokens.shape[1]).unsqueeze(0)
        try:
            return _agree(run_forward(self._stock, self._tokens, positions), expected)
        except (TypeError, RuntimeError):
            return False

    def _choose_way(self, traits: Traits) -> Traits:
        """Return the traits with the first attention and the first kind of unit that give the stock losses."""
        tokens = self._tokens.numpy()
        samples = [_make_sample(tokens=row[:-1], labels=row[1:]) for row in tokens]
        logits = self._stock(self._tokens[:, :-1], use_cache=False).logits
        expected = _compute_token_losses(logits, self._tokens[:, 1:])

        failure = "its losses differ"
        nestings = (True,) if has_loose_weights(self._stock, traits.structure.blocks) else (False, True)
        for is_nested, attention in itertools.product(nestings, (ENGINE_ATTENTION, "sdpa", "eager")):
            candidate = replace(traits, is_nested=is_nested, attention=attention)
            try:
                family = CausalFamily(self._config, "fp32", candidate)
                if _agree(self._run_units(family, family.make_batch(samples))["loss"], expected):
                    return candidate
                failure = "its losses differ"
            except Exception as error:  # The model's own code can raise anything.
                failure = repr(error)
        raise InputError(f"cut into blocks, a toy-sized copy of it does not do what its forward does ({failure})")

    def _joins_documents(self, traits: Traits) -> bool:
        """Return whether documents in one row have the losses that each has alone."""
        if traits.attention != ENGINE_ATTENTION or not traits.takes_positions:
            return False
        tokens = self._tokens.flatten()[: sum(_DOCUMENT_LENGTHS) + 1].numpy()
        sample = _make_sample(tokens=tokens[:-1], labels=tokens[1:], document_lengths=np.array(_DOCUMENT_LENGTHS))
        family = CausalFamily(self._config, "fp32", traits)
        try:
            batch = family.make_batch([sample])
            losses = self._run_units(family, batch)["loss"][0]
        except Exception:  # The model's own code can raise anything.
            return False
        sums = torch.stack([document.sum() for document in losses.split(_DOCUMENT_LENGTHS)])
        return _agree(sums, family.plain_document_losses(self._stock, batch).float())

    def _try_half_precision(self, traits: Traits) -> Traits:
        """Return the traits with what a run in bf16 shows."""
        row = self._tokens[0].numpy()
        try:
            family = CausalFamily(self._config, "bf16", traits)
            batch = family.make_batch([_make_sample(tokens=row, labels=row)])
            self._run_units(family, batch)
            streams = self._run_units(family, batch, units_left_out=1)
        except RuntimeError:
            return replace(traits, needs_fp32=True)
        keeps_precision = all(stream.dtype == torch.bfloat16 for stream in streams.values())
        return replace(traits, keeps_precision=keeps_precision)

    def _run_units(self, family: CausalFamily, batch: Batch, *, units_left_out: int = 0) -> Streams:
        """Run the family's units with the stock model's weights. The stream `loss` has a value for each token."""
        with torch.device("meta"):
            model: StockModel = family.build()
        # As in the engines, parameters get the training precision, and buffers keep their own dtype.
        dtypes = {name: buffer.dtype for name, buffer in model.named_buffers(remove_duplicate=False)}
        stock_weights = self._stock.state_dict()
        weights = {}
        for name in model.state_dict():
            weights[name] = stock_weights[restore_name(name)].to(dtypes.get(name, family.dtype))
        model.load_state_dict(weights, assign=True)
        model.eval()

        def cross_entropy(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
            if not family.plan.shards_vocabulary:
                return _compute_token_losses(hidden, labels)
            return _compute_token_losses(family.plan.logits.apply(head(hidden)), labels)

        def run_block(index: int, streams: Streams, block_batch: Batch) -> Streams:
            return units[index].forward(streams, block_batch)

        units = family.units(model, Kernels(attention=_attend, cross_entropy=cross_entropy, run_block=run_block))
        streams: Streams = {}
        for unit in units[: len(units) - units_left_out]:
            if not unit.is_nested:
                streams = unit.forward(streams, batch)
        return streams


def _make_sample(**values: Any) -> Sample:
    return Sample(values=values, seed=0)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE)


def _compute_token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float().transpose(1, 2), labels, reduction="none")


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    documents: Sequence[Document] = (),
    **_: Any,
) -> Tensor:
    """Causal attention by its definition, in place of an engine's. The documents share no prefixes."""
    repeats = query.shape[1] // key.shape[1]
    scores = query @ key.repeat_interleave(repeats, dim=1).transpose(2, 3)
    scores = scores * (scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)

    length = query.shape[2]
    sizes = [document.length for document in documents] or [length]
    is_seen = torch.block_diag(*(torch.ones(size, size, dtype=torch.bool) for size in sizes)).tril()
    if window:
        is_seen = is_seen.triu(1 - window)
    scores = scores.masked_fill(~is_seen, -torch.inf)

    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(dim=-1)[..., :length] @ value.repeat_interleave(repeats, dim=1)
