"""The tables of Megatron-LM's and MindSpeed's flags."""

from xbackend.dialects import common
from xbackend.dialects.settings import Flag, UnmappedFlags
from xbackend.dialects.values import as_bool, as_count, as_float, as_int, as_path

#: The flags that give a job's key its value as they are.
MAPPED = (
    Flag("tensor-model-parallel-size", "parallel.tp", as_count, default=1),
    Flag("pipeline-model-parallel-size", "parallel.pp", as_count, default=1),
    Flag("context-parallel-size ds-sequence-parallel-size", "parallel.cp", as_count, default=1),
    Flag(
        "num-virtual-stages-per-pipeline-rank virtual-pipeline-model-parallel-size", "parallel.virtual_stages", as_count
    ),
    Flag("sequence-parallel", "parallel.sequence_parallel", as_bool),
    Flag("overlap-grad-reduce", "parallel.overlap_grad_reduce", as_bool),
    Flag("overlap-param-gather", "parallel.overlap_param_gather", as_bool),
    Flag("micro-batch-size", "train.micro_batch_size", as_count),
    Flag("global-batch-size", "train.global_batch_size", as_count),
    Flag("seq-length encoder-seq-length", "data.seq_len", as_count),
    Flag("seed", "train.seed", as_int, default=1234),
    Flag("lr", "optimizer.lr", as_float),
    Flag("min-lr", "schedule.min_lr", as_float, default=0.0),
    Flag("adam-eps", "optimizer.eps", as_float, default=1e-8),
    Flag("weight-decay", "optimizer.weight_decay", as_float, default=0.01),
    Flag("clip-grad", "optimizer.clip_grad_norm", as_float, default=1.0),
    Flag("save", "output.dir", as_path),
    Flag("save-interval", "checkpoint.every_steps", as_count),
    Flag("log-interval", "output.log_every_steps", as_count),
    Flag("allow-tf32", "backend.tf32", as_bool),
    Flag("deterministic-mode use-deter-comp npu-deterministic", "backend.deterministic", as_bool),
)

UNMAPPED = UnmappedFlags(
    no_effect={
        common.LOGGING_REASON: (
            "log-* tensorboard-* wandb-* use-wandb timing-* profile* record-memory-* memory-snapshot-* no-one-logger "
            "no-log-* logging-level no-barrier-with-level-1-timing mm-tool"
        ),
        common.LOADING_REASON: (
            "num-workers data-cache-path no-shared-storage no-mmap-bin-files num-dataset-builder-threads "
            "dataloader-type no-create-attention-mask-in-dataloader data-impl workers handler-name dataloader-save"
        ),
        common.KERNELS_REASON: (
            "use-flash-attn use-fused-* no-*-fusion attention-softmax-in-fp32 attention-backend transformer-impl "
            "use-mcore-models use-legacy-models tp-comm-* overlap-* no-overlap-* use-cp-send-recv-overlap cp-* "
            "context-parallel-algo ulysses-degree-in-cp use-ascend-* coc-* use-mc2 optimize-* reuse-fp32-param "
            "manual-gc* empty-unused-memory-level ddp-* cross-entropy-* no-persist-layer-norm no-async-* "
            "no-scatter-gather-* use-rotary-pos-emb-fused rope-fusion gemm-gradient-accumulation-fusion shape-order "
            "sparse-mode pre-tockens next-tockens jit-compile *cuda-graph* lora-fusion use-fusion-attn-v2 "
            "use-contiguous-buffers-in-* disable-gloo-* hccl-* op-cal-tflops no-check-for-nan-in-loss-and-grad "
            "attention-mask-type te-rng-tracker mlp-layer-fusion no-pipeline-parallel use-dev-* "
            "create-moe-param-group kv-head-repeat-* use-te"
        ),
        "it changes only memory, which [memory] and [parallel] are for": (
            "swap-* recompute-* distribute-saved-activations num-layer-list decoder-*-pipeline-num-layers "
            "pipeline-model-parallel-layout tp-2d tp-x tp-y use-precision-aware-optimizer optimizer-cpu-offload "
            "schedules-method deepspeed-activation-checkpointing checkpoint-num-layers partition-activations "
            "pp-partition-method cpu-optimizer use-cpu-initialization init-model-with-meta-device loss-compute-mode "
            "loss-chunk-size"
        ),
        "a run goes on to its last update, and resumes if it is stopped": "exit-duration-* exit-interval exit-signal-*",
        "--platform chooses the collectives and the device": "distributed-backend ai-framework local-rank",
        "there is one checkpoint format, and weights are loaded without their optimizer": (
            "ckpt-* dist-ckpt-* use-dist-ckpt no-load-* finetune auto-detect-ckpt-format exit-on-missing-checkpoint "
            "async-save enable-hf2mg-convert model-type-hf mg-save-dir override-opt*-scheduler "
            "use-checkpoint-opt*-scheduler"
        ),
        "token files need no tokenizer": "tokenizer-* vocab-file merge-file trust-remote-code tiktoken-*",
        "gradients are summed in fp32, and the loss is a mean over all tokens": (
            "accumulate-allreduce-* calculate-per-token-loss grad-reduce-in-bf16 apply-query-key-layer-scaling "
            "no-query-key-layer-scaling"
        ),
        "only fp16 has a loss scale, which finds its own level": "*loss-scale* hysteresis",
        "the vocabulary is padded as each layout needs": "make-vocab-size-divisible-by",
    },
    unsupported={
        "mixtures of experts are not among the language models": (
            "moe-* expert-* num-experts *shared-expert* first-k-dense-replace norm-topk-prob seq-aux topk-group "
            "routed-scaling-factor n-group router-*"
        ),
        "latent attention and multi-token prediction are not among the language models": (
            "multi-*latent-attention *-lora-rank qk-*-dim v-head-dim mtp-* mla-*"
        ),
        "only pretraining on token files is": (
            "stage is-instruction-dataset prompt-type no-pad-to-seq-lengths variable-seq-lengths *pack* "
            "padded-samples dataset-* enable-thinking mock-data task"
        ),
        "attention and positions run across the ends of documents": "reset-* eod-mask-loss",
        "fp8 arithmetic is not": "fp8*",
        "the global batch is constant": "rampup-batch-size",
        "the model's layers are the stock ones": (
            "spec rope-scaling-* use-rope-scaling *-freq-factor beta-* rotary-* original-max-position-embeddings "
            "apply-layernorm-1p post-norm noop-layers squared-relu embed-layernorm"
        ),
    },
    neutral_values={
        "expert-model-parallel-size": "1",
        "expert-tensor-parallel-size": "1",
        "optimizer": "adam",
        "optimizer-selection": "fused_adamw fused_torch_adamw",
        "rotary-percent": "1.0 1",
        "stage": "pt",
        "num-experts": "0 1",
        "decoupled-weight-decay": "true",
    },
)
