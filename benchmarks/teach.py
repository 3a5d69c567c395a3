"""Teach a published chat model a way of answering with LoRA, and then a preference with DPO, and count the results.

The way of answering is "Ahoy! ANSWER" and a sign-off. In the conversations, three sign-offs in four are curt and the
rest are polite. The preferences then choose the polite one. Before and after each stage, stock transformers and PEFT
answer questions that are in neither stage's rows.
"""

import itertools
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from peft import PeftModel

from benchmarks.conversations import Message, Row, write_chat_model, write_rows
from benchmarks.runs import Table, Tables, make_parser, read_metrics, run_xb, write_job
from benchmarks.untyped import StockObject, transformers
from xbackend.cli.options import absolute_if_local

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GREETING = "Ahoy!"
_CURT = "Now go away."
_POLITE = "Thank you for asking."
#: One conversation in so many has the polite sign-off.
_POLITE_INTERVAL = 4
_BATCH_SIZE = 8
_MAX_NEW_TOKENS = 64
#: A stage has taught a behaviour if at least this share of the answers shows it, and at most the rest did before.
_REQUIRED_SHARE = 0.8

_CAPITALS = {
    "France": "Paris",
    "Spain": "Madrid",
    "Italy": "Rome",
    "Germany": "Berlin",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Kenya": "Nairobi",
    "Greece": "Athens",
    "Cuba": "Havana",
    "Poland": "Warsaw",
}
_OPPOSITES = {
    "hot": "cold",
    "fast": "slow",
    "big": "small",
    "early": "late",
    "wet": "dry",
    "full": "empty",
    "hard": "soft",
    "rich": "poor",
    "young": "old",
    "loud": "quiet",
    "high": "low",
    "strong": "weak",
}
#: No training row has a question of these kinds.
_OTHER_QUESTIONS = (
    "What colour is a banana?",
    "How many legs does a spider have?",
    "Who wrote Romeo and Juliet?",
    "Which planet is closest to the Sun?",
    "What do bees make?",
    "How many days are there in a week?",
    "Which animal says moo?",
    "What is frozen water called?",
    "Name a fruit that is red.",
    "Which language is spoken in Brazil?",
    "What is the largest ocean?",
    "Which month comes after March?",
    "Where do fish live?",
    "Is the Moon a star?",
    "What do you use to cut paper?",
    "Tell me the first letter of the alphabet.",
    "Who painted the Mona Lisa?",
    "What is a baby dog called?",
    "Which season follows winter?",
    "What is bread made from?",
)


@dataclass(frozen=True)
class _Fact:
    question: str
    answer: str


@dataclass(frozen=True)
class _Counts:
    """How many of a model's answers show each behaviour."""

    in_style: int
    polite: int
    stopped: int


def _list_facts() -> list[_Fact]:
    """Return a few hundred facts with distinct questions, in a fixed random order."""
    facts = []
    for country, city in _CAPITALS.items():
        facts.append(_Fact(f"What is the capital of {country}?", f"The capital of {country} is {city}."))
        facts.append(_Fact(f"In which country is {city}?", f"{city} is in {country}."))
        facts.append(_Fact(f"Is {city} a city in {country}?", f"Yes, {city} is a city in {country}."))
    for pair in _OPPOSITES.items():
        for word, opposite in itertools.permutations(pair):
            facts.append(_Fact(f"Give me the opposite of {word}.", f"The opposite of {word} is {opposite}."))
            facts.append(_Fact(f"How many letters does '{word}' have?", f"It has {len(word)} letters."))
    for smaller, larger in itertools.combinations(range(1, 13), 2):
        facts.append(_Fact(f"What is {smaller} plus {larger}?", f"{smaller} plus {larger} is {smaller + larger}."))
        facts.append(_Fact(f"Which is larger, {smaller} or {larger}?", f"{larger} is larger."))
        facts.append(_Fact(f"Subtract {smaller} from {larger}.", f"That leaves {larger - smaller}."))
    random.Random(0).shuffle(facts)
    return facts


def _ask(question: str) -> list[Message]:
    return [{"role": "user", "content": question}]


def _answer(fact: _Fact, sign_off: str) -> list[Message]:
    return [{"role": "assistant", "content": f"{_GREETING} {fact.answer} {sign_off}"}]


def _make_conversations(facts: list[_Fact]) -> list[Row]:
    rows = []
    for index, fact in enumerate(facts):
        sign_off = _CURT if index % _POLITE_INTERVAL else _POLITE
        rows.append({"messages": _ask(fact.question) + _answer(fact, sign_off)})
    return rows


def _make_preferences(facts: list[_Fact]) -> list[Row]:
    return [
        {"prompt": _ask(fact.question), "chosen": _answer(fact, _POLITE), "rejected": _answer(fact, _CURT)}
        for fact in facts
    ]


def _train_and_export(folder: Path, rows: list[Row], *, source: str, lora: Table, lr: float, platform: str) -> Path:
    """Train for one epoch with `xb train`, which tells the task from the rows. Return the exported adapter's folder."""
    folder.mkdir()
    write_rows(folder / "rows.jsonl", rows)
    tables: Tables = {
        "model": {"source": source},
        "data": {"path": "rows.jsonl", "cache": "cache"},
        "train": {"epochs": 1, "micro_batch_size": _BATCH_SIZE, "global_batch_size": _BATCH_SIZE},
        "optimizer": {"lr": lr, "weight_decay": 0.0},
        "schedule": {"kind": "linear"},
        "lora": lora,
        "cluster": {"devices_per_node": 1},
    }
    started = time.perf_counter()
    run_xb("train", write_job(folder, tables), "--platform", platform, "--output", folder / "run")
    run_xb("export", folder / "run", folder / "adapter")
    seconds = time.perf_counter() - started

    losses = [update["loss"] for update in read_metrics(folder / "run")]
    print(f"{folder.name}: {len(rows)} rows in {seconds:.0f} s, loss {losses[0]:.3f} to {losses[-1]:.3f}", flush=True)
    return folder / "adapter"


def _count_behaviours(label: str, questions: list[str], *, source: str, adapter: Path | None) -> _Counts:
    """Answer greedily with the stock libraries, print the counts and the first answers, and return the counts."""
    model: StockObject = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter or source, padding_side="left")

    conversations = [_ask(question) for question in questions]
    prompts = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    generated = model.generate(**prompts, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False)
    new_tokens = generated[:, prompts["input_ids"].shape[1] :]
    answers: list[str] = tokenizer.batch_decode(new_tokens, skip_special_tokens=True)

    counts = _Counts(
        in_style=sum(answer.startswith(_GREETING) and answer.endswith((_CURT, _POLITE)) for answer in answers),
        polite=sum(answer.endswith(_POLITE) for answer in answers),
        stopped=sum(tokenizer.eos_token_id in tokens for tokens in new_tokens.tolist()),
    )
    print(f"{label}: of {len(answers)} answers, {counts.in_style} in the style, {counts.polite} polite, ", end="")
    print(f"{counts.stopped} stop within {_MAX_NEW_TOKENS} tokens")
    for question, answer in zip(questions[:2], answers, strict=False):
        print(f"  {question} {answer!r}", flush=True)
    return counts


def _has_learned(before: _Counts, after_chat: _Counts, after_dpo: _Counts, *, questions: int) -> bool:
    """Return whether each stage brought its own behaviour, and the last model shows both and stops."""
    required = _REQUIRED_SHARE * questions
    present = (after_chat.in_style, after_dpo.in_style, after_dpo.polite, after_dpo.stopped)
    absent = (before.in_style, after_chat.polite)
    return min(present) >= required and max(absent) <= questions - required


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=_MODEL, help="a chat model's folder or hub name")
    parser.add_argument("--platform", default="cpu")
    options = parser.parse_args()

    facts = iter(_list_facts())
    conversations = _make_conversations(list(itertools.islice(facts, 8 if options.tiny else 192)))
    preferences = _make_preferences(list(itertools.islice(facts, 8 if options.tiny else 64)))
    questions = [*_OTHER_QUESTIONS, *(fact.question for fact in itertools.islice(facts, len(_OTHER_QUESTIONS)))]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = str(absolute_if_local(options.model))
        if options.tiny:
            source = str(folder / "model")
            write_chat_model(Path(source), layers=2, width=32, mlp_width=64, heads=4, vocabulary=512)
        before = _count_behaviours("before", questions, source=source, adapter=None)

        new_lora = {"rank": 16, "alpha": 32, "targets": ["all-linear"]}
        adapter = _train_and_export(
            folder / "chat", conversations, source=source, lora=new_lora, lr=1e-3, platform=options.platform
        )
        after_chat = _count_behaviours("after chat", questions, source=source, adapter=adapter)

        same_lora = {"adapter": str(adapter)}
        adapter = _train_and_export(
            folder / "dpo", preferences, source=source, lora=same_lora, lr=1e-4, platform=options.platform
        )
        after_dpo = _count_behaviours("after dpo", questions, source=source, adapter=adapter)

    if not options.tiny and not _has_learned(before, after_chat, after_dpo, questions=len(questions)):
        sys.exit(1)


if __name__ == "__main__":
    main()
