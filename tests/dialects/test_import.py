"""What each dialect's files become, and what is found in them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from deepspeed.runtime.lr_schedules import WarmupDecayLR
from diffusers.optimization import get_scheduler
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from tests.commands import load_job
from tests.dialects.scripts import COGVIDEO, MEGATRON, OPENSORA, PADDLE, PIPE, as_lines, imported, write_side_files
from xbackend.training.schedule import learning_rate


def test_values_come_with_their_origins(xb):
    job, origins, findings = imported(xb, MEGATRON)
    expected = {"cluster.nodes": 2, "cluster.devices_per_node": 8, "parallel.tp": 2, "train.global_batch_size": 32}
    expected |= {"train.accumulation_steps": 4, "train.precision": "bf16", "model.family": "llama", "data.seq_len": 16}
    expected |= {"model.config.attention_dropout": 0.1, "backend.connect_timeout_seconds": 1200, "train.seed": 1234}
    assert job.items() >= expected.items()
    keys = ("parallel.tp", "model.config.vocab_size", "train.accumulation_steps", "model.config.attention_dropout")
    assert [(origins[key]["origin"], origins[key]["line"]) for key in keys] == [
        *(("stated", 3), ("stated", 7), ("derived", None), ("default", None))
    ]
    assert [line for line in findings.split("\n") if not line.startswith("note")] == []


def test_the_printed_job_and_a_rendered_script_give_the_same_job_back(xb):
    Path("run.sh").write_text(MEGATRON.replace("--bf16", "--bf16 --moe-router-topk 2 --save 'a b'"))
    Path("job.toml").write_text(printed := xb("import", "run.sh").out)
    assert "# stated at run.sh:12: --lr" in printed
    assert load_job("job.toml", []).job == load_job("run.sh", []).job
    for platform in ("cuda", "ascend"):
        Path("rendered.sh").write_text(script := xb("render", "job.toml", "--platform", platform).out)
        assert load_job("rendered.sh", []).job.model_dump() == load_job("job.toml", []).job.model_dump()
        assert xb("render", "rendered.sh", "--platform", platform).out == script


def test_no_flag_vanishes_and_one_that_changes_the_training_stops_it(xb):
    flags = ["--use-flash-attn", "--num-experts", "8", "--never-heard-of", "--expert-model-parallel-size", "1"]
    imported(xb, MEGATRON.replace("NODES=2", "NODES=1"), *flags)
    fates = json.loads(xb("import", "run.sh", "--json", "--", *flags).out)["jobs"][0]["flags"]
    assert {word for word in (*MEGATRON.split(), *flags) if word.startswith("--")} <= fates.keys()
    assert [fates[flag].partition(":")[0] for flag in ("--lr", *flags) if flag[0] == "-"] == [
        *("mapped", "no effect", "unsupported", "unsupported", "no effect")
    ]
    train = ("train", "run.sh", "--platform", "cpu", "--set", "unsettled.num_experts=false")
    error = xb(*train, "--", *flags).err
    assert ("--set unsettled.never_heard_of=false" in error, "num_experts" in error) == (True, False)
    assert "data.path: there is no" in xb(*train, "--set", "unsettled.never_heard_of=false", "--", *flags).err


def rates(job, *arguments):
    job = load_job(job, [], None, None, list(arguments)).job
    return [
        learning_rate(job.schedule, job.optimizer.lr, n, job.train.steps) for n in range(1, job.train.steps + 1)
    ], job


def stock_rates(make, step=lambda scheduler: scheduler.step(), peak=1e-3):
    optimizer = torch.optim.SGD([torch.zeros(1)], peak)
    scheduler, found = make(optimizer), []
    for _ in range(20):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        step(scheduler)
    return pytest.approx(found, rel=1e-9)


@pytest.mark.parametrize(
    ("flags", "start", "warmup", "decay", "style"),
    [
        ("", 0, 0, 20, "linear"),
        (
            "--lr-warmup-iters 4 --lr-warmup-init 1e-4 --lr-decay-style cosine --lr-decay-iters 15",
            1e-4,
            4,
            15,
            "cosine",
        ),
        ("--lr-warmup-fraction 0.125", 0, 2.5, 20, "linear"),
        ("--lr-warmup-samples 96 --lr-decay-style constant", 0, 3, 20, "constant"),
    ],
)
def test_megatrons_schedule(flags, start, warmup, decay, style):
    Path("run.sh").write_text(MEGATRON)
    ours, job = rates("run.sh", "--min-lr", "1e-5", *flags.split())
    assert ours == stock_rates(
        lambda optimizer: OptimizerParamScheduler(
            optimizer, start, 1e-3, 1e-5, warmup, decay, style, 0, 0, 1, "constant"
        ),
        lambda scheduler: scheduler.step(1),
    )
    assert not job.optimizer.decay_1d


@pytest.mark.parametrize("kind", ["constant", "constant_with_warmup", "linear", "cosine"])
def test_opensoras_schedule(kind):
    Path("run.sh").write_text(OPENSORA)
    ours, job = rates("run.sh", "--lr_scheduler", kind, "--lr_warmup_steps", "5")
    assert ours == stock_rates(lambda optimizer: get_scheduler(kind, optimizer, None, 5, 20))
    assert (job.optimizer.decay_1d, job.optimizer.betas, job.optimizer.weight_decay) == (False, [0.9, 0.999], 0.01)


def test_cogvideos_schedule_and_betas_depend_on_its_deepspeed_file():
    Path("run.sh").write_text(COGVIDEO)
    ours, job = rates("run.sh")
    assert ours == stock_rates(lambda optimizer: get_scheduler("constant_with_warmup", optimizer, None, 100))
    assert (job.optimizer.betas, job.optimizer.decay_1d, job.lora.rank, job.lora.alpha) == ([0.9, 0.95], True, 128, 64)
    write_side_files()
    for flags, warmup in (((), 0), (("--lr_warmup_steps", "5"), 5)):
        ours, job = rates("run.sh", *flags)
        assert ours == stock_rates(
            lambda optimizer, warmup=warmup: WarmupDecayLR(optimizer, 20, 0, 1e-3, max(warmup, 2))
        )
    assert (job.optimizer.betas, job.parallel.zero, job.cluster.devices_per_node) == ([0.9, 0.999], 2, 4)


def test_diffusion_pipes_schedule_and_dataset():
    Path("run.toml").write_text(PIPE)
    Path("dataset.toml").write_text(
        "resolutions = [512, [400, 100]]\nenable_ar_bucket = true\nmin_ar = 0.5\nmax_ar = 2.0\nnum_ar_buckets = 3\n"
        "[[directory]]\npath = 'a'\nnum_repeats = 5\n[[directory]]\npath = 'b'\n"
    )
    ours, job = rates("run.toml")
    assert ours == stock_rates(lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1 / 5, total_iters=5))
    assert (job.data.resolutions, job.data.aspect_ratios, job.unsettled) == ([512, 200], [0.5, 1, 2], {})
    assert [(entry.path, entry.repeats) for entry in job.data.path] == [("a", 5), ("b", 1)]
    assert (job.optimizer.betas, job.optimizer.eps, job.optimizer.decay_1d) == ([0.9, 0.99], 1e-6, False)


def test_paddles_schedule_counts_from_one_and_rounds_nothing():
    Path("run.sh").write_text(PADDLE)
    ours, job = rates("run.sh", "--warmup_ratio", "0.01")
    assert [*ours[:2], ours[-1]] == pytest.approx([9.7879e-5, 9.4848e-5, 1e-5], rel=1e-5)
    assert rates("run.sh", "--warmup_steps", "4")[0][:4] == pytest.approx([2.5e-5, 5e-5, 7.5e-5, 1e-4])
    assert (job.optimizer.decay_1d, job.model.source, job.parallel.engine) == (False, "gpt2-medium", "mesh")


@pytest.mark.parametrize(
    ("launch", "nodes", "devices"),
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
        ("#SBATCH -p batch -N 4 --gres=gpu:a100:8\nsrun python", 4, 8),
        ("#SBATCH --nodes=4 --ntasks-per-node=8\nsrun --nodes=1 --ntasks=4 python", 1, 4),
        ("#SBATCH --nodes=4\ntorchrun --nnodes ${SLURM_NNODES:-1} --nproc_per_node `expr 4 \\* 2`", 4, 8),
        ('#SBATCH --nodes=4 --ntasks-per-node=2\ngo() { srun -l sh -c "python $*"; }\ngo', 4, 2),
        ("env CUDA_VISIBLE_DEVICES=0,1 deepspeed", 1, 2),
    ],
)
def test_launchers_give_the_devices(xb, launch, nodes, devices):
    job = imported(xb, f"{launch} pretrain_gpt.py --micro-batch-size 1")[0]
    assert (job.get("cluster.nodes"), job.get("cluster.devices_per_node")) == (nodes, devices)


def test_sources_that_disagree_are_both_named(xb):
    write_side_files(gradient_accumulation_steps=4)
    assert (
        "as 4 (gradient_accumulation_steps, zero.yaml:26) and as 2 (--gradient_accumulation_steps, run.sh:3)"
        in (imported(xb, COGVIDEO)[2])
    )
    write_side_files(train_batch_size=16)
    assert "x dp 4 = 8" in imported(xb, COGVIDEO)[2]
    Path("zero.yaml").write_text("{")
    assert "zero.yaml is not checked" in imported(xb, COGVIDEO)[2]
    assert (
        "1 per micro-batch x 2 micro-batches x dp 4 = 8"
        in xb("check", "run.sh", "--set", "model.source=cogvideox-5b").out
    )


def test_a_quoted_number_is_a_type_problem_and_yamls_exponent_is_a_number(xb):
    write_side_files(gradient_accumulation_steps="2")
    assert "`gradient_accumulation_steps = '2'` must be a number, without quotes" in imported(xb, COGVIDEO)[2]
    write_side_files()
    Path("accelerate.yaml").write_text(Path("accelerate.yaml").read_text() + "  gradient_clipping: 1e-4\n")
    job, _, findings = imported(xb, COGVIDEO)
    assert (job["optimizer.clip_grad_norm"], "error" in findings) == (1e-4, False)


def test_a_missing_side_file_or_placeholder_names_the_set_that_supplies_it(xb):
    findings = imported(xb, COGVIDEO.replace("--data_root media", "--data_root /path/to/your/data"))[2]
    assert "--set flags.config-file=FILE" in findings
    assert "--set flags.data-root=FOLDER" in findings
    write_side_files()
    Path("accelerate.yaml").rename("other.yaml")
    options = ("--set", "flags.config-file=other.yaml", "--set", "flags.data-root=mine")
    job = imported(xb, Path("run.sh").read_text(), options=options)[0]
    assert (job["data.path"], job["train.global_batch_size"]) == ("mine/videos.txt", 8)
    assert not any(key.startswith("unsettled") for key in job)


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("$TP", "$TPP", "error 10: --tensor-model-parallel-size is unknown: $TPP is not set"),
        ("HCCL_CONNECT_TIMEOUT=1200", "HCCL_DETERMINISITIC=true", "(write HCCL_DETERMINISTIC)"),
        ("HCCL_CONNECT_TIMEOUT=1200", "NCCL_DEBGU=INFO", "(write NCCL_DEBUG)"),
        ("--bf16", "--seed 5 6", "`6` after --seed belongs to no flag"),
        ("=1200", "=60", "warning 2: HCCL_CONNECT_TIMEOUT=60 is out of range"),
        ("PP=2", "PP=3", "does not divide the 16 devices"),
        ("--bf16", "--save runs/llama_tp4_pp2", "named llama_tp4_pp2, but runs as dp 4, tp 2, pp 2"),
        ("--lr 1e-3", "--lr 0", "warning 12: optimizer.lr is 0"),
        ("--bf16", "--save-interval 50", "longer than the run's 20 steps"),
        ("--bf16", "--lr 1e-4", "`--lr 1e-4` replaces `--lr 1e-3`"),
        ("--bf16", "--no-save-optim", "cannot resume exactly"),
        ('"$@"', "| tee log", "`| tee` hides a crash"),
        ("NPUS=8;", "OUT=a; rm -rf $OUT/; NPUS=8;", "warning 3: `rm -rf a/` deletes a path from a variable"),
        ("16 \\\n", "16 \\ \n", "error 11: a space follows the backslash"),
        ("16 \\\n", "16 \\\n # --fp16 \\\n", "error 13: --lr starts a command of its own"),
        ("NPUS=8;", "SAVING='--save x'; NPUS=8;", "the flags in SAVING are never passed"),
        ("--hidden-dropout 0.0", "", "--hidden-dropout is 0.1, which is Megatron's default"),
    ],
)
def test_check_finds(xb, old, new, finding):
    Path("run.sh").write_text(MEGATRON.replace(old, new))
    assert finding in as_lines(json.loads(xb("check", "run.sh", "--json").out))


def test_a_finding_shows_its_line_and_its_fix(xb):
    Path("run.sh").write_text("export HCCL_CONECT_TIMEOUT=600\n" + PADDLE)
    shown = "warning: HCCL_CONECT_TIMEOUT is misspelt, so it has no effect\n --> run.sh:1\n"
    assert (
        shown + "1 | export HCCL_CONECT_TIMEOUT=600\n  = fix: write HCCL_CONNECT_TIMEOUT\n" in xb("check", "run.sh").out
    )


def test_variables_move_between_platforms_and_no_secret_is_copied(xb):
    Path("run.sh").write_text("export NCCL_IB_TC=162 NCCL_IB_GID_INDEX=3 HCCL_RDMA_SL=5 WANDB_API_KEY=hush\n" + PADDLE)
    ascend, cuda = (xb("render", "run.sh", "--platform", platform).out for platform in ("ascend", "cuda"))
    assert ("export HCCL_RDMA_TC=160" in ascend, "export NCCL_IB_SL=5" in cuda, "hush" in ascend + cuda) == (
        True,
        True,
        False,
    )
    moved = xb("check", "run.sh", "--platform", "ascend").out
    assert "backend.rdma_traffic_class is translated to HCCL_RDMA_TC=160" in moved
    assert "dropped backend.rdma_gid_index" in moved


def test_each_launch_is_a_job_and_a_script_that_wants_arguments_is_still_read(xb):
    Path("run.sh").write_text(f"[ $# -lt 1 ] && exit 1\nfor rate in 1 2; do\n{PADDLE.strip()} --seed $rate\ndone")
    report = json.loads(xb("import", "run.sh", "--json").out)
    assert [entry["job"]["train"]["seed"] for entry in report["jobs"]] == [1, 2]
    assert "give its arguments after --" in as_lines(report)
    assert "seed = 2" in xb("render", "run.sh", "--job", 2, "--platform", "cpu").out
    assert xb("import", "run.sh", "--job", 3).status == 2


WRITTEN = """cat <<END > $PWD/ds.json
{"zero_optimization": {"stage": $((1 + 2))}, "gradient_accumulation_steps": 4}
END
"""


@pytest.mark.parametrize(
    ("before", "flags", "expected"),
    [
        ("", "--deepspeed --zero-stage 2", {"parallel.zero": 2, "parallel.engine": None}),
        (WRITTEN, "--deepspeed --deepspeed_config ds.json", {"parallel.zero": 3, "train.accumulation_steps": 4}),
        ("", "--use-torch-fsdp2", {"parallel.zero": 3}),
        ("", "--train-tokens 5120 --lr-warmup-tokens 768", {"train.steps": 10, "schedule.warmup_steps": 1.5}),
        ("", "--checkpoint-activations --split \"'9,1'\"", {"memory.recompute": "full", "data.split": [9, 1]}),
        ("", "--lora-r 4 --lora-target-modules linear_fc1", {"lora.targets": ["gate_proj", "up_proj"]}),
        ("set -- -s7; while getopts s: o; do S=$OPTARG; done\n", "--seed $S", {"train.seed": 7}),
        ("printf -v S %s 7\n", "--seed $(echo ${S:-1})", {"train.seed": 7}),
        ("torchrun convert.py --tensor-model-parallel-size 4\n", "", {"parallel.tp": 2}),
    ],
)
def test_megatrons_other_habits(xb, before, flags, expected):
    job, _, findings = imported(xb, before + MEGATRON.replace('"$@"', flags))
    assert {key: job.get(key) for key in expected} == expected
    assert "zero" in flags or "fsdp" in flags or before == WRITTEN or "error" not in findings


@pytest.mark.parametrize(
    ("before", "flags", "unsettled"),
    [
        ("[ -f x ] && P=--fp16\n", "$P", "train.precision"),
        ('A="--seed 1"; [ -f x ] && A="--log-throughput $A"\n', "$A", None),
        ("source ./missing.sh\n", "$MORE", "MORE"),
        ("", "$MORE", None),
        ("", "--start-weight-decay 0", "start_weight_decay"),
        ("", "--rotary-percent 0", "rotary_percent"),
        ("", "-seed 3", "seed"),
        ("", "--load out --save out --finetune", "model.source"),
    ],
)
def test_what_may_change_the_training_is_unsettled(xb, before, flags, unsettled):
    job = imported(xb, before + MEGATRON.replace('"$@"', "").replace("--bf16", f"--log-interval 1 {flags}"))[0]
    assert [key for key in job if key.startswith("unsettled")] == [f"unsettled.{unsettled}"] * bool(unsettled)
    assert unsettled not in job


def test_each_launch_has_the_side_file_that_the_script_wrote_before_it(xb):
    launch = MEGATRON.replace('"$@"', "--deepspeed --deepspeed_config ds.json")
    Path("run.sh").write_text(f"for stage in 1 2; do\n{WRITTEN.replace('$((1 + 2))', '$stage')}{launch}done\n")
    jobs = json.loads(xb("import", "run.sh", "--json").out)["jobs"]
    assert [entry["job"]["parallel"]["zero"] for entry in jobs] == [1, 2]


def test_a_trainer_of_no_dialect_still_gives_its_sizes(xb):
    flags = "--train_batch_size=2 --learning_rate 1e-6 --max_train_steps 9 --mixed_precision bf16 --rank 8"
    job = imported(xb, f"accelerate launch --num_processes 4 train_dreambooth.py {flags}")[0]
    keys = ("train.global_batch_size", "optimizer.lr", "train.steps", "train.precision", "lora.rank")
    assert ([job[key] for key in keys], "unsettled.model.family" in job) == ([8, 1e-6, 9, "bf16", 8], True)


def test_paddles_benchmarks_and_functions_that_nothing_calls_are_read(xb):
    job = imported(
        xb, 'p="run_mode=DP2_MP4_PP2 device_num=N2C16 global_batch_size=8"; bash -c "$p bash run_benchmark.sh"'
    )[0]
    keys = ("cluster.nodes", "cluster.devices_per_node", "parallel.tp", "parallel.pp", "train.global_batch_size")
    assert [job[key] for key in keys] == [2, 8, 4, 2, 8]
    job, _, findings = imported(xb, f"case_a() {{\n{PADDLE}}}\n$1")
    assert (job["parallel.tp"], "Each of its functions" in findings) == (2, True)


def test_the_scripts_own_folder_is_known(xb):
    Path("a/b").mkdir(parents=True)
    text = "ROOT=$(cd `dirname $0`; cd ..; pwd)\n" + MEGATRON.replace("corpus", "$ROOT/corpus")
    assert imported(xb, text, name="a/b/run.sh")[0]["data.path"] == str(Path("a/corpus").absolute())


def test_flags_replace_the_keys_of_side_files(xb):
    arguments = {"model_name_or_path": "gpt2-medium-en", "input_dir": "d", "max_steps": 9, "split": "9,1"}
    Path("a.json").write_text(json.dumps(arguments | {"hidden_dropout_prob": 0}))
    job, _, findings = imported(xb, "python run_pretrain.py a.json --max_steps 4", options=["--set", "flags.seed=1"])
    assert [job[key] for key in ("train.steps", "train.seed", "data.split", "model.config.resid_pdrop")] == [
        *(4, 1, [9, 1], 0)
    ]
    write_side_files()
    Path("zero.yaml").rename("other.json")
    options = ["--set", "flags.deepspeed-config.deepspeed-config-file=other.json"]
    job, _, more = imported(xb, COGVIDEO, options=options)
    assert (job["parallel.zero"], "error" in findings + more) == (2, False)


def test_diffusion_pipes_directories_must_agree_and_its_epochs_still_count(xb):
    Path("dataset.toml").write_text(
        "resolutions = [512]\n[[directory]]\npath = 'a'\nresolutions = [256]\n[[directory]]\npath = 'b'\n"
    )
    job, _, findings = imported(xb, "epochs = 2\n" + PIPE, name="run.toml")
    assert (job["train.steps"], job["train.max_epochs"], "differ in resolutions" in findings) == (20, 2, True)


def test_no_secret_is_printed(xb):
    variables = "HF_TOKEN=hush WANDB_APIKEY=hush HF_ENDPOINT=https://me:hush@mirror.example"
    Path("run.sh").write_text(
        MEGATRON.replace("torchrun", f"{variables} torchrun").replace('"$@"', "--hf-token hush |tee")
    )
    results = [xb("import", "run.sh"), xb("check", "run.sh"), xb("render", "run.sh", "--platform", "cuda")]
    assert ("HF_TOKEN=***" in results[1].out, "hush" in repr(results)) == (True, False)


def test_aliases_that_multiply_are_refused(xb):
    levels = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(10))
    Path("accelerate.yaml").write_text(f"a0: &a0 [1]\n{levels}num_processes: *a10")
    assert "more than 16 aliases" in imported(xb, COGVIDEO)[2]


def test_importing_loads_no_torch():
    Path("run.sh").write_text(MEGATRON)
    code = "import sys; sys.modules['torch'] = None; from xbackend.cli.app import main; main(['import', 'run.sh'])"
    assert b"tp = 2" in subprocess.check_output([sys.executable, "-c", code], timeout=60)


def test_a_move_to_ascend_accounts_for_all_that_is_cudas_alone(xb):
    variables = "export NCCL_IB_HCA=mlx5_0 NCCL_IB_TC=162 NCCL_IB_DISABLE=0 NVTE_FUSED_ATTN=1\n"
    Path("run.sh").write_text(variables + MEGATRON)
    flags = ("--transformer-impl", "transformer_engine", "--fp8-format", "hybrid")
    options = ("--platform", "ascend", "--json", "--set", "optimizer.name=adamw8bit")
    found = as_lines(json.loads(xb("check", "run.sh", *options, "--", *flags).out)).split("\n")
    fates = {"--transformer-impl": "no effect", "NVTE_FUSED_ATTN": "no effect", "NCCL_IB_DISABLE": "no effect"}
    fates |= {"rdma_adapters": "dropped", "HCCL_RDMA_TC=160": "translated", "--fp8-format": "error"}
    fates |= {"bitsandbytes": "warning"}
    assert [item for item, fate in fates.items() if not any(item in line and fate in line for line in found)] == []
