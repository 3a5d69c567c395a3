"""Every form of row gives the same conversation or pair, and a row that cannot be honoured is refused."""

import json

import numpy as np
import pytest
from xbackend.tasks.chat.conversation import Conversation, Preference
from xbackend.tasks.chat.rows.columns import ColumnMap
from xbackend.tasks.chat.rows.converter import RowConverter
from xbackend.tasks.chat.rows.values import RowError

from tests.tasks.chat.row_files import assistant, exchange, pair, system, user

TURNS = [system("Be brief."), user("Hi"), assistant("Hello"), user("Add\n1 and 2"), assistant("3")]
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "add", "arguments": {"a": 1}}
TOOL_TURNS = [
    user("Add"),
    assistant("", tool_calls=[{"type": "function", "function": CALL}]),
    {"role": "tool", "content": '{"sum": 1}'},
    assistant("1"),
]


def read_conversation(row, **columns):
    return RowConverter(ColumnMap(columns)).read_conversation(row)


def read_preference(row, **columns):
    return RowConverter(ColumnMap(columns)).read_preference(row)


def as_sharegpt(turns):
    name_by_role = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": name_by_role[turn["role"]], "value": turn["content"]} for turn in turns]


def as_parts(turn):
    texts = [turn["content"][:1], turn["content"][1:]]
    return {**turn, "content": [{"type": "text", "text": text} for text in texts]}


ALPACA = {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Add", "input": "1 and 2", "output": "3"}
CONVERSATION_FORMS = {
    "messages": {"messages": TURNS},
    "text parts": {"messages": [as_parts(turn) for turn in TURNS]},
    "developer": {"messages": [{"role": "developer", "content": "Be brief."}, *TURNS[1:]]},
    "JSON text": {"messages": json.dumps(TURNS)},
    "as pandas prints it": {"messages": repr(TURNS)},
    "a list of JSON texts": {"messages": [json.dumps(turn) for turn in TURNS]},
    "a copy of the prompt": {"prompt": "Hi", "messages": TURNS},
    "ShareGPT": {"conversations": as_sharegpt(TURNS)},
    "ShareGPT's system column": {"system": "Be brief.", "conversations": as_sharegpt(TURNS[1:]), "tools": "[]"},
    "Alpaca": ALPACA,
    "Alpaca from a spreadsheet": {f" {key.title()}": value for key, value in ALPACA.items()} | {" Output": 3},
    "Alpaca in a table with other forms": {"messages": None, "prompt": None, "completion": None, **ALPACA},
    "Dolly": {
        "system": "Be brief.",
        "history": TURNS[1:3],
        "instruction": "Add",
        "context": "1 and 2",
        "response": "3",
    },
}


@pytest.mark.parametrize("form", CONVERSATION_FORMS)
def test_every_form_gives_the_same_conversation(form):
    assert read_conversation(CONVERSATION_FORMS[form]) == Conversation(TURNS)


def test_turns_are_read_as_numpy_prints_them():
    turns = [user("Is it {a} {b}?"), assistant('It\'s "{a} {b}".\n'), user("It's {a} {b}"), assistant("\\")]
    assert read_conversation({"messages": str(np.array(turns))}) == Conversation(turns)


def test_a_history_is_read_as_pandas_prints_it():
    history = "[array(['Hi', 'Hello'], dtype=object)\n array(['a) {b', 'c'], dtype=object)]"
    turns = read_conversation({"history": history, "instruction": "d", "output": "e"}).messages
    assert [turn["content"] for turn in turns] == ["Hi", "Hello", "a) {b", "c", "d", "e"]


def test_only_the_completion_of_a_prompt_is_learned():
    assert read_conversation({"prompt": "Hi", "completion": "Hello"}) == Conversation(TURNS[1:3])
    assert read_conversation({"prompt": TURNS[:4], "completion": TURNS[4:]}) == Conversation(TURNS, prompt_length=4)
    assert read_conversation({"prompt": TURNS[:4], "completion": "3"}) == Conversation(TURNS, prompt_length=4)


def test_a_question_is_the_prompt():
    assert read_conversation({"question": "Add", "context": "1 and 2", "response": "3"}) == Conversation(TURNS[3:])
    orca_pair = {"system": "Be brief.", "question": "Hi", "chosen": "Hello", "rejected": "No"}
    assert read_conversation(orca_pair, completion="chosen") == Conversation(TURNS[:3])


def test_an_answer_that_is_json_stays_text():
    answer = '{"name": "Ada", "role": "engineer"}'
    assert read_conversation({"prompt": "Who?", "completion": answer}).messages[1] == assistant(answer)


def test_stated_columns_replace_the_usual_ones():
    row = {"question": "Hi", "answer": "Hello", "instruction": "other", "output": "other"}
    assert read_conversation(row, prompt="question", completion="answer") == Conversation(TURNS[1:3])
    assert read_conversation({"dialog": TURNS}, messages="dialog") == Conversation(TURNS)


def test_the_better_answer_of_a_pair_can_be_learned_alone():
    row = {"prompt": "Hi", "chosen": TURNS[1:3], "rejected": [user("Hi"), assistant("No")]}
    assert read_conversation(row, completion="chosen") == Conversation(TURNS[1:3], prompt_length=1)


def test_a_stated_answer_is_not_passed_over_for_the_messages():
    row = exchange("Hi", "No") | {"prompt": "Hi", "revised": TURNS[1:3]}
    assert read_conversation(row, completion="revised") == Conversation(TURNS[1:3], prompt_length=1)
    with pytest.raises(RowError, match="'messages' ends with an answer of its own"):
        read_conversation(row | {"revised": "Hello"}, completion="revised")


TOOL_FORMS = {
    "objects": {"messages": TOOL_TURNS, "tools": TOOLS},
    "arguments as JSON text": {
        "messages": [
            user("Add"),
            assistant(None, tool_calls=[{"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}]),
            {"role": "tool", "content": {"sum": 1}},
            assistant("1"),
        ],
        "tools": json.dumps(TOOLS),
    },
    "as pandas prints Parquet": {
        "messages": str(
            np.array([TOOL_TURNS[0], assistant("", tool_calls=np.array(TOOL_TURNS[1]["tool_calls"])), *TOOL_TURNS[2:]])
        ),
        "tools": str(np.array(TOOLS)),
    },
    "OpenAI's older functions": {
        "messages": [
            user("Add"),
            {"role": "assistant", "function_call": CALL},
            {"role": "function", "content": '{"sum": 1}'},
            assistant("1"),
        ],
        "functions": [FUNCTION],
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "Add"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": '{"sum": 1}'},
            {"from": "gpt", "value": "1"},
        ],
        "tools": json.dumps([FUNCTION]),
    },
}


@pytest.mark.parametrize("form", TOOL_FORMS)
def test_every_form_gives_the_same_tools_and_calls(form):
    assert read_conversation(TOOL_FORMS[form]) == Conversation(TOOL_TURNS, TOOLS)


def test_a_tools_records_are_not_taken_for_content_parts():
    result = {"role": "tool", "content": [{"type": "café"}]}
    conversation = read_conversation({"messages": [*TOOL_TURNS[:2], result, assistant("1")]})
    assert conversation.messages[2]["content"] == '[{"type": "café"}]'


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_an_answer_with_a_weight_of_zero_is_only_context(flag):
    row = {"messages": [user("a"), assistant("b", weight=1), user("c"), assistant("d", **flag)]}
    conversation = read_conversation(row)
    assert [conversation.learns(turn) for turn in range(4)] == [False, True, False, False]
    assert conversation.messages[3] == assistant("d")


def test_keys_that_are_not_read_are_named():
    converter = RowConverter(ColumnMap({}))
    converter.read_conversation({"id": 7, "note": None, "messages": [user("a"), assistant("b", time="noon")]})
    assert list(converter.unread_names) == ["id", "time"]


def test_a_row_with_an_empty_answer_gives_nothing():
    assert read_conversation({"instruction": "Hi", "output": ""}) is None
    assert read_conversation(exchange("Hi", " \n")) is None
    assert read_preference(pair("Hi", "Hello", "")) is None


def with_answer(**keys):
    return {"messages": [user("Hi"), {"role": "assistant", "content": "Hello", **keys}]}


MALFORMED_CONVERSATIONS = {
    "no conversation. It has 'question', 'answer'": {"question": "a", "answer": "b"},
    'train.objective = "dpo"': pair("a", "b", "c"),
    "If this row is the header": {"Report": "prompt", "": "completion"},
    "go in the columns 'chosen' and 'rejected'": {"instruction": "a", "output": ["b", "c"]},
    "has the key 'role' twice": {"messages": '[{"role": "user", "content": "a", "role": "assistant"}]'},
    "'output' is missing": {"instruction": "a", "output": None},
    "no user turn": {"instruction": "", "output": "b"},
    "no assistant turn": {"messages": [user("a")]},
    "'messages' is 5, but must be a list": {"messages": 5},
    "which is not JSON": {"messages": '[{"role": "user", '},
    "turn 1 of 'messages' is 'Hi'": {"messages": ["Hi", "Hello"]},
    "turn 2 of 'messages' has no role": with_answer(role=None),
    "unknown role 'asistant'. Did you mean assistant": with_answer(role="asistant"),
    "the content of turn 2 of 'messages' is missing": with_answer(content=None),
    "part of the type 'image_url'": with_answer(content=[{"type": "image_url", "image_url": {"url": "a.png"}}]),
    "this row has 'images'": with_answer() | {"images": ["a.png"]},
    "'weight' in turn 2 of 'messages' is 0.5": with_answer(weight=0.5),
    "has 'loss_scale', which is not supported": with_answer(loss_scale=2),
    "asks to learn a user turn": {"messages": [user("a") | {"train": True}, assistant("b")]},
    "this row has 'weight'": with_answer() | {"weight": 2},
    "this row has 'chat_template_kwargs'": with_answer() | {"chat_template_kwargs": {"enable_thinking": False}},
    "marks a bad answer": {"prompt": "a", "completion": "b", "label": False},
    "'arguments' of a tool call in turn 2": with_answer(tool_calls=[{"function": {"name": "f", "arguments": "{a"}}]),
    "the name of a tool call": with_answer(tool_calls=[{"function": {"arguments": {}}}]),
    "entry 1 of 'history'": ALPACA | {"history": [["Hi"]]},
    "another text in the column 'system'": {"system": "Be long.", "messages": TURNS},
    "both 'instruction' and 'question'": {"instruction": "Add", "question": "1 and 2", "output": "3"},
}


@pytest.mark.parametrize("message", MALFORMED_CONVERSATIONS)
def test_a_row_that_cannot_be_honoured_is_refused(message):
    with pytest.raises(RowError) as error:
        read_conversation(MALFORMED_CONVERSATIONS[message])
    assert message in str(error.value)


def test_data_columns_say_how_to_read_an_instruction_beside_a_question():
    row = {"instruction": "Add", "question": "1 and 2", "output": "3"}
    assert read_conversation(row, input="question").messages[0] == user("Add\n1 and 2")
    assert read_conversation(row, prompt="question").messages[0] == user("1 and 2")
    assert read_conversation(row | {"question": "### Instruction: Add"}).messages[0] == user("Add")


PROMPT = TURNS[1:4]
IMPLICIT_PAIR = {"chosen": [*PROMPT, assistant("3")], "rejected": [*PROMPT, assistant("4")]}
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Add\n1 and 2\n\nAssistant: "
PAIR_FORMS = {
    "messages": pair(PROMPT, [assistant("3")], [assistant("4")]),
    "answers as text": pair(PROMPT, "3", "4"),
    "JSON text": pair(json.dumps(PROMPT), json.dumps([assistant("3")]), json.dumps([assistant("4")])),
    "an implicit prompt": IMPLICIT_PAIR,
    "an implicit prompt and its copy": IMPLICIT_PAIR | {"prompt": "Hi", "messages": IMPLICIT_PAIR["chosen"]},
    "a copy of the chosen conversation": pair(PROMPT, "3", "4") | {"messages": IMPLICIT_PAIR["chosen"]},
    "transcripts": {"chosen": f"{TRANSCRIPT}3", "rejected": f"{TRANSCRIPT}4"},
    "a transcript as the prompt": pair(TRANSCRIPT.rstrip(), " 3", " 4"),
    "transcripts and their prompt": pair(TRANSCRIPT.rstrip(), f"{TRANSCRIPT}3", f"{TRANSCRIPT}4"),
    "Alpaca": {"history": [["Hi", "Hello"]], "instruction": "Add", "input": "1 and 2", "chosen": "3", "rejected": "4"},
    "a question": {"history": [["Hi", "Hello"]], "question": "Add\n1 and 2", "chosen": "3", "rejected": "4"},
    "ShareGPT": {
        "conversations": as_sharegpt(PROMPT),
        "chosen": {"from": "gpt", "value": "3"},
        "rejected": {"from": "gpt", "value": "4"},
    },
}


@pytest.mark.parametrize("form", PAIR_FORMS)
def test_every_form_gives_the_same_pair(form):
    assert read_preference(PAIR_FORMS[form]) == Preference(PROMPT, [assistant("3")], [assistant("4")])


def test_the_better_transcript_of_a_pair_can_be_learned_alone():
    assert read_conversation(PAIR_FORMS["transcripts"], messages="chosen") == Conversation(TURNS[1:])


MALFORMED_PAIRS = {
    "no preference pair": exchange("a", "b"),
    "this pair has no prompt": {"chosen": "a", "rejected": "b"},
    "'rejected' is missing": pair("a", "b", None),
    "which is not the row's prompt": IMPLICIT_PAIR | {"prompt": "Bye"},
    "must continue the same prompt": pair("a", [user("a"), assistant("b")], [user("other"), assistant("c")]),
    "'messages' ends with an answer of its own": pair("a", "b", "c") | exchange("a", "d"),
    "a weight of 0": pair("a", [assistant("b", weight=0)], "c"),
    "this row has 'margin'": pair("a", "b", "c") | {"margin": 0.5},
}


@pytest.mark.parametrize("message", MALFORMED_PAIRS)
def test_a_pair_that_cannot_be_honoured_is_refused(message):
    with pytest.raises(RowError) as error:
        read_preference(MALFORMED_PAIRS[message])
    assert message in str(error.value)
