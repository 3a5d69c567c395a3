"""Tiny models and tokenizers, in folders like those that publishers made with transformers 4."""

import io
import json
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.jobs import CONFIGS
from tests.reference import scattered, stock_model

TEXT = "the quick brown fox jumps over the lazy dog, and then the dog jumps over the fox 12345 times. "
SPECIAL = ["<|begin|>", "<|end_of_text|>", "<|user|>", "<|end_of_turn|>"]
TEMPLATE = "{% for message in messages %}<|user|>{{ message.content }}<|end_of_turn|>{% endfor %}"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8,
}


def write_json(path, values):
    """Write JSON with an indentation that no library uses, so that a file which a library saves again differs."""
    Path(path).write_text(json.dumps(values, indent=3))


def read_json(path):
    return json.loads(Path(path).read_text())


def write_model(folder, **changes):
    """Write a Llama with a config in the spelling of transformers 4, and with no generation config."""
    config = {
        **CONFIGS["llama"],
        "vocab_size": 320,
        "num_hidden_layers": 2,
        "pad_token_id": None,
        "rope_theta": 500000.0,
        "rope_scaling": LLAMA3_ROPE,
        "bos_token_id": 0,
        "eos_token_id": 1,
        **changes,
    }
    scattered(stock_model(config)).save_pretrained(folder)
    write_json(Path(folder, "config.json"), config | {"architectures": ["LlamaForCausalLM"], "torch_dtype": "float32"})
    Path(folder, "generation_config.json").unlink()


def write_bpe_tokenizer(folder, special=SPECIAL):
    """Write a byte-level BPE tokenizer like Llama 3's. The `special` tokens get the first ids, in their order."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=280, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([TEXT], trainer)

    start = [("<|begin|>", special.index("<|begin|>"))]
    tokenizer.post_processor = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=start)
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(str(Path(folder, "tokenizer.json")))

    tokens = {"bos_token": "<|begin|>", "eos_token": "<|end_of_text|>", "additional_special_tokens": ["<|user|>"]}
    write_json(Path(folder, "special_tokens_map.json"), tokens)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": TEMPLATE,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_json(Path(folder, "tokenizer_config.json"), tokens | settings)


def write_sentencepiece_tokenizer(folder):
    """Write a SentencePiece tokenizer like Llama 2's. The start token is 1, and the end token 2."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_writer=model,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.model").write_bytes(model.getvalue())

    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    write_json(Path(folder, "special_tokens_map.json"), tokens)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    write_json(Path(folder, "tokenizer_config.json"), tokens | settings)


def write_chat_model(folder):
    """Write a model with its tokenizer, and a generation config that also stops at the end of a turn."""
    write_model(folder)
    write_bpe_tokenizer(folder)
    generation = {"bos_token_id": 0, "eos_token_id": [1, 3], "do_sample": True, "temperature": 0.6}
    write_json(Path(folder, "generation_config.json"), generation)
