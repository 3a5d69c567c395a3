"""diffusers and transformers without their types, since both export most classes lazily and annotate few of them."""

import importlib
from typing import Any

#: A model, tokenizer, scheduler or pipeline of diffusers or transformers.
StockObject = Any

diffusers: StockObject = importlib.import_module("diffusers")
transformers: StockObject = importlib.import_module("transformers")
