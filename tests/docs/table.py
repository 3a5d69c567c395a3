"""How the commands of the README and the docs are run.

A plain `xb` command or a Python block that has no row here is run as written, and must succeed. Any other command
needs a row. A row's key is the command without its comment, or `PAGE: COMMAND` where the row holds for one page.
`python N` is a page's N-th Python block.
"""

import re
from dataclasses import dataclass, field

from tests.docs import given


@dataclass(frozen=True)
class Run:
    """A row that says how the tests run a command, and what they expect of it."""

    #: Words added to the command: `--emulate` or `--rehearse` in place of a device, and what makes it tiny.
    extra_arguments: str = ""
    #: Each key is replaced by its value in the command's text.
    replacements: dict = field(default_factory=dict)
    #: The writer of each file that the command needs, by name. These add to `USUAL_FILES`, or replace its entries.
    files: dict = field(default_factory=dict)
    #: Commands that run first, in the same folder.
    setup_commands: tuple = ()
    #: Text that the command must print.
    prints: str = ""
    status: int = 0
    #: A slow command is left to `make test-exhaustive`. Any command that starts a fresh Python with torch is slow.
    slow: bool = False


@dataclass(frozen=True)
class NotHere:
    """A row that says why these tests do not run a command."""

    reason: str
    #: `FILE::NAME` of another test that runs the command.
    test: str = ""


#: A command that names one of these files finds it in its folder. `xb.toml` is there unless the example makes its own.
USUAL_FILES = {
    "xb.toml": given.write_tiny_job,
    "job.toml": given.write_tiny_job,
    "pretrain.sh": given.write_script,
    "corpus": given.write_corpus,
    "runs/demo": given.write_run,
    "runs/job": given.write_run,
    "runs/gpu": given.write_run,
    "runs/npu": given.write_run,
    "examples": given.write_examples,
}

#: A call of `xb` that uses no feature of the shell but `>`, or a Python block.
_RUNS_AS_WRITTEN = re.compile(r"xb [^|&;$`]*|python \d+")

EMULATED = Run("--emulate")
THE_SUITE = NotHere("it runs the test suite or the linters")
_TOY_HIDREAM = (
    "--set model.source=toy-model --set model.components={} --set data.resolutions=[32] --set data.caption_tokens=8 "
    "--set train.steps=1 --set train.precision=fp32 --set sample.steps=1 --set memory.text_encoder_4bit=false"
)
_INSTALLS = NotHere("it downloads gigabytes. ci/package installs from a wheel and from a git URL")
_PLUGIN = NotHere(
    "it would change this environment", "tests/packaging/test_plugins.py::test_a_plugin_agrees_with_its_stock_model"
)
_ON_A_GPU = NotHere("it needs a GPU", "tests/devices/test_gpu_checks.py::test_a_part_passes_on_the_simulated_gpu")
_SIMULATED = NotHere(
    "it needs the checkout", "tests/simulator/test_rules.py::test_the_command_gives_another_its_devices"
)
_LOOPBACK = {"10.0.0.1": "127.0.0.1"}

TABLE = {
    # The README and docs/development.md. For `make`, the target's recipe is run in this environment.
    "make demo": Run("--set train.steps=2 --set eval.max_samples=4", files={"examples": given.write_examples}),
    "make install": NotHere("it downloads gigabytes. Every run of the suite starts with it"),
    "make docs": NotHere(
        "it would write into the checkout", "tests/job/test_file.py::test_the_reference_page_is_current"
    ),
    "make test": THE_SUITE,
    "make test-exhaustive": THE_SUITE,
    "make test-launchers": THE_SUITE,
    "make test-browser": THE_SUITE,
    "make lint": THE_SUITE,
    "ci/all": THE_SUITE,
    "ci/gpu": _ON_A_GPU,
    "README.md: xb verify --set parallel.zero=3": Run("--layers 1 --samples 2", prints="PASS"),
    "README.md: xb train --platform cuda": Run("--emulate --set train.steps=2 --set eval.max_samples=4"),
    # docs/ascend.md
    "source /usr/local/Ascend/cann/set_env.sh": NotHere("it needs CANN"),
    "pip install '.[ascend]' torch==2.12.0 torch-npu==2.12.0": NotHere(
        "it downloads gigabytes, and breaks torch without CANN"
    ),
    "xb doctor --platform ascend": Run("--emulate", slow=True),
    "xb verify job.toml --platform ascend": Run("--emulate", prints="PASS"),
    "xb train job.toml --platform ascend --rehearse": EMULATED,
    # docs/auto-parallel.md and docs/backends.md
    "docs/auto-parallel.md: python 1": NotHere(
        "it is run under torchrun", "tests/engines/test_mesh_api.py::test_the_example_in_the_docs_runs"
    ),
    # docs/benchmarks.md and docs/planning.md
    "make benchmark": Run("--tiny --pairs 1 --steps 1", prints="video-selective: speed", slow=True),
    "make campaign": Run("--tiny", prints="bit for bit after 1 injected faults", slow=True),
    "make endurance": Run("--tiny", prints="open files", slow=True),
    "make learns": Run(
        "clips/dark.mp4 clips/light.mp4 --tiny --models cogvideox-i2v pyramid_flow",
        files={"clips": given.write_clips},
        prints="pyramid_flow: error",
        slow=True,
    ),
    "python -m benchmarks.recompute": Run("--tiny", prints="activations"),
    "python -m benchmarks.pause": Run("--tiny --pairs 1", prints="pause"),
    "python -m benchmarks.startup": Run("--tiny --pairs 1", prints="start-up", slow=True),
    "python -m benchmarks.scaling": Run("--tiny", prints="mesh: ", slow=True),
    "python -m benchmarks.indexing": Run("--tiny", prints="again: ", slow=True),
    "python -m benchmarks.corpus": Run("--tiny", prints="one document of ", slow=True),
    "python -m benchmarks.experts": Run("--tiny --pairs 1", prints="ep = 2 beside ", slow=True),
    "python -m benchmarks.chat": Run("--tiny --pairs 1", prints="dpo-fastest: speed", slow=True),
    "python -m benchmarks.chat_preparing": Run("--tiny", prints="ten times the rows", slow=True),
    "python -m benchmarks.model_survey --write-docs": Run(
        replacements={"--write-docs": "mixtral bart"}, prints="1 train, and 1 of those take TP and PP", slow=True
    ),
    "python -m benchmarks.teach": Run("--tiny", prints="after dpo: ", slow=True),
    "python -m benchmarks.checkpoint_memory": Run("--tiny", prints="an export", slow=True),
    "python -m benchmarks.finetune bible.txt --steps 20": Run(
        files={
            "bible.txt": given.write_text,
            "HuggingFaceTB/SmolLM2-135M-Instruct": given.write_llama,
            "openai-community/gpt2": given.write_gpt2,
        },
        prints="gpt2 with",
        slow=True,
    ),
    "python -m benchmarks.planner_memory": Run("--only 'llama 1 engine=mesh'", prints="1 cases"),
    "python -m benchmarks.planner_speed": Run("--tiny", prints="GB", slow=True),
    # The made-up runs are far from the estimates, which the benchmark reports with status 1.
    "python -m benchmarks.planner_published tables.md": Run(
        files={"tables.md": given.write_published_tables}, prints="E. MindSpeed-MM", status=1, slow=True
    ),
    "xb plan --calibrate here.toml": NotHere(
        "it times products for seconds",
        "tests/planner/test_search.py::test_a_calibration_is_hardware_and_overwrites_nothing",
    ),
    # docs/chat.md
    "docs/chat.md: xb check --show 1": Run(
        files={
            "conversations.jsonl": given.write_conversations,
            "HuggingFaceTB/SmolLM2-135M-Instruct": given.write_chat_llama,
        },
        prints="«a",
    ),
    "docs/chat.md: xb train": Run(slow=True),
    "docs/chat.md: xb eval": Run(slow=True),
    'docs/chat.md: xb sample runs/xb "What is 3 + 3?"': Run("--max-tokens 4", slow=True),
    "docs/chat.md: xb export runs/xb my-model --merge": Run(slow=True),
    "docs/chat.md: xb chat runs/xb": NotHere("it reads standard input, and has tests of its own"),
    # docs/commands.md
    "xb eval job.toml": Run("--set data.split=[9,1] --set eval.max_samples=4", prints="eval_loss"),
    "xb eval job.toml --set parallel.tp=2 --json": Run(
        "--set data.split=[9,1] --set eval.max_samples=4", prints='{"eval_loss": '
    ),
    # docs/diffusion.md
    "docs/diffusion.md: xb train --rehearse": NotHere(
        "it is slow", "tests/cli/test_train.py::test_every_example_initialises_renders_and_rehearses"
    ),
    "docs/diffusion.md: xb check": Run(
        _TOY_HIDREAM, files={"toy-model": given.write_hidream, "images": given.write_images}
    ),
    "docs/diffusion.md: xb train": Run(_TOY_HIDREAM),
    "xb export toy toy-model --merge": Run(files={"toy": given.write_video_run}),
    'xb sample runs/xb "The cat jumps." --image cat.png --frames 49 --output cat.mp4': Run(
        files={"runs/xb": given.write_video_run, "cat.png": given.write_image}, prints="Wrote cat.mp4"
    ),
    "docs/diffusion.md: python 1": Run(
        files={"toy": given.write_video_run}, setup_commands=("xb export toy my-model --merge", "xb export toy my-lora")
    ),
    # docs/doctor.md
    "xb doctor": Run(slow=True),
    "xb doctor --platform ascend --devices 2": Run("--emulate", slow=True),
    "torchrun --nnodes 2 --node-rank 0 --master-addr 10.0.0.1 --nproc-per-node 8 -m xbackend doctor": Run(
        replacements=_LOOPBACK | {"--nnodes 2": "--nnodes 1", "node 8": "node 2"}, prints="bandwidth", slow=True
    ),
    # docs/extending.md
    "cp -R tests/packaging/acme acme && pip install ./acme": _PLUGIN,
    "xb verify acme/job.toml --platform acme --emulate --devices 2 --set parallel.tp=2": _PLUGIN,
    # docs/gpu-checks.md
    "ci/gpu demo engines --results results.md": _ON_A_GPU,
    "python -m tests.simulator --devices 1 cuda ci/gpu --tiny": _ON_A_GPU,
    "make gpu-wheels": NotHere("it downloads 50 MB"),
    "WHEELS=build/gpu-wheels ci/gpu": _ON_A_GPU,
    # docs/importing.md
    "xb check pretrain.sh --platform ascend": Run(files={"corpus": given.write_corpus}),
    # docs/installing.md
    "pip install --constraint constraints.txt .": _INSTALLS,
    'pip install "git+$URL"': _INSTALLS,
    "pip wheel --constraint constraints.txt --wheel-dir wheels .": _INSTALLS,
    "pip install --no-index --find-links wheels wheels/xbackend-*.whl": _INSTALLS,
    "ci/package": _INSTALLS,
    "ci/oldest-torch": _INSTALLS,
    # These commands detect the shell from their parent process. Without a second command, bash would exec `xb`.
    "xb --install-completion": Run("&& cat ~/.bashrc", prints="xb.sh"),
    "xb --show-completion": Run("&& true", prints="_xb_completion"),
    # docs/launching.md
    "torchrun --nproc-per-node 8 -m xbackend train job.toml": Run(
        replacements={"8": "2"}, prints="Trained 3", slow=True
    ),
    "MASTER_ADDR=10.0.0.1 NODE_RANK=0 bash run.sh": Run(
        "--emulate", replacements=_LOOPBACK, prints="Trained 3", slow=True
    ),
    "bash run.sh --set optimizer.lr=1e-5": Run(
        files={"run.sh": given.write_rendered_script}, prints="1.00e-05", slow=True
    ),
    # docs/lora.md
    "xb export runs/job my-adapter": Run(files={"runs/job": given.write_lora_run}),
    # docs/simulator.md
    "python -m tests.simulator cuda xb train --platform cuda --output runs/simulated": _SIMULATED,
    "python -m tests.simulator --devices 1 ascend xb doctor --platform ascend": _SIMULATED,
    # docs/verifying.md
    "xb verify job.toml --platform cuda --set parallel.tp=2": Run("--emulate", prints="PASS"),
    "xb verify job.toml --platform cuda --record gpu.json": EMULATED,
    "xb verify job.toml --platform ascend --against gpu.json": Run("--emulate", prints="PASS"),
}


def find_key(page, command):
    """Return the key of the command's row in TABLE, or None. A row for this page wins over a row for all pages."""
    for key in (f"{page}: {command}", command):
        if key in TABLE:
            return key
    return None


def find_row(page, command):
    """Return the row that says how to run the command, or None if the command needs a row and has none."""
    key = find_key(page, command)
    if key:
        return TABLE[key]
    if _RUNS_AS_WRITTEN.fullmatch(command):
        return Run()
    return None
