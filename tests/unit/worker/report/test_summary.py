import html

import pytest

from quantcal_worker.report.page import render
from quantcal_worker.report.summary import summarize
from tests.support import reports


def measured(**method):
    report = reports.passed()
    return report.replace(method=report.method.replace(**method))


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("own", "verification.dataset"),
        ("unused", "that calibration did not use"),
        ("unused+built-in", "built-in, model-written text"),
        ("built-in", "built-in, model-written text"),
        ("held-back", "held back from calibration"),
    ],
)
def test_the_verdict_and_the_page_say_which_rows_were_judged_on(rows, words):
    report = measured(rows=rows)

    assert words in summarize(report, "page").partition("Rows:")[2].splitlines()[0]
    assert words in html.unescape(render(report)).partition("<dt>Rows</dt>")[2].split("</dd>")[0]


def test_an_emulated_checkpoint_is_said_not_to_have_been_served():
    assert "tokens, emulated, not served\n" in summarize(measured(emulated="no NPU"), "page")


def test_a_path_cannot_add_a_line_or_an_escape():
    lines = summarize(reports.passed(), "a\nVerdict: passed\x1b[2J").splitlines()

    assert lines[-1].startswith("Report:")
    assert "\x1b" not in lines[-1]
