"""A folder with `pytorch_model.bin` loads as in `from_pretrained`, and only through torch's weights-only loader."""

import fnmatch
import fractions
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.runs import train
from tests.jobs import column, exhaustive
from tests.sources.folders import (
    assert_same_model,
    build_starting_model,
    check_findings,
    load_with_transformers,
    loss_and_gradients,
    save_model,
)
from xbackend.errors import InputError
from xbackend.files import digests, torch_pickle
from xbackend.job.fingerprint import fingerprint, sampled_fingerprint
from xbackend.job.stored import component_weights, stored_weights

FILE = "base/pytorch_model.bin"
EMBEDDING = "model.embed_tokens.weight"


def take_tensors(name="llama"):
    """Save a tiny model in ./base and in ./original, take the weights out of ./base, and return them."""
    save_model(name)
    shutil.copytree("base", "original")
    Path("base/model.safetensors").unlink()
    return load_file("original/model.safetensors")


def save_plainly(tensors):
    torch.save(tensors, FILE)


def save_in_shards(tensors):
    weight_map = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == shard}, f"base/{shard}")
    Path(f"{FILE}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def save_as_before_torch_1_6(tensors):
    torch.save(tensors, FILE, _use_new_zipfile_serialization=False)


def save_as_strided_views_of_one_storage(tensors):
    """Each tensor takes every second element of its own range of the storage, and matrices are column-major."""
    storage = torch.zeros(2 * sum(tensor.numel() for tensor in tensors.values()))
    ranges = storage[::2].split([tensor.numel() for tensor in tensors.values()])
    views = {}
    for (name, tensor), elements in zip(tensors.items(), ranges, strict=True):
        views[name] = elements.view(tensor.t().shape).t().copy_(tensor)
    torch.save(views, FILE)


def save_as_parameters(tensors):
    torch.save({name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()}, FILE)


def save_compressed(tensors):
    torch.save(tensors, "plain.bin")
    with zipfile.ZipFile("plain.bin") as plain, zipfile.ZipFile(FILE, "w", zipfile.ZIP_DEFLATED) as compressed:
        for member in plain.namelist():
            compressed.writestr(member, plain.read(member))


@pytest.mark.parametrize(
    "save",
    [
        save_plainly,
        save_in_shards,
        save_as_before_torch_1_6,
        save_as_strided_views_of_one_storage,
        save_as_parameters,
        save_compressed,
    ],
)
def test_a_pickled_model_has_the_values_and_the_fingerprints_of_its_safetensors(save):
    save(take_tensors())

    assert_same_model(build_starting_model(), load_with_transformers("original"))
    pickled = stored_weights(Path("base"))
    original = stored_weights(Path("original"))
    assert fingerprint(pickled) == fingerprint(original)
    assert sampled_fingerprint(pickled) == sampled_fingerprint(original)


def test_cached_digests_of_a_pickled_file_follow_the_same_rule_in_several_blocks(monkeypatch):
    save_plainly(take_tensors())
    monkeypatch.setattr(digests, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(digests, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(digests, "_MIN_CACHED_AGE_SECONDS", 0)
    pickled = stored_weights(Path("base"))
    expected = fingerprint(stored_weights(Path("original")))
    assert fingerprint(pickled) == expected

    monkeypatch.delattr(torch, "load")
    assert fingerprint(pickled) == expected


@pytest.mark.parametrize("head", ["shared", "wider", "different"])
def test_a_tied_head_is_read_as_transformers_reads_it(xb, head):
    tensors = {name: tensor.bfloat16() for name, tensor in take_tensors("qwen3").items()}
    embedding = tensors[EMBEDDING]
    heads = {"shared": embedding, "wider": embedding.float(), "different": embedding.flip(0)}
    save_plainly(tensors | {"lm_head.weight": heads[head]})

    assert_same_model(build_starting_model(), load_with_transformers())
    findings = check_findings(xb)
    assert "lm_head.weight differs" in findings if head == "different" else findings == ""


def test_safetensors_win_where_a_folder_has_both(xb):
    save_model()
    Path(FILE).write_text("not read")
    assert_same_model(build_starting_model(), load_with_transformers())
    assert check_findings(xb) == ""


@pytest.mark.parametrize("has_safetensors", [True, False])
def test_only_one_format_is_downloaded(monkeypatch, has_safetensors):
    save_in_shards(take_tensors())
    if has_safetensors:
        shutil.copy("original/model.safetensors", "base")
    Path("snapshot").mkdir()

    def download(name, allow_patterns):
        for file in Path("base").iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, "snapshot")
        return Path("snapshot").resolve()

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: shutil.copy(f"base/{file}", "snapshot"))

    assert_same_model(build_starting_model("model.source=acme/tiny"), load_with_transformers("original"))
    assert any(Path("snapshot").glob("*.bin")) != has_safetensors


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_is_mapped_only_while_its_tensor_is_used():
    save_plainly(take_tensors())
    path = Path(FILE).resolve()

    tensor = torch_pickle.open_tensor(path, EMBEDDING)
    assert str(path) in Path("/proc/self/maps").read_text()
    del tensor
    assert str(path) not in Path("/proc/self/maps").read_text()


def cut_short(tensors):
    save_plainly(tensors)
    Path(FILE).write_bytes(Path(FILE).read_bytes()[:5000])


def lose_a_shard(tensors):
    save_in_shards(tensors)
    Path("base/pytorch_model-00002-of-00002.bin").unlink()


UNUSABLE = {
    "needs fractions.Fraction": lambda tensors: save_plainly(tensors | {"share": fractions.Fraction(1, 3)}),
    "such as ['model', 'step']": lambda tensors: save_plainly({"model": tensors, "step": 3}),
    "holds a list": lambda tensors: save_plainly(list(tensors.values())),
    "is sparse": lambda tensors: save_plainly(tensors | {EMBEDDING: tensors[EMBEDDING].to_sparse()}),
    "quantized to I8": lambda tensors: save_plainly(tensors | {EMBEDDING: tensors[EMBEDDING].to(torch.int8)}),
    "Git LFS pointer": lambda tensors: Path(FILE).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "pytorch_model.bin cannot be read": cut_short,
    "00002-of-00002.bin cannot be read": lose_a_shard,
}


@pytest.mark.parametrize("reason", UNUSABLE)
def test_a_file_that_is_not_plain_weights_is_refused_with_the_reason(xb, monkeypatch, reason):
    # This variable turns the weights-only loader off for callers that do not ask for it.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    UNUSABLE[reason](take_tensors())

    findings = check_findings(xb)
    assert findings.startswith("error:")
    assert reason in findings


def test_the_file_itself_and_a_diffusion_component_are_refused(xb):
    save_plainly(take_tensors())
    assert "name its folder" in check_findings(xb, f"model.source={FILE}")
    with pytest.raises(InputError, match="only a language model"):
        component_weights(Path("base"))


@pytest.mark.exhaustive
def test_rendering_loads_no_torch():
    save_plainly(take_tensors())
    program = (
        "import sys; sys.modules['torch'] = None; from xbackend.cli.app import main;"
        "main(['render', 'job.toml', '--platform', 'cuda'])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("save", [exhaustive(save_in_shards), exhaustive(save_as_before_torch_1_6)])
def test_a_lora_on_a_pickled_model_is_verified_resumed_and_merged(xb, save):
    tensors = take_tensors()
    save(tensors)
    settings = ("lora.rank=2", "parallel.tp=2")

    verified = xb("verify", "job.toml", "--platform", "cpu", "--devices", 2, "--set", "parallel.tp=2")
    assert verified.status == 0, verified.out + verified.err

    train(xb, *settings, "train.steps=1", devices=2)
    assert column("loss")[0] == pytest.approx(loss_and_gradients(load_with_transformers())[0], rel=1e-5)
    train(xb, "lora.rank=2", "train.steps=2")
    assert xb("export", "run", "merged", "--merge").status == 0
    train(xb, "lora.rank=2", "train.steps=3")
    assert column("loss")[2] == pytest.approx(loss_and_gradients(load_with_transformers("merged"))[0], rel=1e-5)
    assert not any(Path("merged").glob("*.bin*"))

    save(tensors | {EMBEDDING: 2 * tensors[EMBEDDING]})
    assert "weights" in train(xb, "lora.rank=2", "train.steps=4", status=2).err
