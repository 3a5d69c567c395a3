"""Warn when a job that does not train the head must learn an end-of-turn token that the model has never seen.

Tokens that never occur in pretraining all get the same gradients, so their rows of the head end up almost equal. No
change to the blocks can then make one of them likelier than the others, and the model never learns to stop.
"""

import statistics
from pathlib import Path

import torch

from xbackend.job.file import JobFile
from xbackend.job.lora import HEAD
from xbackend.job.model import ResolvedModel
from xbackend.job.stored import StoredTensor, stored_weights
from xbackend.messages import collected_notes
from xbackend.modeling.stored_tensors import open_tensor

from .template.chat_template import open_chat_template

#: A row is a copy of another if it is this much nearer to it than the median row is.
_COPY_DISTANCE_RATIO = 0.1
_ROWS_PER_READ = 1024


def find_end_token_warnings(file: JobFile, model: ResolvedModel, weights: Path) -> list[str]:
    """Return a warning for each end-of-turn token that the job cannot learn. `weights` are the pretrained ones."""
    if model.lora is None and not file.job.model.freeze:
        return []
    head = model.family.find_head(stored_weights(weights))
    if head is None or (model.lora and HEAD in model.lora.train_modules):
        return []

    # The user has seen the template's notes while the data was prepared.
    with collected_notes():
        template = open_chat_template(file, model)
    untrained_ids = [token for token in template.end_of_turn_ids if _is_untrained(head, token)]
    if not untrained_ids or _trains_head(model):
        return []

    if model.lora:
        advice = 'Set lora.train_modules = ["embedding", "head"], or start from a model that is trained for chat'
    else:
        advice = "Take the head and the embedding out of model.freeze"
    return [
        f"the model has never learned {template.tokenizer.convert_ids_to_tokens(token)}, which ends a turn: its row "
        f"of the head is like those of unused tokens. This job does not train the head, so answers will not stop. "
        f"{advice}"
        for token in untrained_ids
    ]


def _is_untrained(head: StoredTensor, token: int) -> bool:
    """Return whether the token's row of the head, (vocabulary, width), is missing or is a copy of another row."""
    if token >= head.shape[0]:
        return True
    distances = []
    with open_tensor(head) as rows:
        own_row = rows[token : token + 1].float()
        for start in range(0, head.shape[0], _ROWS_PER_READ):
            stop = min(start + _ROWS_PER_READ, head.shape[0])
            distances += (rows[start:stop].float() - own_row).norm(dim=1).tolist()
    del distances[token]
    return bool(min(distances) <= _COPY_DISTANCE_RATIO * statistics.median(distances))


def _trains_head(model: ResolvedModel) -> bool:
    """Return whether the head, or an adapter on it, is trained. This imports the model's code, which takes seconds."""
    from xbackend.modeling.loading import load_family

    family = load_family(model, "fp32")
    assert family.plan.head is not None
    with torch.device("meta"):
        head = family.build().get_submodule(family.plan.head)
    return any(parameter.requires_grad for parameter in head.parameters())
