"""Optional dependencies, each of which an extra of the package installs."""

import json
import shlex
from importlib import metadata
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

from xbackend.errors import InputError


def require_extra(module: str, extra: str, user: str) -> None:
    """`user` is the key or option that needs `module`, which is not imported here."""
    if find_spec(module) is None:
        raise InputError(f"{user} needs {module}, which is not installed. {how_to_install(extra)}.")


def how_to_install(extra: str) -> str:
    """With a command that names where this copy came from, since no package index has xbackend."""
    advice = f"Install xbackend's extra {extra}: pip install"
    origin = json.loads(metadata.distribution("xbackend").read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return f"{advice} '.[{extra}]' in its checkout"
    url = urlsplit(origin["url"])
    if versioned := origin.get("vcs_info"):
        # In this form, pip 23 refuses a URL that has no host.
        address = url._replace(netloc=url.netloc or "localhost").geturl()
        source = f"xbackend[{extra}] @ {versioned['vcs']}+{address}@{versioned['commit_id']}"
    else:
        source = f"{unquote(url.path)}[{extra}]" if url.scheme == "file" else f"xbackend[{extra}] @ {origin['url']}"
    return f"{advice} {'--editable ' * origin.get('dir_info', {}).get('editable', False)}{shlex.quote(source)}"
