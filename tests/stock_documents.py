"""Samples that consist of documents, and their losses by the stock model on each document alone."""

import numpy as np
import torch
from torch.nn import functional

from tests.jobs import GLOBAL_BATCH

DPO = {"beta": 0.3, "sft_weight": 0.25}

_IGNORED_LABEL = -100
#: For each sample of a batch, its conversations as (tokens, labels). Some samples are packs of several. The label
#: counts are far apart, and a lone label at the end leaves a context-parallel rank without any.
_CONVERSATIONS = (
    [(13, 1)],
    [(5, 3)],
    [(23, 20)],
    [(31, 30)],
    [(4, 2), (9, 5), (3, 1)],
    [(1, 1)],
    [(11, 4), (10, 9)],
    [(7, 2)],
)
#: For each pair of a batch: the tokens of its prompt, of its chosen answer, and of its rejected answer.
_PAIRS = ((6, 3, 5), (1, 4, 2), (14, 1, 1), (3, 12, 2), (9, 2, 7), (2, 1, 6), (5, 5, 5), (11, 3, 1))


def _shift(tokens, label_count):
    """Return the inputs of a token sequence, and its labels, of which only the last `label_count` count."""
    labels = tokens[1:].copy()
    labels[:-label_count] = _IGNORED_LABEL
    return tokens[:-1], labels


def _as_sample(documents):
    return {
        "tokens": np.concatenate([tokens for tokens, _ in documents]),
        "labels": np.concatenate([labels for _, labels in documents]),
        "document_lengths": np.array([len(tokens) for tokens, _ in documents]),
    }


def make_conversations(vocabulary, updates=3):
    """Return random chat samples. Each update has the lengths in another order."""
    random = np.random.default_rng(2)
    samples = []
    for index in range(updates * GLOBAL_BATCH):
        shapes = _CONVERSATIONS[(index + index // GLOBAL_BATCH) % GLOBAL_BATCH]
        documents = [_shift(random.integers(vocabulary, size=length + 1), labels) for length, labels in shapes]
        samples.append(_as_sample(documents))
    return samples


def make_pairs(vocabulary, updates=3):
    """Return random preference pairs."""
    random = np.random.default_rng(3)
    samples = []
    for index in range(updates * GLOBAL_BATCH):
        prompt_length, *answer_lengths = _PAIRS[(index + index // GLOBAL_BATCH) % GLOBAL_BATCH]
        prompt = random.integers(vocabulary, size=prompt_length)
        documents = []
        for length in answer_lengths:
            answer = random.integers(vocabulary, size=length)
            documents.append(_shift(np.concatenate([prompt, answer]), length))
        samples.append(_as_sample(documents) | {"index": np.array(index)})
    return samples


def document_losses(model, sample):
    """Return the summed cross-entropy of each document of a sample."""
    lengths = sample["document_lengths"].tolist()
    all_tokens = torch.from_numpy(sample["tokens"]).split(lengths)
    all_labels = torch.from_numpy(sample["labels"]).split(lengths)

    losses = []
    for tokens, labels in zip(all_tokens, all_labels, strict=True):
        _forget_longest_sequence(model)
        logits = model(tokens[None]).logits[0]
        losses.append(functional.cross_entropy(logits, labels, reduction="sum"))
    return torch.stack(losses)


def _forget_longest_sequence(model):
    """Dynamic rope scaling keeps the frequencies of the longest sequence so far, until a short one resets them."""
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        model.model.rotary_emb(torch.empty(0), torch.zeros(1, 1, dtype=torch.long))


def chat_loss(model, samples):
    """Return the mean cross-entropy over all the samples' labels."""
    total = sum(document_losses(model, sample).sum() for sample in samples)
    return total / sum((sample["labels"] >= 0).sum() for sample in samples)


def with_stock_reference(model, pairs):
    """Return the pairs with `model`'s log-probabilities of their answers, which `dpo_loss` needs."""
    with torch.no_grad():
        return [pair | {"stock_reference": -document_losses(model, pair)} for pair in pairs]


def dpo_rewards(model, pair):
    """Return the rewards of a pair's chosen and rejected answer."""
    return DPO["beta"] * (-document_losses(model, pair) - pair["stock_reference"])


def dpo_loss(model, pairs):
    """Return the mean over the pairs of the DPO loss, plus the chosen answer's weighted mean cross-entropy."""
    losses = []
    for pair in pairs:
        chosen_reward, rejected_reward = dpo_rewards(model, pair)
        chosen_labels = (pair["labels"][: pair["document_lengths"][0]] >= 0).sum()
        cross_entropy = document_losses(model, pair)[0] / chosen_labels
        losses.append(-functional.logsigmoid(chosen_reward - rejected_reward) + DPO["sft_weight"] * cross_entropy)
    return torch.stack(losses).mean()
