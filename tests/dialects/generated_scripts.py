"""A grammar of harmless scripts, for hypothesis. They compute with a few variables, and pass those to `launch`.

The rules combine freely, so that a script is seldom one that anybody thought of. `«rule»` stands for one of a rule's
forms. Each script writes only to the files `f` and `g`, and each loop is bounded.
"""

import re

from hypothesis import strategies as st

#: The forms of each rule. A form that is listed several times is drawn more often. `*(...)` only packs the lines.
GRAMMAR = {
    "name": ["A", "B", "N"],
    "digit": ["0", "1", "2", "3", "5"],
    "text": [
        "3",
        "12",
        "a",
        "Ab",
        "'0,1,2'",
        "'x  y'",
        "' 4 , 5,'",
        "''",
        "2+3",
        "b.tar.gz",
        "010",
        "tp2_pp4",
        "'a:b'",
    ],
    "own": ["OSTYPE", "BASH_VERSION", "UID", "SHLVL", "PPID", "HOSTTYPE", "LINENO", "OPTIND", "IFS", "PS4", "BASH"],
    "readable": ["«name»", "«name»", "«name»", "U", "1", "2", "L[«digit»]", "T[a]", "«own»"],
    "number": [
        *("«digit»", "N", "$N", "$#", "${#L[@]}", "${#«name»}", "010", "0x1f", "L[1]", "(N++)", "(N«update»«number»)"),
        *("«number» «sign» «number»", "(«number»«sign»«digit»)", "-(«number»)", "(«number» ? «number» : «number»)"),
    ],
    "sign": ["+", "-", "*", "/", "%", "<", "==", "&&", "||", "&", "|", "<<"],
    "update": ["=", "+=", "*=", "-="],
    "pattern": ["*.*", "a*", "?", "[0-9]", "[!a-z]*", "*,", '"$B"', "$B", "[[:space:]]", "1", "+([0-9])", "*"],
    "edit": [
        *("%«pattern»", "%%«pattern»", "#«pattern»", "##«pattern»", "/«pattern»/Z", "//«pattern»/ ", "/#«pattern»/c"),
        *("//,/ ", ":«digit»", ":«digit»:«digit»", ": -«digit»", ":1:-1", "^^", ",,", "^"),
    ],
    "default": [":-", "-", ":+", "+"],
    "list": ["L[@]", "L[*]", "@", "*"],
    "expansion": [
        *("${«readable»}", "${«readable»}", "${«readable»«edit»}", "${«readable»«default»«word»}", "${«name»:=«text»}"),
        *("${«list»}", "${«list»:«digit»}", "${«list»:1:«digit»}", "${«list»#?}", "${#«list»}", "${!L[@]}", "${L[-1]}"),
        *("$((«number»))", "$(«output»)", "$?", "$#", "${#T[@]}", "${«list»«default»«text»}"),
    ],
    "word": ["«text»", "«expansion»", '"«expansion»"', '"«expansion» w«expansion»"', "«expansion»«text»", "x{1..2}"],
    "words": ["«word»", "«word» «word»", "«word» \\\n «word» «word»"],
    "output": [
        *("echo «words»", "echo -n «word»", "printf '«format»' «words»", "seq «digit»", "uname", "uname -sm", "cat f"),
        *("«output» | «filter»", "«output» | «filter»", "expr «digit» + $N", 'echo "«digit».5*$N/2" | bc'),
        *("«statement»; echo $«name»", "nproc"),
    ],
    "format": ["%s\\n", "%s,", "%d ", "%03d", "%.1f", "%-3s|%s"],
    "filter": [
        *("tr , '\\n'", "tr -d ' '", "tr -s ' '", "wc -l", "wc -w", "wc -c", "cut -d, -f2", "cut -c2-", "head -1"),
        *("tail -n 1", "rev", "xargs", "sort", "grep -c 1", "grep -o '[0-9]*'", "sed 's/[a,]/_/g'", "cat", "fold"),
        *("awk -F, '{print NF}'", "awk '{print $2}'", "paste -sd,"),
    ],
    "input": ['<<< "«expansion»"', "<<< «text»", "< <(«output»)", "< f"],
    "separator": [",", "' '", "', '", ":", "''", "$'\\n'"],
    "condition": [
        *('[ "«expansion»" = «text» ]', "[ $«name» -gt «digit» ]", "[ -n «expansion» ]", '[ -z "$«readable»" ]'),
        *("[[ ${«readable»} == «pattern» ]]", "[[ -n ${«readable»} && $N -lt 3 ]]", "[[ -v «name» ]]", "((«number»))"),
        *("[[ $«name» =~ ([0-9]+)(.?) ]]", "true", "false", "! «program»", "«program»", "«program»", "[ -f f ]"),
        *("[ -d /usr ]", "«simple»"),
    ],
    "program": ["command -v absent", "ls absent", "ls /", "grep -q a <<< «text»", "cd absent", "(exit «digit»)"],
    "attribute": ["-i", "-l", "-u", "-x", "-a", "+i", "-g", "-r", ""],
    "option": [
        *("set -f", "set -o pipefail", "set +B", "set -a", "shopt -s nocasematch", "shopt -s extglob", "set -o posix"),
        *("shopt -s lastpipe", "shopt -s nullglob", "shopt -s xpg_echo", "IFS=«separator»", "unset IFS"),
        "trap '«name»=7' ERR",
    ],
    "simple": [
        *("«name»=«word»", "«name»=«word»", "«name»+=«word»", "N=$((«number»))", "let 'N«update»«digit»'"),
        *(
            "L=(«words»)",
            "L=($(«output»))",
            "set -- $(«output»)",
            "L+=(«words»)",
            "L[«digit»]=«word»",
            "T[«text»]=«word»",
            "unset «name»",
            "unset 'L[«digit»]'",
        ),
        *("declare «attribute» «name»=«word»", "declare «attribute» «name»", 'export "«name»=«digit»"', "R=«word»"),
        *("declare -n R=«name»", "eval «name»=«digit»", 'eval "$(echo «name»=«digit» | «filter»)"', "«option»"),
        *("read -r «name» «input»", "IFS=«separator» read «name» «name» «input»", "IFS=«separator» read -ra L «input»"),
        *(
            "mapfile -t L «input»",
            "printf -v «name» '«format»' «word»",
            "set -- «words»",
            "shift",
            "getopts ab: «name»",
        ),
        *("echo «words» > f", "echo «name»=«digit» > g; . ./g", "«name»=${BASH_REMATCH[1]}", "launch train.py «words»"),
    ],
    "jump": ["break", "continue", "return «digit»"],
    "statement": [
        *("«simple»", "«simple»", "«simple»", "«simple»", "«condition» && «simple»", "«condition» || «simple»"),
        "if «condition»; then «statement»; else «statement»; fi",
        "for v in «words»; do «statement»; «condition» && «jump»; «name»+=$v; done",
        "for i in 1 2; do «statement»; done",
        "while read -r «name»; do N=$((N+1)); «condition» || break; done «input»",
        "case «word» in «pattern») «statement» «ending» 3|a) «simple»;; *) «simple»;; esac",
        "step() { local «attribute» «name»; «simple»; «condition» && return; «simple»; }; «prefix»step «words»",
        *("( «statement» )", "{ «statement»; } «input»", "«output» | { read «name»; }"),
    ],
    "prefix": ["", "«name»=«text» "],
    "ending": [";;", ";&", ";;&"],
}
START = "shopt -s extglob\nA='x  y'; B=b.tar.gz; N=7; L=(p 'q r' ''); declare -A T=([a]=4); set -- -a -b 'two words'\n"
END = '\nlaunch "$?" "$A" "$B" "$N" "$#" "${#L[@]}" "${L[@]}"\n'
#: Below this depth only the first form of a rule is used, which does not recurse.
MAX_DEPTH = 6


def fill_in_rules(draw, form, depth):
    """Replace each `«rule»` in a form with one of the rule's own forms, which is filled in in turn."""

    def choose_form(rule):
        forms = GRAMMAR[rule[1]]
        is_recursive = any("«" in candidate for candidate in forms)
        if depth >= MAX_DEPTH and is_recursive:
            return fill_in_rules(draw, forms[0], depth + 1)
        return fill_in_rules(draw, draw(st.sampled_from(forms)), depth + 1)

    return re.sub(r"«(\w+)»", choose_form, form)


@st.composite
def scripts(draw):
    """Draw a script of up to four statements."""
    count = draw(st.integers(1, 4))
    statements = [fill_in_rules(draw, "«statement»", depth=0) for _ in range(count)]
    return START + "\n".join(statements) + END
