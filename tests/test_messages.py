"""A message that cannot be written does not end the command."""

import errno
import io
import sys

from xbackend import messages


class FullDisk(io.StringIO):
    """A stream that records what it is given, and then fails."""

    def write(self, text):
        super().write(text)
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_progress_line_that_cannot_be_written_is_dropped(monkeypatch):
    log = FullDisk()
    with monkeypatch.context() as patch:
        patch.setattr(messages, "_PROGRESS_LINE_SECONDS", -1)
        patch.setattr(sys, "stderr", log)
        with messages.progress_bar("encoding", total=2) as advance:
            advance(1)
            advance(1)

    assert log.getvalue() == "xb: encoding: 1 of 2\nxb: encoding: 2 of 2\n"
