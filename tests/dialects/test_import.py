"""What each dialect's files become, and what `xb import` prints of them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import load_job
from tests.dialects.scripts import MEGATRON, PADDLE, PIPE, finding_lines, import_text, megatron_with

#: Lines of a script that write a DeepSpeed config, whose ZeRO stage is the shell word in place of STAGE.
WRITES_CONFIG = """cat <<END > $PWD/ds.json
{"zero_optimization": {"stage": STAGE}, "gradient_accumulation_steps": 4}
END
"""
CONFIG_FLAGS = "--deepspeed --deepspeed_config ds.json"


def test_values_come_with_their_origins(xb):
    imported = import_text(xb, MEGATRON)

    imported.assert_has(
        {
            "cluster.nodes": 2,
            "cluster.devices_per_node": 8,
            "parallel.tp": 2,
            "train.global_batch_size": 32,
            "train.accumulation_steps": 4,
            "train.precision": "bf16",
            "train.seed": 1234,
            "model.family": "llama",
            "model.config.attention_dropout": 0.1,
            "data.seq_len": 16,
            "backend.connect_timeout_seconds": 1200,
        }
    )
    expected_origins = {
        "parallel.tp": {"origin": "stated", "line": 3},
        "model.config.vocab_size": {"origin": "stated", "line": 7},
        "train.accumulation_steps": {"origin": "derived", "line": None},
        "model.config.attention_dropout": {"origin": "default", "line": None},
    }
    for key, expected in expected_origins.items():
        assert imported.origins[key].items() >= expected.items(), key
    for line in imported.findings.split("\n"):
        assert line.startswith("note")


def test_the_printed_job_and_a_rendered_script_give_the_same_job_back(xb):
    Path("run.sh").write_text(megatron_with("--moe-router-topk 2 --save 'a b'"))
    printed = xb("import", "run.sh").out
    Path("job.toml").write_text(printed)

    assert "# stated at run.sh:12: --lr" in printed
    job = load_job("job.toml", []).job
    assert job == load_job("run.sh", []).job

    for platform in ("cuda", "ascend"):
        rendered = xb("render", "job.toml", "--platform", platform).out
        Path("rendered.sh").write_text(rendered)
        assert load_job("rendered.sh", []).job.model_dump() == job.model_dump()
        assert xb("render", "rendered.sh", "--platform", platform).out == rendered


def test_every_flag_has_an_outcome_and_unsupported_flags_block_training(xb):
    arguments = ["--use-flash-attn", "--num-experts", "8", "--never-heard-of", "--expert-model-parallel-size", "1"]
    imported = import_text(xb, MEGATRON.replace("NODES=2", "NODES=1"), *arguments)

    all_flags = {word for word in [*MEGATRON.split(), *arguments] if word.startswith("--")}
    assert all_flags <= imported.flag_outcomes.keys()
    expected_outcomes = {
        "--lr": "mapped",
        "--use-flash-attn": "no effect",
        "--num-experts": "unsupported",
        "--never-heard-of": "unsupported",
        "--expert-model-parallel-size": "no effect",
    }
    for flag, outcome in expected_outcomes.items():
        assert imported.flag_outcomes[flag].partition(":")[0] == outcome

    train = ["train", "run.sh", "--platform", "cpu", "--set", "unsettled.num_experts=false"]
    with_one_settled = xb(*train, "--", *arguments).err
    assert "--set unsettled.never_heard_of=false" in with_one_settled
    assert "num_experts" not in with_one_settled

    with_both_settled = xb(*train, "--set", "unsettled.never_heard_of=false", "--", *arguments).err
    assert "data.path: there is no" in with_both_settled


@pytest.mark.parametrize(
    ("launch", "nodes", "devices_per_node"),
    [
        ("python -m torch.distributed.launch --nproc_per_node=4 --nnodes=3 --use_env", 3, 4),
        ("nohup env A=1 torchrun --standalone --nproc-per-node 2", 1, 2),
        ("msrun --worker_num 16 --local_worker_num 8 --join True", 2, 8),
        ("deepspeed --include localhost:0,2,4", 1, 3),
        ("CUDA_VISIBLE_DEVICES=4,5 deepspeed", 1, 2),
        ("accelerate launch --multi_gpu --num_machines 2 --num_processes 12", 2, 6),
        ("#SBATCH --nodes=4\n#SBATCH --ntasks-per-node=8\nsrun python -u", 4, 8),
        ("#SBATCH -N 4\nsrun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8", 4, 8),
        ("torchrun --nnodes $NODES --nproc_per_node $(nvidia-smi -L | wc -l)", None, None),
        ("python", 1, 1),
        ("nohup python", 1, 1),
        ("torchrun", 1, 1),
        ("deepspeed", None, None),
        ("deepspeed --include h1:0,1@h2:2,3", 2, 2),
        ("deepspeed --include h1@h2", 2, None),
        ("python -m paddle.distributed.launch --ips a,b --xpus 0,1,2", 2, 3),
        ("mpirun -np 4 python", 1, 4),
        ("mpirun python", None, None),
        ("#SBATCH --nodes=2 --ntasks-per-node=4\nmpirun python", 2, 4),
        ('#SBATCH --gres=gpu:8\ndeepspeed --include "$HOSTS"', None, 8),
        ('#SBATCH --nodes=2 --gres=gpu:8\ndeepspeed --include "$HOSTS"', 2, 8),
        ('#SBATCH --nodes=2 --gres=gpu:8\ndeepspeed --include "localhost:$GPUS"', 1, 8),
        ("#SBATCH --nodes=4 --ntasks-per-node=8 --ntasks=32\nsrun --nodes=1 python", 1, 8),
        ("#SBATCH -p batch -N 4 --gres=gpu:a100:8\nsrun python", 4, 8),
        ("#SBATCH --nodes=4 --ntasks-per-node=8\nsrun --nodes=1 --ntasks=4 python", 1, 4),
        ("#SBATCH --nodes=4\ntorchrun --nnodes ${SLURM_NNODES:-1} --nproc_per_node `expr 4 \\* 2`", 4, 8),
        ('#SBATCH --nodes=4 --ntasks-per-node=2\ngo() { srun -l sh -c "python $*"; }\ngo', 4, 2),
        ("env CUDA_VISIBLE_DEVICES=0,1 deepspeed", 1, 2),
        ("#SBATCH --nodes=2\nsrun accelerate launch --num_processes 8", 2, 4),
        ("#SBATCH --nodes=2\nsrun msrun --worker_num 16", 2, 8),
        ("#SBATCH --nodes=2\naccelerate launch --num_processes 8", 1, 8),
        ("python -m paddle.distributed.launch --gpus 0-7", 1, 8),
        ("deepspeed --include localhost:0-2,5", 1, 4),
        ("accelerate launch --gpu_ids GPU-3f2a9c1e-77b0,GPU-8d41e6f0-12c5", 1, 2),
    ],
)
def test_launchers_give_the_devices(xb, launch, nodes, devices_per_node):
    imported = import_text(xb, f"{launch} pretrain_gpt.py --micro-batch-size 1")
    imported.assert_has({"cluster.nodes": nodes, "cluster.devices_per_node": devices_per_node})
    assert "the launch has" not in imported.findings


@pytest.mark.parametrize(
    ("launch", "warning"),
    [
        ("msrun --worker_num 16 --local_worker_num 6", "16 workers, which do not fill nodes of 6 devices"),
        ("accelerate launch --num_machines 5 --num_processes 12", "12 workers, which do not divide among 5 nodes"),
        ("srun --nodes=2 --ntasks-per-node=8 --ntasks=12 python", "12 workers, but 2 nodes x 8 devices = 16"),
    ],
)
def test_device_counts_that_do_not_fit_together_get_a_warning(xb, launch, warning):
    imported = import_text(xb, f"{launch} pretrain_gpt.py --micro-batch-size 1")
    assert f"warning 1: the launch has {warning}" in imported.findings


@pytest.mark.parametrize(
    ("address", "is_kept"), [("10.0.0.1", True), ("fd00::1", True), ("12", False), ("1...", False)]
)
def test_the_masters_address_is_kept_if_it_is_an_ip_address(xb, address, is_kept):
    imported = import_text(xb, f"torchrun --nnodes 2 --master_addr {address} pretrain_gpt.py --micro-batch-size 1")
    imported.assert_has({"cluster.master_addr": address if is_kept else None})


def test_each_launch_is_a_job_and_a_script_that_wants_arguments_is_still_read(xb):
    Path("run.sh").write_text(f"[ $# -lt 1 ] && exit 1\nfor rate in 1 2; do\n{PADDLE.strip()} --seed $rate\ndone")
    report = json.loads(xb("import", "run.sh", "--json").out)

    assert [entry["job"]["train"]["seed"] for entry in report["jobs"]] == [1, 2]
    assert "give its arguments after --" in finding_lines(report)
    assert "seed = 2" in xb("render", "run.sh", "--job", 2, "--platform", "cpu").out
    assert xb("import", "run.sh", "--job", 3).status == 2


def test_each_launch_has_the_side_file_that_the_script_wrote_before_it(xb):
    loop_body = WRITES_CONFIG.replace("STAGE", "$stage") + megatron_with(CONFIG_FLAGS)
    Path("run.sh").write_text(f"for stage in 1 2; do\n{loop_body}done\n")

    report = json.loads(xb("import", "run.sh", "--json").out)
    assert [entry["job"]["parallel"]["zero"] for entry in report["jobs"]] == [1, 2]


@pytest.mark.parametrize(
    ("preamble", "flags", "expected"),
    [
        ("", "--train-tokens 5120 --lr-warmup-tokens 768", {"train.steps": 10, "schedule.warmup_steps": 1.5}),
        ("", "--checkpoint-activations --split \"'9,1'\"", {"memory.recompute": "full", "data.split": [9, 1]}),
        ("", "--lora-r 4 --lora-target-modules linear_fc1", {"lora.targets": ["gate_proj", "up_proj"]}),
        ("set -- -s7; while getopts s: o; do S=$OPTARG; done\n", "--seed $S", {"train.seed": 7}),
        ("printf -v S %s 7\n", "--seed $(echo ${S:-1})", {"train.seed": 7}),
        ("torchrun convert.py --tensor-model-parallel-size 4\n", "", {"parallel.tp": 2}),
    ],
)
def test_other_forms_of_megatron_scripts_import_without_errors(xb, preamble, flags, expected):
    imported = import_text(xb, preamble + megatron_with(flags))
    imported.assert_has(expected)
    assert "error" not in imported.findings


@pytest.mark.parametrize(
    ("preamble", "flags", "expected"),
    [
        ("", "--deepspeed --zero-stage 2", {"parallel.zero": 2, "parallel.engine": None}),
        (
            WRITES_CONFIG.replace("STAGE", "$((1 + 2))"),
            CONFIG_FLAGS,
            {"parallel.zero": 3, "train.accumulation_steps": 4},
        ),
        ("", "--use-torch-fsdp2", {"parallel.zero": 3}),
    ],
    ids=["a flag of DeepSpeed", "a written config", "FSDP"],
)
def test_megatron_scripts_that_shard_more_than_the_optimizer_import_without_errors(xb, preamble, flags, expected):
    # These stages go with no pipeline, so the script is given plain data parallelism, over as many replicas.
    script = megatron_with(flags).replace("NPUS=8; NODES=2; TP=2; PP=2", "NPUS=4; NODES=1; TP=1; PP=1")
    script = script.replace("$((NPUS * NODES * 2))", "32")

    imported = import_text(xb, preamble + script)
    imported.assert_has(expected)
    assert "error" not in imported.findings


@pytest.mark.parametrize(
    ("preamble", "flags", "unsettled"),
    [
        ("[ -f x ] && P=--fp16\n", "$P", ["train.precision"]),
        ('A="--seed 1"; [ -f x ] && A="--log-throughput $A"\n', "$A", []),
        ("source ./missing.sh\n", "$MORE", ["MORE"]),
        ("", "$MORE", []),
        ("", "--start-weight-decay 0", ["start_weight_decay"]),
        ("", "--rotary-percent 0", ["rotary_percent"]),
        ("", "-seed 3", ["seed"]),
        ("", "--load out --save out --finetune", ["model.source"]),
    ],
)
def test_what_may_change_the_training_is_unsettled(xb, preamble, flags, unsettled):
    script = megatron_with("").replace("--bf16", f"--log-interval 1 {flags}")
    imported = import_text(xb, preamble + script)

    assert imported.unsettled == unsettled
    assert imported.job.keys().isdisjoint(unsettled)


def test_batch_sizes_are_imported_from_an_unknown_trainer(xb):
    flags = "--train_batch_size=2 --learning_rate 1e-6 --max_train_steps 9 --mixed_precision bf16 --rank 8"
    imported = import_text(xb, f"accelerate launch --num_processes 4 train_dreambooth.py {flags}")

    imported.assert_has(
        {
            "train.global_batch_size": 8,
            "optimizer.lr": 1e-6,
            "train.steps": 9,
            "train.precision": "bf16",
            "lora.rank": 8,
        }
    )
    assert "model.family" in imported.unsettled


def test_paddles_benchmarks_are_read_from_their_variables(xb):
    script = 'p="run_mode=DP2_MP4_PP2 device_num=N2C16 global_batch_size=8"; bash -c "$p bash run_benchmark.sh"'
    import_text(xb, script).assert_has(
        {
            "cluster.nodes": 2,
            "cluster.devices_per_node": 8,
            "parallel.tp": 4,
            "parallel.pp": 2,
            "train.global_batch_size": 8,
        }
    )


def test_a_function_that_nothing_calls_is_read(xb):
    imported = import_text(xb, f"case_a() {{\n{PADDLE}}}\n$1")
    assert imported.job["parallel.tp"] == 2
    assert "Each of its functions" in imported.findings


def test_the_scripts_own_folder_is_known(xb):
    Path("a/b").mkdir(parents=True)
    script = "ROOT=$(cd `dirname $0`; cd ..; pwd)\n" + MEGATRON.replace("corpus", "$ROOT/corpus")

    imported = import_text(xb, script, name="a/b/run.sh")
    assert imported.job["data.path"] == str(Path("a/corpus").absolute())


def test_diffusion_pipes_directories_must_agree_and_its_epochs_still_count(xb):
    Path("dataset.toml").write_text(
        "resolutions = [512]\n[[directory]]\npath = 'a'\nresolutions = [256]\n[[directory]]\npath = 'b'\n"
    )
    imported = import_text(xb, "epochs = 2\n" + PIPE, name="run.toml")

    imported.assert_has({"train.steps": 20, "train.max_epochs": 2})
    assert "differ in resolutions" in imported.findings


def test_no_secret_is_printed(xb):
    variables = "HF_TOKEN=hush WANDB_APIKEY=hush HF_ENDPOINT=https://me:hush@mirror.example"
    script = megatron_with("--hf-token hush |tee").replace("torchrun", f"{variables} torchrun")
    Path("run.sh").write_text(script)

    checked = xb("check", "run.sh")
    assert "HF_TOKEN=***" in checked.out
    for result in (checked, xb("import", "run.sh"), xb("render", "run.sh", "--platform", "cuda")):
        assert "hush" not in repr(result)


def test_importing_loads_no_torch():
    Path("run.sh").write_text(MEGATRON)
    code = "import sys; sys.modules['torch'] = None; from xbackend.cli.app import main; main(['import', 'run.sh'])"
    assert b"tp = 2" in subprocess.check_output([sys.executable, "-c", code], timeout=60)
