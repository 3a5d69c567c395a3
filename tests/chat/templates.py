"""Small tokenizers that have real models' chat templates, and a readable form of their labels."""

import itertools
import re

from xbackend.tasks.chat.template.chat_template import ChatTemplate, EncodedConversation

from tests.trl_wheel import require_trl
from xbackend.data.tokenizer import stock_byte_tokenizer

#: The special tokens of the templates that are tested, such as `<|im_end|>`, `<end_of_turn>`, `<think>` and `[INST]`.
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^\s<>]+>|<\w+_of_\w+>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def read_real_template(name):
    return (require_trl() / "trl" / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def make_tokenizer(source, bos="<s>", eos="</s>"):
    """Return a byte-level tokenizer that has the template `source` and its special tokens."""
    tokenizer = stock_byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": eos} | ({"bos_token": bos} if bos else {}))
    tokenizer.add_tokens(sorted(set(_SPECIAL_TOKEN.findall(source))), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


def open_real_template(name, **special_tokens):
    return ChatTemplate(make_tokenizer(read_real_template(name), **special_tokens))


def list_labelled_texts(template, encoded):
    """Return the text of each run of labelled tokens."""
    assert isinstance(encoded, EncodedConversation), encoded
    texts = []
    for is_label, pairs in itertools.groupby(zip(encoded.tokens, encoded.is_label, strict=True), lambda pair: pair[1]):
        if is_label:
            texts.append(template.tokenizer.decode([token for token, _ in pairs]))
    return texts


def stock_tokens(template, messages, **options):
    return template.tokenizer.apply_chat_template(messages, tokenize=True, return_dict=False, **options)
