"""Scripts in each dialect, and what `xb import` makes of them."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.commands import load_job

MEGATRON = """#!/bin/bash
export HCCL_CONNECT_TIMEOUT=1200 CUDA_DEVICE_MAX_CONNECTIONS=1
NPUS=8; NODES=2; TP=2; PP=2
MODEL="
    --num-layers 8 --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 96 \\
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear \\
    --padded-vocab-size 256 --untie-embeddings-and-output-weights --hidden-dropout 0.0
"
torchrun --nproc_per_node $NPUS --nnodes $NODES pretrain_gpt.py $MODEL \\
    --tensor-model-parallel-size $TP --pipeline-model-parallel-size $PP \\
    --micro-batch-size 2 --global-batch-size $((NPUS * NODES * 2)) --seq-length 16 \\
    --lr 1e-3 --train-iters 20 --bf16 --data-path corpus --distributed-backend nccl "$@"
"""
COGVIDEO = """accelerate launch --config_file accelerate.yaml train.py --model_path model --training_type lora \\
    --data_root media --video_column videos.txt --caption_column prompts.txt --train_resolution 9x48x48 \\
    --gradient_accumulation_steps 2 --train_steps 20 --learning_rate 1e-3 "$@"
"""
ACCELERATE = "distributed_type: DEEPSPEED\nnum_processes: 4\ndeepspeed_config:\n  deepspeed_config_file: zero.yaml\n"
#: A DeepSpeed config like CogVideo's, which leaves most values to the trainer.
ZERO = {
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "overlap_comm": True},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": "auto", "total_num_steps": "auto"}},
    "train_batch_size": "auto",
    "gradient_clipping": "auto",
}
OPENSORA = """python opensora/train/train_t2v.py --model model --model_type flux_arpf --ae_path model/vae \\
    --data a.csv --diffusion_formula AutoregressivePyramidFlow --max_train_steps 20 --learning_rate=1e-3 "$@"
"""
PADDLE = """python -u -m paddle.distributed.launch --gpus "0,1,2,3" run_pretrain.py \\
    --model_name_or_path gpt2-medium-en --input_dir data --per_device_train_batch_size 1 \\
    --tensor_parallel_degree 2 --max_steps 30 --learning_rate 1e-4 "$@"
"""
#: A config of diffusion-pipe.
PIPE = """output_dir = 'out'
dataset = 'dataset.toml'
max_steps = 20
warmup_steps = 5
[model]
type = 'flux'
diffusers_path = 'model'
dtype = 'bfloat16'
[adapter]
type = 'lora'
rank = 4
[optimizer]
type = 'adamw_optimi'
lr = 1e-3
"""
#: The same config for two published models, whose presets take the place of their weights.
FLUX = PIPE.replace("'model'", "'flux.1-dev'")
WAN = PIPE.replace("'flux'", "'wan'").replace("diffusers_path = 'model'", "ckpt_path = 'wan2.1-t2v-1.3b'")


@dataclass(frozen=True)
class ImportedJob:
    """What `xb import --json` prints of a file's first job."""

    #: The job's values, by dotted key.
    job: dict
    origins: dict
    flag_outcomes: dict
    #: All findings, a line for each.
    findings: str

    @property
    def unsettled(self):
        return [key.removeprefix("unsettled.") for key in self.job if key.startswith("unsettled.")]

    def assert_has(self, expected):
        """Assert that the job has these values by dotted key. None stands for a key that it lacks."""
        actual = {key: self.job.get(key) for key in expected}
        assert actual == expected, f"{actual} != {expected}"


def megatron_with(flags):
    """Return the Megatron script with `flags` at the end of its launch."""
    return MEGATRON.replace('"$@"', flags)


def write_side_files(**deepspeed_changes):
    """Write the accelerate config that COGVIDEO names, and the DeepSpeed config that that names."""
    Path("accelerate.yaml").write_text(ACCELERATE)
    Path("zero.yaml").write_text(json.dumps(ZERO | deepspeed_changes, indent=1))


def import_text(xb, text, *arguments, name="run.sh", options=()):
    """Write `text` to a file, and import that with the script's `arguments` and the command's `options`."""
    Path(name).write_text(text)
    result = xb("import", name, "--json", *options, "--", *arguments)
    assert result.status == 0, result.err

    report = json.loads(result.out)
    first = report["jobs"][0]
    return ImportedJob(
        job=flatten(first["job"]),
        origins=first["origins"],
        flag_outcomes=first["flags"],
        findings=finding_lines(report),
    )


def script_job(text, *arguments, name="run.sh"):
    """Write `text` to a file, and load that as a command's JOB."""
    Path(name).write_text(text)
    return load_job(name, [], arguments=list(arguments))


def pipe_job(config, dataset="resolutions = [64]", *, folder="media"):
    """Load a config of diffusion-pipe, whose dataset file has the keys in `dataset` and one directory."""
    Path("dataset.toml").write_text(f"{dataset}\n[[directory]]\npath = '{folder}'\n")
    return script_job(config, name="run.toml")


def check_findings(xb, file, *options):
    """Return what `xb check` finds, a line for each finding."""
    report = json.loads(xb("check", file, "--json", *options).out)
    return finding_lines(report)


def finding_lines(report):
    """Format the findings in a JSON report as `SEVERITY LINE: MESSAGE (FIX)`."""
    lines = ["{severity} {line}: {message} ({fix})".format(**finding) for finding in report["findings"]]
    return "\n".join(lines)


def flatten(tables, prefix=""):
    """Return the values in nested tables by dotted key."""
    values = {}
    for key, value in tables.items():
        if isinstance(value, dict):
            values |= flatten(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values
