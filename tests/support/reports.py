"""Reports and calibration folders with invented figures, for the tests of the page."""

import json

import numpy as np
import torch

from quantcal_api.outcome import Accuracy, Cause, Failure
from quantcal_api.spec import KvCalibration, KvSearch, Storage
from quantcal_worker.report.calibration import CalibrationFigures
from quantcal_worker.report.contents import (
    Advice,
    BlockLoss,
    Checkpoint,
    Latency,
    Method,
    Report,
    ServingFigures,
    Speed,
    StageUsage,
)
from quantcal_worker.statistics import codec, names
from quantcal_worker.statistics.artifacts import build_artifacts
from quantcal_worker.statistics.manifest import Manifest
from quantcal_worker.statistics.observation import PATTERNS, Histogram, Kind, Observation, Site
from quantcal_worker.storage import Folder

MARKUP = """</title></pre></svg><img src=x onerror="alert(1)">'&amp;<script>"""

_ATTENTION = ("self_attn.qkv_proj", "self_attn.o_proj")
_DENSE = ("mlp.gate_up_proj", "mlp.down_proj")
_SHARED = ("mlp.gate", "mlp.shared_mlp.gate_up_proj", "mlp.shared_mlp.down_proj")


def linear(name, low, high):
    ends = np.array([[low], [high]], np.float32)
    return Observation(Site(name, Kind.LINEAR), *ends, np.array([1]), Histogram.empty())


def experts(name, tokens, peak=1.0):
    tokens = np.array(tokens)
    high = np.where(tokens > 0, peak, -np.inf).astype(np.float32)
    return Observation(
        Site(name, Kind.EXPERTS, len(tokens)), -high, high, tokens, Histogram.empty()
    )


def cache(name, heads):
    """Given each head's values."""
    values = torch.as_tensor(heads).bfloat16()
    patterns = values.view(torch.uint16).numpy() + PATTERNS * np.arange(len(values))[:, None]
    counts = np.bincount(patterns.ravel())
    bins = counts.nonzero()[0].astype(np.int32)
    low, high = (end.float().numpy() for end in values.aminmax(dim=1))
    site = Site(name, Kind.KV, len(values), 1, "bfloat16")
    tokens = np.full(len(values), values.shape[1])
    return Observation(site, low, high, tokens, Histogram(bins, counts[bins]))


def write_calibration(path, seen, granularity="per-tensor", search=None, samples=4, tokens=1000):
    statistics = {each.site.name: each for each in seen}
    artifacts = build_artifacts(statistics, KvCalibration(granularity=granularity, search=search))
    files = {name: json.dumps(artifact).encode() for name, artifact in artifacts.items()}
    files[names.STATISTICS] = codec.encode(statistics)
    manifest = Manifest(
        fingerprint="f",
        model_identity="m",
        samples=samples,
        tokens=tokens,
        dummy_weights=False,
        engine={},
        versions={},
        files=dict.fromkeys(files, ""),
        token_counts={},
    )
    files[names.MANIFEST] = manifest.model_dump_json().encode()
    return write_folder(path, files)


def write_folder(path, files):
    path.mkdir(exist_ok=True)
    for name, content in files.items():
        (path / name).write_bytes(content)
    return Folder.open(str(path), Storage())


def model_statistics(layers, heads, routed=0, tokens=8_000_000, extra_module=None):
    """With routed experts it is like Hy3: the first layer is dense, and an MTP layer follows."""
    random, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    for number in range(layers + bool(routed)):
        draft = number == layers
        layer = f"mtp/model.layers.{number}.mtp_block" if draft else f"model.layers.{number}"
        sparse = routed and number > 0
        modules = [*_ATTENTION, *(_SHARED if sparse else _DENSE), *filter(None, [extra_module])]
        for module in modules:
            growth = 3 if "down" in module else 1.2
            peak = 3 * np.exp(growth * number / layers + random.normal(0, growth / 7))
            spike = 90 if "down" in module and number in (2, layers - 2) else 1
            yield linear(f"{layer}.{module}", -peak / 2, peak * spike)
        if sparse:
            liking = random.lognormal(0, 0.4 + number / layers, routed)
            liking *= np.where(random.random(routed) < 0.004, 1e-5, 1)
            counts = random.multinomial(8 * tokens, liking / liking.sum())
            for matmul in ("gate_up_proj", "down_proj"):
                yield experts(f"{layer}.mlp.experts.{matmul}", counts, random.lognormal(2.5, 0.3))
        for side in "" if draft else "kv":
            channels = (0.8 * torch.randn(heads, 1, 64, generator=generator)).exp()
            values = torch.randn(heads, 128, 64, generator=generator) * channels
            yield cache(f"{layer}.self_attn.attn.{side}_cache", values.flatten(1))


def write_hy3(path, tokens=8_000_000):
    seen = model_statistics(layers=80, heads=8, routed=192, tokens=tokens)
    return write_calibration(path, seen, "per-head", KvSearch(), samples=512, tokens=tokens)


def statistics_only(calibration=None, **fields):
    stages = [("prepare", 4.2, 0), ("calibrate", 310, 19840), ("merge", 41, 0)]
    return Report(
        model="hf://example/model",
        source_bytes=2_000_000_000,
        fingerprint="5f0c1e9a7b3d2c48",
        versions={"quantcal": "0.1.0", "vllm": "0.35.0"},
        stages=[StageUsage(stage=name, seconds=s, gpu_seconds=g) for name, s, g in stages],
        calibration=calibration or CalibrationFigures(uri="s3://artifacts/calibration"),
    ).changed(**fields)


def passed(calibration=None, **fields):
    report = statistics_only(calibration)
    blocks = [
        f"{layer.name}.{block}"
        for layer in report.calibration.layers
        for block in ("self_attn", "mlp")
    ]
    errors = np.random.default_rng(0).lognormal(0, 0.9, len(blocks))
    return report.changed(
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
        method=Method(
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
            StageUsage(stage="quantize", seconds=520, gpu_seconds=0),
            StageUsage(stage="verify", seconds=640, gpu_seconds=5120),
        ],
        losses=[
            BlockLoss(name=name, share=error / errors.sum())
            for name, error in zip(blocks, errors, strict=True)
        ],
        advice=Advice(serve="vllm serve s3://artifacts/model \\\n  --kv-cache-dtype fp8"),
    ).changed(**fields)


def failed(calibration=None, **fields):
    report = passed(calibration)
    return report.changed(
        passed=False,
        kl=0.21,
        perplexity=12.5,
        top1_agreement=0.78,
        failures=[
            Failure(cause=Cause.KL_TOO_HIGH, message="the KL is 0.21, and maxKl is 0.05"),
            Failure(cause=Cause.PERPLEXITY_TOO_HIGH, message="perplexity rose by 25%"),
        ],
        notes=["The dataset had no rows that calibration did not use."],
        checkpoint=report.checkpoint.changed(published=False),
        advice=report.advice.changed(ignore=["lm_head", r"re:.*\.3\.mlp\..*"], ignored_share=0.4),
    ).changed(**fields)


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
    return report.changed(
        serving=ServingFigures(**lengths, source=speed(1), checkpoint=speed(1.5)),
        draft=Accuracy(kl=0.02, perplexity=14.2, base_perplexity=14.0, top1_agreement=0.93),
    )


def with_markup(report):
    """`MARKUP` in every text that a user, a model or a store can choose."""
    return report.changed(
        model=MARKUP,
        fingerprint=MARKUP,
        versions={MARKUP: MARKUP},
        notes=[MARKUP],
        failures=[Failure(cause=Cause.NOT_SERVABLE, message=MARKUP)],
        checkpoint=report.checkpoint.changed(
            uri=MARKUP, scheme=MARKUP, format=MARKUP, tensor_parallel={2: MARKUP}
        ),
        method=report.method.changed(device=MARKUP, emulated=MARKUP),
        losses=[BlockLoss(name=MARKUP, share=1)],
        advice=Advice(ignore=[MARKUP], serve=MARKUP),
        calibration=report.calibration.changed(uri=MARKUP),
    )
