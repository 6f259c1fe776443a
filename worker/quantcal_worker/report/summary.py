"""Sums up the report in a few lines, for a terminal."""

import json
from collections.abc import Iterator

from quantcal_worker.common.progress import counted
from quantcal_worker.common.redact import printable
from quantcal_worker.common.sizes import format_size
from quantcal_worker.metrics.speed import Speed
from quantcal_worker.report.contents import Report
from quantcal_worker.report.formatting import ROW_ORIGINS, metric
from quantcal_worker.tasks.scores import figure


def summarize(report: Report, page_uri: str) -> str:
    lines = [*_lines(report), ("Report", page_uri)]
    return "\n".join(f"{label + ':':<12}{printable(text)}" for label, text in lines)


def _lines(report: Report) -> Iterator[tuple[str, str]]:
    if report.checkpoint:
        yield "Verdict", {True: "passed", False: "FAILED", None: "not verified"}[report.passed]
    if (found := report.accuracy) and (method := report.method):
        how = "emulated, not served" if method.emulated else "in vLLM"
        figures = (
            f"KL {found.kl:.3g}, perplexity {found.base_perplexity:.2f} to {found.perplexity:.2f}"
        )
        yield "Accuracy", f"{figures}, top-1 agreement {found.top1_agreement:.1%}"
        yield "Measured", f"on {method.tokens:,} tokens, {how}"
        if method.input_rounding:
            yield "Inputs", method.input_rounding
        yield "Rows", ROW_ORIGINS[method.rows]
    if shares := report.draft_acceptance:
        yield "MTP", f"{shares.source:.1%} to {shares.checkpoint:.1%} of the draft tokens accepted"
    for score in report.tasks:
        if score.is_gated:
            change = f"{score.source:.4g} to {figure(score.checkpoint)}"
            yield "Task", f"{score.name}, {metric(score.metric)}: {change}"
    if report.search and report.checkpoint:
        rounds = counted(len(report.search.rounds), "round")
        yield "Search", f"{report.checkpoint.bits_per_weight:.2f} bits a weight, after {rounds}"
    if serving := report.serving:
        yield "Speed", f"{_speed(serving.source)} to {_speed(serving.checkpoint)}"
    if search := report.advice.search:
        yield "Try", f"quantization.search: {json.dumps(search.model_dump(exclude_none=True))}"
    if report.calibration:
        yield "Artifacts", report.calibration.uri
    if checkpoint := report.checkpoint:
        sizes = f"{format_size(checkpoint.bytes)}, from {format_size(report.source_bytes)}"
        yield "Checkpoint", f"{checkpoint.uri} ({sizes if checkpoint.published else 'unpublished'})"


def _speed(speed: Speed) -> str:
    return f"{speed.output_tokens_per_second:,.0f} tokens/s"
