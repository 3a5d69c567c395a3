"""Attention with soft caps, sinks and values of another head size, against transformers' own formulas."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as gemma2_attention
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as gpt_oss_attention

from tests.backends.helpers import PLATFORMS, assert_same_output_and_gradients, load_backend
from tests.backends.test_runtime import AttentionCounter
from xbackend import InputError
from xbackend.kernels import blockwise_attention
from xbackend.kernels.attention_flops import count_attention_flops
from xbackend.kernels.tracer import LiveTensors

HEADS = 4
KEY_HEADS = 2
TOKENS = 11
SCALE = 0.4
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window": 3},
    "documents": {"document_lengths": (5, 1, 5)},
    "documents in a window": {"document_lengths": (2, 9), "window": 6},
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise_attention, "_BLOCK_QUERIES", 4)


def make_states(value_size=8, tokens=TOKENS, batch=1):
    torch.manual_seed(0)
    shapes = [(batch, HEADS, tokens, 8), (batch, KEY_HEADS, tokens, 8), (batch, KEY_HEADS, tokens, value_size)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def stock_attention(query, key, value, *, softcap=None, sinks=None, causal=False, window=None, document_lengths=()):
    """Compute gpt-oss's attention if there are sinks, and otherwise Gemma 2's."""
    is_visible = torch.ones(TOKENS, TOKENS, dtype=torch.bool)
    if document_lengths:
        is_visible = torch.block_diag(*[is_visible[:length, :length] for length in document_lengths])
    if causal or window or document_lengths:
        is_visible = is_visible.tril().triu(1 - (window or TOKENS))
    mask = torch.zeros(1, 1, TOKENS, TOKENS).masked_fill(~is_visible, -torch.inf)

    module = SimpleNamespace(num_key_value_groups=HEADS // KEY_HEADS, sinks=sinks, training=False)
    formula = gemma2_attention if sinks is None else gpt_oss_attention
    output, _probabilities = formula(module, query, key, value, mask, scaling=SCALE, softcap=softcap)
    return output.transpose(1, 2)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("variant", "value_size"), [("softcap", 8), ("sinks", 8), ("sinks", 4), ("plain", 4), ("plain", 12)]
)
def test_attention_equals_the_stock_models(platform, mask, variant, value_size):
    states = make_states(value_size, batch=1 if "documents" in mask else 2)
    options = dict(MASKS[mask])
    inputs = list(states)
    if variant == "softcap":
        options["softcap"] = 1.5
    if variant == "sinks":
        options["sinks"] = torch.randn(HEADS, requires_grad=True)
        inputs.append(options["sinks"])

    actual = load_backend(platform).attention(*states, scale=SCALE, **options)

    assert_same_output_and_gradients(actual, stock_attention(*states, **options), inputs)


@pytest.mark.usefixtures("small_blocks")
def test_fewer_queries_are_the_last_positions():
    query, key, value = make_states()
    actual = load_backend("cpu").attention(query[:, :, -6:], key, value, window=3, scale=SCALE, softcap=1.5)
    torch.testing.assert_close(actual, stock_attention(query, key, value, window=3, softcap=1.5)[:, :, -6:])


def test_the_default_scale_is_that_of_the_query_when_the_value_is_wider():
    states = make_states(value_size=12)
    expected = torch.nn.functional.scaled_dot_product_attention(*states, enable_gqa=True)
    torch.testing.assert_close(load_backend("cpu").attention(*states), expected)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("mode", [None, "full", "selective"])
def test_the_backward_pass_drops_what_the_forward_pass_dropped(mode):
    backend = load_backend("cpu")
    inputs = [*make_states(), torch.randn(HEADS, requires_grad=True)]

    def attend(query, key, value, sinks):
        return backend.attention(query, key, value, causal=True, dropout=0.5, softcap=2.0, sinks=sinks)

    output = (backend.recompute(attend, mode) if mode else attend)(*inputs)
    state_after_forward = torch.get_rng_state()
    gradients = torch.autograd.grad(output.sum(), inputs)

    # The output is linear in the values, so their gradient gives it back only if both passes drop alike.
    torch.testing.assert_close((gradients[2] * inputs[2]).sum(), output.sum())
    assert (output[:, :, 0] == 0).any()
    assert torch.equal(torch.get_rng_state(), state_after_forward)


@pytest.mark.parametrize(("mode", "calls"), [("full", 2), ("selective", 1)])
def test_selective_recompute_keeps_the_result(mode, calls):
    backend = load_backend("cpu")
    query, key, value = make_states()

    def block(query):
        return backend.attention(query.sin(), key, value, softcap=2.0).tanh()

    with AttentionCounter() as counter:
        backend.recompute(block, mode)(query).sum().backward()

    assert counter.calls == calls


def test_memory_is_linear_in_the_tokens():
    def measure_peak_bytes(tokens):
        states = [torch.empty(1, HEADS, tokens, 8, device="meta", requires_grad=True) for _ in range(3)]
        with LiveTensors() as live:
            load_backend("cpu").attention(*states, causal=True, softcap=2.0).sum().backward()
        return live.peak_bytes

    assert measure_peak_bytes(1024) < 2.1 * measure_peak_bytes(512)


def test_the_flops_of_narrower_values_are_torchs_count():
    query, key, value = make_states(value_size=4)
    with FlopCounterMode(display=False) as counter:
        stock_attention(query, key, value)
    assert count_attention_flops(query, key, causal=False, window=None, value_size=4) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("options", "message"), [({"sinks": torch.zeros(KEY_HEADS)}, "4 query heads"), ({"softcap": 0.0}, "positive")]
)
def test_senseless_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        load_backend("cpu").attention(*make_states(), **options)
