"""Reports with invented figures, for the tests of the page."""

import numpy as np

from quantcal_api.outcome import Accuracy, Cause, Failure
from quantcal_api.spec import Search
from quantcal_worker.metrics.speed import Latency, ServingFigures, Speed
from quantcal_worker.report.calibration import CalibrationFigures
from quantcal_worker.report.contents import (
    Advice,
    Checkpoint,
    Methodology,
    Report,
    StageUsage,
)
from quantcal_worker.report.search import SearchFigures, SizeAndKl
from quantcal_worker.tasks.scores import Score
from quantcal_worker.verification.evaluations.block_errors import BlockError
from quantcal_worker.verification.evaluations.held_out import DraftAcceptance

MARKUP = """</title></pre></svg><img src=x onerror="alert(1)">'&amp;<script>"""


def statistics_only(calibration=None):
    stages = [("prepare", 4.2, 0, 0), ("calibrate", 310, 19840, 7040), ("merge", 41, 0, 0)]
    return Report(
        model="hf://example/model",
        source_bytes=2_000_000_000,
        fingerprint="5f0c1e9a7b3d2c48",
        versions={"quantcal": "0.1.0", "vllm": "0.35.0"},
        stages=[
            StageUsage(stage=name, seconds=s, gpu_seconds=held, idle_gpu_seconds=idle)
            for name, s, held, idle in stages
        ],
        calibration=calibration or CalibrationFigures(uri="s3://artifacts/calibration"),
    )


def passed(calibration=None):
    report = statistics_only(calibration)
    blocks = [
        f"{layer.name}.{block}"
        for layer in report.calibration.layers
        for block in ("self_attn", "mlp")
    ]
    errors = np.random.default_rng(0).lognormal(0, 0.9, len(blocks))
    return report.replace(
        passed=True,
        kl=0.0123,
        perplexity=10.1,
        base_perplexity=10.0,
        top1_agreement=0.954,
        checkpoint=Checkpoint(
            uri="s3://artifacts/model",
            scheme="fp8-static",
            format="compressed-tensors",
            bytes=1_100_000_000,
            published=True,
            tensor_parallel={1: None, 2: None, 4: None, 8: "it would cut a group of 128 in two"},
        ),
        method=Methodology(
            rows="unused",
            samples=32,
            tokens=61_204,
            top_k=64,
            sampled=32,
            device="cuda",
            source_tensor_parallel=4,
            tensor_parallel=2,
            emulated=None,
            fp8_cache=True,
            scales_read=180,
            max_kl=0.05,
            max_perplexity_increase=0.02,
        ),
        stages=[
            *report.stages,
            StageUsage(stage="quantize", seconds=520, gpu_seconds=0, idle_gpu_seconds=0),
            StageUsage(stage="verify", seconds=640, gpu_seconds=5120, idle_gpu_seconds=4480),
        ],
        losses=[
            BlockError(name=name, share=error / errors.sum())
            for name, error in zip(blocks, errors, strict=True)
        ],
        advice=Advice(serve="vllm serve s3://artifacts/model \\\n  --kv-cache-dtype fp8"),
    )


def failed(calibration=None, **fields):
    report = passed(calibration)
    return report.replace(
        passed=False,
        kl=0.21,
        perplexity=12.5,
        top1_agreement=0.78,
        failures=[
            Failure(cause=Cause.KL_TOO_HIGH, message="the KL is 0.21, and maxKl is 0.05"),
            Failure(cause=Cause.PERPLEXITY_TOO_HIGH, message="perplexity rose by 25%"),
        ],
        notes=["The dataset had no rows that calibration did not use."],
        checkpoint=report.checkpoint.replace(published=False),
        advice=report.advice.replace(search=Search(candidates=["unquantized"])),
    ).replace(**fields)


def with_serving_and_draft(report):
    def speed(factor):
        first, each = (
            Latency(mean=ms / factor, median=0.9 * ms / factor, p95=2 * ms, p99=3 * ms)
            for ms in (240, 20)
        )
        return Speed(
            requests_per_second=8 * factor,
            output_tokens_per_second=1024 * factor,
            total_tokens_per_second=9216 * factor,
            time_to_first_token=first,
            time_per_output_token=each,
        )

    lengths = {"requests": 200, "concurrency": 32, "input_length": 1024, "output_length": 128}
    return report.replace(
        serving=ServingFigures(**lengths, source=speed(1), checkpoint=speed(1.5)),
        draft=Accuracy(kl=0.02, perplexity=14.2, base_perplexity=14.0, top1_agreement=0.93),
        draft_acceptance=DraftAcceptance(source=0.81, checkpoint=0.79),
    )


def score(name, metric="acc,none", **fields):
    figures = {"source": 0.8, "checkpoint": 0.76, "stderr": 0.013, "recovery": 0.95}
    return Score(name=name, metric=metric, questions=1319, **figures | fields)


def with_search_and_tasks(report, layers=80):
    modules = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.experts", "mlp.shared_mlp.down_proj")
    chance = np.random.default_rng(0)
    schemes = {
        f"model.layers.{layer}.{module}": str(chance.choice(["nvfp4", "nvfp4", "fp8-dynamic"]))
        for layer in range(layers)
        for module in modules
    }
    frontier = [SizeAndKl(bytes=(160 + 7 * n) * 2**30, kl=0.09 / (1 + n)) for n in range(20)]
    return report.replace(
        checkpoint=report.checkpoint.replace(schemes=schemes, bits_per_weight=5.07),
        search=SearchFigures(
            rounds=[SizeAndKl(bytes=163 * 2**30, kl=0.062), frontier[1]], frontier=frontier
        ),
        tasks=[
            score("gsm8k", "exact_match,strict-match", is_gated=True, min_recovery=0.98),
            score("wikitext", "word_perplexity,none", stderr=None, recovery=None),
        ],
    )


def with_markup(report):
    """`MARKUP` in every text that a user, a model or a store can choose."""
    return report.replace(
        model=MARKUP,
        fingerprint=MARKUP,
        versions={MARKUP: MARKUP},
        notes=[MARKUP],
        failures=[Failure(cause=Cause.NOT_SERVABLE, message=MARKUP)],
        checkpoint=report.checkpoint.replace(
            uri=MARKUP,
            schemes={MARKUP: MARKUP},
            scheme=MARKUP,
            format=MARKUP,
            tensor_parallel={2: MARKUP},
        ),
        method=report.method.replace(device=MARKUP, emulated=MARKUP),
        losses=[BlockError(name=MARKUP, share=1)],
        advice=Advice(serve=MARKUP),
        tasks=[score(MARKUP, MARKUP)],
        calibration=report.calibration.replace(uri=MARKUP),
    )
