"""Ctrl-C ends a command with one message, whenever it comes. A run that is training sets handlers of its own."""

import os
import signal
import sys
from types import FrameType

_MESSAGE = "ended by SIGINT."
_STATUS = 128 + signal.SIGINT


def answer_ctrl_c() -> None:
    """A process that was started with SIGINT ignored, as in the background, goes on ignoring it."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
        sys.unraisablehook = _report_unraisable


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Unwind the command, so that it cleans up after itself. Where that cannot be done, exit at once."""
    if not _can_unwind(frame):
        _exit()
    from xbackend.errors import Interrupted

    # Cleaning up may wait for a thread, and a library may swallow the exception. Neither gets a second chance.
    signal.signal(signal.SIGINT, lambda *_: _exit())
    raise Interrupted(_MESSAGE, number)


def _can_unwind(frame: FrameType | None) -> bool:
    """Only from within the command, and not from an import: extension modules abort, or raise another error."""
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return False
        if frame.f_globals.get("__name__") == "xbackend.cli.commands" and frame.f_code.co_name == "_dispatch":
            return True
        frame = frame.f_back
    return False


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """An exception in a finalizer cannot be passed on: Python would print its traceback, and go on."""
    if unraisable.exc_type.__name__ == "Interrupted":
        _exit()
    sys.__unraisablehook__(unraisable)


def _exit() -> None:
    try:
        os.write(2, f"xb: error: {_MESSAGE}\n".encode())
    finally:
        os._exit(_STATUS)
