"""`xb chat`: talk to the model of a chat run, at a terminal or through a pipe."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from xbackend import open_backend
from xbackend.cli.options import (
    BaseModelSource,
    Ema,
    Emulate,
    MaxTokens,
    Platform,
    RunArgument,
    Seed,
    Step,
    System,
    Temperature,
    TopP,
    absolute_if_local,
    require_valid_encoding,
)
from xbackend.errors import InputError
from xbackend.messages import error, note

if TYPE_CHECKING:
    from xbackend.task import ChatSession

#: The line that starts a new conversation.
_RESET = "/reset"
#: The lines that end the command.
_EXIT = ("/exit", "/quit")


def chat(
    run: RunArgument,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    step: Step = None,
    ema: Ema = False,
    platform: Platform = None,
    emulate: Emulate = False,
    base: BaseModelSource = None,
) -> None:
    """Talk to a chat run's model. Each line of standard input is one message."""
    from xbackend.rundir.checkpoints import find_checkpoint

    require_valid_encoding(system or "")
    checkpoint = find_checkpoint(run, step)
    model = checkpoint.manifest.resolved_model(absolute_if_local(base))
    all_options = {"system": system, "max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    options = {name: value for name, value in all_options.items() if value is not None}

    with contextlib.closing(open_backend(platform, emulate=emulate)) as backend:
        # These import torch, so they must come after `open_backend` has set the platform's environment variables.
        from xbackend.checkpoint.weights import TrainedModel
        from xbackend.task import SampleRequest, load_task

        request = SampleRequest(checkpoint=checkpoint, prompt="", seed=seed, options=options)
        load_model = functools.partial(TrainedModel, checkpoint, checkpoint.precision, absolute_if_local(base), ema)
        _converse(load_task(model).open_chat(request, load_model, backend))


def _converse(session: "ChatSession") -> None:
    """Print an answer to each message. At a terminal, a message that cannot be answered does not end the command."""
    is_interactive = sys.stdin.isatty()
    messages = _read_typed_lines() if is_interactive else _read_piped_lines()
    for line in messages:
        message = line.strip()
        if message in _EXIT:
            return
        if message == _RESET:
            session.reset()
            continue
        if not message:
            continue

        try:
            require_valid_encoding(message)
            print(session.answer(message), flush=True)
        except InputError as problem:
            if not is_interactive:
                raise
            error(str(problem))


def _read_typed_lines() -> Iterator[str]:
    # Importing readline gives `input` line editing and a history. Not every build of Python has it.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401

    note(f"type a message and press Enter. {_RESET} starts a new conversation, and Ctrl-D ends")
    # With its output in a file, `input` would write the prompt there.
    prompt = "> " if sys.stdout.isatty() else ""
    while True:
        try:
            yield input(prompt)
        except EOFError:
            print(file=sys.stderr)
            return
        except UnicodeDecodeError:
            error("the message has bytes that are not UTF-8. Set the terminal's encoding to UTF-8.")


def _read_piped_lines() -> Iterator[str]:
    """Yield each line as soon as it arrives, so that another program can wait for an answer before it asks again."""
    for number, line in enumerate(sys.stdin.buffer, start=1):
        try:
            yield line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"line {number} of standard input is not UTF-8. Save the file as UTF-8.") from None
