"""A job gets an engine that can run it, or is refused with the name of one."""

import pytest

from xbackend.errors import InputError
from xbackend.job.engine import choose_engine
from xbackend.job.file import parse_job
from xbackend.job.toml_writing import dump_job


def make_job(*settings):
    """Return the default job with each `key=value` applied."""
    return parse_job("", "job", settings)


@pytest.mark.parametrize(
    ("settings", "engine"),
    [
        ((), "megatron"),
        (("parallel.cp=2", "parallel.tp=2"), "megatron"),
        (("parallel.zero=3",), "deepspeed"),
        (("memory.offload_optimizer=true", "parallel.pp=2"), "deepspeed"),
        (("parallel.zero=2", "parallel.tp=2"), "mesh"),
        (("parallel.zero=3", "parallel.pp=2"), "mesh"),
    ],
)
def test_a_job_without_an_engine_gets_one_with_a_note(capsys, settings, engine):
    assert choose_engine(make_job(*settings)).parallel.engine == engine
    assert f"using {engine}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("parallel.engine=megatron", "parallel.zero=2"), 'parallel.zero = 2. Use .* "deepspeed" or "mesh"'),
        (("parallel.engine=deepspeed", "parallel.tp=2"), 'parallel.tp = 2. Use .* "megatron" or "mesh"'),
        (("parallel.engine=deepspeed", "parallel.pp=2", "parallel.zero=2"), 'together with .* = "mesh"'),
        (("parallel.engine=mesh", "parallel.cp=2"), 'parallel.cp = 2. Use parallel.engine = "megatron"'),
        (("parallel.engine=mesh", "memory.offload_optimizer=true"), 'Use parallel.engine = "deepspeed"'),
        (("parallel.cp=2", "parallel.zero=3"), "no engine can run this job"),
        (("memory.offload_parameters=true",), "without parallel.zero = 3"),
    ],
)
def test_what_an_engine_cannot_run_is_refused_with_one_that_can(settings, message):
    with pytest.raises(InputError, match=message):
        choose_engine(make_job(*settings))


def test_changed_and_dropped_settings_are_reported(capsys):
    settings = ("parallel.engine=deepspeed", "parallel.virtual_stages=2", "parallel.zero=0", "train.precision=bf16")
    parallel = choose_engine(make_job(*settings)).parallel
    assert parallel.virtual_stages == 1
    assert parallel.zero == 1

    notes = capsys.readouterr().err
    assert "dropped parallel.virtual_stages" in notes
    assert "changed parallel.zero to 1" in notes


@pytest.mark.parametrize("complete", [False, True])
def test_an_empty_lora_table_survives_rendering(complete):
    with_table = dump_job(parse_job("[lora]", "job"), complete=complete)
    without_table = dump_job(make_job(), complete=complete)

    assert parse_job(with_table, "job").lora is not None
    assert parse_job(without_table, "job").lora is None
