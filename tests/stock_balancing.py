"""The balancing of experts in a stock model, with each sequence run alone."""

from typing import NamedTuple

import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func


class Balance(NamedTuple):
    #: The mean over the layers and the weighted mean over the sequences, without the coefficient.
    loss: torch.Tensor
    #: How often each expert was chosen, (layers, experts).
    loads: torch.Tensor


def list_routers(model):
    return [module for module in model.modules() if type(module).__name__.lower().endswith("topkrouter")]


def _split_into_sequences(samples):
    """Yield the tokens of each sequence up to its last label, and its weight in the loss."""
    for sample in samples:
        lengths = [int(length) for length in sample.get("document_lengths", [len(sample["tokens"])])]
        all_tokens = torch.from_numpy(sample["tokens"]).split(lengths)
        all_labels = torch.from_numpy(sample["labels"]).split(lengths)
        for tokens, labels in zip(all_tokens, all_labels, strict=True):
            labelled = (labels >= 0).nonzero()
            if len(labelled):
                is_pair = "stock_reference" in sample
                yield tokens[: labelled.max() + 1], 1 if is_pair else len(labelled)


def _compute_layer_loss(router, logits, choices):
    """Return transformers' loss, or for a sigmoid router DeepSeek-V3's sequence-wise loss times top-k."""
    tokens, experts = logits.shape
    top_k = choices.shape[1]
    if not hasattr(router, "e_score_correction_bias"):
        return load_balancing_loss_func((logits,), experts, top_k)

    f = experts / (top_k * tokens) * torch.bincount(choices.flatten(), minlength=experts)
    p = torch.nn.functional.normalize(logits.sigmoid(), p=1, dim=1).mean(dim=0)
    return top_k * (f * p).sum()


def measure_balance(model, samples):
    """Return the balancing loss and the loads of one global batch."""
    calls = []
    hooks = [
        router.register_forward_hook(lambda module, _, output: calls.append((module, output[0], output[2])))
        for router in list_routers(model)
    ]
    summed_loss = 0
    total_weight = 0
    loads = 0
    for tokens, weight in _split_into_sequences(samples):
        calls.clear()
        model(tokens[None])
        summed_loss += weight * torch.stack([_compute_layer_loss(*call) for call in calls]).mean()
        total_weight += weight
        counts = [torch.bincount(choices.flatten(), minlength=logits.shape[1]) for _, logits, choices in calls]
        loads += torch.stack(counts)

    for hook in hooks:
        hook.remove()
    return Balance(summed_loss / total_weight, loads)


def balancing_gradient_term(model, samples):
    """Return a zero that has the gradient of the balancing loss times the config's coefficient, if it has one."""
    coefficient = getattr(getattr(model, "config", None), "router_aux_loss_coef", 0)
    if not coefficient or not torch.is_grad_enabled():
        return 0
    loss = measure_balance(model, samples).loss
    return coefficient * (loss - loss.detach())
