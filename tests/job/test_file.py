"""Reading a job from TOML and `--set`, naming its mistakes, and writing it back."""

import re
from pathlib import Path

import pytest

from tools import job_reference
from xbackend.errors import InputError
from xbackend.job.examples import example_names, example_text
from xbackend.job.file import open_job, parse_job
from xbackend.job.problems import known_keys
from xbackend.job.schema import Job
from xbackend.job.toml_writing import dump_job


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\n\nstep = 3", r"x.toml:3: unknown key train.step. Did you mean steps\?"),
        ("[paralel]\ntp = 2", r"x.toml:1: unknown table paralel. Did you mean parallel\?"),
        ("[train]\nlr = 1e-3", r"x.toml:2: unknown key train.lr. Did you mean optimizer.lr\?"),
        ('[train]\nsteps = "8"', r"x.toml:2: train.steps is '8', but must be a whole number. Remove the quotes"),
        ("[parallel]\ntp = 0", "x.toml:2: parallel.tp is 0, but must be greater than or equal to 1"),
        ("[parallel]\ntp = true", "must be a whole number"),
        ('[train]\nprecision = "fp8"', "must be 'fp32', 'bf16' or 'fp16'"),
        ("[optimizer]\nlr = nan", "must be a finite number"),
        ("[optimizer]\nbetas = [0.9]", "has 1 entries, but takes at least 2"),
        ("[train]\nsteps = 1\nepochs = 1", "x.toml:1: train gives both steps and epochs"),
        ("[train]\nprecision = bf16", "x.toml:2: not valid TOML.*needs quotes"),
        ("[data]\nsplit = [0, 1]", "nothing for training"),
        ("[data]\npath = 3", "must be a path"),
        ('[data]\npath = [{ path = "a", weight = 1 }, "b"]', "only some paths a weight"),
        (
            '[data]\npath = [{ path = "a", wieght = 1 }]',
            r"x.toml:2: unknown key data.path.wieght. Did you mean weight\?",
        ),
        ("[data]\npath = [{ weight = 1 }]", "data.path.path is missing"),
        ('[env]\n"A B" = "1"', "not a variable name"),
        ('[env]\nRANK = "1"', "the launcher sets"),
        ("[env]\nA = [1]", "env.A must be text"),
        ("model = 3", "must be a table"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_fix(text, message):
    with pytest.raises(InputError, match=message):
        parse_job(text, "x.toml")


def test_all_mistakes_are_reported_at_once():
    with pytest.raises(InputError) as caught:
        parse_job("[train]\nstep = 3\n[backend]\nallocator = { a = [1] }", "x.toml")
    assert len(str(caught.value).splitlines()) == 2


@pytest.mark.parametrize(
    ("assignment", "read", "expected"),
    [
        ("train.steps=5", lambda job: job.train.steps, 5),
        ("optimizer.lr = 1e-3", lambda job: job.optimizer.lr, 0.001),
        ("train.precision=bf16", lambda job: job.train.precision, "bf16"),
        ('train.precision="bf16"', lambda job: job.train.precision, "bf16"),
        ("data.split=[8, 2]", lambda job: job.data.split, [8, 2]),
        ("data.path=2024", lambda job: job.data.path[0].path, "2024"),
        ("output.dir=2026-01-01", lambda job: job.output.dir, "2026-01-01"),
        ("model.source=a=b c", lambda job: job.model.source, "a=b c"),
        ("model.config.n_layer=2", lambda job: job.model.config, {"n_head": 1, "n_layer": 2}),
        ("env.X=1.10", lambda job: job.env, {"X": "1.10"}),
        ("env.X=", lambda job: job.env, {"X": ""}),
        ("train.epochs=2", lambda job: (job.train.steps, job.train.epochs), (None, 2)),
        ("train.global_batch_size=4", lambda job: job.train.accumulation_steps, None),
    ],
)
def test_set_takes_a_toml_value_or_bare_text(assignment, read, expected):
    text = "[model]\nconfig = { n_head = 1 }\n[train]\nsteps = 1\naccumulation_steps = 2"
    job = parse_job(text, "x.toml", [assignment])
    assert read(job) == expected


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.steps", "expected key=value"),
        ("train..steps=1", "expected key=value"),
        ("tp=2", r"--set tp=2: unknown key tp. Did you mean parallel.tp\?"),
        ("paralel.tp=2", "--set paralel.tp=2: unknown table paralel"),
        ("train.steps=many", "--set train.steps=many: train.steps is 'many'"),
        ("train.steps.x=1", "steps holds a value"),
    ],
)
def test_a_bad_set_is_named(assignment, message):
    with pytest.raises(InputError, match=message):
        parse_job("[train]\nsteps = 1", "x.toml", [assignment])


def test_variables_stay_as_written():
    job = parse_job('[env]\nA = 1.10\nB = true\nC = 0x10\nD = "$HOME"', "x.toml")
    assert job.env == {"A": "1.10", "B": "true", "C": "0x10", "D": "$HOME"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    text = example_text("demo").replace("\n", "\r\n")
    Path("job.toml").write_bytes(text.encode(encoding))
    assert open_job("job.toml").job == parse_job(example_text("demo"), "demo")


@pytest.mark.parametrize("complete", [False, True])
@pytest.mark.parametrize("name", example_names())
def test_a_dumped_job_reads_back_the_same(name, complete):
    job = parse_job(example_text(name), name, ["model.config.rope_parameters.rope_theta=5.0", "env.A=a\n'\"\\"])
    read_back = parse_job(dump_job(job, complete=complete), "dump")
    assert read_back.model_dump() == job.model_dump()


def test_paths_start_at_the_job_file(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.toml").write_text("")
    file = open_job("jobs/a.toml")
    assert file.path("x") == tmp_path / "jobs/x"
    assert file.path(file.output) == tmp_path / "jobs/runs/a"


def test_the_reference_page_is_current():
    page = job_reference.PAGE.read_text(encoding="utf-8")
    assert page == job_reference.updated_page(page), "run `make docs`"


def documented_keys(page):
    """Return the dotted keys that have a row in a page of docs/, under a heading that names their table."""
    text = (job_reference.PAGE.parent / page).read_text(encoding="utf-8")
    keys = set()
    for section in re.split(r"^#+ ", text, flags=re.MULTILINE):
        heading = re.match(r"`\[(\w+)\]`", section)
        if heading is None:
            continue
        for name in re.findall(r"^\| `(\w+)` \|", section, flags=re.MULTILINE):
            keys.add(f"{heading[1]}.{name}")
    return keys


def test_the_docs_list_every_key_and_no_other():
    keys = {key for key in known_keys(Job) if key.count(".") == 1}
    assert documented_keys("job-file.md") == keys
    assert documented_keys("backends.md") == {key for key in keys if key.startswith("backend.")}
