"""The page embeds a run's generated images and videos under their prompts, as far as it has room."""

import base64

from tests.report.html_tree import parse_html, report_page
from tests.report.runs import write_run, write_sample


def captions(section):
    return [caption.text for caption in section.find_all("figcaption")]


def content_of(data_url):
    _, _, encoded = data_url.partition(",")
    return base64.b64decode(encoded)


def test_samples_are_embedded_under_their_prompts(xb):
    write_run(sample={"prompts": ["one", "two"]})
    small_files = [
        write_sample("run", step=0),
        write_sample("run", step=5),
        write_sample("run", step=5, prompt_number=2, frames=4),
    ]
    write_sample("run", step=5, prompt_number=10, side=400)
    write_sample("run", step=6).write_text("no image")
    write_sample("run", step=6, prompt_number=2, frames=4).write_text("no video")

    section = report_page(xb, "run").section("samples")

    assert captions(section) == ["one", "update 0", "update 5", "two", "update 5", "Sample 10", "update 5"]
    *small_urls, large_url = [
        element.attributes["src"] for element in section.find_all() if "src" in element.attributes
    ]
    assert [content_of(url) for url in small_urls] == [file.read_bytes() for file in small_files]
    assert large_url.startswith("data:image/jpeg")
    assert "2 could not be read" in section.text


def test_a_sample_keeps_the_prompt_that_it_was_made_from(xb):
    write_run(sample={"prompts": ["new"]})
    earlier_folder = write_sample("run", step=5).parent
    (earlier_folder / "prompts.json").write_text('["old"]')
    later_folder = write_sample("run", step=9).parent
    later_folder.rename("run/samples/step-9.2")

    section = report_page(xb, "run").section("samples")

    assert captions(section) == ["old", "update 5", "new", "update 9"]


def test_the_samples_that_fit_are_the_last_the_first_and_the_middle(xb):
    write_run()
    large_mp4 = b"\0\0\0\0ftyp" + bytes(220_000)
    for step in range(9):
        write_sample("run", step, frames=2).write_bytes(large_mp4)

    html = xb("report", "run", "--samples-mb", 1).out

    assert len(html) < 1_000_000
    section = parse_html(html).section("samples")
    assert captions(section)[1:] == ["update 0", "update 4", "update 8"]
    assert "3 of 9 are shown" in section.text
