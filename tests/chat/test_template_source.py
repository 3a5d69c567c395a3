"""`data.chat_template`, and the checks of a template against the model's vocabulary and weights."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from xbackend.tasks.chat.conversation import Conversation
from xbackend.tasks.chat.template.chat_template import open_chat_template
from xbackend.tasks.chat.template.source import BUILT_IN_TEMPLATES

from tests.chat.templates import assistant, list_labelled_texts, make_tokenizer, read_real_template, user
from tests.jobs import CONFIGS, exhaustive, write_job
from xbackend.data.tokenizer import stock_byte_tokenizer
from xbackend.errors import InputError
from xbackend.job.file import open_job
from xbackend.job.model import resolve_model
from xbackend.messages import collected_notes

OWN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def open_template(model=None, **data):
    file = open_job(write_job(model=model or {}, data=data, train={"objective": "chat"}))
    return open_chat_template(file, resolve_model(file))


def encode_exchange(template):
    return template.encode([Conversation([user("Hi"), assistant("Hé")])])[0]


def test_chatml_works_with_the_byte_tokenizer():
    template = open_template(chat_template="chatml")
    encoded = encode_exchange(template)
    assert bytes(encoded.tokens.tolist()) == b"\xfeuser\nHi\xff\n\xfeassistant\nH\xc3\xa9\xff\n"
    assert list_labelled_texts(template, encoded) == ["Hé<|im_end|>"]
    assert template.end_of_turn_ids == (255,)


def test_a_template_comes_from_a_file_however_it_was_saved_or_from_another_tokenizer():
    Path("clean.jinja").write_text(OWN_TEMPLATE)
    Path("windows.jinja").write_bytes(OWN_TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    make_tokenizer(OWN_TEMPLATE).save_pretrained("other")

    for name in ("clean.jinja", "windows.jinja", "other"):
        template = open_template(chat_template=name)
        assert template.tokenizer.chat_template == OWN_TEMPLATE
        assert bytes(encode_exchange(template).tokens.tolist()) == "user:\nHi\0assistant:\nHé\0".encode()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (None, "has no chat template.*Set data.chat_template"),
        ("chat-ml", 'does not exist.*"chatml"'),
        ("folder/absent.jinja", "does not exist"),
        ("empty.jinja", "is empty"),
        ("base", "has no chat template"),
        ("base/tokenizer_config.json", "Name the tokenizer's folder"),
        ("{{ messages }}", "Save the text as a .jinja file"),
    ],
)
def test_a_missing_template_is_refused_with_the_way_to_give_one(name, message):
    Path("empty.jinja").touch()
    stock_byte_tokenizer().save_pretrained("base")
    with pytest.raises(InputError, match=message):
        open_template(chat_template=name)


def test_special_tokens_that_the_vocabulary_lacks_are_named():
    stock_byte_tokenizer().save_pretrained("base")
    with pytest.raises(InputError) as refusal:
        open_template(tokenizer="base", chat_template="chatml")
    assert 'model.added_tokens = ["<|im_end|>", "<|im_start|>"]' in str(refusal.value)

    with collected_notes() as notes:
        open_template(model={"added_tokens": ["<|im_end|>"]}, tokenizer="base", chat_template="chatml")
    assert any("warning: the tokenizer splits the chat template's <|im_start|>" in note for note in notes)

    added_tokens = ["<|im_start|>", "<|im_end|>"]
    template = open_template(model={"added_tokens": added_tokens}, tokenizer="base", chat_template="chatml")
    assert template.end_of_turn_ids == (257,)


def test_check_counts_lost_reasoning_and_gives_the_line_of_a_row_that_the_template_cannot_write(xb):
    def check(template_name, *conversations):
        make_tokenizer(read_real_template(template_name)).save_pretrained(template_name)
        Path("rows.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in conversations))
        model = {"config": CONFIGS["llama"] | {"vocab_size": 288}}
        data = {"path": "rows.jsonl", "tokenizer": template_name, "seq_len": 256}
        result = xb("check", write_job(model=model, data=data, train={"objective": "chat"}))
        return result.status, result.out + result.err

    exchange = [user("Why?"), assistant("So", reasoning_content="Hm")]
    status, text = check("qwen3", *[exchange] * 4, 3 * exchange)
    assert status == 0
    assert "2 turn(s) lose their reasoning" in text

    status, text = check("gemma", exchange, [{"role": "system", "content": "Be brief."}, *exchange])
    assert status != 0
    assert re.search(r"rows.jsonl.*\b2\b.*System role not supported", text), text


def save_base_model(*, is_end_token_trained):
    """Save a model whose last tokens are ChatML's and some unused ones."""
    tokenizer = make_tokenizer(BUILT_IN_TEMPLATES["chatml"])
    tokenizer.save_pretrained("base")
    config = AutoConfig.for_model(**CONFIGS["llama"] | {"vocab_size": 272, "num_hidden_layers": 1})
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.lm_head.weight[-4:] = model.lm_head.weight[-1].clone()
        if not is_end_token_trained:
            model.lm_head.weight[tokenizer.convert_tokens_to_ids("<|im_end|>")] = 1.01 * model.lm_head.weight[-1]
    model.to(torch.bfloat16).save_pretrained("base")


@pytest.mark.parametrize(
    ("tables", "is_end_token_trained", "is_warned"),
    [
        ({"lora": {"rank": 2}}, False, True),
        exhaustive({"model": {"freeze": ["lm_head"]}}, False, True),
        ({"lora": {"rank": 2}}, True, False),
        ({"lora": {"rank": 2, "train_modules": ["lm_head"]}}, False, False),
        exhaustive({"model": {"freeze": ["mlp"]}}, False, False),
        exhaustive({}, False, False),
    ],
)
def test_an_end_token_that_a_frozen_head_never_learned_is_named(xb, tables, is_end_token_trained, is_warned):
    save_base_model(is_end_token_trained=is_end_token_trained)
    Path("rows.jsonl").write_text('{"prompt": "Hi", "completion": "Yes"}\n' * 4)
    model = {"source": "base", "config": None} | tables.get("model", {})
    data = {"path": "rows.jsonl", "tokenizer": None, "seq_len": 64}
    result = xb("check", write_job(**tables | {"model": model, "data": data, "train": {"objective": "chat"}}))
    assert result.status == 0, result
    assert ("never learned <|im_end|>" in result.out + result.err) == is_warned
