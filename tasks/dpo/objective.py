"""The loss of direct preference optimization (DPO; Rafailov et al., 2023), as a wrapper around a language family.

An answer's reward is `beta` times the amount by which the trained model gives it a higher log-probability than the
reference does. A pair's loss is `-log sigmoid(chosen reward - rejected reward)`. The reference is the run's starting
model, whose log-probabilities come with each sample as `starting_scores`.

A sample has two documents: the prompt with the chosen answer, and the prompt with the rejected one.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xbackend.data.samples import Sample, Values
from xbackend.family import Batch, Family, FamilyWrapper, Kernels, RoutedSequence, StockModel, Streams, TextFamily, Unit
from xbackend.job.training_tables import Dpo

_ANSWERS_PER_PAIR = 2


class DpoFamily(FamilyWrapper):
    """Replaces a family's summed cross-entropy with the DPO loss. Every pair has the weight 1."""

    def __init__(self, inner: Family, settings: Dpo) -> None:
        super().__init__(inner)
        self._settings = settings
        self.plan = replace(inner.plan, sequence=inner.plan.sequence | {"answer_numbers"})
        self.score_count = _ANSWERS_PER_PAIR
        self.metric_names = ("chosen_reward", "rejected_reward", "reward_margin", "reward_accuracy")

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        """Return the language family's joined batch, with these entries added:

        - `answer_numbers`, (1, sequence): the number of the document that each token is stored in.
        - `reference_log_probs`, (pairs, 2).
        - `chosen_label_counts` and `pair_weights`, both (pairs,). A pair that only fills up a batch has the weight 0.
        """
        batch = self.inner.make_batch([_with_shared_prompt(sample) for sample in samples])
        lengths = torch.tensor([document.length for document in batch["documents"]])
        return {
            **batch,
            "answer_numbers": torch.repeat_interleave(lengths).unsqueeze(0),
            "reference_log_probs": torch.tensor([_get_reference(sample) for sample in samples]),
            "chosen_label_counts": torch.tensor([_count_chosen_labels(sample.values) for sample in samples]),
            "pair_weights": torch.tensor([not sample.is_padding for sample in samples], dtype=torch.float32),
        }

    def pad_batch(self, batch: Batch, multiple: int) -> Batch:
        """Pad the language family's entries, and assign the padding to answer 0. It has no labels, so adds nothing."""
        padded = self.inner.pad_batch(batch, multiple)
        padding = padded["tokens"].shape[1] - batch["tokens"].shape[1]
        return {**padded, "answer_numbers": functional.pad(batch["answer_numbers"], (0, padding))}

    def finish_local_batch(self, batch: Batch) -> Batch:
        """Keep `answer_numbers` only for the tokens that the head computes."""
        batch = self.inner.finish_local_batch(batch)
        return {**batch, "answer_numbers": batch["answer_numbers"][:, batch["labelled_rows"]]}

    def loss_weight(self, batch: Batch) -> float:
        return float(batch["pair_weights"].sum())

    def list_sequences(self, batch: Batch) -> Sequence[RoutedSequence]:
        """Return each answer together with its prompt. The two answers share their pair's weight."""
        answer_weights = batch["pair_weights"].repeat_interleave(_ANSWERS_PER_PAIR) / _ANSWERS_PER_PAIR
        answers = zip(self.inner.list_sequences(batch), answer_weights.tolist(), strict=True)
        return [answer._replace(weight=weight) for answer, weight in answers]

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        """Return the language family's units, with an output unit that compares the two answers of each pair."""
        assert kernels.token_cross_entropy is not None
        # With this kernel, the language family's "loss" is one value per token.
        per_token_kernels = replace(kernels, cross_entropy=kernels.token_cross_entropy)
        *body, language_output = self.inner.units(model, per_token_kernels)

        def run_output(streams: Streams, batch: Batch) -> Streams:
            token_losses = language_output.forward(streams, batch)["loss"]
            local_losses = _sum_by_answer(token_losses, batch)
            log_probs = -kernels.sum_over_sequence_ranks(local_losses)

            rewards = self._compute_rewards(log_probs, batch)
            loss = self._sum_losses(log_probs, rewards, batch)
            metrics = _sum_metrics(rewards.detach(), batch["pair_weights"])
            if not kernels.has_sequence_start:
                # Every rank that shares the sequence has the same sums, and the engine adds up the ranks' results. So
                # only the first reports them. The others still need the loss's gradient for their own tokens.
                loss = loss - loss.detach()
                metrics = torch.zeros_like(metrics)
            return {"loss": loss, "metrics": metrics, "scores": log_probs.detach()}

        return [*body, Unit(language_output.modules, run_output)]

    def plain_scores(self, model: StockModel, batch: Batch) -> Tensor:
        """Return the answers' log-probabilities, (pairs, 2), by the stock model on each answer alone."""
        assert isinstance(self.base, TextFamily)
        return -self.base.plain_document_losses(model, batch).view(-1, _ANSWERS_PER_PAIR)

    def plain_loss(self, model: StockModel, batch: Batch) -> Tensor:
        log_probs = self.plain_scores(model, batch)
        return self._sum_losses(log_probs, self._compute_rewards(log_probs, batch), batch)

    def _compute_rewards(self, log_probs: Tensor, batch: Batch) -> Tensor:
        rewards: Tensor = self._settings.beta * (log_probs - batch["reference_log_probs"])
        return rewards

    def _sum_losses(self, log_probs: Tensor, rewards: Tensor, batch: Batch) -> Tensor:
        """Return the loss summed over the pairs. `log_probs` and `rewards` are (pairs, 2), with the chosen first."""
        chosen_rewards, rejected_rewards = rewards.unbind(dim=1)
        pair_losses = functional.softplus(rejected_rewards - chosen_rewards)

        if self._settings.sft_weight:
            # The mean is taken within each pair. A mean over the micro-batch's labels would depend on the layout.
            chosen_cross_entropy = -log_probs[:, 0] / batch["chosen_label_counts"]
            pair_losses = pair_losses + self._settings.sft_weight * chosen_cross_entropy
        loss: Tensor = (pair_losses * batch["pair_weights"]).sum()
        return loss


def _with_shared_prompt(sample: Sample) -> Sample:
    """Mark the start that a pair's documents have in common, up to the first label, so that it is computed once."""
    values = sample.values
    chosen_length, rejected_length = values["document_lengths"]
    # Each document keeps at least one token of its own.
    limit = min(chosen_length, rejected_length) - 1
    chosen = slice(0, limit)
    rejected = slice(chosen_length, chosen_length + limit)

    is_shareable = values["tokens"][chosen] == values["tokens"][rejected]
    is_shareable &= values["labels"][chosen] < 0
    is_shareable &= values["labels"][rejected] < 0
    shared = limit if is_shareable.all() else is_shareable.argmin()
    return replace(sample, values={**values, "shared_prefixes": np.array([0, shared])})


def _get_reference(sample: Sample) -> list[float]:
    """Return the reference's two log-probabilities. They are zeros for padding, and while they are being computed."""
    if sample.is_padding or "starting_scores" not in sample.values:
        return [0.0] * _ANSWERS_PER_PAIR
    return [float(score) for score in sample.values["starting_scores"]]


def _count_chosen_labels(values: Values) -> float:
    chosen_length = values["document_lengths"][0]
    return float(np.count_nonzero(values["labels"][:chosen_length] >= 0))


def _sum_by_answer(token_losses: Tensor, batch: Batch) -> Tensor:
    """Add up the losses of each answer's tokens, and return (pairs, 2).

    `index_add` would be shorter, but on an accelerator its order of summation changes from call to call.
    """
    answer_count = batch["reference_log_probs"].numel()
    numbers = torch.arange(answer_count, device=token_losses.device).unsqueeze(1)
    is_in_answer = batch["answer_numbers"] == numbers
    sums = torch.where(is_in_answer, token_losses, 0.0).sum(dim=1)
    return sums.view(-1, _ANSWERS_PER_PAIR)


def _sum_metrics(rewards: Tensor, pair_weights: Tensor) -> Tensor:
    """Return the values of `metric_names`, each summed over the pairs."""
    chosen, rejected = rewards.unbind(dim=1)
    is_ranked_right = (chosen > rejected).to(rewards.dtype)
    per_pair = torch.stack([chosen, rejected, chosen - rejected, is_ranked_right])
    return (per_pair * pair_weights).sum(dim=1)
