"""torch's FlashAttention operators on the simulated GPU, computed from their documented contract.

Tensors are (batch, sequence, heads, head size). torch's own autograd formula leads from the forward operator to the
backward one.

`scaled_dot_product_attention` takes the CPU's fused kernel where that can, so it keeps as little as a GPU's does.
"""

import torch
from torch.nn.attention import SDPBackend

_library = torch.library.Library("aten", "IMPL")


def install():
    _library.impl("_flash_attention_forward", _forward, "CUDA")
    _library.impl("_flash_attention_backward", _backward, "CUDA")
    _library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    is_fused = torch._fused_sdp_choice(*arguments, **options) == SDPBackend.FLASH_ATTENTION.value
    if not is_fused or (attn_mask is not None and attn_mask.requires_grad):
        return torch.ops.aten.scaled_dot_product_attention.default.decompose(*arguments, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]


def _require(holds, rule):
    if not holds:
        raise RuntimeError(f"FlashAttention {rule}")


def _per_query_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[2] // tensor.shape[2], dim=2)


def _probabilities(query, key, is_causal, scale, window_size_left=None, window_size_right=None):
    """(batch, heads, queries, keys). The last query is level with the last key, and a window includes its ends."""
    queries, keys = query.shape[1], key.shape[1]
    query_positions = torch.arange(keys - queries, keys, device=query.device)
    ahead = torch.arange(keys, device=query.device) - query_positions[:, None]
    left = keys if window_size_left in (None, -1) else window_size_left
    right = keys if window_size_right in (None, -1) else window_size_right
    is_hidden = (ahead < -left) | (ahead > (0 if is_causal else right))
    scores = torch.einsum("bqhd,bkhd->bhqk", query.float(), _per_query_head(key, query)) * scale
    return scores.masked_fill(is_hidden, -torch.inf).softmax(-1)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _forward(query, key, value, starts_q, starts_k, max_q, max_k, dropout, is_causal, debug, *, scale=None, **window):
    _require(torch.cuda.get_device_capability() >= (8, 0), "only supports Ampere GPUs or newer")
    _require(query.dtype in (torch.float16, torch.bfloat16), "only supports fp16 and bf16")
    _require(query.dtype == key.dtype == value.dtype, "needs one type for query, key and value")
    _require(query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "needs a head size of up to 256 that 8 divides")
    _require(key.shape == value.shape and query.shape[2] % key.shape[2] == 0, "needs matching heads")
    _require(all(x.stride(-1) == 1 for x in (query, key, value)), "needs a contiguous last dimension")
    _require(starts_q is None and not dropout, "is simulated without joined sequences and without dropout")
    probabilities = _probabilities(query, key, is_causal, _scale(query, scale), **window)
    output = torch.einsum("bhqk,bkhd->bqhd", probabilities, _per_query_head(value, query))
    statistics = [query.new_empty(0) for _ in range(4)]
    return output.to(query.dtype), *statistics


def _backward(gradient, query, key, value, output, logsumexp, *settings, scale=None, **window):
    _starts_q, _starts_k, _max_q, _max_k, _dropout, is_causal, _random_state, _unused = settings
    scale = _scale(query, scale)
    probabilities = _probabilities(query, key, is_causal, scale, **window)
    to_probabilities = torch.einsum("bqhd,bkhd->bhqk", gradient.float(), _per_query_head(value, query))
    to_scores = probabilities * (to_probabilities - (to_probabilities * probabilities).sum(-1, keepdim=True)) * scale

    def per_key_head(tensor):
        return tensor.unflatten(2, (key.shape[2], -1)).sum(3).to(key.dtype)

    to_query = torch.einsum("bhqk,bkhd->bqhd", to_scores, _per_query_head(key, query))
    to_key = torch.einsum("bhqk,bqhd->bkhd", to_scores, query.float())
    to_value = torch.einsum("bhqk,bqhd->bkhd", probabilities, gradient.float())
    return to_query.to(query.dtype), per_key_head(to_key), per_key_head(to_value)
