"""The keys that act at the end of a document mean what Megatron's flags mean, and the end token is known or refused."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from xbackend.tasks.pretraining.boundaries import mark_boundaries

from tests.commands import load_job
from tests.dialects.scripts import import_text, megatron_with
from tests.harness import run_trace
from tests.jobs import GLOBAL_BATCH, SEQ_LEN, column, exhaustive, layout, write_job
from tests.reference import global_batches, parameters, with_weights
from xbackend.data.reader import load_reader
from xbackend.errors import InputError
from xbackend.job.model import resolve_model
from xbackend.job.schema import Data
from xbackend.spec.registry import family_spec

EOD = 7
KEYS = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
ALL_ON = dict.fromkeys(KEYS, True)
ATTENTION, POSITIONS, LOSS = KEYS


def make_samples(count):
    """Return samples with EOD at random, first, last, twice in a row, everywhere and nowhere."""
    random = np.random.default_rng(0)
    rows = random.integers(EOD + 1, 60, size=(count, SEQ_LEN + 1))
    rows[5:][random.random(rows[5:].shape) < 0.2] = EOD
    rows[0, 0] = EOD
    rows[1, SEQ_LEN - 1] = EOD
    rows[2, 4:6] = EOD
    rows[3] = EOD
    return [{"tokens": row[:-1], "labels": row[1:]} for row in rows]


def compute_megatrons_masks(sample, keys):
    """Return megatron-core's attention mask, which is true for a hidden key, its loss mask and its positions."""
    switches = {key: key in keys for key in KEYS}
    tokens = torch.from_numpy(sample["tokens"])
    return _get_ltor_masks_and_position_ids(tokens, EOD, create_attention_mask=True, **switches)


def mark(samples, keys):
    data = Data(**dict.fromkeys(keys, True))
    return [mark_boundaries(sample, data, EOD) for sample in samples]


@pytest.mark.parametrize("keys", [keys for count in (1, 2, 3) for keys in itertools.combinations(KEYS, count)], ids=str)
def test_a_sample_has_megatrons_masks_and_positions(keys):
    samples = make_samples(16)

    for sample, marked in zip(samples, mark(samples, keys), strict=True):
        is_hidden, loss_mask, positions = compute_megatrons_masks(sample, keys)
        lengths = marked.get("document_lengths", [SEQ_LEN])
        is_visible = torch.block_diag(*[torch.ones(length, length).tril() for length in lengths]).bool()

        assert torch.equal(is_visible, ~is_hidden[0])
        assert list(marked.get("positions", range(SEQ_LEN))) == positions.tolist()
        assert marked["labels"].tolist() == np.where(loss_mask, sample["labels"], -100).tolist()
        assert marked["tokens"].tolist() == sample["tokens"].tolist()


def compute_stock_loss(model, samples, keys):
    """Return a stock model's mean loss, under the masks and positions that megatron-core makes."""
    masks = [compute_megatrons_masks(sample, keys) for sample in samples]
    is_hidden, loss_mask, positions = (torch.stack(tensors) for tensors in zip(*masks, strict=True))
    tokens = torch.from_numpy(np.stack([sample["tokens"] for sample in samples]))
    labels = torch.from_numpy(np.stack([sample["labels"] for sample in samples]))

    additive_mask = torch.zeros(is_hidden.shape).masked_fill(is_hidden, -torch.inf)
    logits = model(tokens, attention_mask=additive_mask, position_ids=positions, use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (losses * loss_mask).sum() / loss_mask.sum()


@pytest.mark.parametrize(
    ("name", "keys", "options", "platform"),
    [
        ("gpt2", (ATTENTION,), {}, "cpu"),
        ("llama", (POSITIONS,), {}, "cpu"),
        exhaustive("llama", KEYS, {}, "ascend"),
        exhaustive("llama", (LOSS,), {}, "cpu"),
        exhaustive("llama", (ATTENTION,), {}, "cpu"),
        exhaustive("gpt2", (POSITIONS,), {}, "cpu"),
        exhaustive("gpt2", KEYS, {"pp": 2}, "cpu"),
        exhaustive("llama", KEYS, {"cp": 2, "recompute": "selective"}, "cpu"),
        exhaustive("llama", (POSITIONS, LOSS), {"cp": 2}, "ascend"),
        exhaustive("llama", KEYS, {"engine": "mesh", "tp": 2, "sequence_parallel": True}, "cpu"),
        exhaustive("llama", KEYS, {"engine": "deepspeed", "dp": 2, "zero": 3}, "cpu"),
    ],
    ids=str,
)
def test_training_has_the_stock_models_loss_and_gradients_under_megatrons_masks(name, keys, options, platform):
    samples = make_samples(3 * GLOBAL_BATCH)
    job = layout(micro=2, **options)

    trace = run_trace(job, name, mark(samples, keys), platform=platform, emulate=platform != "cpu")

    for update, batch in enumerate(global_batches(samples)):
        model = with_weights(name, trace.weights[update])
        loss = compute_stock_loss(model, batch, keys)
        loss.backward()
        assert trace.losses[update] == pytest.approx(loss.item(), rel=1e-5)
        for key, parameter in parameters(model).items():
            error = np.linalg.norm(trace.grads[update][key] - parameter.grad.numpy())
            assert error <= 1e-5 * parameter.grad.norm() + 1e-7 * trace.steps[update].grad_norm, key


def write_token_files(prefix, documents):
    """Write the documents with megatron-core's own builder, each as two sequences."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
    for document in documents:
        builder.add_document(torch.tensor(document), [2, len(document) - 2])
    builder.finalize(f"{prefix}.idx")


def make_documents(count=40, ending=(EOD,)):
    return [[*range(10, 13 + number % 9), *ending] for number in range(count)]


def prepare(**data):
    """Prepare the data of a job with these keys, and return the job and the data."""
    file = load_job(write_job(data=data), [])
    model = resolve_model(file)
    return file.job, load_reader(model).prepare(file, model)


def test_text_ends_with_the_tokenizers_token_in_every_split():
    lines = [json.dumps({"text": f"doc {number:03}"}) for number in range(100)]
    Path("corpus.jsonl").write_text("\n".join(lines))

    job, data = prepare(path="corpus.jsonl", split=[8, 1, 1], **ALL_ON)

    splits = data.splits(job)
    for dataset in (splits.train, splits.validation, splits.test):
        assert dataset[0]["document_lengths"].tolist() == [8, 8]
        assert dataset[0]["positions"].tolist() == [*range(8), *range(8)]
        assert np.flatnonzero(dataset[0]["labels"] == -100).tolist() == [7, 15]


def test_token_files_show_their_own_end_token(xb):
    write_token_files("corpus", make_documents())

    result = xb("check", write_job(data={"path": "corpus", "tokenizer": None, LOSS: True}))

    assert result.status == 0, result.err
    assert f"Documents end with token {EOD}, for data.eod_mask_loss" in result.out


@pytest.mark.parametrize(
    ("documents", "reason"),
    [
        (make_documents(ending=()), "no one token marks the end"),
        (make_documents(ending=(EOD, 20, EOD)), "also common inside"),
        (make_documents(count=1, ending=[*range(20, 60)]), "too few documents"),
    ],
    ids=["made without an end token", "a full stop", "one document"],
)
def test_token_files_that_do_not_show_their_end_token_need_the_key(documents, reason):
    write_token_files("corpus", documents)

    with pytest.raises(InputError, match=f"{reason}.*Set data.eod_token"):
        prepare(path="corpus", **ALL_ON)

    job, data = prepare(path="corpus", eod_token=11, shuffle=False, **ALL_ON)
    assert data.splits(job).train[0]["document_lengths"][0] == 2


def test_an_end_token_that_disagrees_with_the_text_is_refused():
    write_token_files("corpus", make_documents())

    with pytest.raises(InputError, match="ends with token 7, but the job's text ends with token 0"):
        prepare(path=["builtin:rehearsal", "corpus"], **ALL_ON)
    with pytest.raises(InputError, match="the tokenizer ends each document of text with token 0"):
        prepare(eod_token=EOD, **ALL_ON)


def test_an_end_token_beyond_the_vocabulary_is_refused_and_an_idle_one_reported(xb):
    too_large = xb("check", write_job(data={"eod_token": 259, LOSS: True}))
    idle = xb("check", write_job(data={"eod_token": 0}))

    assert too_large.status != 0
    assert "vocabulary has only 259" in too_large.out + too_large.err
    assert "data.eod_token has no effect" in idle.out + idle.err


def test_a_family_that_cannot_separate_documents_may_only_mask_the_loss(monkeypatch):
    monkeypatch.setattr(family_spec("llama"), "separates_documents", False)

    with pytest.raises(InputError, match=r"Leave out data\.reset_position_ids"):
        prepare(reset_position_ids=True)

    job, data = prepare(eod_mask_loss=True)
    assert data.splits(job).train[0].keys() == {"tokens", "labels"}


def test_each_key_gives_the_data_another_fingerprint():
    prepared = [prepare(), *(prepare(**{key: True}) for key in KEYS)]

    assert len({data.fingerprint(job) for job, data in prepared}) == len(prepared)


def test_megatrons_flags_are_imported(xb):
    together = import_text(xb, megatron_with("--reset-attention-mask --reset-position-ids --eod-mask-loss"))
    positions_alone = import_text(xb, megatron_with("--reset-position-ids"))
    fixed_lengths = import_text(xb, megatron_with("--reset-attention-mask --fix-sub-seq-length 8"))

    assert [together.job[f"data.{key}"] for key in KEYS] == [True] * 3
    assert "reset-" not in together.findings
    assert "data.reset_attention_mask" not in positions_alone.job
    assert "Megatron-LM's rotary embedding ignores it" in positions_alone.findings
    assert "a document ends only at its end-of-document token" in fixed_lengths.findings


@pytest.mark.exhaustive
def test_a_job_with_boundaries_is_verified_rehearsed_and_resumed(xb):
    write_token_files("corpus", make_documents(count=100))
    job = write_job(data={"path": "corpus", "eod_token": EOD, "split": [9, 1], **ALL_ON})

    assert xb("verify", job).status == 0
    assert xb("train", job, "--rehearse").status == 0
    assert xb("train", job, "--output", "unbroken").status == 0
    assert xb("train", job, "--set", "train.steps=2").status == 0
    assert xb("train", job).status == 0
    assert column("loss") == column("loss", "unbroken")
