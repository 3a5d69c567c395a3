"""Running `xb report`, and reading its page back as a tree that tests can search."""

import json
from dataclasses import dataclass, field
from html.parser import HTMLParser
from typing import NamedTuple

_VOID_TAGS = ("meta", "link", "img")
#: The page leaves out optional end tags. Opening the tag of a key closes any open tags of its value.
_TAGS_CLOSED_BY = {"td": ("td", "th"), "tr": ("td", "th", "tr")}


class Reading(NamedTuple):
    """What a chart shows under the pointer for one bin of steps. A bin of one step lacks the last three fields."""

    x: float
    first_step: int
    last_step: int
    mean: float
    lowest: float | None = None
    highest: float | None = None
    step_of_highest: int | None = None


@dataclass
class Element:
    """An HTML element. Its children are elements and strings of text."""

    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        """All the text inside the element, with one space between words and between inner elements."""
        pieces = []
        for child in self.children:
            pieces.append(child if isinstance(child, str) else f" {child.text} ")
        return " ".join("".join(pieces).split())

    def find_all(self, tag=None, css_class=None):
        """Return the elements at any depth that have this tag and class, in page order. None matches any."""
        matches = []
        for child in self.children:
            if isinstance(child, str):
                continue
            has_tag = tag is None or tag == child.tag
            has_class = css_class is None or css_class in child.attributes.get("class", "").split()
            if has_tag and has_class:
                matches.append(child)
            matches += child.find_all(tag, css_class)
        return matches

    def section(self, section_id):
        return next(section for section in self.find_all("section") if section.attributes["id"] == section_id)

    def rows(self):
        """Return the text of each cell of each table row inside the element."""
        rows = []
        for row in self.find_all("tr"):
            rows.append([cell.text for cell in row.find_all() if cell.tag in ("td", "th")])
        return rows

    def chart(self, title):
        """Return the first chart whose title starts with `title`."""
        return next(svg for svg in self.find_all("svg") if svg.attributes["aria-label"].startswith(title))

    def readings(self):
        """Return a list of `Reading`s for each line of this chart."""
        readings_by_line = []
        for line in self.find_all("g"):
            bins = json.loads(line.attributes["data-readings"])
            readings_by_line.append([Reading(*numbers) for numbers in bins])
        return readings_by_line

    def paths(self, css_class):
        """Return the drawing commands of each SVG path of this class."""
        return [path.attributes["d"] for path in self.find_all("path", css_class)]


class _TreeBuilder(HTMLParser):
    def __init__(self):
        super().__init__()
        self.root = Element("page", {})
        self._open_elements = [self.root]

    def handle_starttag(self, tag, attributes):
        while self._open_elements[-1].tag in _TAGS_CLOSED_BY.get(tag, ()):
            self._open_elements.pop()
        element = Element(tag, dict(attributes))
        self._open_elements[-1].children.append(element)
        if tag not in _VOID_TAGS:
            self._open_elements.append(element)

    def handle_endtag(self, tag):
        while self._open_elements[-1].tag != tag:
            self._open_elements.pop()
        self._open_elements.pop()

    def handle_data(self, data):
        self._open_elements[-1].children.append(data)


def parse_html(html):
    builder = _TreeBuilder()
    builder.feed(html)
    return builder.root


def report_page(xb, *arguments):
    """Run `xb report`, which must succeed, and return the tree of its page."""
    result = xb("report", *arguments)
    assert result.status == 0, result.err
    return parse_html(result.out)


def summary_rows(page):
    """Return each run's row of the page's summary, by column heading."""
    headings, *rows = page.section("summary").rows()
    return [dict(zip(headings, row, strict=True)) for row in rows]


def chart_points(page, title):
    """Return, for each line of a chart, the step and the value of each point."""
    points_by_line = []
    for readings in page.chart(title).readings():
        points_by_line.append([(reading.first_step, reading.mean) for reading in readings])
    return points_by_line
