import html
import re

import pytest
import yaml

from quantcal_api.spec import KvSearch, Quantization
from quantcal_worker.report.calibration import read_figures
from quantcal_worker.report.page import render
from quantcal_worker.verification.evaluations.block_errors import BlockError
from tests.support import calibrations, reports


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<body>")[2])).split())


def sections(page):
    return re.findall(r'<section id="(\w+)"', page)


def test_a_pass_shows_each_figure_against_its_limit():
    text = words(render(reports.passed()))

    assert "Passed" in text
    assert "0.0123 nats Within the limit of 0.05" in text
    assert "10.10 +1.00% from 10.00 Within the limit of +2%" in text
    assert "1.0 GiB 55% of the source" in text
    assert "Total 24,960 11,520 1,515" in text
    assert "TP 8 it would cut a group of 128 in two" in text
    assert "only once it is published" not in text


def test_a_failure_gives_each_reason_and_says_that_nothing_can_be_served():
    text = words(render(reports.failed()))

    assert "KlTooHigh the KL is 0.21, and maxKl is 0.05 PerplexityTooHigh" in text
    assert text.count("Over the limit") == 2
    assert "only once it is published" in text


def test_a_job_with_no_checkpoint_is_not_verified_and_has_no_empty_section():
    page = render(reports.statistics_only())

    assert "Not verified This job made statistics and no checkpoint" in words(page)
    assert sections(page) == ["verdict", "cost", "method"]


def test_a_checkpoint_that_failed_before_it_was_measured_shows_no_figures():
    unmeasured = dict.fromkeys(["kl", "perplexity", "base_perplexity", "top1_agreement", "method"])

    assert "accuracy" not in sections(render(reports.failed(**unmeasured)))


def test_an_emulated_checkpoint_is_not_said_to_have_been_served():
    report = reports.passed()
    text = words(render(report.replace(method=report.method.replace(emulated="it needs an NPU"))))

    assert "could not load the checkpoint as it is: it needs an NPU." in text
    assert "vLLM served" not in text


def test_the_advice_is_a_block_that_a_job_accepts():
    snippet = re.search('<pre id="snippet">(.*?)</pre>', render(reports.failed()), re.DOTALL)[1]
    block = yaml.safe_load(html.unescape(snippet))["quantization"]

    assert Quantization(scheme="fp8-static", **block).candidates == ["unquantized"]


@pytest.mark.parametrize("search", [None, KvSearch(min_multiplier=1, steps=1)])
def test_the_sections_come_in_order_even_when_every_figure_is_zero(tmp_path, search):
    seen = [
        calibrations.linear("model.layers.0.mlp.gate", 0, 0),
        calibrations.experts("model.layers.0.mlp.experts.down_proj", [1], peak=0),
        calibrations.cache("model.layers.0.self_attn.attn.k_cache", [[448]]),
    ]
    figures = read_figures(calibrations.write_calibration(tmp_path, seen, search=search), search)
    losses = [BlockError(name="model.layers.0.mlp", share=0)]
    report = reports.failed(figures, kl=0, source_bytes=0, losses=losses)

    assert " ".join(sections(render(reports.with_serving_and_draft(report)))) == (
        "verdict accuracy cost notes ranges experts kv losses parallel serving method advice"
    )
