"""Runs' folders as training leaves them, and a page read back."""

import json
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import tomlkit

from xbackend.data.media.write import write_media

HOSTILE = """</script></title><img src=x onerror="window.hacked=1"><script>window.hacked=1</script>'" {{7*7}} &amp;"""
#: A file's name has no slash.
HOSTILE_NAME = """"'><img src=x onerror=window.hacked=1>"""


def start(step=0, message="started", **layout):
    sizes = {"engine": "megatron", "nodes": 1, "devices_per_node": 2, "dp": 2, "tp": 1, "pp": 1, "cp": 1, "zero": 1}
    return event("start", step, message, layout=sizes | layout, platform="cuda", emulated=True, device="CPU")


def event(kind, step=None, message="", **details):
    return {"time": "2026-01-02T03:04:05+00:00", "event": kind, "step": step, "message": message, **details}


def update(step, **figures):
    usual = {"loss": 1 + 4 / step, "grad_norm": 1.0, "lr": 1e-3, "tokens_per_second": 5000.0}
    return {"step": step, **usual, "peak_memory_bytes": 3 * 2**30} | figures


def write_run(name="run", metrics=None, events=None, **tables):
    folder = Path(name)
    folder.mkdir(parents=True)
    job = {"model": {"family": "llama"}, "train": {"steps": 5, "precision": "fp32"}, "output": {"dir": "run"}}
    (folder / "job.resolved.toml").write_text(tomlkit.dumps(job | tables), encoding="utf-8")
    for file, records in (
        ("metrics.jsonl", map(update, range(1, 6)) if metrics is None else metrics),
        ("events.jsonl", [start(), event("finish", 5)] if events is None else events),
    ):
        (folder / file).write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def write_sample(folder, step, number=1, frames=1, side=32):
    path = Path(folder, "samples", f"step-{step:08}", f"{number}.{'mp4' if frames > 1 else 'png'}")
    write_media(path, np.random.default_rng(step).integers(0, 256, (frames, side, side, 3), np.uint8), 8)
    return path


def write_hostile_runs():
    """Every text that a page shows is an attack."""
    first = write_run(
        HOSTILE_NAME,
        events=[start(message=HOSTILE, engine=HOSTILE) | {"device": HOSTILE}, event("failure", 5, f"x\n{HOSTILE}")],
        sample={"prompts": [HOSTILE, "A cat. 猫"]},
        model={"family": HOSTILE, "config": {HOSTILE: HOSTILE}},
    )
    write_sample(first, 5, 1)
    write_sample(first, 5, 2, frames=8)
    return first, write_run("caf\udce9", events=[start(message="\ud800 \x1b[31mred\0")])


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return " ".join("".join(x if isinstance(x, str) else f" {x.text} " for x in self.children).split())

    def all(self, tag=None, kind=None):
        found = []
        for child in (x for x in self.children if isinstance(x, Element)):
            is_match = tag in (None, child.tag) and kind in (None, *child.attributes.get("class", "").split())
            found += [child] * is_match + child.all(tag, kind)
        return found

    def section(self, name):
        return next(x for x in self.all("section") if x.attributes["id"] == name)

    def rows(self):
        return [[cell.text for cell in row.all() if cell.tag in ("td", "th")] for row in self.all("tr")]

    def chart(self, title):
        return next(x for x in self.all("svg") if x.attributes["aria-label"].startswith(title))

    def readings(self):
        return [json.loads(line.attributes["data-readings"]) for line in self.all("g")]


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("page", {})]

    def handle_starttag(self, tag, attributes):
        while self.open[-1].tag in {"td": ("td", "th"), "tr": ("td", "th", "tr")}.get(tag, ()):
            self.open.pop()
        self.open[-1].children.append(element := Element(tag, dict(attributes)))
        self.open += [element] * (tag not in ("meta", "link", "img"))

    def handle_endtag(self, tag):
        while self.open.pop().tag != tag:
            pass

    def handle_data(self, data):
        self.open[-1].children.append(data)


def parse(html):
    parser = _Parser()
    parser.feed(html)
    return parser.open[0]


def report(xb, *arguments):
    result = xb("report", *arguments)
    assert result.status == 0, result.err
    return parse(result.out)
