"""Making exports of short runs, and reading them with stock transformers."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoint.published import read_json, write_json
from tests.jobs import CONFIGS, write_job
from tests.reference import scattered, stock_model

#: With the end token, this text is exactly one sample, which every update then trains on.
TEXT = "abcdefghijklmnop"
#: This has room for the 256 bytes and is odd, so that tensor parallelism must pad it.
VOCABULARY_SIZE = 259


def job_on(model, **tables):
    """Save a two-layer stock `model` in ./base, and write a job that trains it on TEXT."""
    Path("text.txt").write_text(TEXT)
    depth_key = "n_layer" if "gpt2" in model else "num_hidden_layers"
    config = CONFIGS[model] | {"vocab_size": VOCABULARY_SIZE, depth_key: 2}
    scattered(stock_model(config)).save_pretrained("base")
    write_job(model={"source": "base", "config": None}, data={"path": "text.txt"}, **tables)


def export(xb, *arguments):
    """Run `xb export`, and assert that it succeeds."""
    result = xb("export", *arguments)
    assert result.status == 0, result.err


def load(folder):
    """Return the stock model in `folder`, and assert that no tensor is missing, unexpected or of another shape."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def contents(folder):
    """Return the bytes of every file under `folder`, by the file's path inside it."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def rewrite_as_format_1(checkpoint):
    """Rewrite a checkpoint's assets as format 1 had them: the generation config, and a tokenizer saved by version 5."""
    assets = Path(checkpoint, "assets")
    tokenizer = AutoTokenizer.from_pretrained(assets)
    for file in assets.iterdir():
        if file.name != "generation_config.json":
            file.unlink()
    tokenizer.save_pretrained(assets)

    manifest_file = Path(checkpoint, "checkpoint.json")
    manifest = read_json(manifest_file)
    remaining_files = [name for name in manifest["files"] if Path(checkpoint, name).exists()]
    changes = {"format_version": 1, "files": remaining_files, "checksums": {}, "checksum": None}
    write_json(manifest_file, manifest | changes)
