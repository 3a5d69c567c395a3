"""Compares the shell reader with real bash on harmless scripts, and checks that it survives damaged ones."""

import random
import subprocess
from pathlib import Path

import pytest

from tests.dialects import scripts
from tests.dialects.bash import is_only_unset
from tests.dialects.random_scripts import PREAMBLE, ScriptGenerator
from xbackend.dialects.opening import import_with_overrides, job_file
from xbackend.dialects.result import format_toml
from xbackend.dialects.shell.reader import read_script
from xbackend.errors import InputError

ARGUMENTS = ["one", "two words", "3"]
#: The strings that `damage` inserts: single characters, and tokens that open or close a construct.
DAMAGE = [
    *"\"'`$(){}[]<>|&;#\\\n= -0",
    *["$(", "${", "$((", "<<E", " -1", " 0", "1e999", " if ", " done ", "$X", "é", "''", ""],
]


def run_in_bash(script):
    """Return the words of each `launch` that bash runs, and bash's errors."""
    Path("real.sh").write_text("set -f; launch() { printf '%s\\0' launch \"$@\"; printf '\\1'; }\n" + script)
    result = subprocess.run(["bash", "real.sh", *ARGUMENTS], capture_output=True, text=True, env={}, timeout=20)
    launches = [launch.split("\0")[:-1] for launch in result.stdout.split("\1")[:-1]]
    return launches, result.stderr


def list_known_words(command):
    return [word.known_value_with_tilde for word in command.words if word.fragments and not is_only_unset(word)]


@pytest.mark.parametrize("seeds", [range(100), range(100, 200), range(200, 300)], ids=str)
def test_the_arguments_are_those_that_bash_passes(seeds):
    for seed in seeds:
        generator = ScriptGenerator(seed)
        statements = [generator.statement() for _ in range(5)]
        script = PREAMBLE + "\n".join(statements) + '\nlaunch "$A" "$B" "$E" "${L[@]}"\n'
        Path("run.sh").write_text(script)

        expected, errors = run_in_bash(script)
        commands = read_script(Path("run.sh"), ARGUMENTS).commands
        assert [list_known_words(command) for command in commands] == expected, f"seed {seed}:\n{script}\n{errors}"


def read_go_arguments(script):
    """Read a script, given as text or bytes. Return the arguments of each `go`, with unknown ones as written."""
    content = script if isinstance(script, bytes) else script.encode()
    Path("run.sh").write_bytes(content)

    calls = []
    for command in read_script(Path("run.sh")).commands:
        name, *arguments = [str(word) for word in command.words]
        if name == "go":
            calls.append(arguments)
    return calls


def test_reading_a_script_executes_nothing():
    Path("keep").mkdir()
    script = (
        "rm -rf keep; touch a; X=$(touch b)`touch c`; echo x >d; eval 'touch e'; bash -c 'touch f'; go $X <(touch g)"
    )
    assert len(read_go_arguments(script)) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["keep", "run.sh"]


@pytest.mark.parametrize("options", ["--verbose", "--noediting -e", "--rcfile other.rc", "--norc --verbose --"])
def test_long_options_of_a_child_shell_are_not_read_as_letters(options):
    Path("child.sh").write_text('RATE=3; go "$RATE" "$1"\n')
    assert read_go_arguments(f"bash {options} child.sh first") == [["3", "first"]]


@pytest.mark.parametrize("options", ["+e", "-O nullglob", "+O nullglob -e"])
def test_plus_options_and_shopt_options_of_a_child_shell_are_not_its_script(options):
    Path("child.sh").write_text('RATE=3; go "$RATE" "$1"\n')
    assert read_go_arguments(f"bash {options} child.sh first") == [["3", "first"]]


@pytest.mark.parametrize("wrapper", ["/usr/bin/env -i", "/usr/bin/ssh node"])
def test_a_wrapper_that_is_named_by_its_path_hides_exported_values_too(wrapper):
    Path("child.sh").write_text('go "$RATE"\n')
    assert read_go_arguments("export RATE=3; bash child.sh") == [["3"]]
    assert ["3"] not in read_go_arguments(f"export RATE=3; {wrapper} bash child.sh")


def test_encodings_and_line_endings_do_not_change_the_arguments():
    script = 'A="--lr 1 \\\n --bf16"  # 学习率\ngo $A \\\n  --x\n'
    from_windows = script.replace("\n", "\r\n").encode("utf-8-sig")
    for content in (script.encode("gbk"), from_windows, script.encode("utf-16")):
        assert read_go_arguments(content) == [["--lr", "1", "--bf16", "--x"]]


def test_placeholders_parse_errors_and_sourced_files_do_not_stop_the_reader():
    Path("env.sh").write_text("S=$1")
    lines = [
        "P=<your data path>",
        "foo bar (",
        "fi",
        'source "$(dirname $0)/env.sh" 5',
        "cat <<E\ngo no\nE",
        "go $P <dir>/x $S <in >out",
    ]
    assert read_go_arguments("\n".join(lines)) == [["<your data path>", "<dir>/x", "5"]]


def test_a_here_document_that_never_ends_is_reported():
    Path("run.sh").write_text("cat <<END\ntext\nEND \ngo\n")
    (finding,) = read_script(Path("run.sh")).findings
    assert "takes the rest of the file" in finding.message


def test_only_what_an_undecided_branch_changes_is_unknown():
    lines = [
        'A=(--a 1); B="--b 2"; C=3',
        'if [ -d x ]; then A+=(--c); B="$B --d"; C=4; D=5; else D=5; fi',
        "[ -f y ] || exit 1",
        "go ${A[@]} $B $C $D",
    ]
    assert read_go_arguments("\n".join(lines)) == [["--a", "1", "$A", "--b", "2", "$B", "$C", "5"]]


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        ("#" * 1_000_001, "bytes"),
        ("( " * 100, "nesting"),
        ("f() { f; }; f", "levels"),
        ("source run.sh", "levels"),
        ("i=0; while true; do ((i++)); done", "1,000 iterations"),
        ("A=xxxx; for i in {1..99}; do A=$A$A; done", "characters|expansions"),
        ("for a in {1..999}; do for b in {1..999}; do :; done; done", "expansions"),
        ("go {1..9999}{1..9999}", "expansions"),
        ("A=({1..9000}); for i in {1..999}; do go ${#A[@]}; done", "expansions"),
    ],
    ids=lambda value: value[:20],
)
def test_a_script_that_exceeds_a_limit_is_rejected(script, limit):
    with pytest.raises(InputError, match=limit):
        read_go_arguments(script)


def damage(text, generator):
    """Insert a few pieces of DAMAGE at random positions, some of them in place of the text there."""
    for _ in range(generator.randint(1, 5)):
        position = generator.randrange(len(text))
        inserted = generator.choice(DAMAGE)
        removed_length = generator.choice([0, 0, 1, 4])
        text = text[:position] + inserted + text[position + removed_length :]
    return text


@pytest.mark.parametrize("name", ["MEGATRON", "COGVIDEO", "OPENSORA", "PADDLE", "PIPE", "generated"])
def test_a_damaged_file_is_read_or_refused(name):
    scripts.write_side_files()
    path = Path("run.toml" if name == "PIPE" else "run.sh")
    generator = random.Random(name)

    for seed in range(120):
        if name == "generated":
            text = PREAMBLE + ScriptGenerator(seed).statement() + "\n" + scripts.PADDLE
        else:
            text = getattr(scripts, name)
        path.write_text(damage(text, generator))

        try:
            for draft in import_with_overrides(path, (), ()).drafts:
                assert list(format_toml(draft))
                job_file(draft, (), {})
        except InputError:
            continue  # Rejecting the file is correct too. Any other exception fails the test.
