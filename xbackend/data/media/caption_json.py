"""Finds captions in structured data: a JSON record that describes a file, or a captioning model's JSON response."""

import ast
import json
import re
from collections.abc import Iterator, Mapping

from xbackend.data.media.tables import normalize_key

#: The names of a caption's column or key, in order of preference.
TEXT_KEYS = ("text", "caption", "captions", "prompt", "cap", "description")
#: Matches other caption keys, such as `blip_caption` and `caption_en`, but not `negative_prompt` or `auto_tags`.
CAPTION_LIKE_KEY = re.compile(r"(?!neg|auto)(?:\w+_)?(?:captions?|prompts?|tags)(?:_(?:en|zh|short|long|text|\d+))?")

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

#: Matches a string as Python prints it, and a list of several as NumPy prints it, which has no commas.
_PRINTED_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_NUMPY_LIST = re.compile(rf"\[(?:{_PRINTED_STRING.pattern})(?:\s+(?:{_PRINTED_STRING.pattern}))++\]")
#: A text of more characters than this is not parsed as JSON or Python.
_MAX_LITERAL_LENGTH = 100_000


def parse_literal(text: str) -> object:
    """Parse a list, a dict or bytes written in JSON or Python syntax. Return None for any other text."""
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


def read_record_captions(record: object) -> tuple[str, ...]:
    """Return the captions in a JSON object that describes one file. The result is empty if it has none."""
    if not isinstance(record, dict):
        return ()

    values = {normalize_key(str(key)): value for key, value in record.items()}
    key = find_caption_key(values)
    if key is None:
        return ()
    return to_strings(values[key]) or ()


def find_caption_key(values: Mapping[str, object]) -> str | None:
    """Return the key that holds the captions among a JSON object's `values`, whose names are normalised."""
    model_output_keys = [key for key in values if key == "generated_text" or _FLORENCE_TASK.fullmatch(key)]
    for key in (*TEXT_KEYS, *model_output_keys):
        if to_strings(values.get(key)):
            return key
    return None


def extract_response_captions(value: object) -> tuple[str, ...]:
    """Return the captions in a captioning model's JSON response, or `()` if `value` is not such a response.

    Envelopes such as `{"choices": [{"message": ...}]}` are opened first. An object then counts if, apart from
    bookkeeping such as `id` or `model`, exactly one field contains text, and its key is like `caption` or `response`. A
    list of tags is joined into one caption. A list of responses gives all their captions.
    """
    if isinstance(value, list):
        captions_per_entry = [extract_response_captions(entry) for entry in value]
        return sum(captions_per_entry, ()) if all(captions_per_entry) else ()
    if not isinstance(value, dict):
        return ()

    fields = {normalize_key(str(key)): field for key, field in value.items()}
    for key in _ENVELOPE_KEYS:
        captions = extract_response_captions(fields.get(key))
        if captions:
            return captions

    keys_with_text = [key for key in fields if contains_text(fields[key]) and not _BOOKKEEPING_KEY.fullmatch(key)]
    if len(keys_with_text) != 1:
        return ()

    key = keys_with_text[0]
    if not _is_caption_key(key):
        return ()

    texts = to_strings(fields[key]) or ()
    if texts and key.endswith("tags"):
        return (", ".join(texts),)
    return texts


def _is_caption_key(key: str) -> bool:
    """Return whether a response could have its caption under `key`, such as `text`, `output` or `blip_caption`."""
    if key in TEXT_KEYS or key in _RESPONSE_KEYS:
        return True
    return bool(_FLORENCE_TASK.fullmatch(key) or CAPTION_LIKE_KEY.fullmatch(key))


def to_strings(value: object) -> tuple[str, ...] | None:
    """Convert a string or a list of strings to stripped, non-blank strings. Return None for any other value."""
    entries = value if isinstance(value, list) else [value]
    texts = [entry.strip() for entry in entries if isinstance(entry, str)]
    if len(texts) != len(entries):
        return None
    return tuple(filter(None, texts))


def contains_text(value: object) -> bool:
    """Return whether a JSON value contains a non-blank string, at any depth."""
    return any(iter_strings(value))


def iter_strings(value: object) -> Iterator[str]:
    """Yield the non-blank strings in a JSON value, at any depth, stripped and in order."""
    stack = [value]
    while stack:
        entry = stack.pop()
        if isinstance(entry, dict):
            stack += reversed(entry.values())
        elif isinstance(entry, list):
            stack += reversed(entry)
        elif isinstance(entry, str) and entry.strip():
            yield entry.strip()
