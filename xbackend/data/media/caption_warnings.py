"""Warns about captions that look like JSON, a template or a tool's output. Such captions are still trained on."""

import re

from xbackend.data.media.caption_json import parse_literal
from xbackend.data.media.caption_text import REFUSAL_OPENING

#: Patterns that suggest leftover tool output. A real caption could match them too, so they only cause a warning.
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
    rf"\A{REFUSAL_OPENING} |\A(?:很|非常)?(?:抱歉|对不起|申し訳)|\A\[?(?:error|exception)(?: code)?[:\]]",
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


def find_caption_warning(caption: str) -> str | None:
    """Return a warning if a cleaned caption still looks like JSON, a template or tool output, and otherwise None.

    The warning has `{}` where the log inserts the affected files.
    """
    if isinstance(parse_literal(caption), dict | list):
        return "{} have a caption in JSON, which is trained as written. To train one field, save that as the caption"
    if _PLACEHOLDER.search(caption):
        return "{} have a placeholder such as [trigger] in their caption, which is trained as written. Replace it"

    is_short = len(caption) <= _MAX_FAILURE_MESSAGE_LENGTH
    if _TOOL_OUTPUT.search(caption) or (is_short and _FAILURE_MESSAGE.search(caption)):
        return (
            "{} have a caption that looks like code, markup, a tool's message or a bare number, and is trained as "
            "written. Read those captions, and fix them if this is not intended"
        )
    return None
