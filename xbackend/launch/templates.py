"""The templates of launch scripts: ours, under those of the user's folder, with filters that keep text from running."""

import contextlib
import json
import re
import traceback
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path

import jinja2

from xbackend.errors import InputError
from xbackend.files.documents import read_document
from xbackend.job.findings import printable

#: Before a name, it means our template even where the user has one of that name, which can so extend it.
_OURS = "xbackend"
_LAUNCHER = re.compile(r"launchers/([\w-]+)\.j2")


class _UsersTemplates(jinja2.FileSystemLoader):
    """Decodes a template as any other file of the user's is decoded."""

    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, Callable[[], bool]]:
        path = Path(self.searchpath[0], *jinja2.loaders.split_template_path(template))
        if not path.is_file():
            raise jinja2.TemplateNotFound(template)
        return read_document(path), str(path), lambda: True


def open_templates(folder: Path | None, platforms: Path | None = None) -> jinja2.Environment:
    """`folder` is the user's, and `platforms` that of the platform's own package."""
    if folder and not folder.is_dir():
        raise InputError(f"--templates: there is no folder {folder}.")
    ours = jinja2.FileSystemLoader(str(resources.files("xbackend.templates")))
    theirs = [_UsersTemplates(path) for path in (folder, platforms) if path]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*theirs, ours, jinja2.PrefixLoader({_OURS: ours})]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(quote=quote, comment=printable, yaml=_yaml, unexpanded=_unexpanded)
    return templates


def launcher_names(templates: jinja2.Environment) -> list[str]:
    return [found[1] for name in templates.list_templates() if (found := _LAUNCHER.fullmatch(name))]


@contextlib.contextmanager
def blaming_templates(folder: Path | None) -> Iterator[None]:
    """A failure in the user's templates is bad input, with its file and line."""
    try:
        yield
    except Exception as error:  # A template can raise whatever its expressions do.
        if folder is None or isinstance(error, InputError):
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(".j2")]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else folder
        if isinstance(error, RecursionError):
            raise InputError(f'{place}: it extends itself. Ours is named like "{_OURS}/base.sh.j2".') from None
        raise InputError(f"{place}: {type(error).__name__}: {error}") from None


def quote(value: object) -> str:
    """One bash word that stands for exactly this text."""
    text = str(value)
    if re.fullmatch(r"[\w%+=:./-]+", text, re.ASCII):
        return text
    if text.isascii() and text.isprintable() and not re.search(r"""['$`\\~]""", text):
        return f"'{text}'"
    # Escapes keep a line break or a control character out of the script, and leave nothing that looks expandable.
    content = text.encode("utf-8", "surrogateescape")
    escaped = (chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in content)
    return f"$'{''.join(escaped)}'"


def _yaml(text: str, indent: int = 0) -> str:
    """With `indent`, as a block where YAML has one for this text."""
    lines = text.split("\n")
    if indent and text.endswith("\n") and all(line.isprintable() for line in lines):
        return "|" + "".join(f"\n{' ' * indent * bool(line)}{line}" for line in lines[:-1])
    escaped = (json.dumps(c)[1:-1] if c.isascii() else f"\\U{ord(c):08x}" for c in text)
    return f'"{"".join(escaped)}"'


def _unexpanded(command: str) -> str:
    """Kubernetes expands `$(NAME)` in a command, and turns `$$` into `$`."""
    return re.sub(r"\$(?=[$(])", "$$", command)
