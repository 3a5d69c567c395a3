"""Run under transformers 4: what it makes of each folder that is named. Importing xbackend here would fail."""

import json
import sys
from pathlib import Path

import torch
import transformers

TOKENS = list(range(5, 45))
TEXT = "the lazy dog,  and 12 foxes\n"


@torch.no_grad()
def logits_of(model):
    """Of a short sequence too, since some kinds of rope scaling depend on the length."""
    long = TOKENS[: getattr(model.config, "n_positions", None)]
    return torch.cat([model(torch.tensor([tokens])).logits[0] for tokens in (TOKENS[:6], long)]).float().tolist()


def reading(folder):
    """Plain data, which is the same under any version that reads the folder alike."""
    found = {}
    if Path(folder, "config.json").is_file():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto", attn_implementation="eager")
        found["logits"] = logits_of(model)
        found["dtype"] = str(model.dtype)
        found["ends"] = model.generation_config.eos_token_id
    if Path(folder, "tokenizer_config.json").is_file():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        found["encoded"] = dict(tokenizer(TEXT))
        found["special"] = sorted(tokenizer.all_special_ids)
        found["template"] = tokenizer.chat_template
    return found


if __name__ == "__main__":
    assert transformers.__version__.startswith("4."), transformers.__version__
    readings = {}
    for name in sys.argv[1:]:
        try:
            readings[name] = reading(name)
        except Exception as error:
            readings[name] = {"error": repr(error)}
    Path("readings.json").write_text(json.dumps(readings))
