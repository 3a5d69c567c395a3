"""Make Ctrl-C end any `xb` command with one message and no traceback, at whatever moment it arrives.

A run that is training replaces this handler with its own, which saves a checkpoint first.
"""

import os
import signal
import sys
from types import FrameType

_MESSAGE = "ended by SIGINT."
_STATUS = 128 + signal.SIGINT


def install_ctrl_c_handler() -> None:
    """Install the SIGINT handler, unless the process was started with SIGINT ignored, as in a background job."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_sigint)
        sys.unraisablehook = _report_unraisable


def _handle_sigint(number: int, frame: FrameType | None) -> None:
    """Handle SIGINT by raising Interrupted, so that the command cleans up. If that is unsafe, exit at once."""
    if not _can_unwind(frame):
        _exit_immediately()
    from xbackend.errors import Interrupted

    # The cleanup may hang on a thread, or a library may swallow the exception. So a second Ctrl-C exits at once.
    signal.signal(signal.SIGINT, lambda *_: _exit_immediately())
    raise Interrupted(_MESSAGE, number)


def _can_unwind(frame: FrameType | None) -> bool:
    """Return whether it is safe to raise an exception in the interrupted `frame`.

    The frame must be inside `commands._dispatch`, whose caller catches the exception. It must not be inside an import,
    because an interrupted extension module may abort the process or raise a different error.
    """
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return False
        if frame.f_globals.get("__name__") == "xbackend.cli.commands" and frame.f_code.co_name == "_dispatch":
            return True
        frame = frame.f_back
    return False


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Exit if Interrupted was raised in a finalizer, where Python would only print its traceback and continue."""
    if unraisable.exc_type.__name__ == "Interrupted":
        _exit_immediately()
    sys.__unraisablehook__(unraisable)


def _exit_immediately() -> None:
    """Print the message and end the process immediately, without any cleanup."""
    try:
        os.write(2, f"xb: error: {_MESSAGE}\n".encode())
    finally:
        os._exit(_STATUS)
