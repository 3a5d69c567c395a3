"""Finds text files that contain credentials, so that a model is not trained on them.

This catches stray files such as `token.txt`, `cookies.txt` or a list of two-factor recovery codes. It does not scan the
documents inside large files or tables.
"""

import re
from collections.abc import Sequence

from xbackend.data.corpus.compression import translate_read_errors
from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.data.corpus.file_names import FORMAT_BY_EXTENSION, Format
from xbackend.data.corpus.previews import read_first_lines
from xbackend.errors import InputError
from xbackend.files.text import decode
from xbackend.secrets import has_credential, is_secret

#: A larger file is only checked for cookies, in its first lines, so that listing a corpus stays fast.
_MAX_SEARCHED_BYTES = 1 << 13
#: Matches what could be an access token or the header of a private key.
_LONG_WORD = re.compile(r"(?<![\w.-])[\w.-]{20,}+|-----BEGIN [A-Z ]+-----", re.ASCII)
#: Manuals show the form of a token with words like `AKIAIOSFODNN7EXAMPLE` or `hf_xxxxxxxx`.
_PLACEHOLDER = re.compile(r"example|x{8}", re.IGNORECASE)
#: Matches a line like `NAME=value`, `export NAME="value"` or `name: value`.
_SETTING = re.compile(r"""(?:export )?(?P<name>[\w.-]+) *[=:] *["']?(?P<value>[^\s"']+)["']?""")
#: A line of the `cookies.txt` that browsers, curl and yt-dlp write: host, flag, path, flag, expiry, name and value.
_COOKIE = re.compile(r"\S+\t(?:TRUE|FALSE)\t/\S*\t(?:TRUE|FALSE)\t[\d.]*\t")
#: Matches a line of recovery codes, such as `a1b2c-9f8e7`, `3. 1234 5678` or `1. 123456   2. 654321`.
_CODE_LINE = re.compile(
    r"""
    (?:\d\d?[.)]|[*-])?            # An optional list marker.
    (?=.*\d)                       # The rest of the line has a digit.
    (?:
        [\s-]*[A-Za-z0-9]{4,16}+   # One group of characters,
        (?:\s+\d\d?[.)])?          # and the list marker of a second column, if any.
    ){1,4}
    """,
    re.VERBOSE,
)
#: The format of GitHub's recovery codes, whose file has no heading.
_BARE_CODE = re.compile(r"[0-9a-f]{5}-[0-9a-f]{5}")
_NAME_OF_CODES = re.compile(r"(?:recovery|backup|scratch|2fa|mfa)[-_ ]?(?:verification )?codes|恢复码|备用码", re.I)
_MIN_CODES = 4
_LONGEST_CODE_LINE = 64

#: Matches one word that ends its line, and may be in quotes or backticks.
_LAST_WORD = r"""[ \t*`"']*+(?P<value>[^\s`"']++)[`"']?[ \t\r]*+$"""
#: Matches `password: VALUE`, also in Markdown. U+FF1A is the full-width colon of Chinese text.
_LABELLED_PASSWORD = re.compile(
    rf"(?:pass(?:word|wd|phrase|code)|\bpwd|密码|密碼|口令)[ *]*+[:=\uff1a]{_LAST_WORD}", re.IGNORECASE | re.MULTILINE
)
#: Matches `any label: VALUE`, and a line that is only `VALUE`.
_ANY_VALUE = re.compile(rf"^(?:[^\n:=\uff1a]*+[:=\uff1a])?{_LAST_WORD}", re.MULTILINE)
#: Matches the password in `postgresql://user:VALUE@host`.
_PASSWORD_IN_URL = re.compile(r"://[^\s/:@]*+:(?P<value>[^\s/@]++)@")
_NAME_OF_PASSWORDS = re.compile(
    r"(?<![a-z])(?:password|passwd|secret|credential|login|account)s?(?![a-z])|密[码碼]", re.I
)
#: Matches 8 or more characters with both letters and digits. Brackets and slashes are excluded, as signs of code.
_PASSWORD = re.compile(r"(?=.*[A-Za-z])(?=.*\d)[\w!#$%&*+=?@^~.-]{8,128}", re.ASCII)
#: Manuals write these in place of a real password: `$DB_PASS_2`, `password123`.
_EXAMPLE_PASSWORD = re.compile(r"^\$\w+$|pass|secret|example|change|your|x{4}", re.IGNORECASE)


def is_credential_file(file: CorpusFile, encoding: str) -> bool:
    """Whether the file is a cookie file of any size, or a short text file that contains a secret."""
    is_text = FORMAT_BY_EXTENSION.get(file.path.suffix.lower(), Format.TEXT) is Format.TEXT
    if not is_text or not file.size:
        return False
    if file.size > _MAX_SEARCHED_BYTES:
        return _are_cookies(read_first_lines(file.path, encoding))

    with translate_read_errors(file.path):
        content = file.path.read_bytes()
    try:
        text = decode(content, file.path, encoding)
    except InputError:
        return False  # The file is compressed, or its encoding error is reported later, when it is tokenized.
    return _contains_secret(file.stem, text.strip())


def _are_cookies(lines: Sequence[str]) -> bool:
    """Whether most of the lines, not counting comments, are cookie entries."""
    entries = [line for line in lines if not line.startswith("# ")]
    cookies = [line for line in entries if _COOKIE.match(line)]
    return 2 * len(cookies) > len(entries)


def _are_recovery_codes(file_name: str, lines: Sequence[str]) -> bool:
    """Whether several lines are codes, and either the file says what they are for, or they have GitHub's form."""
    codes = [line for line in lines if len(line) <= _LONGEST_CODE_LINE and _CODE_LINE.fullmatch(line)]
    if len(codes) < _MIN_CODES:
        return False
    if any(_NAME_OF_CODES.search(text) for text in (file_name, *lines)):
        return True
    return all(_BARE_CODE.fullmatch(line) for line in lines)


def _contains_password(file_name: str, text: str) -> bool:
    """Whether the text has a realistic password after a label such as `password:`, or inside a URL.

    In a file named like `passwords.txt`, a value counts under any label, and on a line of its own.
    """
    patterns = [_LABELLED_PASSWORD, _PASSWORD_IN_URL]
    if _NAME_OF_PASSWORDS.search(file_name):
        patterns.append(_ANY_VALUE)

    for pattern in patterns:
        for match in pattern.finditer(text):
            if _PASSWORD.fullmatch(match["value"]) and not _EXAMPLE_PASSWORD.search(match["value"]):
                return True
    return False


def _contains_secret(file_name: str, text: str) -> bool:
    """Whether a short text file is, or contains, a credential.

    That is so if any of these is true:

    - It contains a token of a known format, such as `hf_...`, or a private key.
    - It contains a password, as in `password: Xk3fP9qLm2Zt`.
    - It is a cookie file or a list of recovery codes.
    - It is a single word that is secret by its own form or by the file's name, as in `password.txt`.
    - It consists only of settings, and one of those is secret: `API_KEY=...`.
    """
    long_words = [word for word in _LONG_WORD.findall(text) if not _PLACEHOLDER.search(word)]
    if any(map(has_credential, long_words)) or _contains_password(file_name, text):
        return True

    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if _are_cookies(lines) or _are_recovery_codes(file_name, lines):
        return True

    is_one_word = text.isascii() and len(text.split(maxsplit=1)) == 1
    if is_one_word and not _SETTING.fullmatch(text):
        return is_secret(file_name, text)

    if not all(_SETTING.fullmatch(line) for line in lines if not line.startswith("#")):
        return False
    return any(is_secret(setting["name"], setting["value"]) for setting in _SETTING.finditer(text))
