"""The page and the numbers that point at mistakes."""

import re

from support.browser import chromium, needs_chromium
from support.labels import editing, read, yolo_file


def cards(out):
    return re.findall(r"<b>(.*?)</b>", (out / "review.html").read_text())


def test_a_near_miss_ranks_like_a_weak_object(label, faded, out):
    (faded / "b.png").unlink()
    label(conf=0.25, review=1)
    assert cards(out) == ["a.png"] and "Near miss: ring 0.2" in (out / "review.html").read_text()


def test_the_closest_to_a_threshold_come_first_and_corrected_images_leave(label, out):
    for conf, first in ((0.25, "a.png"), (0.38, "b.png"), (0.89, "a.png"), (0.65, "b.png")):
        label(conf=conf, review=4, format="yolo")
        assert cards(out)[0] == first
    yolo_file(out, "b").write_text("")
    label(review=4)
    assert sorted(cards(out)) == ["a.png", "c.png", "d.png"]


def test_objects_that_two_classes_claim_are_counted(label):
    summary = label(["circle", "yellow circle", "ring"])
    count = summary.objects["yellow circle"]
    assert count and summary.claimed_twice == [
        {"classes": ["circle", "yellow circle"], "objects": count}
    ]
    assert not label(["circle", "yellow circle", "ring"], one_label=True).claimed_twice


def test_the_suggested_threshold_fits_the_corrections(label, out, tmp_path):
    assert not label(format="yolo", conf=0.1).suggested_conf
    for stem, right in (("a", 2), ("b", 3)):  # so 0.24 is wrong, and 0.37 is right
        with editing(yolo_file(out, stem)) as lines:
            del lines[right:]
    for conf, mistakes in ((0.1, 3), (0.7, 2)):
        label(conf=conf)
        fit = read(out / "summary.json")["suggested_conf"]["ring"]
        assert 0.25 <= fit.pop("conf") <= 0.36
        assert fit == {"mistakes": 0, "mistakes_now": mistakes, "images": 2}
    assert label(conf=0.26).suggested_conf["ring"]["conf"] == 0.26


@needs_chromium
def test_the_page_shows_scores_and_filters_by_class(label, out):
    label(["ring", "square"], review=4)
    with chromium() as browser:
        page = browser.new_page()
        page.goto((out / "review.html").as_uri())
        bars = page.locator("svg").first.locator("title").all_text_contents()
        assert "0.36 to 0.4: 0 kept, 1 not" in bars and "0.96 to 1: 6 kept, 0 not" in bars
        for name, shown in (("square", 1), ("all classes", 4)):
            page.get_by_label("Show").select_option(label=name)
            assert page.locator("figure:visible").count() == shown
