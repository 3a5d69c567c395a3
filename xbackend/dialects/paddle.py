"""PaddleNLP's pretraining scripts."""

import os
import re

from xbackend.dialects import common, values
from xbackend.dialects.draft import Draft, Known, derived, usual
from xbackend.dialects.settings import Settings, Table

_PRESETS = {"facebook/llama-7b": "llama-7b", "gpt2-medium-en": "gpt2-medium"}
_FAMILIES = {"llama|qwen[23]|mistral": "llama", "gpt": "gpt2"}
_TABLE = Table(
    direct={
        "output-dir": ("output.dir", values.path),
        "split": ("data.split", values.shares, [949.0, 50.0, 1.0]),
        "max-seq-length max-length": ("data.seq_len", values.count, 1024),
        "per-device-train-batch-size": ("train.micro_batch_size", values.count, 8),
        "gradient-accumulation-steps": ("train.accumulation_steps", values.count, 1),
        "seed": ("train.seed", values.whole, 42),
        "learning-rate": ("optimizer.lr", values.number, 5e-5),
        "min-learning-rate": ("schedule.min_lr", values.number, 1e-5),
        "adam-epsilon": ("optimizer.eps", values.number, 1e-8),
        "weight-decay": ("optimizer.weight_decay", values.number, 0.0),
        "max-grad-norm": ("optimizer.clip_grad_norm", values.number, 1.0),
        "save-steps": ("checkpoint.every_steps", values.count, 500),
        "save-total-limit": ("checkpoint.keep", values.count),
        "logging-steps": ("output.log_every_steps", values.count),
        "sequence-parallel": ("parallel.sequence_parallel", values.switch),
        "ddp-timeout": ("backend.timeout_seconds", values.count),
        **{
            name.replace("_", "-"): (f"model.config.{name}", values.count)
            for name in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size", "num_key_value_heads")
        },
    },
    no_effect={
        common.LOGGING: "report-to disable-tqdm logging-* skip-memory-metrics skip-profile-timer profile* "
        "save-*-flag metric-for-best-model",
        common.LOADING: "dataloader-* data-cache skip-warmup share-folder distributed-dataloader",
        common.KERNELS: "use-flash-attention use-fused-* fuse-* use-fast-* enable-linear-fused-grad-add "
        "fused-linear* eliminate-transpose "
        "*-parallel-config pipeline-schedule-mode sharding-comm-* release-grads recompute-use-reentrant "
        "pp-recompute-interval auto-parallel-*",
        "the mesh engine is eager, and always auto-parallel": "to-static enable-auto-parallel use-intermediate-api",
        "--platform chooses the device": "device",
        "token files need no tokenizer": "tokenizer-name-or-path",
        "an evaluation uses the training's micro-batch": "per-device-eval-batch-size eval-accumulation-steps",
        "a run always trains, and resumes from its own newest checkpoint": "do-train do-predict resume-from-checkpoint "
        "overwrite-output-dir unified-checkpoint* save-strategy save-sharded-model",
        "gradients and masters are always fp32": "amp-*",
    },
    unsupported={
        "only pretraining on token files is": "flash-mask zero-padding eval-with-do-generation lora* dataset-*"
    },
    neutral={"data-impl": "mmap", "expert-parallel-degree": "1 -1"},
)


def recognises(flags: Settings, program: str) -> bool:
    return flags.has("*-parallel-degree", "input-dir") and flags.has(
        "model-name-or-path", "per-device-train-batch-size"
    )


def read(flags: Settings, draft: Draft, program: str) -> None:
    flags.apply(_TABLE.direct)
    _model(flags, draft, "finetune" in program)
    if source := flags.take("input-dir", values.path, key="data.path"):
        draft.put("data.path", _token_files(draft, source))
    common.put_betas(draft, flags, "adam-beta{}", 0.999)
    _length_and_schedule(flags, draft)
    _layout(flags, draft)
    common.put_half_precision(draft, flags, usual("fp32", "neither --fp16 nor --bf16 is on"))
    if flags.on("lora"):
        flags.apply({"lora-rank": ("lora.rank", values.count, 8)})
    if draft.get("train.precision") == "fp16":
        flags.apply({"scale-loss": ("train.loss_scale", values.number, 32768.0)})
    flags.drop("fp16-opt-level scale-loss", f"the job is plain {draft.get('train.precision')}, with fp32 masters")
    if enabled := flags.on("recompute"):
        extent = flags.take("recompute-granularity", values.lower, "full") or usual("full")
        draft.put("memory.recompute", enabled.instead("full" if extent.value == "full" else "selective"))
    if flags.on("do-eval"):
        flags.apply({"eval-steps": ("eval.every_steps", values.count)})
    flags.drop("recompute-granularity eval-steps evaluation-strategy", "what it is for is turned off")
    flags.finish(_TABLE)


def _token_files(draft: Draft, source: Known) -> Known:
    """Of a folder, upstream takes the token files at the top level, and gives each the same weight."""
    folder = draft.root / os.path.expanduser(source.value)
    if not os.path.isdir(folder):
        return source.but(values.blend)
    prefixes = [os.path.join(source.value, index.stem) for index in sorted(folder.glob("*.idx"))]
    if len(prefixes) > 1:
        blend = [{"path": prefix, "weight": 1.0} for prefix in prefixes]
        return derived(blend, "the token files in --input_dir, with equal weights", source)
    if prefixes and any(index.parent != folder for index in folder.rglob("*.idx")):
        return derived(prefixes[0], "the one token file at the top of --input_dir", source)
    return source


def _model(flags: Settings, draft: Draft, finetunes: bool) -> None:
    name = flags.take("model-name-or-path", values.path, key="model.source")
    kind = flags.take("model-type", values.lower) or name
    hints = f"{name.value if name else ''} {kind.value if kind else ''}".lower()
    family = next((family for pattern, family in _FAMILIES.items() if re.search(pattern, hints)), None)
    if name and not family and not os.path.isfile(draft.root / name.value / "config.json"):
        draft.unsettle("model.family", f"{name.value} is no model of a family that xbackend trains", name.origin.place)
    draft.put("model.family", kind and kind.instead(family))
    continues = flags.on("continue-training", finetunes)
    draft.put("model.source", name if continues or not name else name.but(lambda text: _PRESETS.get(text, text)))
    draft.put("model.init", continues.but(lambda on: "pretrained" if on else "random"))
    flags.apply(
        {"intermediate-size": (f"model.config.{'n_inner' if family == 'gpt2' else 'intermediate_size'}", values.count)}
    )
    if family == "gpt2" and draft.get("data.seq_len", 0) > 1024:
        draft.derive("model.config.n_positions", draft.get("data.seq_len"), "raised to the sequence length")
    if family == "gpt2":
        for key in ("resid_pdrop", "embd_pdrop"):
            flags.apply({"hidden-dropout-prob": (f"model.config.{key}", values.number)})
        flags.apply({"attention-probs-dropout-prob": ("model.config.attn_pdrop", values.number)})
    flags.drop("hidden-dropout-prob attention-probs-dropout-prob", "upstream gives it to GPT alone")
    if not continues:
        draft.say(
            "note",
            "random weights start as transformers starts them, where upstream leaves Paddle's defaults",
            continues,
        )


def _length_and_schedule(flags: Settings, draft: Draft) -> None:
    if flags.peek("max-steps") in ("", "-1"):
        flags.apply({"num-train-epochs": ("train.epochs", values.number)})
    else:
        common.put_length(draft, flags, "max-steps", "num-train-epochs", 1)
    if (kind := flags.take("lr-scheduler-type", values.lower, "linear")) and kind.value not in ("linear", "cosine"):
        draft.unsupported(kind, "upstream's pretraining has only linear and cosine")
    else:
        draft.put("schedule.kind", kind)
    draft.put("schedule.decay_steps", flags.take("decay-steps", values.whole, key="schedule.decay_steps") or None)
    if steps := flags.take("warmup-steps", values.number, key="schedule.warmup_steps"):
        draft.put("schedule.warmup_steps", steps)
        flags.drop("warmup-ratio", "--warmup_steps is given")
    else:
        flags.apply({"warmup-ratio": ("schedule.warmup_ratio", values.number, 0.0)})
        draft.put("schedule.round_warmup", usual(False))
    draft.put("schedule.offset", usual(1))


def _degree(flags: Settings, name: str, key: str) -> Known | None:
    """-1 stands for 1."""
    return flags.take(name, lambda value: max(values.whole(value), 1), 1, key)


def _layout(flags: Settings, draft: Draft) -> None:
    along = "sep" if flags.peek("context-parallel-degree") in ("", "1", "-1") else "context"
    for name, key in (("tensor", "parallel.tp"), ("pipeline", "parallel.pp"), (along, "parallel.cp")):
        draft.put(key, _degree(flags, f"{name}-parallel-degree", key))
    flags.drop("sep-parallel-degree context-parallel-degree", "the other of the two splits the sequence")
    draft.derive(
        "parallel.engine", "mesh" if draft.get("parallel.cp", 1) == 1 else "megatron", "Paddle's auto-parallel"
    )
    if (virtual := _degree(flags, "virtual-pp-degree", "")) and virtual.value > 1:
        draft.put("parallel.virtual_stages", virtual)
    if "offload" in flags.peek("sharding"):
        draft.say("note", "the mesh engine does not offload, which changes only memory and speed")
    stage = flags.take(
        "sharding", lambda value: int((re.findall("stage([123])", values.text(value)) or [0])[0]), 0, "parallel.zero"
    )
    degree = flags.take("sharding-parallel-degree", values.whole, -1)
    if stage and degree and degree.value == 1:
        draft.say("note", "sharding is off, since --sharding_parallel_degree is 1", stage)
        stage = derived(0, "a sharding degree of 1", degree)
    draft.put("parallel.zero", stage)
    flags.drop("data-parallel-degree", "the data-parallel degree is what the others leave")
