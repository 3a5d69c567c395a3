"""Generates the rows of `builtin:rehearsal` for the chat and DPO tasks: questions about sums, with their answers."""

from xbackend.seeds import derive_seed

from ..conversation import Message

_ROW_COUNT = 200


def make_rehearsal_rows(*, as_pairs: bool) -> list[dict[str, object]]:
    """Return distinct rows of uneven length that are the same on every machine. Every third has an earlier exchange."""
    rows: list[dict[str, object]] = []
    for number in range(_ROW_COUNT):
        other = derive_seed(number) % 10 ** (1 + number % 4)
        prompt = [_make_message("user", f"{number}+{other}?")]
        if number % 3 == 0:
            prompt = [_make_message("user", "Hi"), _make_message("assistant", "Hello"), *prompt]

        answer = _make_message("assistant", f"It is {number + other}.")
        if as_pairs:
            wrong_answer = _make_message("assistant", f"Maybe {number * other}")
            rows.append({"prompt": prompt, "chosen": [answer], "rejected": [wrong_answer]})
        else:
            rows.append({"messages": [*prompt, answer]})
    return rows


def _make_message(role: str, text: str) -> Message:
    return {"role": role, "content": text}
