"""Short files beside a corpus that hold an access token or a password, which a model must not learn."""

import re
from collections.abc import Sequence

from xbackend.data.corpus.compression import naming_read_errors
from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.data.corpus.file_names import FORMAT_BY_ENDING, Format
from xbackend.errors import InputError
from xbackend.files.text import decode
from xbackend.secrets import has_credential, is_secret

#: Longer files are not searched, so that listing a corpus does not read it.
_MAX_SEARCHED_BYTES = 1 << 13
_LONG_WORD = re.compile(r"(?<![\w.-])[\w.-]{20,}+|-----BEGIN [A-Z ]+-----", re.ASCII)
#: A file of nothing but lines like `NAME=value`, `export NAME="value"` or `name: value`.
_SETTING = re.compile(r"""(?:export )?(?P<name>[\w.-]+) *[=:] *["']?(?P<value>[^\s"']+)["']?""")


def leave_out_credential_files(files: Sequence[CorpusFile], encoding: str) -> None:
    """Leave out each short text file that has an access token in it, or that is nothing but a key or a password."""
    for file in files:
        is_text = FORMAT_BY_ENDING.get(file.path.suffix.lower(), Format.TEXT) is Format.TEXT
        if not is_text or not 0 < file.size <= _MAX_SEARCHED_BYTES:
            continue
        with naming_read_errors(file.path):
            content = file.path.read_bytes()
        try:
            text = decode(content, file.path, encoding)
        except InputError:
            continue  # Reading the file's documents decompresses it, or says what is wrong with it.
        if _holds_secret(file.bare_name, text.strip()):
            file.left_out_reason = "it holds a secret"


def _holds_secret(file_name: str, text: str) -> bool:
    """Whether the text has a known kind of token, is a lone key or password, or is settings with a secret one."""
    if any(has_credential(word) for word in _LONG_WORD.findall(text)):
        return True

    is_one_word = text.isascii() and len(text.split(maxsplit=1)) == 1
    if is_one_word and not _SETTING.fullmatch(text):
        return is_secret(file_name, text)

    lines = [line.strip() for line in text.splitlines() if line and not line.startswith("#")]
    if not all(_SETTING.fullmatch(line) for line in lines):
        return False
    return any(is_secret(setting["name"], setting["value"]) for setting in _SETTING.finditer(text))
