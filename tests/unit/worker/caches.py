"""Makes keys for a KV cache, and observes them."""

import torch

from quantcal_worker.engine.observers import torch_kernels
from quantcal_worker.engine.observers.activations import ActivationObserver
from quantcal_worker.engine.observers.tally import SiteShard
from quantcal_worker.statistics.observation import Kind, Site

HEADS, WIDTH = 4, 16


def keys(tokens, seed=0, dtype=torch.bfloat16):
    values = torch.randn(tokens, HEADS, WIDTH, generator=torch.Generator().manual_seed(seed))
    return (values * torch.tensor([0.01, 1, 3, 40])[:, None]).to(dtype)


def observed(*batches, heads=range(HEADS)):
    pattern_type = "float16" if batches[0].dtype == torch.float16 else "bfloat16"
    shard = SiteShard(Site("k", Kind.KV, HEADS, WIDTH, pattern_type), heads)
    observer = ActivationObserver([shard], torch.device("cpu"), torch_kernels)
    observer.observe_heads("k", torch.full((3, len(heads), WIDTH), 1e4))  # A warm-up pass.
    observer.begin(histograms=True)
    for batch in batches:
        observer.observe_heads("k", batch[:, heads.start : heads.stop])
    return observer.end()()
