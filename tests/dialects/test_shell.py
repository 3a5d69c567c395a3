"""The reader against real bash, on harmless scripts, and on damaged ones."""

import random
import subprocess
from pathlib import Path

import pytest

from tests.dialects import scripts
from xbackend.dialects.opening import import_with, job_file
from xbackend.dialects.result import as_toml
from xbackend.dialects.shell.reader import read_script
from xbackend.errors import InputError

ARGUMENTS = ["one", "two words", "3"]
START = 'A="x  y"; B=b.tar.gz; E=; N=7; M=-2; L=(p "q r" ""); show() { launch "$#" "$@" "${1:-none}"; }\n'


class Generator:
    """Only assignments, control flow and `launch`, with nothing that could match a file."""

    def __init__(self, seed):
        chance = random.Random(seed)
        self.pick, self.between = chance.choice, chance.randint

    def number(self, depth=0):
        if depth > 2 or self.between(0, 2) == 0:
            return self.pick(["N", "$N", "M", "${#L[@]}", "$#", "010", "0x1f", str(self.between(0, 40))])
        left, right = self.number(depth + 1), self.number(depth + 1)
        sign = self.pick(["+", "-", "*", "<", "==", "&&", "||", "&", "|"])
        forms = [f"{left} {sign} {right}", f"({left}{sign}{right})", f"{left}/{self.between(1, 5)}", f"{left} % 3"]
        return self.pick([*forms, f"-({left})", f"({left} ? {right} : 2 ** 3)"])

    def expansion(self):
        name = self.pick("ABEN")
        edits = ["%.*", "%%.*", "#*.", "##*.", "/a/Z", "//[a-x]/_", ":1", ":1:2", ": -2", "^^", ",,", "/#b/c"]
        defaults = [
            f"{self.pick('ABEU')}{sign}{word}" for sign in (":-", "-", ":+", "+") for word in ("d e", "$N", '"f g"')
        ]
        elements = ["L[@]", "L[*]", "L[1]", "L[N-7]", "#L[@]", "L[@]:1", "@", "*", "1", "2", "@:2", f"#{name}"]
        inside = self.pick([name, name + self.pick(edits), self.pick(defaults), self.pick(elements)])
        return self.pick([f"${{{inside}}}"] * 3 + [f"${name}/", f"$(({self.number()}))"])

    def word(self):
        def part():
            quoted = "".join(
                self.pick([self.expansion(), " ", "w", "\\\n", '\\"', "'"]) for _ in range(self.between(0, 3))
            )
            return self.pick(
                [self.expansion(), f'"{quoted}"', f'"{quoted}"', "--lr=1e-4", "'$A b'", "\\ ", "a#", "$'t\\x41'"]
            )

        return "".join(part() for _ in range(self.between(1, 2)))

    def words(self):
        return self.pick([" ", " \\\n  "]).join(self.word() for _ in range(self.between(1, 4)))

    def condition(self):
        tests = [f'[ "${self.pick("ABE")}" = "x  y" ]', f"[ $N -gt {self.between(0, 9)} ]", "[[ -z $E && $B == *.gz ]]"]
        tests += [f"(({self.number()}))", '[ -n "$U" ]', '! test "$1" != one', "true", '[[ $A != "x"* || $N -lt 3 ]]']
        return self.pick(tests)

    def statement(self, depth=0):
        inner = (lambda: self.statement(depth + 1)) if depth < 2 else (lambda: f"launch {self.words()}")
        return self.pick(
            [
                lambda: f"launch {self.words()} # note \\",
                lambda: f"launch {self.words()} 2>&1",
                lambda: f"{self.pick(['', 'export '])}{self.pick('ABE')}{self.pick(['=', '+='])}{self.word()}",
                lambda: f"N=$((({self.number()}) % 50))",
                lambda: f"L{self.pick(['=', '+='])}(\n{self.words()} # 'note\n)",
                lambda: f"if {self.condition()}; then\n{inner()}\nelif {self.condition()}\nthen :\nelse {inner()}\nfi",
                lambda: f"{self.condition()} && {{ launch yes; true; }} || launch no",
                lambda: f"for v in {self.word()} {{1..2}}; do launch $v\n{inner()}\ndone",
                lambda: f"for ((i{depth} = 0; i{depth} < 2; i{depth}++)); do\n{inner()}\ndone",
                lambda: f'case "$B" in\n x|*.gz) {inner()}\n;;\n *) launch other;;\nesac',
                lambda: f"show {self.words()}",
                lambda: f"f{depth}() {{ local A=in\n{inner()}\n}}; f{depth} z",
                lambda: f"( B=sub\n{inner()}\n)",
                lambda: "shift",
            ]
        )()


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)], ids=str)
def test_the_arguments_are_those_that_bash_passes(seeds):
    for seed in seeds:
        generator = Generator(seed)
        text = START + "\n".join(generator.statement() for _ in range(5)) + '\nlaunch "$A" "$B" "$E" "${L[@]}"\n'
        Path("run.sh").write_text(text)
        Path("real.sh").write_text("set -f; launch() { printf '%s\\0' launch \"$@\"; printf '\\1'; }\n" + text)
        output = subprocess.run(["bash", "real.sh", *ARGUMENTS], capture_output=True, text=True, env={}, timeout=20)
        expected = [call.split("\0")[:-1] for call in output.stdout.split("\1")[:-1]]
        commands = read_script(Path("run.sh"), ARGUMENTS).commands
        # bash drops a word that is only a variable which is not set, and the reader keeps it as unknown.
        read = [[word.plain for word in c.words if any(not fragment.unknown for fragment in word.fragments)] for c in commands]
        assert read == expected, f"seed {seed}:\n{text}\n{output.stderr}"


def launched(text, *arguments):
    Path("run.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [
        list(map(str, c.words[1:])) for c in read_script(Path("run.sh"), arguments).commands if str(c.words[0]) == "go"
    ]


def test_nothing_is_run():
    Path("keep").mkdir()
    text = "rm -rf keep; touch a; X=$(touch b)`touch c`; echo x >d; eval 'touch e'; bash -c 'touch f'; go $X <(touch g)"
    assert len(launched(text)) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["keep", "run.sh"]


def test_how_a_file_was_saved_changes_nothing():
    text = 'A="--lr 1 \\\n --bf16"  # 学习率\ngo $A \\\n  --x\n'
    for content in (text.encode("gbk"), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        assert launched(content) == [["--lr", "1", "--bf16", "--x"]]


def test_placeholders_parse_errors_and_sourced_files_do_not_stop_it():
    Path("env.sh").write_text("S=$1")
    text = 'P=<your data path>\nfoo bar (\nfi\nsource "$(dirname $0)/env.sh" 5\n'
    text += "cat <<E\ngo no\nE\ngo $P <dir>/x $S <in >out"
    assert launched(text) == [["<your data path>", "<dir>/x", "5"]]


def test_a_here_document_that_never_ends_is_reported():
    Path("run.sh").write_text("cat <<END\ntext\nEND \ngo\n")
    assert ["takes the rest of the file" in finding.message for finding in read_script(Path("run.sh")).findings] == [
        True
    ]


def test_only_what_an_undecided_branch_changes_is_unknown():
    text = 'A=(--a 1); B="--b 2"; C=3\nif [ -d x ]; then A+=(--c); B="$B --d"; C=4; D=5; else D=5; fi\n'
    assert launched(text + "[ -f y ] || exit 1\ngo ${A[@]} $B $C $D") == [
        ["--a", "1", "$A", "--b", "2", "$B", "$C", "5"]
    ]


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 1_000_001, "bytes"),
        ("( " * 100, "nesting"),
        ("f() { f; }; f", "levels"),
        ("source run.sh", "levels"),
        ("i=0; while true; do ((i++)); done", "1,000 rounds"),
        ("A=xxxx; for i in {1..99}; do A=$A$A; done", "characters|expansions"),
        ("for a in {1..999}; do for b in {1..999}; do :; done; done", "expansions"),
        ("go {1..9999}{1..9999}", "expansions"),
        ("A=({1..9000}); for i in {1..999}; do go ${#A[@]}; done", "expansions"),
    ],
    ids=lambda value: value[:20],
)
def test_a_limit_gives_a_refusal(text, limit):
    with pytest.raises(InputError, match=limit):
        launched(text)


@pytest.mark.parametrize("name", ["MEGATRON", "COGVIDEO", "OPENSORA", "PADDLE", "PIPE", "generated"])
def test_a_damaged_file_is_read_or_refused(name):
    scripts.write_side_files()
    path, chance = Path("run.toml" if name == "PIPE" else "run.sh"), random.Random(name)
    junk = [
        *"\"'`$(){}[]<>|&;#\\\n= -0",
        "$(",
        "${",
        "$((",
        "<<E",
        " -1",
        " 0",
        "1e999",
        " if ",
        " done ",
        "$X",
        "é",
        "''",
    ]
    for seed in range(120):
        text = getattr(scripts, name, None) or START + Generator(seed).statement() + "\n" + scripts.PADDLE
        for _ in range(chance.randint(1, 5)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice([*junk, ""]) + text[at + chance.choice([0, 0, 1, 4]) :]
        path.write_text(text)
        try:
            for draft in import_with(path, (), ()).drafts:
                assert list(as_toml(draft))
                job_file(draft, (), {})
        except InputError:
            continue
