"""A value that the shell reader gives is the one that real bash gives, or it is unknown."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, given, reject, settings

from tests.dialects.bash import compare
from tests.dialects.generated_scripts import scripts
from tests.dialects.scripts import MEGATRON, import_text, megatron_with
from tests.jobs import exhaustive
from xbackend.dialects.shell.builtins.table import BUILTINS
from xbackend.dialects.shell.reader import read_script
from xbackend.errors import InputError


def compare_value_of_n(snippet):
    """Compare the final value of the variable N in the shell reader and in real bash."""
    return compare(f'{snippet}\nlaunch "$N"\n')


def read_commands(script):
    Path("run.sh").write_text(script)
    return read_script(Path("run.sh")).commands


def insert_before_launch(lines, script):
    """Put `lines` between a script's own variables and its torchrun."""
    return script.replace("torchrun", f"{lines}\ntorchrun")


@pytest.mark.parametrize(("file", "min_known_fraction"), [("common_idioms.txt", 0.95), ("rare_idioms.txt", 0.7)])
def test_no_idiom_gives_a_wrong_value_and_most_are_known(file, min_known_fraction):
    snippets = Path(__file__).with_name(file).read_text().split("---\n")[1:]
    results = {snippet: compare_value_of_n(snippet) for snippet in snippets}

    wrong = {snippet: result for snippet, result in results.items() if not result.is_sound}
    assert wrong == {}
    known_count = sum(result.is_known for result in results.values())
    assert known_count >= min_known_fraction * len(results)


@pytest.mark.parametrize(
    "snippet",
    [
        """IFS=',' read -ra G <<< "0,1,2,3"; N=${#G[@]}""",
        'N=1; for kv in N=5; do export "$kv"; done',
        "declare -i N=2; N+=3",
    ],
    ids=["a list's length", "an expanded assignment", "an attribute"],
)
def test_the_job_states_what_bash_computes(xb, snippet):
    imported = import_text(xb, f"{snippet}\n" + megatron_with("--seed $N"))

    seed = str(imported.job["train.seed"])
    assert compare_value_of_n(snippet).in_bash == [[seed]]
    assert imported.origins["train.seed"]["origin"] == "stated"


@pytest.mark.parametrize(
    "snippet",
    [
        "G=($(ls /)); N=${#G[@]}",
        "N=1; export $(echo N=5 | fold)",
        "N=1; command -v absent >/dev/null || N=3",
        "N=1; [[ $OSTYPE == linux* ]] && N=3",
        "N=1; set -o posix; N=2 :",
    ],
    ids=["a list's length", "an assignment", "a status", "a variable of bash", "an option"],
)
def test_a_value_that_is_known_only_at_run_time_is_unsettled(xb, snippet):
    imported = import_text(xb, insert_before_launch(snippet, megatron_with("--seed $N")))
    assert "train.seed" not in imported.job
    assert "train.seed" in imported.unsettled


@pytest.mark.parametrize(
    ("before", "seed", "reason"),
    [
        ("N=4; N=$((N*0.5))", "$N", "$((N*0.5)) fails, since bash's arithmetic has no fractions"),
        ("N=4; HALF=.5", "$((N*HALF))", "$((N*HALF)) fails, since bash's arithmetic has no fractions"),
        ("N=$((8/0))", "$N", "$((8/0)) fails, since bash rejects its arithmetic"),
    ],
)
def test_arithmetic_that_bash_rejects_is_named_as_the_cause(xb, before, seed, reason):
    imported = import_text(xb, f"{before}\n" + megatron_with(f"--seed {seed}"))
    assert reason in imported.job["unsettled.train.seed"]


@pytest.mark.parametrize(
    "arguments", [["--lr", "3", "x", "-vn4"], ["--lr=it's", "--verb", "--", "-n"], ["-n", ""], []], ids=str
)
def test_getopt_is_known(arguments):
    script = 'ALL=$(getopt -o vn: --long lr:,verbose -n "$0" -- "$@") || exit; eval set -- "$ALL"; launch "$ALL" "$@"'
    assert compare(script, arguments).is_known


def test_bash_source_is_the_name_that_was_given_to_source():
    Path("sub").mkdir()
    Path("sub/env.sh").write_text('DATA=$(dirname "${BASH_SOURCE[0]}")/data')
    commands = read_commands("cd sub; source env.sh; /bin/echo $DATA")

    in_bash = subprocess.check_output(["bash", "run.sh"], text=True, timeout=60).strip()
    assert commands[-1].words[1].known_value_with_tilde == in_bash


@pytest.mark.parametrize(
    "snippet",
    [
        "cd -P link/..; N=$PWD",
        "cd link/..; N=$PWD",
        "cd link/../inner; N=$PWD",
        "cd -- -P; N=$PWD",
        "cd -P -L link; N=$PWD",
        "cd -LP link; N=$PWD",
        "cd link; N=$(pwd -P -L)",
        "cd link; N=$(pwd -P -L -P)",
    ],
)
def test_cd_and_pwd_resolve_links_as_bash_does(snippet):
    Path("outer/inner").mkdir(parents=True)
    Path("-P").mkdir()
    Path("link").symlink_to("outer/inner")
    commands = read_commands(f'{snippet}; /bin/echo "$N"')

    in_bash = subprocess.check_output(["bash", "run.sh"], text=True, timeout=60).strip()
    assert commands[-1].words[1].known_value_with_tilde == in_bash


@pytest.mark.parametrize(
    "snippet",
    [
        "trap BOGUS; N=$?",
        "trap : INT BOGUS; N=$?",
        "N=$(trap 'echo left' EXIT; trap 0 2)",
        "N=$(trap 'echo left' EXIT; trap -- 2 EXIT)",
        "N=$(trap 'echo left' SIGEXIT)",
        "N=1; trap N=2 15; trap - TERM; kill -0 $$",
    ],
)
def test_trap_reads_its_signals_as_bash_does(snippet):
    assert compare_value_of_n(snippet).is_known


@pytest.mark.parametrize("command", ["head -n 1", "head -n 1 -", "grep -q a", "grep -q a -"])
def test_input_that_a_program_may_leave_unread_is_unknown(command):
    commands = read_commands(f"printf 'a\\nb\\n' >f; {{ {command} >/dev/null; read N; launch \"$N\"; }} <f")
    assert commands[-1].words[1].known_value_with_tilde is None


def test_a_digit_beyond_ascii_names_a_file_and_not_a_descriptor():
    commands = read_commands("echo text >&²; launch")
    assert commands[-1].written_files["²"].known_value_with_tilde == "text\n"


@pytest.mark.parametrize("examples", [100, exhaustive(5000)])
@pytest.mark.timeout(1800)
def test_generated_scripts_give_no_wrong_value(examples):
    @settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
    @given(scripts())
    def check(script):
        try:
            result = compare(script)
        except InputError:  # Nested loops can make a word that is beyond the limits.
            reject()
        # An unknown operand of arithmetic is taken to be a number, which text such as `x  y` is not.
        assume(not (result.has_unknown_word and "error token" in result.errors))
        assert result.is_sound, result

    check()


def test_every_builtin_of_bash_has_a_rule():
    listed = subprocess.check_output(["bash", "-c", "compgen -b"], text=True, timeout=60).split()

    # These three run another command, so they are followed where commands are looked up.
    assert set(listed) - set(BUILTINS) == {"builtin", "command", "exec"}


def test_no_variable_that_bash_defines_is_treated_as_unset():
    names = subprocess.check_output(["bash", "-c", "compgen -v"], text=True, env={}, timeout=60).split()
    assert len(names) > 30
    for name in names:
        commands = read_commands(f"launch ${{{name}+set}}")
        assert commands[0].words[-1].known_value_with_tilde in ("set", None), name


@pytest.mark.parametrize(
    "preamble",
    [
        "source activate train; conda activate train; module load cuda/12.1",
        'source ~/.bashrc; eval "$(conda shell.bash hook)"; . /opt/conda/etc/profile.d/conda.sh',
        "source venv/bin/activate; source /usr/local/Ascend/ascend-toolkit/set_env.sh; ulimit -n 65535",
        'set -euxo pipefail; mkdir -p "$HOME/logs" || exit 1; cd "$(dirname "$0")" || exit',
        "GPUS=$(nvidia-smi -L | wc -l); [ $GPUS -gt 0 ] || { echo none; exit 1; }; pkill -f old || true",
        'LOG=logs/$(date +%F).log; exec > >(tee -a "$LOG") 2>&1; trap "echo failed; exit 1" ERR INT',
        "for host in $(cat hosts); do ssh $host true; done; while ! nc -z master 80; do sleep 1; done",
        'PY=$(which python); $PY -c "import torch"; eval "echo started $(date)"',
        'command -v torchrun >/dev/null || { echo "install it"; exit 1; }; pip install -e . && wandb offline',
    ],
    ids=lambda preamble: preamble[:25],
)
def test_common_setup_commands_leave_the_job_known(xb, preamble):
    imported = import_text(xb, insert_before_launch(preamble, MEGATRON))
    assert imported.job == import_text(xb, MEGATRON).job
    assert "error" not in imported.findings


def test_sourcing_a_missing_file_makes_variables_unknown_until_they_are_assigned():
    commands = read_commands("A=1; source missing.sh; B=2; launch $A $B ${C:-3}")
    assert [word.known_value_with_tilde for word in commands[0].words] == ["launch", None, "2", None]


def test_a_launch_sees_a_side_file_as_it_was_written_before_it():
    commands = read_commands("for n in 1 2; do echo $n > ds.json; launch; done; sed -i s/2/3/ ds.json; launch")
    launches = [command for command in commands if str(command.words[0]) == "launch"]
    assert [command.written_files["ds.json"].known_value_with_tilde for command in launches] == ["1\n", "2\n", None]


def test_a_flag_whose_variable_is_not_set_is_reported_through_eval(xb):
    imported = import_text(xb, 'CMD="python pretrain_gpt.py --micro-batch-size $MBS --lr 1"; eval $CMD')
    assert "$MBS is not set" in imported.findings


def test_a_launch_in_an_unknown_folder_is_reported(xb):
    imported = import_text(xb, "cd $(cat where)\n" + MEGATRON)
    assert "the folder of this launch is known only" in imported.findings
