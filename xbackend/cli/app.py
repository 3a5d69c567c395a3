"""The entry point of `xb`. It imports next to nothing, so that Ctrl-C is answered from the first moment."""

from xbackend.cli.interrupts import answer_ctrl_c


def main(arguments: list[str] | None = None) -> None:
    """Without `arguments`, the process is the command's own, and they are taken from its command line."""
    if arguments is None:
        answer_ctrl_c()
    from xbackend.cli.commands import run

    run(arguments)
