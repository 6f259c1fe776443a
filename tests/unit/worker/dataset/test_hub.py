"""hf://datasets/, against a stand-in for the Hub on the loopback address."""

import json
import random
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from quantcal_worker.dataset.hub import public_name
from tests.storage.hub import point_client_at
from tests.support.jobs import load_spec, write_job
from tests.support.loopback import Handler, serving
from tests.support.saving import jsonl, parquet

URI, COMMIT = "hf://datasets/org/name", "c" * 40


class Hub(Handler):
    state = None

    def reply(self, _):
        status, body, headers = self.respond(urlsplit(self.path))
        return status, headers, body if isinstance(body, bytes) else json.dumps(body).encode()

    def respond(self, url):
        files, path = self.state.files, unquote(url.path)
        if self.headers["Authorization"] != "Bearer hf_test":
            return 401, {}, {"X-Error-Code": "RepoNotFound"}
        if (revision := path.removeprefix("/api/datasets/org/name/revision/")) != path:
            if revision not in ("main", "refs/convert/parquet"):
                return 404, {}, {"X-Error-Code": "RevisionNotFound"}
            about = {"sha": COMMIT, "cardData": {"configs": self.state.configs}}
            return 200, about | self.state.visibility, {}
        if (folder := path.removeprefix(f"/api/datasets/org/name/tree/{COMMIT}")) != path:
            return self.listing(url, f"{folder}/".lstrip("/"))
        if (name := path.removeprefix(f"/datasets/org/name/resolve/{COMMIT}/")) != path:
            return 302, b"", {"Location": f"/cdn/{list(files).index(name)}"}
        if self.command == "HEAD":
            return 200, b"", {}
        if path.startswith("/cdn/"):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.state.sent += last + 1 - first
            return 206, list(files.values())[int(path[5:])][first : last + 1], {}
        return 404, {}, {}

    def listing(self, url, prefix):
        inside = {name: data for name, data in self.state.files.items() if name.startswith(prefix)}
        if not inside:
            return 404, {}, {"X-Error-Code": "EntryNotFound"}
        entries = [
            {"type": "file", "path": name, "size": len(data)}
            for name, data in inside.items()
            if "recursive=true" in url.query or "/" not in name.removeprefix(prefix)
        ]
        if "cursor" in url.query:
            return 200, entries[1:], {}
        link = f'<http://{self.headers["Host"]}{self.path}&cursor=1>; rel="next"'
        return 200, entries[:1], {"Link": link}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    state = SimpleNamespace(files={}, configs=None, sent=0, visibility={})
    monkeypatch.setattr(Hub, "state", state)
    with serving(Hub) as endpoint:
        point_client_at(monkeypatch, tmp_path, endpoint)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield state


def config(name, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "data_files": files}


SHARDS = ["data/test-0.jsonl", "data/train-0.jsonl", "data/train-1.jsonl"]
LANGUAGES = ["de/train.jsonl", "en/train.jsonl"]
CONFIGS = [config("de", train="de/train*"), config("en", train="en/train*")]


@pytest.mark.parametrize(
    ("names", "configs", "rest", "result"),
    [
        (SHARDS, None, "", [1, 2]),
        (SHARDS, [config("default", test="data/test-*", train="data/train-*")], "", [1, 2]),
        (SHARDS, [config("default", test="data/test-*")], "", [0]),
        (SHARDS, None, "/data", [0, 1, 2]),
        (SHARDS, None, "@refs/convert/parquet/data/t*-0.jsonl", [0, 1]),
        (SHARDS, None, "@main/data/train-1.jsonl", [2]),
        (["chat log.json", "test.json"], None, "/", [0]),
        (LANGUAGES, [CONFIGS[0], CONFIGS[1] | {"default": True}], "", [1]),
        (
            LANGUAGES,
            CONFIGS,
            "",
            f"de (de/train*), en (en/train*). Name the files, as in {URI}/de/",
        ),
        (LANGUAGES, None, "", "several sets of files: de/train.jsonl, en/train.jsonl"),
        (SHARDS, [config("default", sft="a*", gen="b*")], "", "none is `train`: sft (a*), gen"),
        (SHARDS, None, "/none/a.jsonl", f"no dataset file at {URI}/none/a.jsonl"),
        (SHARDS, None, "@v9", "has no such revision: v9"),
    ],
)
def test_the_files_that_a_uri_means(hub, read, refused, tmp_path, names, configs, rest, result):
    hub.files = {name: jsonl([{"input_ids": [number]}]) for number, name in enumerate(names)}
    hub.files |= {"README.md": b"#", ".gitattributes": b"*"}
    hub.configs = configs
    uri = load_spec(write_job(tmp_path, "model", URI + rest)).dataset.uri
    if isinstance(result, str):
        assert result in refused(uri)
    else:
        assert read(uri) == [[number] for number in result]


def test_what_is_not_to_be_had_says_why(hub, refused, monkeypatch):
    assert "is not hf://datasets/ORG/NAME" in refused("hf://org/name")
    monkeypatch.delenv("HF_TOKEN")
    assert "set HF_TOKEN if it is private" in refused(URI)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "cannot be read offline" in refused(URI)


def test_only_the_bytes_in_use_are_fetched(hub, read):
    noise = random.Random(0)
    rows = [{"input_ids": [number], "image": noise.randbytes(10_000)} for number in range(500)]
    hub.files["a.parquet"] = parquet(rows, row_group_size=50)
    hub.files["b.jsonl"] = jsonl([{"input_ids": [7], "note": "a" * 10_000}]) * 500

    assert len(read(f"{URI}/a.parquet", samples=20, seed=1)) == 20
    assert hub.sent < 100_000
    assert read(f"{URI}/b.jsonl", samples=2) == [[7], [7]]
    assert hub.sent < 1_200_000
    assert read(f"{URI}/b.jsonl") == [[7]] * 500


@pytest.mark.parametrize(
    ("visibility", "name"),
    [({"private": False}, "org/name"), ({"private": True}, None), ({}, None)],
)
def test_only_a_dataset_that_the_hub_calls_public_is_named_in_a_card(hub, visibility, name):
    hub.visibility = visibility
    assert public_name(f"{URI}@main/data/train-0.jsonl") == name
    assert public_name(f"{URI}@gone") is public_name("s3://data/rows.jsonl") is None
