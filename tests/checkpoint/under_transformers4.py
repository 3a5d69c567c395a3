"""A script for transformers 4, which writes into readings.json what that version makes of each folder that is named.

The tests import its functions too, to read the same folders with version 5. It must not import xbackend, which needs
version 5.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

TOKENS = list(range(5, 45))
TEXT = "the lazy dog,  and 12 foxes\n"


@torch.no_grad()
def logits_of(model):
    """Return the logits of a short and a long sequence as nested lists. Some rope scalings depend on the length."""
    max_length = getattr(model.config, "n_positions", None)
    logits = []
    for tokens in (TOKENS[:6], TOKENS[:max_length]):
        output = model(torch.tensor([tokens]))
        logits.append(output.logits[0])
    return torch.cat(logits).float().tolist()


def read_folder(folder):
    """Return how the folder's model and tokenizer behave, as plain data that two versions can compare."""
    reading = {}
    if Path(folder, "config.json").is_file():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto", attn_implementation="eager")
        reading["logits"] = logits_of(model)
        reading["dtype"] = str(model.dtype)
        reading["eos_token_id"] = model.generation_config.eos_token_id

    if Path(folder, "tokenizer_config.json").is_file():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        reading["encoded"] = dict(tokenizer(TEXT))
        reading["special"] = sorted(tokenizer.all_special_ids)
        reading["template"] = tokenizer.chat_template
    return reading


if __name__ == "__main__":
    assert transformers.__version__.startswith("4."), transformers.__version__
    readings = {}
    for name in sys.argv[1:]:
        try:
            readings[name] = read_folder(name)
        except Exception as error:
            readings[name] = {"error": repr(error)}
    Path("readings.json").write_text(json.dumps(readings))
