"""Converts the turns and tools of a row, in OpenAI's or ShareGPT's form, to the form that chat templates take."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from xbackend.data.corpus.json_stream import is_missing_value
from xbackend.errors import suggest

from ..conversation import Message, Tool
from .values import RowError, as_plain_json, is_absent, parse_nested, quote, read_list, read_object, read_text

_ROLE_BY_NAME = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
#: An assistant's turn under one of these names holds tool calls, as JSON, in place of text.
_CALL_ROLE_NAMES = ("function_call", "tool_call")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")

#: The optional keys of a turn that hold text, each with the name that templates know it by.
_TEMPLATE_KEY_BY_KEY = {
    "name": "name",
    "tool_call_id": "tool_call_id",
    "reasoning_content": "reasoning_content",
    "reasoning": "reasoning_content",
    "thinking": "thinking",
}
#: With 0 or false under one of these keys, an assistant's turn is only context.
_LEARN_FLAG_KEYS = ("weight", "loss", "loss_mask", "train", "training")
#: These keys weigh parts of a turn, or mean opposite things to different trainers.
_UNSUPPORTED_LOSS_KEYS = ("mask", "masked", "loss_scale", "loss_weight", "train_detail", "training_detail")
MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_READ_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "refusal"}
_READ_KEYS.update(_TEMPLATE_KEY_BY_KEY, _LEARN_FLAG_KEYS)

#: Matches text that begins like a list of turns, or like one turn, in JSON or as Python prints it.
_SERIALIZED_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|tool_calls|name)["']\s*:""")
_SERIALIZED_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLE_BY_NAME)})["']""")


@dataclass(frozen=True)
class Turn:
    """A message, and what its row says about it."""

    message: Message
    #: False for an assistant's turn that the row marks as only context.
    is_learned: bool = True
    #: The keys of the turn that have a value and are not read, such as a timestamp.
    unread_keys: tuple[str, ...] = ()

    @property
    def role(self) -> str:
        return str(self.message["role"])

    @property
    def is_empty(self) -> bool:
        """Whether the turn has neither text nor a tool call."""
        return not self.message["content"].strip() and "tool_calls" not in self.message


def make_turn(role: str, text: str) -> Turn:
    return Turn({"role": role, "content": text})


def holds_turns(value: object) -> bool:
    """Whether a column that may hold either text or turns, such as `prompt`, holds turns."""
    if isinstance(value, str):
        return bool(_SERIALIZED_TURNS.match(value) and _SERIALIZED_ROLE.search(value))
    return isinstance(value, list | dict)


def read_turns(value: object, column: str) -> list[Turn]:
    """Return the turns in a column, which holds a list of them or a single one."""
    parsed = parse_nested(value, repr(column))
    if isinstance(parsed, dict):
        parsed = [parsed]
    turns = []
    for number, item in enumerate(read_list(parsed, repr(column)), 1):
        name = f"turn {number} of {column!r}"
        if isinstance(item, str) and not holds_turns(item):
            problem = f'{name} is {quote(item)}, but must be like {{"role": "user", "content": "..."}}.'
            if column == "output":
                problem += " A better and a worse answer go in the columns 'chosen' and 'rejected'."
            raise RowError(problem)
        turns.append(_read_turn(read_object(item, name), name))
    return turns


def read_tools(value: object, column: str) -> list[Tool] | None:
    """Return the schemas of a row's tools, each as `{"type": "function", "function": {...}}`, or None without any."""
    if is_absent(value):
        return None
    parsed = parse_nested(value, repr(column))
    if is_absent(parsed):
        return None
    if isinstance(parsed, dict):
        parsed = [parsed]

    tools = []
    for number, item in enumerate(read_list(parsed, repr(column)), 1):
        name = f"tool {number} of {column!r}"
        tool = as_plain_json(read_object(item, name), name)
        if "function" not in tool:
            function = {key: field for key, field in tool.items() if key != "type"}
            tool = {"type": "function", "function": function}
        function = read_object(tool["function"], name)
        _read_function_name(function, name)
        if isinstance(function.get("parameters"), str):
            function["parameters"] = read_object(function["parameters"], f"'parameters' in {name}")
        tools.append({**tool, "function": function})
    return tools


def _read_turn(fields: Mapping[str, object], name: str) -> Turn:
    """Convert one turn. `name` says which it is, for errors."""
    _refuse_unsupported_keys(fields, name)
    role_name = _read_role_name(fields, name)
    role = _ROLE_BY_NAME[role_name]
    content = fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role_name in _CALL_ROLE_NAMES:
        calls = content
        content = None
    if is_absent(content) and fields.get("refusal"):
        content = fields["refusal"]

    message: Message = {"role": role, "content": ""}
    tool_calls = [] if is_absent(calls) else _read_tool_calls(calls, name)
    if tool_calls and role != "assistant":
        raise RowError(f"{name} has tool calls, but its role is {role_name!r}. Only the assistant calls tools.")
    if tool_calls:
        message["tool_calls"] = tool_calls
    if not tool_calls or not is_missing_value(content):
        message["content"] = _read_content(content, role, name)
    for key, template_key in _TEMPLATE_KEY_BY_KEY.items():
        if key in fields and not is_absent(fields[key]):
            message.setdefault(template_key, read_text(fields[key], f"{key!r} in {name}"))

    unread_keys = tuple(key for key in fields if key not in _READ_KEYS and not is_absent(fields[key]))
    return Turn(message, is_learned=_read_learn_flag(fields, role, name), unread_keys=unread_keys)


def _read_role_name(fields: Mapping[str, object], name: str) -> str:
    stated = fields.get("role", fields.get("from"))
    if is_absent(stated):
        raise RowError(f'{name} has no role. Give each turn "role" and "content", or "from" and "value".')
    role_name = str(stated).strip().lower()
    if role_name not in _ROLE_BY_NAME:
        advice = suggest(role_name, set(_ROLE_BY_NAME.values()))
        raise RowError(f"{name} has the unknown role {quote(stated)}. {advice}")
    return role_name


def _refuse_unsupported_keys(fields: Mapping[str, object], name: str) -> None:
    for key, value in fields.items():
        if key in MEDIA_KEYS and not is_absent(value):
            raise RowError(f"{name} has {key!r}, but only text can be trained on. Leave out the rows that have media.")
        if key in _UNSUPPORTED_LOSS_KEYS and not is_absent(value):
            raise RowError(
                f"{name} has {key!r}, which is not supported. Remove it. "
                'To keep an answer from being learned, give it "weight": 0.'
            )


def _read_learn_flag(fields: Mapping[str, object], role: str, name: str) -> bool:
    """Return whether a turn is learned if it is the assistant's. Raises RowError for a weight other than 0 or 1."""
    is_learned = True
    for key in _LEARN_FLAG_KEYS:
        if key not in fields or is_missing_value(fields[key]):
            continue
        if fields[key] not in (0, 1):
            raise RowError(f"{key!r} in {name} is {quote(fields[key])}, but must be 0 or 1. A turn is learned or not.")
        if fields[key] == 1 and role != "assistant":
            raise RowError(f"{key!r} in {name} asks to learn a {role} turn, but only answers are learned. Remove it.")
        if fields[key] == 0:
            is_learned = False
    return is_learned or role != "assistant"


def _read_content(content: object, role: str, name: str) -> str:
    """Return a turn's text. A list of text parts is joined, and a tool's result may be any JSON value."""
    if role == "tool" and isinstance(content, list | dict | bool) and not _is_list_of_parts(content):
        return _dump_tool_result(content, name)
    if not isinstance(content, list):
        return read_text(content, f"the content of {name}")

    texts = []
    for part in content:
        if isinstance(part, str):
            texts.append(read_text(part, name))
        elif not isinstance(part, dict):
            raise RowError(f"the content of {name} has the part {quote(part)}, but must be text.")
        elif part.get("type", "text") in _TEXT_PART_TYPES:
            texts.append(read_text(part.get("text"), f"the text of a part of {name}"))
        else:
            raise RowError(
                f"{name} has a part of the type {quote(part['type'])}, but only text can be trained on. "
                "Leave out the rows that have such parts."
            )
    return "".join(texts)


def _is_list_of_parts(content: object) -> bool:
    """Whether a tool's result is OpenAI's list of content parts, and not a list of the tool's own records."""
    if not isinstance(content, list):
        return False
    return any(isinstance(part, dict) and part.get("type") in (*_TEXT_PART_TYPES, *MEDIA_KEYS) for part in content)


def _dump_tool_result(result: object, name: str) -> str:
    plain = as_plain_json({"result": result}, name)
    return json.dumps(plain["result"], ensure_ascii=False)


def _read_tool_calls(value: object, turn_name: str) -> list[dict[str, object]]:
    """Return a turn's calls with their arguments as objects. Templates print those, and would quote text again."""
    parsed = parse_nested(value, f"the tool call in {turn_name}")
    if not isinstance(parsed, list):
        parsed = [parsed]

    calls = []
    for item in parsed:
        name = f"a tool call in {turn_name}"
        fields = read_object(item, name)
        function = read_object(fields.get("function", fields), name)
        stated_arguments = function.get("arguments", function.get("parameters"))
        arguments = {}
        if not is_absent(stated_arguments):
            arguments = read_object(stated_arguments, f"'arguments' of {name}")

        call: dict[str, object] = {
            "type": "function",
            "function": {"name": _read_function_name(function, name), "arguments": as_plain_json(arguments, name)},
        }
        if not is_absent(fields.get("id")):
            call["id"] = read_text(fields["id"], f"the id of {name}")
        calls.append(call)
    return calls


def _read_function_name(function: Mapping[str, object], name: str) -> str:
    return read_text(function.get("name") or None, f"the name of {name}")
