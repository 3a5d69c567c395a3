"""Decides from its name whether an environment variable or a command-line flag contains a secret.

Names are matched by whole words, so that TOKEN is not found in TOKENIZERS. Flags need more evidence than variables,
since trainers have many flags such as `--pad-token` and `--input-key`.
"""

import re

#: A value that only turns something on or off is not a secret, whatever its name.
SWITCH_VALUES = {"0", "1", "true", "false", "yes", "no", "on", "off"}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_MAX_NAME_LENGTH = 200
#: The shell's own variables for folders.
_SHELL_FOLDERS = ("PWD", "OLDPWD")

#: These words mean a secret in any name.
_SECRET_WORDS = {
    "secrets", "credential", "credentials", "creds", "authorization", "cookie", "cookies", "bearer", "jwt", "webhook",
}  # fmt: skip
#: These also mean a secret at the end of a longer word, as in PGPASSWORD.
_SECRET_ENDINGS = (
    "secret", "password", "passwd", "passphrase", "passcode", "pswd", "sshpass", "dbpass", "pgpass", "sqlpass",
    "userpass", "proxypass", "smtppass", "mailpass", "ftppass", "storepass", "keypass", "apikey", "accesskey",
    "secretkey", "authkey", "sendkey", "appkey", "accountkey", "privatekey", "licensekey",
)  # fmt: skip
#: These words mean a secret when they are the whole name.
_SECRET_ALONE = {"token", "key", "auth", "ak", "sk"}

#: In a flag, these words mean a secret only directly after one of `_SERVICE_WORDS`, as in `--hf-token`.
_SECRET_AFTER_SERVICE = {"token", "tokens", "key", "keys", "auth", "ak", "sk"}
_SERVICE_WORDS = {
    "hf", "huggingface", "hub", "auth", "oauth", "access", "api", "app", "wandb", "private", "session", "security",
    "refresh", "license", "github", "gh", "gitlab", "modelscope", "ms", "swanlab", "comet", "neptune", "mlflow",
    "openai", "aws", "obs", "oss", "s", "sdk", "client", "service", "bot", "slack",
}  # fmt: skip
#: These words mean a secret in a variable's name, but not in a flag's.
_SECRET_IN_VARIABLE = {
    "key", "auth", "pass", "pwd", "pw", "psw", "psk", "cred", "login", "pat", "ak", "sk", "aksk", "sas", "dsn", "sig",
    "signature", "headers",
}  # fmt: skip
#: Next to one of these words, `token`, `key` or `pass` has its machine learning meaning, as in MAX_TOKEN_LEN.
_MODEL_WORDS = {
    "max", "min", "num", "per", "len", "length", "limit", "count", "size", "eos", "bos", "eod", "pad", "unk", "mask",
    "sep", "cls", "special", "image", "placeholder", "trigger", "text", "json", "caption", "prompt", "label", "column",
    "heads", "dispatcher", "drop", "loss", "budget", "forward", "backward", "at",
}  # fmt: skip

#: A name that ends in one of these words describes a secret without containing it, as in HF_TOKEN_PATH.
_METADATA_SUFFIXES = {
    "file", "path", "dir", "sock", "type", "mode", "method", "name", "timeout", "region", "node", "nodes", "host",
    "shell",
}  # fmt: skip
#: After a preposition, such an ending says what the secret is for, as in HF_TOKEN_FOR_DIR.
_PREPOSITIONS = {"for", "of", "to", "with"}

#: A name that ends in one of these words is a setting where its value is a small number, as in NCCL_PAT_ENABLE=2.
_NUMBERED_SETTINGS = {
    "enable", "enabled", "disable", "disabled", "level", "version", "threshold", "retries", "interval", "seconds",
    "ttl", "port",
}  # fmt: skip
_MAX_SETTING_DIGITS = 5
#: Before `key`, these words mean a lookup key, as in CACHE_KEY. A value that matches `_ACCESS_KEY` is still secret.
_LOOKUP_WORDS = {
    "cache", "sort", "partition", "group", "primary", "foreign", "index", "lookup", "metric", "split", "shard",
    "routing", "run",
}  # fmt: skip
_ACCESS_KEY = re.compile(r"[A-Za-z0-9+/=]{16,}")


def split_name(name: str) -> list[str]:
    """Split a name in any style, such as `HF_TOKEN`, `--api-key` or `apiToken`, into lower-case words."""
    return [word.lower() for word in _WORD.findall(name[:_MAX_NAME_LENGTH])]


def has_secret_name(name: str) -> bool:
    """Return whether a variable's name, or a flag with its leading hyphens, implies a secret.

    The first rule that applies wins:

    1. The last word describes a secret, as in `PASSWORD_FILE`: not secret.
    2. Any word is unambiguous, as in `PGPASSWORD`, or the whole name is like `TOKEN`: secret.
    3. A word such as `token` or `key` is judged by its neighbours: `HF_TOKEN` is secret, and `EOS_TOKEN` is not.
    """
    words = split_name(name)
    if not words or name in _SHELL_FOLDERS:
        return False
    if words[-1] in _METADATA_SUFFIXES and _word_before_last(words) not in _PREPOSITIONS:
        return False

    if any(word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS) for word in words):
        return True
    if len(words) == 1 and words[0] in _SECRET_ALONE:
        return True
    return _has_secret_word_in_context(words, is_flag=name.startswith("--"))


def _has_secret_word_in_context(words: list[str], *, is_flag: bool) -> bool:
    """Return whether a word such as `token` or `key` means a secret, given the words on either side of it."""
    previous_words = ["", *words[:-1]]
    next_words = [*words[1:], ""]
    for before, word, after in zip(previous_words, words, next_words, strict=True):
        if before in _MODEL_WORDS or after in _MODEL_WORDS:
            continue
        if before in _SERVICE_WORDS and word in _SECRET_AFTER_SERVICE:
            return True
        if not is_flag and (word in _SECRET_IN_VARIABLE or word.endswith("token")):
            return True
    return False


def is_plain_setting(name: str, value: str) -> bool:
    """Return whether a name that looks secret is really an ordinary setting, given its value.

    Examples are `NCCL_PAT_ENABLE=2` and `CACHE_KEY=v3`. A short value alone proves nothing, since passwords can be
    short. `name` must contain at least one word.
    """
    words = split_name(name)
    if words[-1] in _NUMBERED_SETTINGS:
        return value.isdigit() and len(value) <= _MAX_SETTING_DIGITS

    is_lookup_key = words[-1] == "key" and _word_before_last(words) in _LOOKUP_WORDS
    if not is_lookup_key:
        return False
    rest_of_name = "_".join(words[:-1])
    return not has_secret_name(rest_of_name) and not _ACCESS_KEY.fullmatch(value)


def _word_before_last(words: list[str]) -> str:
    return words[-2] if len(words) > 1 else ""
