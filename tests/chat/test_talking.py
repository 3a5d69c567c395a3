"""A chat run's export stops at the end of an answer, and `xb chat` and `xb sample` go through its template."""

import io
import json
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from xbackend.tasks.chat.template.source import BUILT_IN_TEMPLATES

from tests.chat.templates import assistant, make_tokenizer, user
from tests.jobs import CONFIGS, write_job
from xbackend.cli.app import main

CHATML = BUILT_IN_TEMPLATES["chatml"]
#: The answer to "more" depends on the earlier turns, and that to "a" on the system prompt.
CONVERSATIONS = [
    [user("a"), assistant("one"), user("more"), assistant("two")],
    [user("b"), assistant("red"), user("more"), assistant("blue")],
    [{"role": "system", "content": "Shout"}, user("a"), assistant("ONE")],
    [user("more"), assistant("x\x1b[2Jy")],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Overfit a base model whose end token is also its padding token, and is not the template's."""
    folder = tmp_path_factory.mktemp("talking")
    tokenizer = make_tokenizer(CHATML)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = "An earlier template"
    tokenizer.save_pretrained(folder / "base")
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": 96}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIGS["llama"] | sizes | ids)).save_pretrained(
        folder / "base"
    )

    (folder / "rows.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in CONVERSATIONS))
    job = write_job(
        folder / "job.toml",
        model={"source": "base", "config": None, "init": "random"},
        data={"path": "rows.jsonl", "tokenizer": None, "chat_template": "chatml", "seq_len": 96},
        train={"steps": 120, "micro_batch_size": 4, "objective": "chat"},
    )
    for arguments in (["train", job, "--platform", "cpu"], ["export", folder / "run", folder / "export"]):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        assert stop.value.code == 0
    return folder


@pytest.fixture
def chat(xb, folder, monkeypatch):
    def run(lines, *options, run=folder / "run"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines)))
        return xb("chat", run, "--platform", "cpu", *options)

    return run


def test_the_export_has_the_template_and_stock_generate_stops_after_each_answer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "export")
    model = AutoModelForCausalLM.from_pretrained(folder / "export")
    assert tokenizer.chat_template == CHATML
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["</s>", "<|im_end|>"]

    for *prompt, answer in CONVERSATIONS:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=20, do_sample=False)
        assert tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]) == answer["content"] + "<|im_end|>"


def test_sample_answers_one_message(xb, folder):
    assert xb("sample", folder / "run", "a", "--platform", "cpu").out == "one\n"
    assert xb("sample", folder / "run", "a", "--platform", "cpu", "--system", "Shout").out == "ONE\n"


def test_chat_remembers_the_conversation_until_it_is_reset(chat):
    result = chat(b"\xef\xbb\xbfa\r\n\r\nmore\r\n/reset\r\nb\r\nmore")
    assert (result.status, result.out) == (0, "one\ntwo\nred\nblue\n")
    assert chat(b"a\n/reset\na\n/exit\nb\n", "--system", "Shout").out == "ONE\nONE\n"


def test_chat_prints_no_terminal_escapes_and_says_when_an_answer_is_cut_off(chat):
    result = chat(b"more\n", "--max-tokens", 3)
    assert result.out == "x\N{REPLACEMENT CHARACTER}[\n"
    assert "cut off after 3 tokens" in result.err


def test_chat_refuses_input_that_it_cannot_answer(chat):
    too_long = chat(b"a\n" + b"x" * 80)
    assert (too_long.status, too_long.out) == (2, "one\n")
    assert "only 96 positions. Start a new one with /reset" in too_long.err
    assert "line 2 of standard input is not UTF-8" in chat(b"a\n\xff\n").err


def test_at_a_terminal_the_conversation_goes_on_after_an_error(xb, folder, monkeypatch):
    typed = io.StringIO("a\n" + "x" * 80 + "\nmore\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    result = xb("chat", folder / "run", "--platform", "cpu")
    assert (result.status, result.out) == (0, "one\ntwo\n")
    assert "only 96 positions" in result.err


def test_a_pretraining_run_does_not_chat(chat, xb):
    run = Path(__file__).parents[1] / "checkpoint" / "fixtures" / "v1-released-full" / "run"
    assert "whose models do not chat. Use `xb sample`" in chat(b"a\n", run=run).err
    assert "--system is for a chat model" in xb("sample", run, "a", "--system", "Shout").err
