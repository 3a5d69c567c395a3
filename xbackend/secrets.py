"""Telling secrets by their names and by their values, to keep them out of scripts, job files and messages.

Every pattern here takes time in proportion to its text, which may be a whole line of a stranger's file.
"""

import functools
import os
import re
from collections.abc import Iterable, Mapping

HIDDEN = "***"
#: Lists the names in the running job's `[env]` whose values its folder must not hold.
UNRECORDED_NAMES = "XB_JOB_UNRECORDED"
#: A shorter value, like `true`, cannot be told from the text around it.
_SHORTEST_SOUGHT = 8
_LONGEST_NAME = 200
_LONGEST_SETTING_DIGITS = 5


def _set_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


# A name is judged by its words, so that TOKEN is not found in TOKENIZERS.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
#: These mean a secret in any name. The endings also count when joined to another word, as in PGPASSWORD.
_SECRET_WORDS = _set_of("secrets credential credentials creds authorization cookie cookies bearer jwt webhook")
_SECRET_ENDINGS = (
    *("secret", "password", "passwd", "passphrase", "passcode", "pswd"),
    *(f"{owner}pass" for owner in ("ssh", "db", "pg", "sql", "user", "proxy", "smtp", "mail", "ftp", "store", "key")),
    *(f"{kind}key" for kind in ("api", "access", "secret", "auth", "send", "app", "account", "private", "license")),
)
#: These mean a secret in a variable's name, unless one of the model's words stands next to them.
_LIKELY_WORDS = _set_of("key auth pass pwd pw psw psk cred login pat ak sk aksk sas dsn sig signature headers")
_MODEL_WORDS = _set_of("""
    max min num per len length limit count size eos bos eod pad unk mask sep cls special image placeholder trigger
    text json caption prompt label column heads dispatcher drop loss budget forward backward at
    """)
#: A trainer has tokens and keys of its own, so a flag's are secret only after one of these, or alone.
_SERVICE_WORDS = _set_of("""
    hf huggingface hub auth oauth access api app wandb private session security refresh license github gh gitlab
    modelscope ms swanlab comet neptune mlflow openai aws obs oss s sdk client service bot slack
    """)
#: A name that ends in one of these says where a secret is or how it is used, and holds none.
_ABOUT_A_SECRET = _set_of("file path dir sock type mode method name timeout region node nodes host shell")
#: A name that ends in one of these is a setting where its value is a small number, as in NCCL_PAT_ENABLE=2.
_NUMBERED_SETTINGS = _set_of(
    "enable enabled disable disabled level version threshold retries interval seconds ttl port"
)
#: Before `key`, these name what something is looked up by. A cache's access key is told by its value.
_LOOKUP_WORDS = _set_of("cache sort partition group primary foreign index lookup metric split shard routing run")
_ACCESS_KEY = re.compile(r"[A-Za-z0-9+/=]{16,}")
#: After one of these, such an ending says what the secret is for, as in HF_TOKEN_FOR_DIR.
_PREPOSITIONS = _set_of("for of to with")
_SWITCHES = frozenset(("0", "1", "true", "false", "yes", "no", "on", "off"))

_TOKEN_SHAPES = (
    r"(?:hf|api_org|gh[pousr]|npm)_[A-Za-z0-9]{30,}",
    r"[sr]k_live_[A-Za-z0-9]{20,}",
    r"(?:github_pat|wandb_v1|dckr_pat)_[A-Za-z0-9][\w-]{19,}",
    r"(?:glpat-|nvapi-|xox[abeprs]-|pypi-AgE)[\w-]{20,}",
    # A long run of letters and digits, or a maker's own word, tells a key from a name like sk-telecom_dialogues.
    r"sk-(?:[a-z0-9]{1,12}-){0,2}(?=[A-Za-z]{0,64}\d|[A-Za-z]{40})[A-Za-z0-9]{20}[\w-]*",
    r"sk-(?:proj|svcacct|admin|ant-[a-z]{3,5}\d\d)-[\w-]{40,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"(?:LTAI|AKID)[A-Za-z0-9]{16,}",
    r"(?:AIza|ya29\.)[\w-]{30,}",
    r"local-[0-9a-f]{40}",
    r"ms-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    r"eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*",
)
_QUERY_NAMES = r"(?:[\w-]{0,40}(?:token|secret|password|signature|credential|api[_-]?key|key-?id)|key|sig|auth|pwd)"
#: What is a secret wherever it stands, as the group `secret`.
_CREDENTIALS = (
    re.compile(rf"(?<![\w/.-])(?P<secret>{'|'.join(_TOKEN_SHAPES)})"),
    # A login after a scheme. A password may have a slash or an @ in it, but a port is no password.
    re.compile(r"://(?P<secret>[^\s/]{1,300}|[^\s/:]{1,100}:(?!\d+/)\S{1,200})@(?!sha256:)"),
    # A login without a scheme, as proxies take it. DeepSpeed's a:0,1@b, an image's digest and Slurm's B:USR1@300
    # look alike.
    re.compile(
        r"(?<![\w/:.@%+\\-])(?!mailto:)(?P<secret>\w[\w.%+\\@-]{0,99}+:(?!//|\d+,[\d,]+@)\S{1,200})"
        r"@(?!sha256:|\d++(?![\w-]|\.\d))[\w\[]"
    ),
    re.compile(rf"[?&]{_QUERY_NAMES}=(?P<secret>[^\s&\"'`]+)", re.IGNORECASE),
    re.compile(r"(?:hooks\.slack\.com/services|/bot/v2/hook|/api/webhooks)/(?P<secret>[\w/-]+)"),
    re.compile(r"(?:/bot|(?<![\w.-]))(?P<secret>\d{6,12}:AA[\w-]{28,})"),  # Telegram's.
)
#: Whatever it begins like, this is no token.
_FILE_NAME = re.compile(r"[\w-]++(?:\.\w{1,12}+)++")
#: What the words before it show to be a secret, in a command or a header.
_ANNOUNCED = (
    re.compile(r"\b(?:authorization[\"']?[:=] *[\"']?\w+|(?-i:Bearer)) +(?P<secret>[^\s\"'`]+)", re.IGNORECASE),
    re.compile(r"\b(?:wandb|swanlab) +login +(?:-\S+ +){0,3}(?P<secret>[^\s\"'`-]\S{15,})"),
    re.compile(r"(?:\blogin\b.{0,200}? -p|\bsshpass -p|\bcurl\b.{0,200}? (?:-u|--user)) +(?P<secret>\S+)"),
    re.compile(r"(?<![\w-])(?:-[uU]|--user|--proxy-user)[ =][\"']?(?!\d+:\d)(?P<secret>[\w.@\\-]{1,100}+:[^\s\"']+)"),
    re.compile(r"(?:\bredis-cli\b.{0,200}? -a +|\b(?:mysql|mariadb)\w{0,8}\b.{0,200}? -p)(?P<secret>[^\s)`]+)"),
)
#: Programs that take a password or a key after a short flag, by that flag. Elsewhere `-p` is a port and `-k` a column.
_PROGRAMS_BY_PASSWORD_FLAG = {
    "-k": "swanlab ossutil obsutil coscli tosutil openssl",
    "-t": "ossutil obsutil tosutil",
    "-s": "coscmd",
    "-p": "sshpass mongo mongosh mongodump mongorestore mongoexport mongoimport beeline cqlsh 7z 7za 7zz rar unrar",
    "-P": "sqlcmd bcp isql zip unzip ipmitool mosquitto_pub mosquitto_sub",
    "-w": "ldapsearch ldapadd ldapmodify",
    "-b": "curl",
}
#: One argument of a command, quoted or not.
_ARGUMENT = r"""(?P<secret>"[^"\n]++"|'[^'\n]++'|[^\s)`]++)"""
#: The arguments between a program's name and a later one of the same command.
_SAME_COMMAND = r"[^;|&\n]{0,400}?"


def _password_flag_pattern(flag: str, programs: str) -> re.Pattern[str]:
    names = "|".join(programs.split())
    return re.compile(rf"\b(?:{names})(?:64|\.exe)?(?= ){_SAME_COMMAND} {flag}(?:=| *+){_ARGUMENT}")


#: Passwords in commands, where the program's name or the argument's position shows them.
_IN_COMMANDS = (
    *(_password_flag_pattern(flag, programs) for flag, programs in _PROGRAMS_BY_PASSWORD_FLAG.items()),
    re.compile(rf"\b(?:mcli|mc) (?:alias set|config host add)(?: +\S++){{3}} +{_ARGUMENT}"),
    re.compile(rf"\bqshell account +\S++ +{_ARGUMENT}"),
    re.compile(
        rf"\b(?:(?:configure|config) (?:set|create|update)|machine \S++ login|ngrok) {_SAME_COMMAND}"
        rf"(?<![a-z])(?:secret(?:_access)?_key|secret|pass|password|(?:auth)?[Tt]oken|api[_-]key) +{_ARGUMENT}"
    ),
    re.compile(rf"(?<![\w-])(?:--pass|-pass(?:in|out|word)?|-storepass|-keypass)[ =]+{_ARGUMENT}"),
    re.compile(r"\bhtpasswd +-\w{0,9}b\w{0,9}(?: +\S++){2} +(?P<secret>\S++)"),
    re.compile(rf"\b(?:smbclient|lftp) {_SAME_COMMAND}-[uU] *+[^\s%,]{{1,100}}+[%,]{_ARGUMENT}"),
    re.compile(rf"\becho +(?:-n +)?{_ARGUMENT} *\|{_SAME_COMMAND}(?:sudo -S|-stdin|--with-token|kinit|passwd)\b"),
    re.compile(r"(?:-H|--header)[ =][\"'][\w-]{0,40}(?i:key|token|secret|cookie|auth): *(?P<secret>[^\"'\n]++)"),
    # Oracle's user/password@database, which is told from a hub's owner/name@revision by its client or its address.
    re.compile(rf"\b(?:sqlplus|sqlldr|expdp|impdp|rman|jdbc:oracle){_SAME_COMMAND}[ :=]\w++/(?P<secret>[^\s@]++)"),
    re.compile(r"(?<![\w/.-])\w{1,100}+/(?P<secret>[^\s/@]{1,200}+)@(?!sha256:)(?://|\(|[\w.-]{1,200}+:\d)"),
)
#: A whole value of the form user/password@database, unless a revision follows the `@`.
_DATABASE_LOGIN = re.compile(
    r"\w++/[^\s/@]++@(?!(?:main|master|dev|latest|v?\d[\w.-]*|[0-9a-f]{7,}|(?:refs/|sha256:).*)$)\S+"
)
_REPOSITORY_WORDS = _set_of(
    "model models dataset data repo repository tokenizer checkpoint ckpt adapter image dir path"
)

#: Services whose URLs are keys in themselves: whoever knows the path can post to it.
_NOTIFICATION_HOSTS = (
    r"hc-ping\.com|ntfy\.sh|api\.day\.app|(?:ftqq|ft07|ifttt)\.com|pushplus\.plus|cronitor\.link|nosnch\.in"
)
_IN_NOTIFICATION_URLS = (
    re.compile(rf"\b(?:{_NOTIFICATION_HOSTS})/(?P<secret>[^\s\"'`]++)"),
    re.compile(r"://(?:[\w-]{1,63}\.){0,4}(?:web)?hooks?\.[\w.:-]{1,200}+/(?P<secret>[^\s\"'`]++)"),
    re.compile(
        r"https?://[^\s\"'`]{1,200}?/(?:[\w-]{0,20}webhook\w{0,4}|hooks?|push|ping|heartbeat|notify)/(?P<secret>[^\s\"'`]++)"
    ),
    re.compile(r"https?://[^\s\"'`]{1,200}?/(?:robot|webhook)/send\?(?P<secret>[^\s\"'`]++)"),
    # Apprise has a scheme for each service.
    re.compile(
        r"\b(?:slack|tgram|discord|dingtalk|feishu|lark|wecombot|msteams|barks?|ntfys?|pover|schan|gotifys?)://(?P<secret>[^\s\"'`]++)"
    ),
)
_URL = re.compile(r"(?P<origin>https?://[^\s/?\"'`]++)(?P<path>[^\s\"'`]*+)")
_URL_PART = re.compile(r"[\w-]++")
#: What stands before a commit's hash in a URL.
_BEFORE_COMMIT = ("@", "/commit/", "/resolve/", "/blob/", "/tree/", "/raw/", "/archive/", "sha256:", "sha256=")
_UUID = re.compile(r"\w{8,}+(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_LETTERS_AND_DIGITS = re.compile(r"[A-Za-z0-9]{16,}+")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
#: Generated keys change between digits, capitals and small letters more often than this, and names less often.
_LONGEST_MEAN_WORD_OF_A_KEY = 3.5
#: So many letters and digits without a separator are a key, however they read.
_CERTAIN_KEY_LENGTH = 32
#: In any program's command, such a flag with a word of capitals, small letters and digits after it.
_SHORT_FLAG_WITH_PASSWORD = re.compile(
    r"(?:^|\s)-[kpPasw][ =]['\"]?(?=\S{0,99}\d)(?=\S{0,99}[a-z])(?=\S{0,99}[A-Z])[^\s/._-]{8,}+(?!\S)"
)
#: Under a name with one of these, a URL with a path is one that anyone could post to.
_NOTIFICATION_WORDS = _set_of(
    "hook hooks notify notification alert alerts ping bot robot slack feishu lark dingtalk discord"
)
#: A value that is one word needs more evidence, since a run's name may be as terse as lr2e5Bs128Seq4096.
_LONGEST_MEAN_WORD_OF_A_BARE_KEY = 2.1
_KEY_ARGUMENT = re.compile(r"[\w+=-]{20,}")
#: A name and what joins it to a value: --flag VALUE, [-D]NAME=VALUE, "name": VALUE, or YAML's `name: VALUE`.
_NAMED = re.compile(
    r"""
      (?<![\w.-]) (?P<flag>--[\w.-]++) (?:=|[ \t]++(?!--)|["'],[ ]*)
    | (?<![\w.-]) (?:-D)? (?P<name>\w[\w.-]*+) (?:=|["']?[ \t]*+=[ \t]*+|["']:[ \t]*+)
    | (?:^[ \t-]*+|["']) (?P<key>\w[\w-]*+) :[ \t]++ (?=\S++[ \t]*+(?:\#|$))
    """,
    re.VERBOSE | re.MULTILINE,
)
_VALUE = re.compile(r"""\"\"\".*|'''.*|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|[^\s`]+""")
_SHORT_WORD = re.compile(r"""["']?([\w+/=]{32,200}+)["']?(?![^\s`;,])""")
#: In a message that shows what to type.
_PLACEHOLDERS = ("VALUE", "value", HIDDEN)

#: A whole value that is a key with no prefix to know it by, as W&B's and AWS's are. So is a commit, but for its name.
_RANDOM_VALUE = re.compile(r"(?=.*\d)(?:(?=.*[A-Za-z])[A-Za-z0-9]{32,}|(?=.*[A-Z])(?=.*[a-z])\w[A-Za-z0-9+/]{39})=*")
_DIGEST_WORDS = _set_of(
    "commit sha hash rev revision version digest checksum crc md id uuid fingerprint dir path home cache data model "
    "name project group tags"
)


@functools.lru_cache(maxsize=1024)  # Every message asks about every variable of the process.
def is_secret(name: str, value: str = "") -> bool:
    """Whether a variable, or a flag with its hyphens, is a secret by its name or by its value."""
    if value.lower() in _SWITCHES:
        return False
    if _has_secret_name(name) and not _is_setting(name, value):
        return True
    if _is_random_key(name, value) or _is_database_login(name, value):
        return True
    if _is_bare_key(name, value) or _is_notification_url(name, value):
        return True
    return _has_key_argument(name, value) or masked(value) != value


def has_credential(text: str) -> bool:
    """Whether a path or a name has an access token, a login or a signed URL in it."""
    if _FILE_NAME.fullmatch(text):
        return False
    return any(pattern.search(text) for pattern in _CREDENTIALS)


def masked(text: str, values: Iterable[str] = ()) -> str:
    """The text with its secrets replaced by `***`, and with each of `values` replaced too."""
    text = without_values(text, values)
    for pattern in (*_ANNOUNCED, *_CREDENTIALS, *_IN_COMMANDS, *_IN_NOTIFICATION_URLS):
        text = pattern.sub(_without_secret_group, text)
    text = _URL.sub(_without_generated_parts, text)
    return _without_named_values(text)


def without_values(text: str, values: Iterable[str]) -> str:
    """The text with each of `values` replaced by `***`."""
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return text


def secret_values(variables: Mapping[str, str]) -> list[str]:
    """The values of the secret ones among `variables`, for `masked` to find wherever a message repeats them."""
    return long_enough(value for name, value in variables.items() if is_secret(name, value))


def unrecorded_values() -> list[str]:
    """This process's secrets, and the values of its job's `[env]` that a run's folder must not hold."""
    names = os.environ.get(UNRECORDED_NAMES, "").split()
    return secret_values(os.environ) + long_enough(os.environ.get(name, "") for name in names)


def long_enough(values: Iterable[str]) -> list[str]:
    """Those of `values` that can be sought in a text."""
    return [value for value in values if len(value) >= _SHORTEST_SOUGHT]


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name[:_LONGEST_NAME])]


def _has_secret_name(name: str) -> bool:
    words = _words(name)
    if not words or name in ("PWD", "OLDPWD"):
        return False
    if words[-1] in _ABOUT_A_SECRET and _PREPOSITIONS.isdisjoint(words[-2:-1]):
        return False
    if any(word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS) for word in words):
        return True
    if words in (["token"], ["key"], ["auth"], ["ak"], ["sk"]):
        return True
    padded = ["", *words, ""]
    for before, word, after in zip(padded, words, padded[2:], strict=False):
        if before in _MODEL_WORDS or after in _MODEL_WORDS:
            continue
        if before in _SERVICE_WORDS and word in ("token", "tokens", "key", "keys", "auth", "ak", "sk"):
            return True
        if not name.startswith("--") and (word in _LIKELY_WORDS or word.endswith("token")):
            return True
    return False


def _is_setting(name: str, value: str) -> bool:
    """Whether the value shows that a name like a secret's holds none. Being short does not: passwords can be."""
    words = _words(name)
    if words[-1] in _NUMBERED_SETTINGS:
        return value.isdigit() and len(value) <= _LONGEST_SETTING_DIGITS
    is_lookup_key = words[-1] == "key" and not _LOOKUP_WORDS.isdisjoint(words[-2:-1])
    if not is_lookup_key or _has_secret_name("_".join(words[:-1])):
        return False
    return not _ACCESS_KEY.fullmatch(value)


def _is_random_key(name: str, value: str) -> bool:
    return bool(_RANDOM_VALUE.fullmatch(value)) and _DIGEST_WORDS.isdisjoint(_words(name))


def _is_database_login(name: str, value: str) -> bool:
    return bool(_DATABASE_LOGIN.fullmatch(value)) and _REPOSITORY_WORDS.isdisjoint(_words(name))


def _is_bare_key(name: str, value: str) -> bool:
    """Return whether the whole value is a UUID or a short generated key, under a name that is no identifier's."""
    if not _DIGEST_WORDS.isdisjoint(_words(name)):
        return False
    if _UUID.fullmatch(value):
        return True
    is_mixed_case = value not in (value.lower(), value.upper())
    if not is_mixed_case or not _LETTERS_AND_DIGITS.fullmatch(value):
        return False
    return _mean_word_length(value) < _LONGEST_MEAN_WORD_OF_A_BARE_KEY


def _is_notification_url(name: str, value: str) -> bool:
    url = _URL.match(value)
    if url is None or url["path"] in ("", "/"):
        return False
    return not _NOTIFICATION_WORDS.isdisjoint(_words(name))


def _mean_word_length(run: str) -> float:
    return len(run) / len(_WORD_OR_NUMBER.findall(run))


def _has_key_argument(name: str, value: str) -> bool:
    """Return whether a value of several words, such as a command of any program, has a generated key among them."""
    arguments = [argument.strip("\"'") for argument in value.split()]
    if len(arguments) < 2 or not _DIGEST_WORDS.isdisjoint(_words(name)):
        return False
    if _SHORT_FLAG_WITH_PASSWORD.search(value):
        return True
    return any(_KEY_ARGUMENT.fullmatch(argument) and _looks_generated(argument) for argument in arguments)


def _looks_generated(text: str) -> bool:
    """Return whether the text has a UUID, or a long run of letters and digits that does not read as words."""
    if _UUID.match(text):
        return True
    for run in _LETTERS_AND_DIGITS.findall(text):
        if len(run) >= _CERTAIN_KEY_LENGTH or _mean_word_length(run) < _LONGEST_MEAN_WORD_OF_A_KEY:
            return True
    return False


def _without_generated_parts(url: re.Match[str]) -> str:
    """Return the URL with `***` for each generated key in its path or its query, whatever its host."""
    path = url["path"]

    def mask_if_key(part: re.Match[str]) -> str:
        is_commit = path.endswith(_BEFORE_COMMIT, 0, part.start())
        if _looks_generated(part[0]) and not is_commit:
            return HIDDEN
        return part[0]

    return url["origin"] + _URL_PART.sub(mask_if_key, path)


def _without_secret_group(match: re.Match[str]) -> str:
    start, end = match.span("secret")
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]


def _without_named_values(text: str) -> str:
    pieces = []
    copied = 0
    for named in _NAMED.finditer(text):
        if named.start() < copied:
            continue
        name = _as_variable_or_flag(named)
        if _has_secret_name(name):
            value = _VALUE.match(text, named.end())
        else:
            value = _SHORT_WORD.match(text, named.end())
            if value is None or not _is_random_key(name, value[1]):
                continue
        if value is None or value[0].startswith(_PLACEHOLDERS) or value[0].strip("\"',.").lower() in _SWITCHES:
            continue
        pieces += [text[copied : named.end()], HIDDEN]
        copied = value.end()
    return "".join([*pieces, text[copied:]])


def _as_variable_or_flag(named: re.Match[str]) -> str:
    """A dotted key of a job or a config is judged as a flag is, unless it is in `[env]`."""
    if named["flag"]:
        return named["flag"]
    table, _, name = (named["name"] or named["key"]).rpartition(".")
    if table and table != "env":
        return f"--{name}"
    return name
