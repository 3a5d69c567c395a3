"""`xb plan`, "auto", and the warnings of `xb check` and `xb train`."""

import shlex
import tomllib
from dataclasses import astuple
from pathlib import Path

import pytest

from tests.jobs import column, exhaustive, write_job
from tests.planner.jobs import FIXED, GIB, llama_7b

TINY = '[tiny]\nlike = "cpu"\nmemory_gib = {}\nreserved_gib = 0\n'


def flags(text):
    return [word for word in shlex.split(text) if word != "--set"]


def test_what_is_omitted_is_searched_and_the_rest_stays(plan):
    job = llama_7b(parallel={"tp": 2, "cp": "auto"}, train={"global_batch_size": 48})
    found = plan(job, "--all")["candidates"]
    assert {(c["tp"], c["global_batch_size"]) for c in found} == {(2, 48)}
    assert all(
        c["dp"] * c["tp"] * c["pp"] * c["cp"] == 8 and 48 % (c["dp"] * c["micro_batch_size"]) == 0 for c in found
    )
    for key in ("engine", "pp", "cp", "zero", "sequence_parallel", "micro_batch_size", "recompute", "fits"):
        assert len({c[key] for c in found}) > 1, key
    fitting = [c for c in found if c["fits"]]
    assert found[: len(fitting)] == fitting and all(c["peak_memory_bytes"] <= 80 * GIB for c in fitting)
    assert [c["step_seconds"] for c in fitting] == sorted(c["step_seconds"] for c in fitting)
    assert "too much" in found[-1]["lost_by"] and "slower: " in fitting[-1]["lost_by"]
    (applied,) = plan(job, "--all", *flags(fitting[-1]["set"]))["candidates"]
    # A micro-batch that the job states is traced, where the search extrapolates from those of 1 and 2.
    assert applied["step_seconds"] == pytest.approx(fitting[-1]["step_seconds"], rel=0.01)


def test_the_text_has_a_breakdown_the_total_time_and_the_flags(xb):
    result = xb("plan", llama_7b(parallel={"tp": 1}))
    for part in ("8 x a100-80gb", "MFU", "in all", "slower: ", "activations", "To use it: --set", "estimates"):
        assert part in result.out
    assert "--set parallel.tp=auto" in result.out


def test_a_tight_fit_is_named_and_left_alone_by_auto(xb, plan):
    job, fixed = llama_7b(), [word for key in FIXED if "micro" not in key for word in ("--set", key)]
    first = plan(job, *fixed[1::2])["candidates"][0]
    Path("tight.toml").write_text(
        f'[tight]\nlike = "a100-80gb"\nmemory_gib = {1.02 * first["peak_memory_bytes"] / GIB}'
    )
    fixed += ["--set", "cluster.hardware=tight.toml"]
    chosen, _, safer = xb("plan", job, *fixed).out.partition("may not fit.\nThe fastest with more: ")
    safer = safer.partition("\n")[0]
    assert f"To use it: {first['set']}" in chosen and safer not in ("", first["set"])
    assert "the job may not fit" in "".join(astuple(xb("check", job, *fixed, *shlex.split(first["set"])))[1:])
    said = "".join(astuple(xb("check", job, *fixed, "--set", "train.micro_batch_size=auto"))[1:])
    assert safer in said and "not fit" not in said


def test_when_nothing_fits_each_remedy_does(plan):
    job = llama_7b(cluster={"devices_per_node": 1, "hardware": "a100-40gb"})
    found = plan(job)
    assert not any(candidate["fits"] for candidate in found["candidates"])
    assert [text.partition(",")[0] for text in found["would_fit"]] == ["4 devices", "The optimizer on the host", "LoRA"]
    for text in found["would_fit"]:
        assert plan(job, *flags(text.partition(": ")[2]))["candidates"][0]["fits"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["--hardware", "h100"], "h100-80gb"),
        (["--hardware", "absent.toml"], "absent.toml is no table of hardware"),
        (["--set", "parallel.tp=3"], "3"),
        (["--set", "optimizer.name=nonsense"], "nonsense"),
        (["--hardware", "h100-80gb", "--platform", "ascend"], "a device of cuda"),
        (["--set", "parallel.virtual_stages=auto"], "parallel.virtual_stages"),
    ],
)
def test_bad_input_gets_one_message(xb, settings, cause):
    result = xb("plan", llama_7b(), *settings)
    assert (result.status, result.out) == (2, "") and cause in result.err


def test_auto_trains_the_same_in_the_layout_that_was_chosen(xb):
    assert xb("train", write_job(), "--platform", "cpu", "--output", "plain").status == 0
    job = write_job(parallel={"tp": "auto", "pp": "auto"}, train={"micro_batch_size": "auto"})
    result = xb("train", job, "--platform", "cpu", "--devices", 2)
    assert result.status == 0, result.err
    resolved = tomllib.loads(Path("run/job.resolved.toml").read_text())
    assert f"parallel.pp={resolved['parallel']['pp']}" in result.err and resolved["train"]["micro_batch_size"] > 1
    assert column("loss") == pytest.approx(column("loss", "plain"), rel=1e-4)
    assert column("grad_norm") == pytest.approx(column("grad_norm", "plain"), rel=1e-4)


def test_a_rendered_script_has_the_choice_and_leaves_omitted_keys_alone(xb):
    job = llama_7b(parallel={"tp": "auto"}, cluster={"hardware": "a100-40gb"})
    result = xb("render", job, "--platform", "cuda")
    assert result.status == 0, result.err
    assert '"auto"' not in result.out and "parallel.tp=1" not in result.err and "parallel.pp" not in result.err
    assert "cluster.hardware=ascend" in xb("render", job, "--platform", "ascend").err
    refused = xb("render", job, "--platform", "cuda", "--devices", 1)
    assert refused.status == 2 and "--set lora.rank=32" in refused.err


def test_check_warns_only_of_a_job_that_will_not_fit(xb):
    assert "not expected to fit" in xb("check", llama_7b(), "--devices", 1).out
    assert "not expected to fit" not in xb("check", llama_7b()).out


def test_train_warns_and_goes_on(xb):
    Path("tiny.toml").write_text(TINY.format(0.0001))
    result = xb("train", write_job(cluster={"hardware": "tiny.toml"}), "--platform", "cpu")
    assert "not expected to fit" in result.err and len(column("loss")) == 3


def test_tf32_speeds_up_fp32_where_the_device_has_it(plan):
    def seconds(*settings):
        job = llama_7b(model={"config": {"num_hidden_layers": 2}}, train={"precision": "fp32"})
        return plan(job, *FIXED, *settings)["candidates"][0]["seconds"]["compute"]

    assert seconds("backend.tf32=true") < seconds() / 4
    assert seconds("backend.tf32=true", "--hardware", "v100-32gb") == seconds("--hardware", "v100-32gb")


def test_context_parallelism_pays_for_the_heads_that_it_pads_and_repeats(plan):
    def estimate(heads, kv_heads):
        config = {"hidden_size": 768, "head_dim": 128, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
        job = llama_7b(model={"config": config | {"num_hidden_layers": 2}}, data={"seq_len": 65536})
        return plan(job, *FIXED, "parallel.cp=8")["candidates"][0]

    # Each rank attends with one whole head in both.
    padded, full = estimate(2, 1), estimate(8, 8)
    assert padded["step_seconds"] == pytest.approx(full["step_seconds"], rel=0.1)

    def useful(heads, kv_heads):
        """Multiplications per token: a block's projections and causal attention, and the head."""
        return 2 * (768 * (3 * 11008 + 2 * 128 * (heads + kv_heads)) + 65536 * 128 * heads) + 768 * 32000

    work = [estimate["mfu"] * estimate["step_seconds"] for estimate in (padded, full)]
    assert work[0] / work[1] == pytest.approx(useful(2, 1) / useful(8, 8), rel=0.02)


def test_users_extend_the_table(plan, monkeypatch):
    Path("ours.toml").write_text(
        '[slow]\nlike = "a100-80gb"\nmemory_gbps = 500\n[small]\nlike = "slow"\nmemory_gib = 20\n'
    )
    monkeypatch.setenv("XB_HARDWARE", str(Path("ours.toml").absolute()))
    usual, slow, small = (
        plan(llama_7b(), *FIXED, "--hardware", name)["candidates"][0] for name in ("A100-80GB", "slow", "ours.toml")
    )
    assert usual["step_seconds"] < slow["step_seconds"] == small["step_seconds"]
    assert slow["fits"] and not small["fits"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "a table per device"),
        ("[x", "no table of hardware"),
        ('[x]\nlike = "a100"', "a100-80gb"),
        ('[x]\nlike = "cpu"\nmemory_gb = 1', "memory_gib"),
        ('[x]\nlike = "cpu"\nlink_gbps = 0', "link_gbps"),
        ('[x]\nlike = "cpu"\ntflops = {}', "tflops is empty"),
        ('[x]\nlike = "cpu"\nplatform = "tpu"', "ours.toml: [x]: "),
        ('[x]\nlike = "cpu"\nmatmul_share = 80', "matmul_share"),
    ],
)
def test_a_bad_table_names_its_fault(xb, text, cause):
    Path("ours.toml").write_text(text)
    result = xb("plan", llama_7b(), "--hardware", "ours.toml")
    assert result.status == 2 and cause in result.err


@pytest.mark.parametrize("devices", [exhaustive(1), 2])
def test_a_calibration_is_hardware_and_overwrites_nothing(xb, plan, devices):
    assert xb("plan", "--calibrate", "here.toml", "--platform", "cpu", "--devices", devices).status == 0
    written = Path("here.toml").read_text()
    assert tomllib.loads(written)["here"]["source"].startswith("Measured on")
    found = plan(write_job(), "--hardware", "here.toml")
    assert found["hardware"] == "here" and {c["dp"] * c["tp"] * c["pp"] * c["cp"] for c in found["candidates"]} == {
        devices
    }
    assert xb("plan", "--calibrate", "here.toml").status == 2 and Path("here.toml").read_text() == written
