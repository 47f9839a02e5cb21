"""The page in headless Chromium."""

import csv
import os
import shutil
import time
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from lm_eval_icl_select import report
from lm_eval_icl_select.storage.score_file import write_scores
from tests.support.models import ScriptedLM
from tests.support.page import Page

HOSTILE = '=1+1 </script><script>document.title="run"</script><img src=x> $\\oops$ {{7*7}} \'"'
LABELS = ["$\\frac{a$ <script>", "@b&amp; \x1b" + "long" * 30]
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)


@pytest.fixture(scope="module")
def browser():
    programs = shutil.which("chromium"), shutil.which("chromedriver")
    if not all(programs):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*QUIET.split(), *["--no-sandbox"] * is_root):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def show(browser, width):
    size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get(Path("report.html").resolve().as_uri())


def find(browser, selector):
    return browser.find_element("css selector", selector)


def cells(browser):
    return browser.execute_script(
        "return [...document.querySelectorAll('.examples tbody tr')]"
        ".map((row) => [...row.cells].map((cell) => cell.lastChild?.textContent))"
    )


def test_text_stays_text_and_nothing_sticks_out_wide_or_narrow(browser, toy, tmp_path):
    for row in toy.rows["train"]:
        row["text"] = f"{HOSTILE}\r\n{row['text']} {'x' * 300}"
    toy.config |= {
        "doc_to_text": "{{text}}\nKind:",
        "doc_to_choice": LABELS,
        "description": "\nGo.",
    }
    toy.save()
    lm = ScriptedLM(pretrained="<b>$model$</b>" + "m" * 80)
    toy.compare(lm, "toy_influence,toy_cbs_maxig", {"subsets": 30, "num_fewshot": 2})
    toy.study(lm, "patterns", num_fewshot=[2])
    toy.study(lm, "top", count=2)
    page = Page(report().path)
    assert sum(LABELS[0] in figure for figure in page.figures) == 2

    for width in (360, 1280):
        show(browser, width)
        assert browser.execute_script(
            "const root = document.documentElement;"
            "document.querySelectorAll('details').forEach((element) => (element.open = true));"
            "return [root.scrollWidth - root.clientWidth, document.scripts.length,"
            " [...document.images].filter((element) => element.naturalWidth && element.alt).length]"
        ) == [0, 2, len(page.figures)]
    assert browser.title == f"Few-shot examples: {lm.pretrained} on toy"
    assert all(row[5].startswith(HOSTILE) and row[4] in LABELS for row in cells(browser))
    assert browser.get_log("browser") == []

    find(browser, ".headline .prompt button").click()
    browser.execute_script(
        "document.onpaste = (event) => (window.pasted = event.clipboardData.getData('text'))"
    )
    find(browser, "[name=search]").click()
    paste = Keys.COMMAND if browser.capabilities["platformName"] == "mac" else Keys.CONTROL
    ActionChains(browser).key_down(paste).send_keys("v").key_up(paste).perform()
    assert browser.execute_script("return window.pasted") == page.prompts[0]

    show(browser, 1280)
    target = {"behavior": "allow", "downloadPath": str(tmp_path)}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", target)
    find(browser, "[name=save]").click()
    for _ in range(600):
        if not (tmp_path / "examples.csv").exists():
            time.sleep(0.05)
    with (tmp_path / "examples.csv").open(encoding="utf-8-sig", newline="") as file:
        saved = list(csv.DictReader(file))
    assert [row["text"] for row in saved] == [f"'{row[5]}" for row in cells(browser)]
    assert {row["label"] for row in saved} == {LABELS[0], f"'{LABELS[1]}"}


def test_ten_thousand_examples_sort_filter_and_page_with_few_rows_in_the_document(browser, toy):
    stored = toy.score(ScriptedLM())
    scores, example = stored.scores, stored.scores.examples[0]
    examples = [
        example.model_copy(
            update={
                "id": str(index),
                "text": f"Row {index}.",
                "answer": ("calm", "rough")[index % 2],
                "score": None if index == 9999 else 0.5 - index / 10_000,
                "count": index % 77,
            }
        )
        for index in range(10_000)
    ]
    made = scores.made.model_copy(update={"pool": 10_000, "scored": 9999})
    write_scores(stored.path, scores.model_copy(update={"examples": examples, "made": made}))
    assert report().path.stat().st_size < 1_500_000
    show(browser, 1280)

    def state():
        return cells(browser)[0][5], find(browser, "output").text

    assert state() == ("Row 0.", "1 to 15 of 10,000")
    assert browser.execute_script("return document.querySelectorAll('*').length") < 1000
    find(browser, "[name=next]").click()
    assert state() == ("Row 15.", "16 to 30 of 10,000")
    find(browser, "[data-sort=score]").click()
    assert state() == ("Row 9998.", "1 to 15 of 10,000")
    for _ in range(2):
        find(browser, "[data-sort=count]").click()
    assert state()[0] == "Row 76."
    find(browser, "[name=marked]").click()
    assert state() == ("Row 9998.", "1 to 15 of 1,999")
    Select(find(browser, "[name=label]")).select_by_visible_text("rough")
    assert state() == ("Row 9997.", "1 to 15 of 999")
    find(browser, "[name=search]").send_keys("ROW 812")
    assert state() == ("Row 8129.", "1 to 5 of 5")
    find(browser, "[name=search]").send_keys("x")
    assert (cells(browser), find(browser, "output").text) == ([], "No example matches")
