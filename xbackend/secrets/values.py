"""Detects secrets that have no known prefix, by whether a value looks randomly generated.

The main measure is the mean word length, where a new word starts at each change between digits, capitals and lower
case. `LlamaBaseline2024` has long words, and `x7Kq2ZpR9vTb4LmW` has very short ones. The variable's name gives context:
the same 40 hex digits are a key in `WANDB` and a hash in `GIT_COMMIT`.
"""

import re

from xbackend.secrets.names import split_name
from xbackend.secrets.patterns import DOWNLOAD_ENDING, HIDDEN

#: Under a name with one of these words, a generated value is a commit, a digest or the like.
_IDENTIFIER_WORDS = {
    "commit", "sha", "hash", "rev", "revision", "version", "digest", "checksum", "crc", "md", "id", "uuid",
    "fingerprint", "dir", "path", "home", "cache", "data", "model", "name", "project", "group", "tags",
}  # fmt: skip
#: Under a name with one of these words, `a/b@c` is a repository at a revision.
_REPOSITORY_WORDS = {
    "model", "models", "dataset", "data", "repo", "repository", "tokenizer", "checkpoint", "ckpt", "adapter", "image",
    "dir", "path",
}  # fmt: skip
#: Under a name with one of these words, whoever knows a URL's path can post to it.
_NOTIFICATION_WORDS = {
    "hook", "hooks", "notify", "notification", "alert", "alerts", "ping", "bot", "robot", "slack", "feishu", "lark",
    "dingtalk", "discord",
}  # fmt: skip
#: Under a name with one of these words, `a/b@c` is a login even if `b` is a plain word.
_DATABASE_WORDS = {"db", "database", "oracle", "ora", "sql", "conn", "connect", "connection", "userid", "user", "logon"}
#: Under a name with one of these words, a value of several words is a sentence rather than a command.
_PROSE_WORDS = {"note", "notes", "description", "comment", "comments", "message", "title"}

_LONG_KEY = re.compile(
    r"""
    (?=.*\d)
    (?: (?=.*[A-Za-z]) [A-Za-z0-9]{32,}                 # Letters and digits, as W&B's keys are.
      | (?=.*[A-Z]) (?=.*[a-z]) \w [A-Za-z0-9+/]{39}    # 40 characters of Base64, as AWS's are.
    ) =*
    """,
    re.VERBOSE,
)
#: Matches a UUID, which may have a prefix such as `key_`.
_UUID = re.compile(r"\w{8,}+(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_LETTERS_AND_DIGITS = re.compile(r"[A-Za-z0-9]{16,}+")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
#: An unbroken run of this many letters and digits counts as a key, whatever its mean word length.
_CERTAIN_KEY_LENGTH = 32
#: Generated keys change between digits, capitals and small letters more often than this, and names less often.
_MAX_KEY_WORD_LENGTH = 3.5
#: A value that is one word needs more evidence, since a run's name may be as terse as lr2e5Bs128Seq4096.
_MAX_BARE_KEY_WORD_LENGTH = 2.1

#: A command-line argument that is long enough to be a key.
_KEY_ARGUMENT = re.compile(r"[\w+=-]{20,}")
_SHORT_FLAG_WITH_PASSWORD = re.compile(
    r"""
    (?:^|\s) -[kpPasw] [ =] ['"]?
    (?=\S{0,99}\d) (?=\S{0,99}[a-z]) (?=\S{0,99}[A-Z])  # The argument has digits, small letters and capitals,
    [^\s/._-]{8,}+ (?!\S)                               # and none of the separators of a path or a name.
    """,
    re.VERBOSE,
)
#: What follows the `@` in `owner/name@revision`: a branch, a version such as `v1.2`, a commit or a digest.
_REVISION = r"main|master|dev|latest|v?\d[\w.-]*|[0-9a-f]{7,}|(?:refs/|sha256:).*"
#: Oracle's user/password@database.
_DATABASE_LOGIN = re.compile(rf"\w++/(?P<password>[^\s/@]++)@(?!(?:{_REVISION})$)\S+")
_PLAIN_WORDS = re.compile(r"[a-z_-]+")
#: Matches a hash that is labelled as one, such as `commit 3f2a9c1`.
_NAMED_COMMIT = re.compile(r"\b(?:commit|revision|sha|hash):? +[0-9a-f]{7,64}\b", re.IGNORECASE)

_URL = re.compile(r"(?P<origin>https?://[^\s/?\"'`]++)(?P<path>[^\s\"'`]*+)")
_URL_PART = re.compile(r"[\w-]++")
#: In a URL, these prefixes are followed by a commit or a digest, which is not secret.
_COMMIT_PREFIXES = ("@", "/commit/", "/resolve/", "/blob/", "/tree/", "/raw/", "/archive/", "sha256:", "sha256=")


def has_secret_value(name: str, value: str) -> bool:
    """Return whether a variable's value looks like a secret, taking its name into account.

    The first rule that applies wins:

    1. A database login, or a URL under a name such as `SLACK_HOOK`, is secret.
    2. Nothing else is secret under the name of an identifier, such as `GIT_COMMIT` or `RUN_ID`.
    3. A value that is one UUID or one generated key is secret.
    4. A command with a generated key among its arguments is secret, unless the name says that the value is prose.
    """
    words = split_name(name)
    if _is_database_login(value, words):
        return True
    if _is_endpoint_url(value) and not _NOTIFICATION_WORDS.isdisjoint(words):
        return True
    if not _IDENTIFIER_WORDS.isdisjoint(words):
        return False
    if _is_bare_key(value):
        return True
    return _PROSE_WORDS.isdisjoint(words) and _has_key_argument(_NAMED_COMMIT.sub("commit", value))


def _is_database_login(value: str, name_words: list[str]) -> bool:
    """Return whether the value is `user/password@database`. A repository or a metric like `eval/pass@k` is not."""
    login = _DATABASE_LOGIN.fullmatch(value)
    if login is None or not _REPOSITORY_WORDS.isdisjoint(name_words):
        return False
    return not _PLAIN_WORDS.fullmatch(login["password"]) or not _DATABASE_WORDS.isdisjoint(name_words)


def is_long_key(name: str, value: str) -> bool:
    """Return whether the value is 32 or more generated characters, and the name does not suggest a hash or an id."""
    return bool(_LONG_KEY.fullmatch(value)) and _IDENTIFIER_WORDS.isdisjoint(split_name(name))


def mask_keys_in_urls(text: str) -> str:
    """Return the text with `***` for each generated key in the path or the query of a URL, whatever its host."""
    return _URL.sub(_mask_keys_in_url, text)


def _mask_keys_in_url(url: re.Match[str]) -> str:
    """Return one URL with each generated-looking part masked, except for commit hashes and digests."""
    path = url["path"]

    def mask_if_key(part: re.Match[str]) -> str:
        is_commit = path.endswith(_COMMIT_PREFIXES, 0, part.start())
        if _looks_generated(part[0]) and not is_commit:
            return HIDDEN
        return part[0]

    return url["origin"] + _URL_PART.sub(mask_if_key, path)


def _is_endpoint_url(value: str) -> bool:
    """Return whether the value is a URL with a path, other than that of a file to download."""
    url = _URL.match(value)
    if url is None or url["path"] in ("", "/"):
        return False
    return "?" in url["path"] or re.search(DOWNLOAD_ENDING, url["path"]) is None


def _is_bare_key(value: str) -> bool:
    """Return whether the whole value is a UUID or a generated key."""
    if _LONG_KEY.fullmatch(value) or _UUID.fullmatch(value):
        return True
    is_mixed_case = value not in (value.lower(), value.upper())
    if not is_mixed_case or not _LETTERS_AND_DIGITS.fullmatch(value):
        return False
    return _mean_word_length(value) < _MAX_BARE_KEY_WORD_LENGTH


def _has_key_argument(value: str) -> bool:
    """Return whether a value of several words, such as any program's command, has a generated key among them."""
    arguments = [argument.strip("\"'") for argument in value.split()]
    if len(arguments) < 2:
        return False
    if _SHORT_FLAG_WITH_PASSWORD.search(value):
        return True
    return any(_KEY_ARGUMENT.fullmatch(argument) and _looks_generated(argument) for argument in arguments)


def _looks_generated(text: str) -> bool:
    """Return whether the text has a UUID, or a long run of letters and digits that does not read as words."""
    if _UUID.match(text):
        return True
    for run in _LETTERS_AND_DIGITS.findall(text):
        if len(run) >= _CERTAIN_KEY_LENGTH or _mean_word_length(run) < _MAX_KEY_WORD_LENGTH:
            return True
    return False


def _mean_word_length(run: str) -> float:
    """Return the mean length of the words and numbers in an alphanumeric string. `runAb12` has `run`, `Ab`, `12`."""
    return len(run) / len(_WORD_OR_NUMBER.findall(run))
