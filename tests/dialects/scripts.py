"""Scripts in each dialect, and what `xb import` makes of them."""

import json
from pathlib import Path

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


def write_side_files(**changes):
    Path("accelerate.yaml").write_text(ACCELERATE)
    Path("zero.yaml").write_text(json.dumps(ZERO | changes, indent=1))


def imported(xb, text, *arguments, name="run.sh", options=()):
    """The first job with dotted keys, its origins, and each finding as a line."""
    Path(name).write_text(text)
    result = xb("import", name, "--json", *options, "--", *arguments)
    assert result.status == 0, result.err
    report = json.loads(result.out)
    first = report["jobs"][0]
    return flat(first["job"]), first["origins"], as_lines(report)


def as_lines(report):
    return "\n".join(f"{f['severity']} {f['line']}: {f['message']} ({f['fix']})" for f in report["findings"])


def flat(tables, prefix=""):
    pairs = {}
    for key, value in tables.items():
        pairs |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return pairs
