"""`xb init`: write an example job file."""

from pathlib import Path
from typing import Annotated

import typer

from xbackend.errors import InputError
from xbackend.job.examples import example_names, example_text
from xbackend.job.file import DEFAULT_FILE

Example = Annotated[
    str,
    typer.Argument(metavar="[EXAMPLE]", help=f"One of: {', '.join(example_names())}.", autocompletion=example_names),
]


def init(example: Example = "demo") -> None:
    """Write a commented xb.toml."""
    text = example_text(example)
    try:
        with Path(DEFAULT_FILE).open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{DEFAULT_FILE} exists already. Move it away, or run `xb init` in another folder.") from None
    except OSError as error:
        raise InputError(f"cannot write {DEFAULT_FILE}: {error.strerror}.") from None
    print(f"Wrote {DEFAULT_FILE}. Try it at toy size with `xb train --rehearse`.")
