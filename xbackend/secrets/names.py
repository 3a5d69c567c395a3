"""Judging by its name whether a variable or a flag holds a secret.

A name is judged by its whole words, so that TOKEN is not found in TOKENIZERS.
"""

import re


def word_set(words: str) -> frozenset[str]:
    """Return the words of a text, which is the most readable way to write a long list of them."""
    return frozenset(words.split())


#: A value that only turns something on or off is no secret, whatever its name.
SWITCH_VALUES = word_set("0 1 true false yes no on off")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LONGEST_NAME = 200
#: The shell's own variables for folders.
_SHELL_FOLDERS = ("PWD", "OLDPWD")

#: These words mean a secret in any name.
_SECRET_WORDS = word_set("secrets credential credentials creds authorization cookie cookies bearer jwt webhook")
#: These also mean a secret at the end of a longer word, as in PGPASSWORD.
_SECRET_ENDINGS = tuple(
    word_set("""
    secret password passwd passphrase passcode pswd
    sshpass dbpass pgpass sqlpass userpass proxypass smtppass mailpass ftppass storepass keypass
    apikey accesskey secretkey authkey sendkey appkey accountkey privatekey licensekey
    """)
)
#: These words mean a secret when they are the whole name.
_SECRET_ALONE = word_set("token key auth ak sk")

#: A trainer has tokens and keys of its own, so in a flag they are secret only after the name of a service.
_SECRET_AFTER_SERVICE = word_set("token tokens key keys auth ak sk")
_SERVICE_WORDS = word_set("""
    hf huggingface hub auth oauth access api app wandb private session security refresh license github gh gitlab
    modelscope ms swanlab comet neptune mlflow openai aws obs oss s sdk client service bot slack
    """)
#: These words mean a secret in a variable's name, but not in a flag's.
_SECRET_IN_VARIABLE = word_set("key auth pass pwd pw psw psk cred login pat ak sk aksk sas dsn sig signature headers")
#: Beside one of these words, a token, a key or a pass is the model's, as in MAX_TOKEN_LEN.
_MODEL_WORDS = word_set("""
    max min num per len length limit count size eos bos eod pad unk mask sep cls special image placeholder trigger
    text json caption prompt label column heads dispatcher drop loss budget forward backward at
    """)

#: A name that ends in one of these words says where a secret is or how it is used, and holds none.
_ABOUT_A_SECRET = word_set("file path dir sock type mode method name timeout region node nodes host shell")
#: After a preposition, such an ending says what the secret is for, as in HF_TOKEN_FOR_DIR.
_PREPOSITIONS = word_set("for of to with")

#: A name that ends in one of these words is a setting where its value is a small number, as in NCCL_PAT_ENABLE=2.
_NUMBERED_SETTINGS = word_set(
    "enable enabled disable disabled level version threshold retries interval seconds ttl port"
)
_MOST_DIGITS_OF_A_SETTING = 5
#: Before `key`, these words name what something is looked up by. A cache's access key is told by its value.
_LOOKUP_WORDS = word_set("cache sort partition group primary foreign index lookup metric split shard routing run")
_ACCESS_KEY = re.compile(r"[A-Za-z0-9+/=]{16,}")


def name_words(name: str) -> list[str]:
    """Split a name in any style, such as `HF_TOKEN`, `--api-key` or `apiToken`, into lower-case words."""
    return [word.lower() for word in _WORD.findall(name[:_LONGEST_NAME])]


def has_secret_name(name: str) -> bool:
    """Return whether the name of a variable, or of a flag with its hyphens, says that it holds a secret."""
    words = name_words(name)
    if not words or name in _SHELL_FOLDERS:
        return False
    if words[-1] in _ABOUT_A_SECRET and _word_before_last(words) not in _PREPOSITIONS:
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
    """Return whether the value shows that a name like a secret's holds none, as in CACHE_KEY=v3.

    Being short does not show that, since passwords can be short.
    """
    words = name_words(name)
    if words[-1] in _NUMBERED_SETTINGS:
        return value.isdigit() and len(value) <= _MOST_DIGITS_OF_A_SETTING

    is_lookup_key = words[-1] == "key" and _word_before_last(words) in _LOOKUP_WORDS
    if not is_lookup_key:
        return False
    rest_of_name = "_".join(words[:-1])
    return not has_secret_name(rest_of_name) and not _ACCESS_KEY.fullmatch(value)


def _word_before_last(words: list[str]) -> str:
    return words[-2] if len(words) > 1 else ""
