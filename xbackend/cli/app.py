"""The entry point of `xb`. It imports next to nothing, so that Ctrl-C is answered from the first moment."""

from xbackend.cli.interrupts import install_ctrl_c_handler


def main(arguments: list[str] | None = None) -> None:
    """Run `xb` with `arguments`. With None, use `sys.argv`, and install the process's Ctrl-C handler too."""
    if arguments is None:
        install_ctrl_c_handler()
    from xbackend.cli.commands import run

    run(arguments)
