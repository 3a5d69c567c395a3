"""torch's FlashAttention operators on the simulated GPU, computed from their documented contract.

Tensors are (batch, sequence, heads, head size), or (tokens, heads, head size) for sequences that are joined end to end.
torch's own autograd formula leads from the forward operator to the backward one.

`scaled_dot_product_attention` uses the CPU's fused kernel where possible, so it saves as little as on a GPU.
"""

import itertools

import torch
from torch.nn.attention import SDPBackend

_library = torch.library.Library("aten", "IMPL")
#: A window of this size has no limit.
_UNLIMITED_WINDOW = (None, -1)


def install():
    """Register this module's functions as the simulated GPU's attention kernels."""
    _library.impl("_flash_attention_forward", _forward, "CUDA")
    _library.impl("_flash_attention_backward", _backward, "CUDA")
    _library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Compute `scaled_dot_product_attention` with the CPU's fused kernel, or else with torch's plain formula."""
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    can_fuse = torch._fused_sdp_choice(*arguments, **options) == SDPBackend.FLASH_ATTENTION.value
    mask_is_trained = attn_mask is not None and attn_mask.requires_grad
    if not can_fuse or mask_is_trained:
        return torch.ops.aten.scaled_dot_product_attention.default.decompose(*arguments, **options)

    # The fused kernel takes only a mask that is added to the scores.
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)

    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, _logsumexp = fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get("scale"))
    return output


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"FlashAttention {rule}")


def _repeat_per_query_head(tensor, query):
    """Return keys or values in fp32, with each head repeated for the query heads that share it."""
    group_size = query.shape[2] // tensor.shape[2]
    return tensor.float().repeat_interleave(group_size, dim=2)


def _sum_per_key_head(gradient, key):
    """Sum a gradient over the query heads that share a key head, and return it in the type of `key`."""
    key_heads = key.shape[2]
    by_key_head = gradient.unflatten(2, (key_heads, -1))
    return by_key_head.sum(3).to(key.dtype)


def _compute_scores(query, key, *, is_causal, scale, window_size_left=None, window_size_right=None):
    """Return the masked scores in fp32, with the shape (batch, heads, queries, keys).

    The last query has the position of the last key, and both bounds of a window are inclusive.
    """
    query_count = query.shape[1]
    key_count = key.shape[1]
    query_positions = torch.arange(key_count - query_count, key_count, device=query.device)
    key_positions = torch.arange(key_count, device=query.device)
    key_offsets = key_positions - query_positions[:, None]

    reach_left = key_count if window_size_left in _UNLIMITED_WINDOW else window_size_left
    reach_right = key_count if window_size_right in _UNLIMITED_WINDOW else window_size_right
    if is_causal:
        reach_right = 0
    is_hidden = (key_offsets < -reach_left) | (key_offsets > reach_right)

    scores = torch.einsum("bqhd,bkhd->bhqk", query.float(), _repeat_per_query_head(key, query)) * scale
    return scores.masked_fill(is_hidden, -torch.inf)


def _scale_or_default(query, scale):
    if scale is None:
        return query.shape[-1] ** -0.5
    return scale


def _split_sequences(states, offsets, longest):
    """Check the offsets of joined sequences, and return each sequence as a batch of one.

    Without offsets, `states` is a batch already.
    """
    if offsets is None:
        _require(states.ndim == 4, "needs 4 dimensions for a batch")
        return [states]

    _require(states.ndim == 3, "needs 3 dimensions for joined sequences")
    _require(offsets.device == states.device, "needs cu_seqlens on the device")
    _require(offsets.dtype == torch.int32 and offsets.is_contiguous(), "needs contiguous cu_seqlens of int32")
    # The real kernel reads the offsets on the device, so reading them here must not count as a wait of the host.
    bounds = torch.ops.simulator.host_alias(offsets).tolist()
    lengths = [end - start for start, end in itertools.pairwise(bounds)]

    # The real kernel does not check these two, and leaves some rows of its result unset.
    _require(bounds[0] == 0 and bounds[-1] == len(states), "needs cu_seqlens that go from 0 to the number of tokens")
    _require(max(lengths) <= longest, "needs the length of the longest sequence")
    return states.unsqueeze(0).split(lengths, dim=1)


def _join_sequences(sequences, offsets):
    """Undo `_split_sequences`."""
    if offsets is None:
        return sequences[0]
    return torch.cat([sequence.squeeze(0) for sequence in sequences])


def _forward(query, key, value, starts_q, starts_k, max_q, max_k, dropout, is_causal, debug, *, scale=None, **window):
    """Compute `_flash_attention_forward`, after refusing the inputs that the real kernel refuses."""
    head_size = query.shape[-1]
    _require(torch.cuda.get_device_capability() >= (8, 0), "only supports Ampere GPUs or newer")
    _require(query.dtype in (torch.float16, torch.bfloat16), "only supports fp16 and bf16")
    _require(query.dtype == key.dtype == value.dtype, "needs one type for query, key and value")
    _require(head_size % 8 == 0 and head_size <= 256, "needs a head size of up to 256 that 8 divides")
    _require(key.shape == value.shape and query.shape[-2] % key.shape[-2] == 0, "needs matching heads")
    _require(all(tensor.stride(-1) == 1 for tensor in (query, key, value)), "needs a contiguous last dimension")
    _require((starts_q is None) == (starts_k is None), "needs cu_seqlens for both queries and keys, or for neither")
    _require(not dropout, "is simulated without dropout")

    options = {"is_causal": is_causal, "scale": _scale_or_default(query, scale), **window}
    queries = _split_sequences(query, starts_q, max_q)
    keys = _split_sequences(key, starts_k, max_k)
    values = _split_sequences(value, starts_k, max_k)
    results = [_attend(*states, **options) for states in zip(queries, keys, values, strict=True)]
    outputs, logsumexps = zip(*results, strict=True)
    # The log-sum-exp is (batch, heads, queries), or (heads, tokens) for joined sequences.
    logsumexp = logsumexps[0] if starts_q is None else torch.cat(logsumexps, dim=2).squeeze(0)

    # The real kernel returns three more tensors, which the simulated backward pass does not need.
    unused_results = [query.new_empty(0) for _ in range(3)]
    return _join_sequences(outputs, starts_q), logsumexp, *unused_results


def _attend(query, key, value, **options):
    scores = _compute_scores(query, key, **options)
    output = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), _repeat_per_query_head(value, query))
    return output.to(query.dtype), scores.logsumexp(-1)


def _backward(grad_output, query, key, value, output, logsumexp, *settings, scale=None, **window):
    """Compute `_flash_attention_backward`: the gradients of the query, the key and the value."""
    starts_q, starts_k, max_q, max_k, _dropout, is_causal, _random_state, _unused = settings
    _require(logsumexp.dtype == torch.float32 and logsumexp.is_contiguous(), "needs a contiguous log-sum-exp in fp32")
    options = {"is_causal": is_causal, "scale": _scale_or_default(query, scale), **window}
    sequences = zip(
        _split_sequences(grad_output, starts_q, max_q),
        _split_sequences(query, starts_q, max_q),
        _split_sequences(key, starts_k, max_k),
        _split_sequences(value, starts_k, max_k),
        _split_sequences(output, starts_q, max_q),
        _split_sequences(logsumexp.mT.unsqueeze(-1), starts_q, max_q),
        strict=True,
    )
    gradients_by_sequence = [_differentiate(*tensors, **options) for tensors in sequences]
    return tuple(_join_sequences(gradients, starts_q) for gradients in zip(*gradients_by_sequence, strict=True))


def _differentiate(grad_output, query, key, value, output, logsumexp, *, scale, **options):
    """Return the gradients of `_attend`. As in the real kernel, they follow from the given output and log-sum-exp."""
    probabilities = torch.exp(_compute_scores(query, key, scale=scale, **options) - logsumexp.transpose(1, 2))

    grad_probabilities = torch.einsum("bqhd,bkhd->bhqk", grad_output.float(), _repeat_per_query_head(value, query))
    # This is the derivative of the softmax.
    weighted_mean = (grad_output.float() * output).sum(-1, keepdim=True).transpose(1, 2)
    grad_scores = probabilities * (grad_probabilities - weighted_mean) * scale

    grad_query = torch.einsum("bhqk,bkhd->bqhd", grad_scores, _repeat_per_query_head(key, query))
    grad_key = torch.einsum("bhqk,bqhd->bkhd", grad_scores, query.float())
    grad_value = torch.einsum("bhqk,bqhd->bkhd", probabilities, grad_output.float())
    return grad_query.to(query.dtype), _sum_per_key_head(grad_key, key), _sum_per_key_head(grad_value, key)
