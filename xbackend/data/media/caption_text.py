"""Cleans caption text: removes what a captioning tool wrote around it, and rejects text that is not a caption.

`listing` passes every caption through `extract_captions`, and then asks `find_caption_warning` whether to warn about the
result. In this module, a "literal" is a caption that parses as a JSON or Python list, dict or bytes value, and an
"answer" is the text inside a captioning model's JSON response.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping

from xbackend.data.media.formats import MEDIA_EXTENSION_PATTERN
from xbackend.data.media.tables import normalize_key

#: The names of a caption's column or key, in order of preference.
TEXT_KEYS = ("text", "caption", "captions", "prompt", "cap", "description")
#: Other keys that by their name hold a caption, such as `blip_caption` or `caption_en`.
CAPTION_LIKE_KEY = re.compile(r"(?!neg|auto)(?:\w+_)?(?:captions?|prompts?|tags)(?:_(?:en|zh|short|long|text|\d+))?")
#: A caption like this is the path of the file that holds the caption.
CAPTION_PATH = re.compile(r"(?:[^\n]*[\\/][^\n\\/]*|\S+)\.(?:txt|caption|json)", re.IGNORECASE)

_NUMBER = r"(?:[-+.\deE]+(?:[\s,;()\[\]]+|$))"
_I_CANNOT = (
    r"(?:(?:I['\u2019]m |I am )?sorry,? (?:but )?)?I(?: can['\u2019]?t| cannot|['\u2019]m unable to| am unable to)"
)

#: Patterns for text that is not a caption, matched at its start. Its key completes the sentence "its caption is ...".
_NOT_CAPTIONS = {
    "RTF. Save it as plain text": r"\{\\rtf",
    "XML or HTML": r"(?i)<(?:\?xml|!doctype|html|annotation>)",
    "a list of numbers, like boxes for detection": rf"(?:[\[(\s]*{_NUMBER}{{4,}}+|(?:\w+ {_NUMBER}{{7,}}+)++)\Z",
    "subtitles": r"WEBVTT|\[Script Info\]|(?:\d+\s+)?\[?[\d:]+[,.]\d+ *--> *\d",
    "a spreadsheet's error value": r"(?:#(?:N/A|NAME\?|VALUE!|REF!|DIV/0!|NULL!|NUM!|SPILL!|ERROR!)|Err:5\d\d)\Z",
    "a model's reasoning, cut off before the answer": r"<think(?:ing)?>",
    "an error message": r"Traceback \(most recent|Error code: \d{3} - |\w+(?:Error|Exception): |\[object Object\]",
    # A caption may begin with "I can't" as well, so a refusal must go on to say what is refused.
    "a captioner's refusal": (
        rf"(?i){_I_CANNOT} (?:(?:help|assist)(?: you)? with (?:(?:that|this)(?:\.|\Z| request| image)|identif|describ)"
        r"|(?:describe|provide|identify|caption|fulfill)(?: \w+){0,3} "
        r"(?:image|picture|photo|video|request|content|caption|description|people|person|individual)s?\b)"
    ),
    "a web address": r"https?://\S+\Z",
    "a Git LFS pointer. Run `git lfs pull`": r"version https://git-lfs",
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

#: Tokenizers' own marks for the ends of a text. Others in such brackets may be a user's trigger words.
_SPECIAL_TOKEN = (
    r"(?:</?s>|<(?:pad|bos|eos|end_of_turn)>"
    r"|<\|(?:im_end|eot_id|end|(?:start|end)oftext|(?:begin|end)_of_(?:text|box))\|>)"
)
_OUTER_SPECIAL_TOKENS = re.compile(rf"\A(?:{_SPECIAL_TOKEN}\s*)++|(?:{_SPECIAL_TOKEN}\s*)++\Z")

#: A captioner that was run in a terminal leaves these, for colours and the cursor, in its redirected output.
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[@-~]")

#: The Stable Diffusion web UI saves the prompt, then the negative prompt, then a line of settings.
_GENERATION_SETTINGS = re.compile(r"^(?:Negative prompt:|Steps: \d+, (?:Sampler|CFG scale|Seed): )", re.MULTILINE)
_ADAPTER_TAG = re.compile(r",? *<(?:lora|lyco|hypernet):[^<>]*>")

#: The keys under which captioning models return their text, and the keys of the envelopes around it.
_RESPONSE_KEYS = ("generated_text", "response", "output", "answer", "result", "content")
_ENVELOPE_KEYS = ("choices", "candidates", "message", "content", "parts")
#: Florence-2 returns its caption under the name of its task.
_FLORENCE_TASK = re.compile(r"<\w*caption\w*>")
#: Keys for metadata about a caption. They are ignored when deciding whether JSON contains just one caption.
_BOOKKEEPING_KEY = re.compile(
    r"id|key|path|url|model|source|status|role|type|lang|language|timestamp|created_at|hash|md5|sha256|license|split"
    r"|version|(?:file|image|img|video)(?:_?(?:id|name|path|file|url))?|model_(?:id|name)|(?:finish|done|stop)_reason"
)

#: A caption in which one of these is found may be a tool's leftovers. That is not certain, so it is left as it is.
_TOOL_OUTPUT_PATTERNS = (
    # Markup, and special tokens inside the text.
    r"</\w+>|<\|\w+\|>|<(?:image|pad|unk|start_of_turn|loc_?\d+)>|```",
    # JSON that is cut short, and printed objects.
    r"""\A[\[({]+\s*["']|\A[\w.]+\(\w+=|\A<[\w.]+ object at """,
    # A transcript, or the prompt of a captioner.
    r"\A(?:system|user|assistant|(?:caption|describe) [a-z]{2})\n",
    # A chat model's framing, a question with its answer, and the number of a list's item.
    r"\A(?:(?:sure|certainly)[!,.] )?here(?: is|['\u2019]s) [^\n:]*(?:caption|description)[^\n:]*:",
    r"\A\W*caption\W*:|\Aquestion: .* answer: |\A\d+[.)] ",
    # A refusal or an error.
    rf"\A{_I_CANNOT} |\A(?:很|非常)?(?:抱歉|对不起|申し訳)|\A\[?(?:error|exception)(?: code)?[:\]]",
    # A class number, a tagger's scores, and further columns of a table.
    r"\A[-+]?[\d.]+\Z|: 0\.\d+,.*: 0\.\d|\t|[^\d\s][,;|](?:[\d.]+|train|val|test)\Z",
    # Four or more numbers in a row, like the box in an OCR label: `72,25,326,64,SHOP`.
    r"(?<![\w.])\d+(?:\.\d+)?(?:[ ,;]+-?\d+(?:\.\d+)?){3}(?!\w)",
    # Consecutive lines that end in two numbers, like the word timings of a transcript: `THE 0.1 0.2`.
    r"\d [\d.]+\n[^\n]*\d [\d.]+(?:\n|\Z)",
    # Part-of-speech tags: `a/DET man/NOUN`.
    r"(?-i:[a-z]/[A-Z]{2,5} \w+/[A-Z]{2,5}\b)",
)
_TOOL_OUTPUT = re.compile("|".join(_TOOL_OUTPUT_PATTERNS), re.IGNORECASE)

#: Phrases of the messages that a captioning script saves when it fails. A scene could be described with them too, so
#: they only cause a warning, and only in a caption of at most `_MAX_FAILURE_MESSAGE_LENGTH` characters.
_FAILURE_PHRASES = (
    # "Error generating caption", "Failed to load image", "Caption generation failed".
    r"error (?:occurred|while|during|(?:generat|process|load|read|open|caption|fetch|call|connect)ing)",
    r"(?:failed to|unable to|could not|couldn['\u2019]t|cannot) (?:generate|process|load|read|open|caption|connect)",
    r"(?:caption(?:ing)?|generation|request|processing|inference|authentication) (?:has )?failed",
    # "No caption available", "I don't see an image attached".
    r"no (?:caption|description|response|image)s? (?:is |was )?(?:available|generated|provided|found|attached)",
    r"I (?:don['\u2019]t|do not) see (?:an?y?|the) (?:image|picture|photo|video)",
    # The errors of servers, networks and devices.
    r"(?:connection|server|network|api|http|unknown|unexpected|cuda) error|connection (?:refused|reset|aborted)",
    r"timed out|service unavailable|bad gateway|gateway time-?out|too many requests|api key|out of memory",
    r"rate[ -]limit(?:ed|s)?|(?:current|insufficient) quota|quota exceeded|resource (?:has been )?exhausted",
)
_FAILURE_MESSAGE = re.compile(rf"\b(?:{'|'.join(_FAILURE_PHRASES)})\b", re.IGNORECASE)
_MAX_FAILURE_MESSAGE_LENGTH = 250

_PLACEHOLDER = re.compile(r"\[trigger\]|\[name\]|\[filewords\]|\{trigger(?:_word)?\}")
#: Matches a string as Python prints it, and a list of several as NumPy prints it, which has no commas.
_PRINTED_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_NUMPY_LIST = re.compile(rf"\[(?:{_PRINTED_STRING.pattern})(?:\s+(?:{_PRINTED_STRING.pattern}))++\]")
#: A text of more characters than this is not parsed as JSON or Python.
_MAX_LITERAL_LENGTH = 100_000


class NotACaptionError(Exception):
    """The text in a caption's place is something else. The message says what it is."""


def extract_captions(text: str) -> tuple[str, ...]:
    """Return the captions in `text`. Ordinary text is returned unchanged, as the only caption.

    - Wrappers are removed, repeatedly: `<think>...</think>a cat` and `{"caption": "a cat"}` give `("a cat",)`.
    - A list gives several captions: `['a cat', 'a pet']` gives `("a cat", "a pet")`.
    - A missing value, such as `NaN`, gives `()`.
    - JSON with several descriptive fields is kept as written, since some models are prompted in JSON.

    Raises:
        NotACaptionError: If the text is something else, such as a traceback, subtitles or a captioner's refusal.
    """
    literal = _parse_literal(text)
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


def find_caption_warning(caption: str) -> str | None:
    """Return a warning if a cleaned caption still looks like JSON, a template or tool output, and otherwise None.

    The warning has `{}` where the log inserts the affected files.
    """
    if isinstance(_parse_literal(caption), dict | list):
        return "{} have a caption in JSON, which is trained as written. To train one field, save that as the caption"
    if _PLACEHOLDER.search(caption):
        return "{} have a placeholder such as [trigger] in their caption, which is trained as written. Replace it"

    is_short = len(caption) <= _MAX_FAILURE_MESSAGE_LENGTH
    if _TOOL_OUTPUT.search(caption) or (is_short and _FAILURE_MESSAGE.search(caption)):
        return (
            "{} have a caption that looks like code, markup, a tool's message or a bare number, and is trained as "
            "written. Read those captions, and mend them if they are not meant so"
        )
    return None


def discards_fields(text: str) -> bool:
    """Return whether `extract_captions` drops other text from JSON, as from `{"caption": "a cat", "model": "x"}`."""
    literal = _parse_literal(text)
    if literal is None:
        inner = _unwrap(text)
        return inner != text and discards_fields(inner)

    answers = _extract_response_captions(literal)
    if not answers:
        return False

    texts = list(_iter_strings(literal))
    is_one_list_of_tags = ", ".join(texts) in answers
    return not is_one_list_of_tags and not set(answers).issuperset(texts)


def read_record_captions(record: object) -> tuple[str, ...]:
    """Return the captions in a JSON object that describes one file. The result is empty if it has none."""
    if not isinstance(record, dict):
        return ()

    values = {normalize_key(str(key)): value for key, value in record.items()}
    key = find_caption_key(values)
    if key is None:
        return ()
    return _to_strings(values[key]) or ()


def find_caption_key(values: Mapping[str, object]) -> str | None:
    """Return the key that holds the captions among a JSON object's `values`, whose names are normalised."""
    model_output_keys = [key for key in values if key == "generated_text" or _FLORENCE_TASK.fullmatch(key)]
    for key in (*TEXT_KEYS, *model_output_keys):
        if _to_strings(values.get(key)):
            return key
    return None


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


def _parse_literal(text: str) -> object:
    """Return the value of a list, an object or bytes written in JSON or in Python, and None for any other text."""
    if not text.startswith(("{", "[", "b'", 'b"')) or len(text) > _MAX_LITERAL_LENGTH:
        return None

    if _NUMPY_LIST.fullmatch(text):
        # Python would join the neighbouring strings of `['a cat' 'a pet']` into one.
        text = f"[{', '.join(_PRINTED_STRING.findall(text))}]"

    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _extract_literal_captions(value: object) -> tuple[str, ...] | None:
    """Return the texts in a parsed caption, or None if the caption should be trained on as written.

    `value` is the result of `_parse_literal`. Raises NotACaptionError for an error response, for JSON without any text, and
    for bytes that are not ASCII.
    """
    if isinstance(value, bytes):
        if not value.isascii():
            raise NotACaptionError("its caption is bytes as Python prints them. Save the text itself")
        return _to_strings("".join(map(chr, value)))
    if not isinstance(value, dict | list):
        return None

    texts = _to_strings(value)
    if texts is not None:
        return texts

    answers = _extract_response_captions(value)
    if answers:
        return answers

    if isinstance(value, dict) and value.get("error"):
        raise NotACaptionError("its caption is an error message")
    if not _contains_text(value):
        raise NotACaptionError("its caption is JSON with no text")
    return None  # Some models are prompted in JSON.


def _extract_response_captions(value: object) -> tuple[str, ...]:
    """Return the captions in a captioning model's JSON response, or `()` if `value` is not such a response.

    Envelopes such as `{"choices": [{"message": ...}]}` are opened first. An object then counts if, apart from
    bookkeeping such as `id` or `model`, exactly one field contains text, and its key is like `caption` or `response`. A
    list of tags is joined into one caption. A list of responses gives all their captions.
    """
    if isinstance(value, list):
        answers = [_extract_response_captions(entry) for entry in value]
        return sum(answers, ()) if all(answers) else ()
    if not isinstance(value, dict):
        return ()

    fields = {normalize_key(str(key)): field for key, field in value.items()}
    for key in _ENVELOPE_KEYS:
        if _extract_response_captions(fields.get(key)):
            return _extract_response_captions(fields[key])

    keys_with_words = [key for key in fields if _contains_text(fields[key]) and not _BOOKKEEPING_KEY.fullmatch(key)]
    if len(keys_with_words) != 1:
        return ()

    key = keys_with_words[0]
    if key in TEXT_KEYS or key in _RESPONSE_KEYS or _FLORENCE_TASK.fullmatch(key) or CAPTION_LIKE_KEY.fullmatch(key):
        texts = _to_strings(fields[key]) or ()
        return (", ".join(texts),) if texts and key.endswith("tags") else texts
    return ()


def _to_strings(value: object) -> tuple[str, ...] | None:
    """Convert a string or a list of strings to stripped, non-blank strings. Return None for any other value."""
    entries = value if isinstance(value, list) else [value]
    texts = [entry.strip() for entry in entries if isinstance(entry, str)]
    if len(texts) != len(entries):
        return None
    return tuple(filter(None, texts))


def _contains_text(value: object) -> bool:
    """Return whether any text that is not blank stands in a JSON value, at any depth."""
    return any(_iter_strings(value))


def _iter_strings(value: object) -> Iterator[str]:
    """Yield the texts in a JSON value that are not blank, at any depth, stripped and in their order."""
    waiting = [value]
    while waiting:
        entry = waiting.pop()
        if isinstance(entry, dict):
            waiting += reversed(entry.values())
        elif isinstance(entry, list):
            waiting += reversed(entry)
        elif isinstance(entry, str) and entry.strip():
            yield entry.strip()
