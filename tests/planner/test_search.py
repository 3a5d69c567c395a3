"""`xb plan`, "auto", and the warnings of `xb check` and `xb train`."""

import shlex
import tomllib
from pathlib import Path

import pytest

from tests.jobs import column, exhaustive, write_job
from tests.planner.jobs import FIXED, GIB, as_set_flags, llama_7b


def strip_set_flags(flags):
    """Turn the flags that a plan prints into arguments for the `plan` fixture, which adds `--set` itself."""
    return [word for word in shlex.split(flags) if word != "--set"]


def count_devices(layout):
    return layout["dp"] * layout["tp"] * layout["pp"] * layout["cp"]


def test_omitted_keys_are_searched_and_stated_keys_are_kept(plan):
    job = llama_7b(parallel={"tp": 2, "cp": "auto"}, train={"global_batch_size": 48})
    layouts = plan(job, "--all")["candidates"]

    for layout in layouts:
        assert layout["tp"] == 2
        assert layout["global_batch_size"] == 48
        assert count_devices(layout) == 8
        assert 48 % (layout["dp"] * layout["micro_batch_size"]) == 0
    for key in ("engine", "pp", "cp", "zero", "sequence_parallel", "micro_batch_size", "recompute", "fits"):
        assert len({layout[key] for layout in layouts}) > 1, key

    # The layouts that fit come first, from the fastest on.
    fitting = [layout for layout in layouts if layout["fits"]]
    assert layouts[: len(fitting)] == fitting
    assert all(layout["peak_memory_bytes"] <= 80 * GIB for layout in fitting)
    step_seconds = [layout["step_seconds"] for layout in fitting]
    assert step_seconds == sorted(step_seconds)

    slowest = fitting[-1]
    assert "slower: " in slowest["lost_by"]
    assert "too much" in layouts[-1]["lost_by"]

    # A micro-batch that the job states is traced, where the search extrapolates from those of 1 and 2.
    (applied,) = plan(job, "--all", *strip_set_flags(slowest["set"]))["candidates"]
    assert applied["step_seconds"] == pytest.approx(slowest["step_seconds"], rel=0.01)


def test_the_short_search_skips_only_layouts_that_do_not_fit(xb, plan):
    job = llama_7b(parallel={"tp": 1, "cp": 1}, train={"global_batch_size": 128})
    fitting = [layout for layout in plan(job, "--all")["candidates"] if layout["fits"]]
    assert f"Layouts that fit: {len(fitting)}." in xb("plan", job).out


def test_the_text_has_a_breakdown_the_total_time_and_the_flags(xb):
    result = xb("plan", llama_7b(parallel={"tp": 1}))
    for part in ("8 x a100-80gb", "MFU", "in all", "slower: ", "activations", "To use it: --set", "estimates"):
        assert part in result.out
    assert "--set parallel.tp=auto" in result.out


def test_a_layout_that_barely_fits_gets_a_warning_and_auto_avoids_it(xb, first_layout):
    job = llama_7b()
    all_but_micro_batch = [setting for setting in FIXED if "micro_batch_size" not in setting]
    fastest = first_layout(job, *all_but_micro_batch)
    barely_enough_gib = 1.02 * fastest["peak_memory_bytes"] / GIB
    Path("tight.toml").write_text(f'[tight]\nlike = "a100-80gb"\nmemory_gib = {barely_enough_gib}')
    flags = as_set_flags(*all_but_micro_batch, "cluster.hardware=tight.toml")

    report = xb("plan", job, *flags).out
    before_warning, _, after_warning = report.partition("may not fit.\nThe fastest layout with more headroom: ")
    safer_flags, _, _ = after_warning.partition("\n")
    assert f"To use it: {fastest['set']}" in before_warning
    assert safer_flags not in ("", fastest["set"])

    with_fastest = xb("check", job, *flags, *shlex.split(fastest["set"]))
    assert "the job may not fit" in with_fastest.out + with_fastest.err

    with_auto = xb("check", job, *flags, "--set", "train.micro_batch_size=auto")
    assert safer_flags in with_auto.out + with_auto.err
    assert "not fit" not in with_auto.out + with_auto.err


def test_every_suggested_remedy_fits(plan, first_layout):
    job = llama_7b(cluster={"devices_per_node": 1, "hardware": "a100-40gb"})
    report = plan(job)
    assert not any(layout["fits"] for layout in report["candidates"])

    titles = [remedy.partition(",")[0] for remedy in report["would_fit"]]
    assert titles == ["4 devices", "The optimizer on the host", "LoRA"]
    for remedy in report["would_fit"]:
        _, _, flags = remedy.partition(": ")
        assert first_layout(job, *strip_set_flags(flags))["fits"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["--hardware", "h100"], "h100-80gb"),
        (["--hardware", "absent.toml"], "absent.toml cannot be read as a hardware file"),
        (["--set", "parallel.tp=3"], "3"),
        (["--set", "optimizer.name=nonsense"], "nonsense"),
        (["--hardware", "h100-80gb", "--platform", "ascend"], "a device of cuda"),
        (["--set", "parallel.virtual_stages=auto"], "parallel.virtual_stages"),
    ],
)
def test_bad_input_gets_one_message(xb, settings, cause):
    result = xb("plan", llama_7b(), *settings)
    assert result.status == 2
    assert result.out == ""
    assert cause in result.err


def test_auto_trains_the_same_in_the_layout_that_was_chosen(xb):
    assert xb("train", write_job(), "--platform", "cpu", "--output", "plain").status == 0

    job = write_job(parallel={"tp": "auto", "pp": "auto"}, train={"micro_batch_size": "auto"})
    result = xb("train", job, "--platform", "cpu", "--devices", 2)
    assert result.status == 0, result.err

    resolved = tomllib.loads(Path("run/job.resolved.toml").read_text())
    assert f"parallel.pp={resolved['parallel']['pp']}" in result.err
    assert resolved["train"]["micro_batch_size"] > 1
    assert column("loss") == pytest.approx(column("loss", "plain"), rel=1e-4)
    assert column("grad_norm") == pytest.approx(column("grad_norm", "plain"), rel=1e-4)


def test_a_rendered_script_has_the_choice_and_leaves_omitted_keys_alone(xb):
    job = llama_7b(parallel={"tp": "auto"}, cluster={"hardware": "a100-40gb"})
    result = xb("render", job, "--platform", "cuda")
    assert result.status == 0, result.err
    assert '"auto"' not in result.out
    assert "parallel.tp=1" not in result.err
    assert "parallel.pp" not in result.err

    on_another_platform = xb("render", job, "--platform", "ascend")
    assert "cluster.hardware=ascend" in on_another_platform.err

    on_one_device = xb("render", job, "--platform", "cuda", "--devices", 1)
    assert on_one_device.status == 2
    assert "--set lora.rank=32" in on_one_device.err


def test_check_warns_only_of_a_job_that_will_not_fit(xb):
    assert "not expected to fit" in xb("check", llama_7b(), "--devices", 1).out
    assert "not expected to fit" not in xb("check", llama_7b()).out


def test_train_warns_of_too_little_memory_and_continues(xb):
    Path("tiny.toml").write_text('[tiny]\nlike = "cpu"\nmemory_gib = 0.0001\nreserved_gib = 0\n')
    result = xb("train", write_job(cluster={"hardware": "tiny.toml"}), "--platform", "cpu")
    assert "not expected to fit" in result.err
    assert len(column("loss")) == 3


def test_offloaded_parameters_get_the_warning_about_host_memory(plan):
    fixed = [setting for setting in FIXED if not setting.startswith(("parallel.engine", "parallel.zero"))]
    settings = (*fixed, "parallel.engine=deepspeed", "parallel.zero=3", "memory.offload_parameters=true")
    (warning,) = plan(llama_7b(), *settings)["warnings"]
    assert "host memory" in warning


def test_user_files_add_rows_to_the_hardware_table(first_layout, monkeypatch):
    Path("ours.toml").write_text(
        '[slow]\nlike = "a100-80gb"\nmemory_gbps = 500\n[small]\nlike = "slow"\nmemory_gib = 20\n'
    )
    monkeypatch.setenv("XB_HARDWARE", str(Path("ours.toml").absolute()))

    usual = first_layout(llama_7b(), *FIXED, "--hardware", "A100-80GB")
    slow = first_layout(llama_7b(), *FIXED, "--hardware", "slow")
    # A file's name stands for its last row.
    small = first_layout(llama_7b(), *FIXED, "--hardware", "ours.toml")

    assert usual["step_seconds"] < slow["step_seconds"] == small["step_seconds"]
    assert slow["fits"]
    assert not small["fits"]


def test_an_empty_list_of_attention_precisions_means_no_fused_attention(plan):
    Path("ours.toml").write_text('[unfused]\nlike = "a100-80gb"\nattention_precisions = []\n')
    report = plan(llama_7b(), *FIXED, "--hardware", "ours.toml")
    assert "quadratic memory" in report["assumptions"][0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "a table per device"),
        ("[x", "cannot be read as a hardware file"),
        ('[x]\nlike = "a100"', "a100-80gb"),
        ('[x]\nlike = "cpu"\nmemory_gb = 1', "memory_gib"),
        ('[x]\nlike = "cpu"\nlink_gbps = 0', "link_gbps"),
        ('[x]\nlike = "cpu"\ntflops = {}', "tflops is empty"),
        ('[x]\nlike = "cpu"\nplatform = "tpu"', "ours.toml: [x]: "),
        ('[x]\nlike = "cpu"\nmatmul_share = 80', "matmul_share"),
    ],
)
def test_an_invalid_hardware_file_is_refused_with_the_cause(xb, text, cause):
    Path("ours.toml").write_text(text)
    result = xb("plan", llama_7b(), "--hardware", "ours.toml")
    assert result.status == 2
    assert cause in result.err


@pytest.mark.parametrize("devices", [exhaustive(1), 2])
def test_a_calibration_is_hardware_and_overwrites_nothing(xb, plan, devices):
    assert xb("plan", "--calibrate", "here.toml", "--platform", "cpu", "--devices", devices).status == 0
    written = Path("here.toml").read_text()
    assert tomllib.loads(written)["here"]["source"].startswith("Measured on")

    report = plan(write_job(), "--hardware", "here.toml")
    assert report["hardware"] == "here"
    assert {count_devices(layout) for layout in report["candidates"]} == {devices}

    assert xb("plan", "--calibrate", "here.toml").status == 2
    assert Path("here.toml").read_text() == written
