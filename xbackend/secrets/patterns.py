"""Regular expressions for secrets of known formats, which `xbackend.secrets.mask_secrets` applies to a text.

In each pattern, the group named `secret` is the part to hide. Possessive quantifiers (`++`, `*+`) and bounded repeats
keep matching linear in the length of the text. In the verbose patterns, `[ ]` is a literal space.
"""

import re

#: The text that replaces a secret.
HIDDEN = "***"

_TOKEN_SHAPES = (
    r"(?:hf|api_org|gh[pousr]|npm)_[A-Za-z0-9]{30,}",  # Hugging Face, GitHub and npm.
    r"[sr]k_live_[A-Za-z0-9]{20,}",  # Stripe.
    r"(?:github_pat|wandb_v1|dckr_pat)_[A-Za-z0-9][\w-]{19,}",  # GitHub, W&B and Docker.
    r"(?:glpat-|nvapi-|xox[abeprs]-|pypi-AgE)[\w-]{20,}",  # GitLab, NVIDIA, Slack and PyPI.
    # OpenAI and others. A long run of letters and digits sets a key apart from a name like sk-telecom_dialogues.
    (
        r"sk-(?:[a-z0-9]{1,12}-){0,2}"  # Up to two labels, as in sk-or-v1-.
        r"(?=[A-Za-z]{0,64}\d|[A-Za-z]{40})"  # The run has a digit, or else is 40 letters long.
        r"[A-Za-z0-9]{20}[\w-]*"
    ),
    r"sk-(?:proj|svcacct|admin|ant-[a-z]{3,5}\d\d)-[\w-]{40,}",  # OpenAI and Anthropic, by their own labels.
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS.
    r"(?:LTAI|AKID)[A-Za-z0-9]{16,}",  # Alibaba Cloud and Tencent Cloud.
    r"(?:AIza|ya29\.)[\w-]{30,}",  # Google.
    r"local-[0-9a-f]{40}",  # A self-hosted W&B.
    r"ms-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",  # ModelScope.
    r"eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*",  # A JSON Web Token.
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*",  # A PEM file, up to its END line.
)
_ANY_TOKEN = "|".join(_TOKEN_SHAPES)
#: The names of a URL's query parameters that carry a secret.
_QUERY_NAMES = (
    r"(?:[\w-]{0,40}(?:token|secret|password|signature|credential|api[_-]?key|key-?id)"  # The end of a name.
    r"|key|sig|auth|pwd)"  # A whole name.
)

#: A token or a private key of a known form.
ACCESS_TOKEN = re.compile(rf"(?<![\w/.-])(?P<secret>{_ANY_TOKEN})")

#: Secrets that are recognizable without any context, even inside a path.
CREDENTIALS = (
    ACCESS_TOKEN,
    # https://user:password@host, or https://token@host.
    re.compile(
        r"""
        ://
        (?P<secret>
            [^\s/]{1,300}
          | [^\s/:]{1,100} : (?!\d+/) \S{1,200}  # The password may contain a slash, but `:8080/` is a port.
        )
        @ (?!sha256:)
        """,
        re.VERBOSE,
    ),
    # user:password@host without a scheme, as in a proxy's address.
    re.compile(
        r"""
        (?<![\w/:.@%+\\-]) (?!mailto:)
        (?P<secret>
            \w [\w.%+\\@-]{0,99}+ :
            (?!//|\d+,[\d,]+@)              # Not a URL, and not DeepSpeed's `host:0,1@other`.
            \S{1,200}
        )
        @ (?!sha256:|\d++(?![\w-]|\.\d))    # Not an image's digest, and not Slurm's `B:USR1@300`.
        [\w\[]
        """,
        re.VERBOSE,
    ),
    # A signed URL, as in ?X-Amz-Signature=SECRET or &token=SECRET.
    re.compile(rf"[?&]{_QUERY_NAMES}=(?P<secret>[^\s&\"'`]+)", re.IGNORECASE),
    # The webhooks of Slack, Feishu and Discord.
    re.compile(r"(?:hooks\.slack\.com/services|/bot/v2/hook|/api/webhooks)/(?P<secret>[\w/-]+)"),
    # The token of a Telegram bot.
    re.compile(r"(?:/bot|(?<![\w.-]))(?P<secret>\d{6,12}:AA[\w-]{28,})"),
)

#: Secrets that are identified by the words before them, in an HTTP header or a login command.
AFTER_KEYWORDS = (
    # Authorization: Basic SECRET, or Bearer SECRET.
    re.compile(
        r"""
        \b
        (?: authorization ["']? [:=] [ ]* ["']? \w+  # The header's name, quoted or not, and a scheme.
          | (?-i:Bearer)                             # Capitalized only, since "bearer" is also a word.
        )
        [ ]+ (?P<secret> [^\s"'`]+ )
        """,
        re.VERBOSE | re.IGNORECASE,
    ),
    # wandb login SECRET.
    re.compile(
        r"""
        \b (?:wandb|swanlab) [ ]+ login [ ]+
        (?: -\S+ [ ]+ ){0,3}             # Options, such as --relogin.
        (?P<secret> [^\s"'`-] \S{15,} )  # At least 16 characters, and not an option.
        """,
        re.VERBOSE,
    ),
    # docker login -p SECRET, sshpass -p SECRET, or curl -u SECRET.
    re.compile(
        r"""
        (?: \b login \b .{0,200}? [ ] -p
          | \b sshpass [ ] -p
          | \b curl \b .{0,200}? [ ] (?:-u|--user)
        )
        [ ]+ (?P<secret> \S+ )
        """,
        re.VERBOSE,
    ),
    # -u me:SECRET for any program, but not Docker's -u 1000:1000.
    re.compile(
        r"""
        (?<![\w-]) (?:-[uU]|--user|--proxy-user) [ =] ["']?
        (?! \d+:\d )                                # Not a numeric user and group.
        (?P<secret> [\w.@\\-]{1,100}+ : [^\s"']+ )  # The user's name is hidden too.
        """,
        re.VERBOSE,
    ),
    # redis-cli -a SECRET, or mysql -pSECRET.
    re.compile(
        r"""
        (?: \b redis-cli \b .{0,200}? [ ] -a [ ]+
          | \b (?:mysql|mariadb) \w{0,8} \b .{0,200}? [ ] -p  # Also mysqldump and the like. No space follows -p.
        )
        (?P<secret> [^\s)`]+ )
        """,
        re.VERBOSE,
    ),
)

#: Programs that take a password or a key after a short flag, by that flag. Elsewhere `-p` is a port and `-k` a column.
_PROGRAMS_BY_PASSWORD_FLAG = {
    "-k": ("swanlab", "ossutil", "obsutil", "coscli", "tosutil", "openssl"),
    "-t": ("ossutil", "obsutil", "tosutil"),
    "-s": ("coscmd",),
    "-p": (
        *("sshpass", "mongo", "mongosh", "mongodump", "mongorestore", "mongoexport", "mongoimport"),
        *("beeline", "cqlsh", "7z", "7za", "7zz", "rar", "unrar"),
    ),
    "-P": ("sqlcmd", "bcp", "isql", "zip", "unzip", "ipmitool", "mosquitto_pub", "mosquitto_sub"),
    "-w": ("ldapsearch", "ldapadd", "ldapmodify"),
    "-b": ("curl",),
}
#: One argument of a command: in double quotes, in single quotes, or up to a space or the end of a substitution.
_ARGUMENT = r"""(?P<secret>"[^"\n]++"|'[^'\n]++'|[^\s)`]++)"""
#: The arguments between a program's name and a later one of the same command.
_SAME_COMMAND = r"[^;|&\n]{0,400}?"


def _compile_password_flag(flag: str, programs: tuple[str, ...]) -> re.Pattern[str]:
    """Return the pattern of `PROGRAM ... FLAG SECRET`, for each of the `programs`."""
    names = "|".join(programs)
    return re.compile(
        rf"""
        \b (?:{names}) (?:64|\.exe)? (?=[ ])  # Such as ossutil, ossutil64 or ossutil.exe.
        {_SAME_COMMAND}
        [ ] {flag} (?: = | [ ]*+ )            # As in -p=SECRET, -p SECRET or -pSECRET.
        {_ARGUMENT}
        """,
        re.VERBOSE,
    )


#: Passwords in commands, where the program's name or the argument's position shows them.
IN_COMMANDS = (
    *(_compile_password_flag(flag, programs) for flag, programs in _PROGRAMS_BY_PASSWORD_FLAG.items()),
    # mc alias set NAME URL USER SECRET.
    re.compile(rf"\b(?:mcli|mc) (?:alias set|config host add)(?: +\S++){{3}} +{_ARGUMENT}"),
    # qshell account USER SECRET.
    re.compile(rf"\bqshell account +\S++ +{_ARGUMENT}"),
    # aws configure set aws_secret_access_key SECRET and its like, or a line of a .netrc.
    re.compile(
        rf"""
        \b
        (?: (?:configure|config) [ ] (?:set|create|update)  # As aws, npm and rclone spell it.
          | machine [ ] \S++ [ ] login                      # A line of a .netrc.
          | ngrok
        )
        [ ] {_SAME_COMMAND}
        (?<![a-z]) (?: secret(?:_access)?_key | secret | pass | password | (?:auth)?[Tt]oken | api[_-]key )
        [ ]+ {_ARGUMENT}
        """,
        re.VERBOSE,
    ),
    # openssl -passin SECRET, or keytool -storepass SECRET.
    re.compile(
        rf"""
        (?<![\w-]) (?: --pass | -pass(?:in|out|word)? | -storepass | -keypass ) [ =]++
        (?! \d (?!\S) )  # A single digit, as in ffmpeg -pass 2, is not a password.
        {_ARGUMENT}
        """,
        re.VERBOSE,
    ),
    # htpasswd -b FILE USER SECRET.
    re.compile(
        r"""
        \b htpasswd [ ]+
        -\w{0,9} b \w{0,9}  # Options that include b, such as -cb.
        (?: [ ]+ \S++ ){2}  # The file and the user.
        [ ]+ (?P<secret> \S++ )
        """,
        re.VERBOSE,
    ),
    # smbclient -U me%SECRET, or lftp -u me,SECRET.
    re.compile(
        rf"""
        \b (?:smbclient|lftp) [ ] {_SAME_COMMAND} -[uU] [ ]*+
        [^\s%,]{{1,100}}+ [%,]  # The user, and the separator before the password.
        {_ARGUMENT}
        """,
        re.VERBOSE,
    ),
    # echo SECRET | a program that reads a password.
    re.compile(
        rf"""
        \b echo [ ]+ (?: -n [ ]+ )? {_ARGUMENT}
        [ ]* \| {_SAME_COMMAND}                                      # The next command of the pipeline.
        (?: sudo[ ]-S | -stdin | --with-token | kinit | passwd ) \b  # "-stdin" is the end of --password-stdin.
        """,
        re.VERBOSE,
    ),
    # -H "X-Api-Key: SECRET".
    re.compile(
        r"""
        (?:-H|--header) [ =] ["']
        [\w-]{0,40} (?i:key|token|secret|cookie|auth) :  # A header whose name ends in one of these words.
        [ ]* (?P<secret> [^"'\n]++ )
        """,
        re.VERBOSE,
    ),
    # Oracle's user/SECRET@database, after a client's name. Elsewhere it could be a hub's owner/name@revision.
    re.compile(
        rf"""
        \b (?:sqlplus|sqlldr|expdp|impdp|rman|jdbc:oracle) {_SAME_COMMAND}
        [ :=] \w++ /  # The user.
        (?P<secret> [^\s@]++ )
        """,
        re.VERBOSE,
    ),
    # Oracle's user/SECRET@host:1521, @//host or @(DESCRIPTION=...), where the address rules out a revision.
    re.compile(
        r"""
        (?<![\w/.-]) \w{1,100}+ /            # The user.
        (?P<secret> [^\s/@]{1,200}+ )
        @ (?!sha256:)                        # Not an image's digest.
        (?: // | \( | [\w.-]{1,200}+ : \d )  # The three forms of a database's address.
        """,
        re.VERBOSE,
    ),
)

#: Everything up to the space or quote that ends a URL.
_REST_OF_URL = r"(?P<secret>[^\s\"'`]++)"
#: A URL that ends like this names a file to download, whatever its folders are called.
DOWNLOAD_ENDING = r"\.(?:sh|py|tar|t?gz|xz|bz2|zst|zip|whl|txt|csv|jsonl|parquet|ya?ml|toml)(?![^\s\"'`])"
#: A look-ahead that fails if the rest of the URL names such a file.
_NO_DOWNLOAD = rf"(?![\w./-]{{1,200}}?{DOWNLOAD_ENDING})"
#: The scheme, the host and as little of the path as possible.
_START_OF_URL = r"https?://[^\s\"'`]{1,200}?"
#: Services for push notifications and health checks, whose URLs have the key as their path.
_NOTIFICATION_HOSTS = (
    r"hc-ping\.com|ntfy\.sh|api\.day\.app|(?:ftqq|ft07|ifttt)\.com|pushplus\.plus|cronitor\.link|nosnch\.in"
)
#: The Apprise library has a scheme for each service.
_NOTIFICATION_SCHEMES = r"slack|tgram|discord|dingtalk|feishu|lark|wecombot|msteams|barks?|ntfys?|pover|schan|gotifys?"

#: URLs that are keys in themselves, since whoever knows the path can post to it.
IN_NOTIFICATION_URLS = (
    re.compile(rf"\b(?:{_NOTIFICATION_HOSTS})/{_REST_OF_URL}"),
    # Any host that is called hooks.* or webhook.*.
    re.compile(
        rf"""
        :// (?: [\w-]{{1,63}} \. ){{0,4}}    # Any subdomains.
        (?:web)?hooks? \. [\w.:-]{{1,200}}+  # The rest of the host, and its port.
        / {_REST_OF_URL}
        """,
        re.VERBOSE,
    ),
    # Any host, after a part of the path that names a webhook.
    re.compile(
        rf"""
        {_START_OF_URL}
        / (?: [\w-]{{0,20}} webhook \w{{0,4}} | hooks? | push | ping | heartbeat | notify ) /
        {_NO_DOWNLOAD} {_REST_OF_URL}
        """,
        re.VERBOSE,
    ),
    # The robots of DingTalk and WeCom.
    re.compile(rf"{_START_OF_URL}/(?:robot|webhook)/send\?{_REST_OF_URL}"),
    re.compile(rf"\b(?:{_NOTIFICATION_SCHEMES})://{_REST_OF_URL}"),
)
