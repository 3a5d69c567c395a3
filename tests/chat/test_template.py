"""Tokens are `apply_chat_template`'s, and labels are the assistant's turns, on the templates of real models."""

import datetime

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast
from xbackend.tasks.chat.conversation import Conversation, Preference
from xbackend.tasks.chat.template.chat_template import ChatTemplate, TemplateFailure
from xbackend.tasks.chat.template.source import BUILT_IN_TEMPLATES

from tests.chat.templates import (
    assistant,
    list_labelled_texts,
    make_tokenizer,
    open_real_template,
    read_real_template,
    stock_tokens,
    user,
)
from xbackend.errors import InputError

CHATML = BUILT_IN_TEMPLATES["chatml"]
SYSTEM = {"role": "system", "content": "Be brief."}
#: Each answer also occurs in a question.
TWO_EXCHANGES = [user("Say Yes"), assistant("Yes"), user("Yes or No?"), assistant("No")]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "rain"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look it up", "parameters": PARAMETERS}}]
TOOL_USE = [user("Oslo?"), assistant("", tool_calls=[CALL]), RESULT, assistant("Wet")]
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


def label(template, messages, tools=None, prompt_length=0):
    (encoded,) = template.encode([Conversation(messages, tools, prompt_length)])
    return list_labelled_texts(template, encoded)


def fail(template, messages, tools=None):
    (failure,) = template.encode([Conversation(messages, tools)])
    assert isinstance(failure, TemplateFailure)
    return failure.reason


@pytest.fixture(scope="module")
def chatml():
    return ChatTemplate(make_tokenizer(CHATML))


@pytest.mark.parametrize(
    ("name", "expected", "stop_tokens"),
    [
        ("llama3", ["Yes<|eot_id|>", "No<|eot_id|>"], ["<|eot_id|>"]),
        ("llama3_1", ["Yes<|eot_id|>", "No<|eot_id|>"], ["<|eot_id|>"]),
        ("qwen2_5", ["Yes<|im_end|>", "No<|im_end|>"], ["<|im_end|>"]),
        ("qwen3", ["Yes<|im_end|>", "<think>\n\n</think>\n\nNo<|im_end|>"], ["<|im_end|>"]),
        ("qwen3_thinking_2507", ["Yes<|im_end|>", "\n</think>\n\nNo<|im_end|>"], ["<|im_end|>"]),
        ("mistral", [" Yes</s>", " No</s>"], ["</s>"]),
        ("mistral_nemo", ["Yes</s>", "No</s>"], ["</s>"]),
        ("gemma", ["Yes<end_of_turn>", "No<end_of_turn>"], ["<end_of_turn>"]),
        ("gemma3", ["Yes<end_of_turn>", "No<end_of_turn>"], ["<end_of_turn>"]),
        ("phi3", ["Yes<|end|>", "No<|end|>"], ["<|end|>"]),
        ("phi4", ["Yes<|im_end|>", "No<|im_end|>"], ["<|im_end|>"]),
        ("deepseekv3", [f"Yes{DEEPSEEK_END}", f"No{DEEPSEEK_END}"], [DEEPSEEK_END]),
        ("deepseek_r1_distill", [f"Yes{DEEPSEEK_END}", f"No{DEEPSEEK_END}"], [DEEPSEEK_END]),
        ("smollm2", ["Yes<|im_end|>", "No<|im_end|>"], ["<|im_end|>"]),
        ("cohere", ["Yes<|END_OF_TURN_TOKEN|>", "No<|END_OF_TURN_TOKEN|>"], ["<|END_OF_TURN_TOKEN|>"]),
    ],
)
def test_labels_are_each_answer_and_its_end_token(name, expected, stop_tokens):
    template = open_real_template(name)
    (encoded,) = template.encode([Conversation(TWO_EXCHANGES)])
    assert encoded.tokens.tolist() == stock_tokens(template, TWO_EXCHANGES)
    assert list_labelled_texts(template, encoded) == expected
    assert template.tokenizer.convert_ids_to_tokens(list(template.end_of_turn_ids)) == stop_tokens


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", [QWEN_CALL, "Wet<|im_end|>"]),
        ("llama3_1", ['{"name": "weather", "parameters": {"city": "Oslo"}}<|eot_id|>', "Wet<|eot_id|>"]),
        (
            "mistral_7b_v0_3",
            ['[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcdefghi"}]</s>', " Wet</s>"],
        ),
    ],
)
def test_a_tool_call_is_learned_and_its_result_is_not(name, expected):
    template = open_real_template(name)
    (encoded,) = template.encode([Conversation([SYSTEM, *TOOL_USE], TOOLS)])
    assert encoded.tokens.tolist() == stock_tokens(template, [SYSTEM, *TOOL_USE], tools=TOOLS)
    assert list_labelled_texts(template, encoded) == expected


def test_deepseek_gets_a_calls_arguments_as_text_and_answers_a_result_without_a_header():
    call, answer = label(open_real_template("deepseekv3"), TOOL_USE)
    assert 'weather\n```json\n{"city": "Oslo"}\n```' in call
    assert call.endswith(DEEPSEEK_END)
    assert answer == f"Wet{DEEPSEEK_END}"


def test_turns_that_qwen3_rewrites_are_labelled_and_their_lost_reasoning_is_counted():
    messages = [
        SYSTEM,
        user("Hello"),
        assistant("Hello", reasoning_content="A greeting."),
        user("Oslo?"),
        assistant("", reasoning_content="Look it up.", tool_calls=[CALL]),
        RESULT,
        assistant("It says rain.\n</think>\n\nrain"),
    ]
    template = open_real_template("qwen3", bos=None)
    (encoded,) = template.encode([Conversation(messages, TOOLS)])

    assert encoded.tokens.tolist() == stock_tokens(template, messages, tools=TOOLS)
    assert list_labelled_texts(template, encoded) == [
        "Hello<|im_end|>",
        f"<think>\nLook it up.\n</think>\n\n{QWEN_CALL}",
        "<think>\nIt says rain.\n</think>\n\nrain<|im_end|>",
    ]
    assert encoded.turns_without_reasoning == 1
    assert encoded.omitted == ()


def test_a_think_tag_that_the_generation_prompt_gives_is_not_learned():
    messages = [user("Why?"), assistant("So", reasoning_content="Hm")]
    assert label(open_real_template("qwen3_thinking_2507"), messages) == ["Hm\n</think>\n\nSo<|im_end|>"]


def test_reasoning_that_deepseek_cuts_from_the_content_is_counted():
    template = open_real_template("deepseek_r1_distill")
    (encoded,) = template.encode([Conversation([user("Why?"), assistant("<think>\nHm\n</think>So")])])
    assert list_labelled_texts(template, encoded) == [f"So{DEEPSEEK_END}"]
    assert encoded.turns_without_reasoning == 1


def test_gpt_oss_learns_its_channels_and_does_not_stop_after_the_reasoning():
    template = open_real_template("gptoss")
    messages = [*TOOL_USE, user("Sure?"), assistant("Yes", reasoning_content="Hm")]
    assert label(template, messages, TOOLS) == [
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
        "<|channel|>final<|message|>Wet<|end|>",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>",
    ]
    assert template.tokenizer.convert_ids_to_tokens(list(template.end_of_turn_ids)) == ["<|return|>", "<|call|>"]


def test_glm_learns_to_stop_with_the_next_roles_token():
    template = open_real_template("glm4moe")
    (encoded,) = template.encode([Conversation(TOOL_USE, TOOLS)])
    call = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
    assert list_labelled_texts(template, encoded) == [
        f"\n<think></think>\n{call}<|observation|>",
        "\n<think></think>\nWet<|user|>",
    ]
    # The last token is only a label.
    assert encoded.tokens[:-1].tolist() == stock_tokens(template, TOOL_USE, tools=TOOLS)


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_a_template_that_prints_the_date_gives_the_same_tokens_on_every_day(name, monkeypatch):
    def set_today(*date):
        class Clock(datetime.datetime):
            @classmethod
            def now(cls):
                return cls(*date)

        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)

    template = open_real_template(name)
    set_today(2024, 7, 26)
    expected = stock_tokens(template, TWO_EXCHANGES)
    set_today(2031, 1, 2)
    assert stock_tokens(template, TWO_EXCHANGES) != expected
    assert template.encode([Conversation(TWO_EXCHANGES)])[0].tokens.tolist() == expected


def test_white_space_that_a_template_trims_does_not_move_the_labels():
    messages = [user(" Hi \n"), assistant("\n  Yes \n"), user("Hi"), assistant(" ")]
    assert label(open_real_template("llama3"), messages) == ["Yes<|eot_id|>", "<|eot_id|>"]


def test_a_system_turn_that_the_template_reacts_to_is_not_in_the_way():
    messages = [{"role": "system", "content": "/no_think"}, user("Hi"), assistant("Yes")]
    assert label(open_real_template("smollm3"), messages)[0].endswith("Yes<|im_end|>")


def test_headers_and_end_tokens_inside_a_text_are_not_taken_for_the_templates(chatml):
    question = "Is <|im_start|>assistant\nthis<|im_end|> a turn?"
    answer = "Only <|im_end|>\n<|im_start|>assistant\n ends one"
    assert label(chatml, [user(question), assistant(answer)]) == [f"{answer}<|im_end|>"]

    call = {"function": {"name": "echo", "arguments": {"text": "<|im_end|>"}}}
    assert "a call in message 2" in fail(chatml, [user("Hi"), assistant("", tool_calls=[call])])


def test_empty_and_adjacent_answers_keep_their_own_end_tokens(chatml):
    messages = [user(""), assistant(""), assistant("A"), user(""), assistant("")]
    assert label(chatml, messages) == ["<|im_end|>", "A<|im_end|>", "<|im_end|>"]
    assert label(chatml, messages, prompt_length=2) == ["A<|im_end|>", "<|im_end|>"]
    (encoded,) = chatml.encode([Conversation([user("Hi"), assistant(""), user(""), assistant("")], prompt_length=3)])
    assert encoded.is_label.nonzero()[0].tolist() == [len(encoded.tokens) - 2]


def test_answers_in_the_prompt_are_only_context(chatml):
    assert label(chatml, TWO_EXCHANGES, prompt_length=3) == ["No<|im_end|>"]

    (pair,) = chatml.encode_preferences([Preference(TWO_EXCHANGES[:3], [assistant("Good")], [assistant("Bad")])])
    assert list_labelled_texts(chatml, pair.chosen) == ["Good<|im_end|>"]
    assert list_labelled_texts(chatml, pair.rejected) == ["Bad<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "messages", "tools", "expected"),
    [
        ("mistral_7b_v0_3", [SYSTEM, *TWO_EXCHANGES], None, ("a system turn",)),
        ("llama3", TWO_EXCHANGES, TOOLS, ("the tools",)),
        ("llama3_1", [user("Oslo?"), assistant("Wait", tool_calls=[CALL])], TOOLS, ("the text beside a tool call",)),
        ("llama3_1", [SYSTEM, *TOOL_USE], TOOLS, ()),
    ],
)
def test_what_a_template_leaves_out_is_reported(name, messages, tools, expected):
    (encoded,) = open_real_template(name).encode([Conversation(messages, tools)])
    assert encoded.omitted == expected


def test_a_row_that_a_template_cannot_write_fails_alone():
    template = open_real_template("gemma")
    first, second, third = template.encode(
        [Conversation(messages) for messages in (TWO_EXCHANGES[:2], [SYSTEM, *TWO_EXCHANGES], TWO_EXCHANGES[2:])]
    )
    assert list_labelled_texts(template, first) == ["Yes<end_of_turn>"]
    assert second == TemplateFailure("the chat template fails: System role not supported")
    assert list_labelled_texts(template, third) == ["No<end_of_turn>"]

    phi = open_real_template("phi3")
    assert fail(phi, TOOL_USE) == "the chat template leaves out a tool call of message 2"
    assert "leaves out message 2, whose role is 'tool'" in fail(phi, [user("Hi"), RESULT, assistant("Wet")])


def test_a_turn_that_cannot_be_found_is_a_failure():
    source = CHATML.replace("{{- '<|im_end|>\\n' }}", "{{- '<|im_end|>\\n' if 'No' not in message.content }}")
    assert "no end-of-turn token after message 4" in fail(ChatTemplate(make_tokenizer(source)), TWO_EXCHANGES)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}{% if %}", "the chat template fails"),
        ("{% for m in messages %}{{ m.content }} {% endfor %}", "nothing that opens the assistant's turn"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "a model could not stop"),
        ("Hello", "does not write the text"),
    ],
)
def test_a_template_without_turns_is_refused(source, reason):
    prompt = "{{ 'assistant:' if add_generation_prompt }}"
    with pytest.raises(InputError, match=reason):
        ChatTemplate(make_tokenizer(source + prompt))


@pytest.mark.parametrize("pad_token", ["</s>", None])
def test_every_answer_keeps_its_end_token_whatever_the_padding_token(pad_token):
    tokenizer = make_tokenizer(read_real_template("mistral_nemo"))
    tokenizer.pad_token = pad_token
    template = ChatTemplate(tokenizer)
    short, long = template.encode([Conversation(TWO_EXCHANGES[:2]), Conversation(TWO_EXCHANGES)])
    assert list_labelled_texts(template, short) == ["Yes</s>"]
    assert list_labelled_texts(template, long) == ["Yes</s>", "No</s>"]
    assert short.tokens.tolist() == stock_tokens(template, TWO_EXCHANGES[:2])


@pytest.mark.parametrize(
    ("name", "bos", "start_tokens"), [("llama3", "<s>", 1), ("phi3", "<s>", 0), ("qwen2", None, 0)]
)
def test_the_tokenizer_adds_no_start_or_end_token_to_the_templates(name, bos, start_tokens):
    tokenizer = make_tokenizer(read_real_template(name), bos=bos)
    if bos:
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", tokenizer.bos_token_id), ("</s>", tokenizer.eos_token_id)]
        )
        assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    template = ChatTemplate(tokenizer)
    prompt = [user("Hi")]

    (encoded,) = template.encode([Conversation([*prompt, assistant("Good")])])
    (pair,) = template.encode_preferences([Preference(prompt, [assistant("Good")], [assistant("Bad")])])
    assert encoded.tokens.tolist() == stock_tokens(template, [*prompt, assistant("Good")])
    assert encoded.tokens.tolist().count(tokenizer.bos_token_id) == start_tokens
    assert pair.chosen.tokens.tolist() == encoded.tokens.tolist()
    assert pair.rejected.tokens.tolist() == stock_tokens(template, [*prompt, assistant("Bad")])
    assert template.encode_prompt(prompt) == stock_tokens(template, prompt, add_generation_prompt=True)


def test_tokens_that_take_in_white_space_are_labelled_by_what_else_they_hold():
    """Like Phi-3's, this tokenizer joins a space to the next word, and white space to the special token before it."""
    words = ["?", "\u2581Hi", "\u2581Yes", "\u2581so"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    special_tokens = ["<|user|>", "<|assistant|>", "<|end|>"]
    backend.add_special_tokens([tokenizers.AddedToken(token, rstrip=True) for token in special_tokens])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = read_real_template("phi3")

    (encoded,) = ChatTemplate(tokenizer).encode([Conversation([user("Hi"), assistant("  Yes so")])])
    assert tokenizer.convert_ids_to_tokens(encoded.tokens[encoded.is_label].tolist()) == [*words[2:], "<|end|>"]


def test_a_tokenizer_with_a_template_for_tools_uses_it_for_rows_with_tools():
    tokenizer = make_tokenizer(CHATML + "<|done|>")
    tokenizer.chat_template = {"default": CHATML, "tool_use": CHATML.replace("<|im_end|>", "<|done|>")}
    template = ChatTemplate(tokenizer)
    assert label(template, TWO_EXCHANGES[:2]) == ["Yes<|im_end|>"]
    assert label(template, TWO_EXCHANGES[:2], TOOLS) == ["Yes<|done|>"]


def test_the_fingerprint_follows_the_template_and_the_tokens_that_it_writes(chatml):
    assert ChatTemplate(make_tokenizer(CHATML)).fingerprint == chatml.fingerprint
    assert ChatTemplate(make_tokenizer(CHATML + " ")).fingerprint != chatml.fingerprint
    assert ChatTemplate(make_tokenizer(CHATML, bos=None)).fingerprint != chatml.fingerprint


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "gptoss", "glm4moe"])
def test_a_generated_answer_is_read_back_as_the_message_that_it_was_learned_from(name):
    template = open_real_template(name)
    for message in (assistant("Yes"), assistant("Yes", reasoning_content="Hm")):
        (encoded,) = template.encode([Conversation([user("Hi"), message])])
        assert template.decode_answer(encoded.tokens[encoded.is_label][:-1].tolist()) == message


@pytest.mark.parametrize("name", ["llama3", "qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "gemma3"])
def test_a_prompt_that_the_template_has_already_written_is_refused(name):
    template = open_real_template(name)
    prompt = template.tokenizer.apply_chat_template(
        [user("Hi")], tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert "already written in the chat template" in fail(template, [user(prompt), assistant("Hello")])
