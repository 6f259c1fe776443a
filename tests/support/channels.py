"""Makes channel statistics with no engine, reads those of a run, and checks either."""

from functools import partial

import torch

from quantcal_api.spec import Storage
from quantcal_worker.engine.observers.activations import ActivationObserver, kernels_for
from quantcal_worker.engine.observers.channels import ChannelShard
from quantcal_worker.engine.observers.tally import SiteShard
from quantcal_worker.model.names import module_key
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.statistics.observation import Kind, Site
from quantcal_worker.storage import Folder
from tests.support.jobs import artifact


def observation_of(name, values, ids=None, experts=None, *, moments=True, rank=0):
    """Returns what a unit stores for a site whose input is `values`, [tokens, K].

    For routed experts, `ids` is [tokens, top_k] and `experts` is their number. At their down_proj
    `values` has a row for each id, in order. Above `rank` 0, they are that TP rank's columns.
    """
    site, by_expert = Site(name, Kind.LINEAR), ids is not None and name.endswith(".down_proj")
    if ids is not None:
        ids = ids.reshape(len(ids), -1)
        site = Site(name, Kind.EXPERTS, experts or int(ids.max()) + 1, per_token=ids.shape[1])
    shard = SiteShard(site, range(site.slots), rank == 0, channels=ChannelShard(rank, by_expert))
    observer = ActivationObserver([shard], values.device, kernels_for(values.device))
    observer.begin(histograms=False, hessian=moments)
    if ids is None:
        observer.observe_rows(name, values)
    else:
        observer.observe_routed(name, values, ids.reshape(-1, 1) if by_expert else ids)
    return observer.end()()[name]


def stored_channel_stats(output):
    file = ChannelFile(Folder.open(str(output / "calibration"), Storage()))
    sites = map(module_key, artifact(output, "manifest.json")["tokenCounts"])
    return {site: file.read(site) for site in sites if site in file}


def assert_stats_agree(stats, values, summed, tolerance=1e-4):
    """`values` is [tokens, width]. The Hessian covers the first `summed` tokens."""
    values, close = values.double(), partial(torch.testing.assert_close, check_dtype=False)
    close(torch.tensor(stats.amax), values.abs().amax(0), rtol=tolerance, atol=0)
    assert stats.tokens.tolist() == [summed]
    products = values[:summed].T @ values[:summed] / summed
    close(torch.tensor(stats.mean_square), products.diag()[None], rtol=tolerance, atol=0)
    blocks = torch.tensor(stats.hessian_blocks)
    inside = torch.block_diag(*torch.ones_like(blocks))
    error = (torch.block_diag(*blocks) - products * inside).abs()
    assert (error <= tolerance * products.diag().outer(products.diag()).sqrt()).all()


def unseen(site):
    """The observation of a site that no token has reached."""
    observer = ActivationObserver([SiteShard(site, range(site.slots))], torch.device("cpu"), None)
    return observer.end()()[site.name]
