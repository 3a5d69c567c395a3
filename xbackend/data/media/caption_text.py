"""Cleans caption text: removes what a captioning tool wrote around it, and rejects text that is not a caption."""

import re

from xbackend.data.media.caption_json import (
    contains_text,
    extract_response_captions,
    iter_strings,
    parse_literal,
    to_strings,
)
from xbackend.data.media.formats import MEDIA_EXTENSION_PATTERN

#: Matches a caption that is really the path of a caption file, such as `texts/cat.txt`.
CAPTION_PATH = re.compile(r"(?:[^\n]*[\\/][^\n\\/]*|\S+)\.(?:txt|caption|json)", re.IGNORECASE)

#: Matches one number of a list, such as the `0.5, ` of `[0.5, 0.25]`.
_NUMBER_AND_SEPARATOR = r"(?:[-+.\deE]+(?:[\s,;()\[\]]+|$))"
#: Matches `I cannot`, `I'm unable to` and `Sorry, but I can't`.
REFUSAL_OPENING = (
    r"(?:(?:I['\u2019]m |I am )?sorry,? (?:but )?)?I(?: can['\u2019]?t| cannot|['\u2019]m unable to| am unable to)"
)

#: Patterns for text that is not a caption, matched at its start. Each key completes the sentence "its caption is ...".
_NOT_CAPTIONS = {
    "RTF. Save it as plain text": r"\{\\rtf",
    "XML or HTML": r"(?i)<(?:\?xml|!doctype|html|annotation>)",
    # `[0.1, 0.2, 0.3, 0.4]`, or lines of a class and at least seven numbers, as in KITTI's labels.
    "a list of numbers, like boxes for detection": (
        rf"(?:[\[(\s]*{_NUMBER_AND_SEPARATOR}{{4,}}+|(?:\w+ {_NUMBER_AND_SEPARATOR}{{7,}}+)++)\Z"
    ),
    # The header of a WebVTT or ASS file, or an SRT cue such as `00:00:01,000 --> 00:00:02,000`.
    "subtitles": r"WEBVTT|\[Script Info\]|(?:\d+\s+)?\[?[\d:]+[,.]\d+ *--> *\d",
    "a spreadsheet's error value": r"(?:#(?:N/A|NAME\?|VALUE!|REF!|DIV/0!|NULL!|NUM!|SPILL!|ERROR!)|Err:5\d\d)\Z",
    "a model's reasoning, cut off before the answer": r"<think(?:ing)?>",
    # A traceback, `Error code: 429 - ...`, `ValueError: ...` or JavaScript's `[object Object]`.
    "an error message": r"Traceback \(most recent|Error code: \d{3} - |\w+(?:Error|Exception): |\[object Object\]",
    # "I can't help with that" or "I cannot describe this image". A real caption may also begin with "I can't".
    "a captioner's refusal": (
        rf"(?i){REFUSAL_OPENING} "
        r"(?:(?:help|assist)(?: you)? with (?:(?:that|this)(?:\.|\Z| request| image)|identif|describ)"
        r"|(?:describe|provide|identify|caption|fulfill)(?: \w+){0,3} "
        r"(?:image|picture|photo|video|request|content|caption|description|people|person|individual)s?\b)"
    ),
    "a web address": r"https?://\S+\Z",
    "a Git LFS pointer. Run `git lfs pull`": r"version https://git-lfs",
    # `cat.jpg` or `photos/my cat.jpg`, but not a sentence that ends in a file name.
    "the name of a file": rf"(?i)(?:[^\s]*[\\/][^\n,]*|\S+)(?:{MEDIA_EXTENSION_PATTERN}|\.txt|\.caption)\Z",
    "a ComfyUI workflow": r'(?s)\{.*"(?:class_type|last_node_id)"',
}
_NOT_CAPTION_PATTERNS = {cause: re.compile(pattern) for cause, pattern in _NOT_CAPTIONS.items()}

#: How pandas, Python and JavaScript write a missing value as text.
_MISSING_VALUES = ("NaN", "nan", "None", "null", "NULL", "N/A", "<NA>", "undefined")

#: Each pattern matches a whole text, and its group is the caption inside.
_WRAPPERS = (
    # A Markdown code block.
    re.compile(r"```\w*\n(.*)```", re.DOTALL),
    # The reasoning of a model, whose opening tag may have been part of the prompt.
    re.compile(r".*</think(?:ing)?>(.*)", re.DOTALL),
    re.compile(r"<(?:answer|caption)>(.*)</(?:answer|caption)>", re.DOTALL),
    # A whole conversation with a captioner.
    re.compile(r"USER:.*ASSISTANT:(.*)", re.DOTALL),
    re.compile(r"\[INST\].*\[/INST\](.*)", re.DOTALL),
    re.compile(r"(?:<\|im_start\|>)?(?:system|user)\n.*\n(?:<\|im_start\|>)?assistant\n(.*)", re.DOTALL),
)

#: Tokenizers' start, end and padding tokens. Other words in angle brackets are kept, as they may be trigger words.
_SPECIAL_TOKEN = (
    r"(?:</?s>|<(?:pad|bos|eos|end_of_turn)>"
    r"|<\|(?:im_end|eot_id|end|(?:start|end)oftext|(?:begin|end)_of_(?:text|box))\|>)"
)
_OUTER_SPECIAL_TOKENS = re.compile(rf"\A(?:{_SPECIAL_TOKEN}\s*)++|(?:{_SPECIAL_TOKEN}\s*)++\Z")

#: Matches ANSI escape codes, which end up in a caption when a captioner's terminal output is redirected.
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[@-~]")

#: The Stable Diffusion web UI saves the prompt, then the negative prompt, then a line of settings.
_GENERATION_SETTINGS = re.compile(r"^(?:Negative prompt:|Steps: \d+, (?:Sampler|CFG scale|Seed): )", re.MULTILINE)
#: Matches the `<lora:name:0.8>` in such a prompt.
_ADAPTER_TAG = re.compile(r",? *<(?:lora|lyco|hypernet):[^<>]*>")


class NotACaptionError(Exception):
    """A caption file or column contains something else, such as a traceback. The message says what it is."""


def extract_captions(text: str) -> tuple[str, ...]:
    """Return the captions in `text`. Ordinary text is returned unchanged, as the only caption.

    - Wrappers are removed, repeatedly: `<think>...</think>a cat` and `{"caption": "a cat"}` give `("a cat",)`.
    - A list gives several captions: `['a cat', 'a pet']` gives `("a cat", "a pet")`.
    - A missing value, such as `NaN`, gives `()`.
    - JSON with several descriptive fields is kept as written, since some models are prompted in JSON.

    Raises:
        NotACaptionError: If the text is something else, such as a traceback, subtitles or a captioner's refusal.
    """
    literal = parse_literal(text)
    inner = _unwrap(text) if literal is None else text
    if inner != text:
        if not inner:
            raise NotACaptionError("its caption is a tool's output with no text in it")
        return extract_captions(inner)

    for cause, pattern in _NOT_CAPTION_PATTERNS.items():
        if pattern.match(text):
            raise NotACaptionError(f"its caption is {cause}")
    if text in _MISSING_VALUES:
        return ()

    texts = _extract_literal_captions(literal)
    if texts is None:
        return (text,)

    captions: list[str] = []
    for entry in texts:
        captions += extract_captions(entry)
    return tuple(captions)


def discards_fields(text: str) -> bool:
    """Return whether `extract_captions` drops other text from JSON, as from `{"caption": "a cat", "model": "x"}`."""
    literal = parse_literal(text)
    if literal is None:
        inner = _unwrap(text)
        return inner != text and discards_fields(inner)

    response_captions = extract_response_captions(literal)
    if not response_captions:
        return False

    texts = list(iter_strings(literal))
    is_one_list_of_tags = ", ".join(texts) in response_captions
    return not is_one_list_of_tags and not set(response_captions).issuperset(texts)


def _unwrap(text: str) -> str:
    """Remove one layer of what a tool wrote around a caption, if there is one."""
    if _TERMINAL_CODE.search(text):
        return _TERMINAL_CODE.sub("", text).strip()

    settings = _GENERATION_SETTINGS.search(text)
    if settings:
        prompt = text[: settings.start()]
        return _ADAPTER_TAG.sub("", prompt).strip(", \n")

    for wrapper in _WRAPPERS:
        wrapped = wrapper.fullmatch(text)
        if wrapped:
            return wrapped[1].strip()

    bare_text, token_count = _OUTER_SPECIAL_TOKENS.subn("", text)
    return bare_text.strip() if token_count else text


def _extract_literal_captions(value: object) -> tuple[str, ...] | None:
    """Return the texts in a parsed caption, or None if the caption should be trained on as written.

    `value` is the result of `parse_literal`. Raises NotACaptionError for an error response, for JSON without any
    text, and for bytes that are not ASCII.
    """
    if isinstance(value, bytes):
        if not value.isascii():
            raise NotACaptionError("its caption is bytes as Python prints them. Save the text itself")
        return to_strings("".join(map(chr, value)))
    if not isinstance(value, dict | list):
        return None

    texts = to_strings(value)
    if texts is not None:
        return texts

    response_captions = extract_response_captions(value)
    if response_captions:
        return response_captions

    if isinstance(value, dict) and value.get("error"):
        raise NotACaptionError("its caption is an error message")
    if not contains_text(value):
        raise NotACaptionError("its caption is JSON with no text")
    return None  # Some models are prompted in JSON.
