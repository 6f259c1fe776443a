from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from huggingface_hub.utils import get_session

from quantcal_worker.model.hub import requests


@pytest.mark.parametrize(
    ("start", "target", "gets_token"),
    [
        ("https://mirror.test", "https://mirror.test", True),
        ("http://mirror.test", "https://mirror.test", True),
        ("https://mirror.test", "http://mirror.test", False),
        ("https://mirror.test", "https://other.test", False),
    ],
)
def test_a_redirect_takes_the_token_to_no_other_host_and_never_out_of_tls(
    monkeypatch, start, target, gets_token
):
    first, second = (
        get_session().build_request("HEAD", f"{host}/resolve/{name}")
        for host, name in ((start, "a"), (target, "b"))
    )
    tokens = []

    @contextmanager
    def answer(method, url, *, with_token):
        tokens.append(with_token)
        yield SimpleNamespace(url=first.url, next_request=second if url == first.url else None)

    monkeypatch.setattr(requests, "request", answer)
    requests.RemoteFile(str(first.url), needs_ranges=True)._locate()

    assert tokens == [True, gets_token]
