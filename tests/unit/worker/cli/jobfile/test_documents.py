"""Job files as people write them."""

import copy
import json
import random
import textwrap

import pytest
import yaml

from quantcal_worker.cli.jobfile import load_job
from quantcal_worker.common.errors import StageError

CLEAN = """\
apiVersion: quantcal.dev/v1alpha1
kind: CalibrationJob
metadata:
  name: mine
spec:
  model:
    uri: my models/tiny 🙂
  dataset:
    uri: rows.jsonl
    samples: 1000
  engine:
    args: {swap_space: 0.001}
  quantization:
    scheme: fp8-static
    ignore: [lm_head]
  verification:
    maxKl: 0.001
  output:
    uri: out
"""
DOCUMENT = yaml.safe_load(CLEAN)
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: s3}\nstringData: {KEY: hunter2}\n"
OTHER = CLEAN.replace("mine", "other").replace("1000", "7")


@pytest.fixture
def load(tmp_path):
    def read(content, name=None, suffix="yaml"):
        path = tmp_path / "my jobs" / f"job one.{suffix}"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_job(path, name).spec

    return read


SPELLINGS = {
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "a byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "exponents": CLEAN.replace("0.001", "1e-3").replace("1000", "1E3"),
    "empty documents": f"# A job\n---\n{CLEAN}---\n# The end\n",
    "beside a Secret": f"{SECRET}---\n{CLEAN}",
    "beside an empty key": f"{CLEAN}---\nkind: ConfigMap\ndata:\n  search:\n",
    "beside another kind's spec": f"kind: Predictor\nspec:\n  quantization:\n---\n{CLEAN}",
    "kubectl's List": yaml.safe_dump({"kind": "List", "items": [DOCUMENT | {"status": {}}]}),
    "JSON as YAML": json.dumps(DOCUMENT, ensure_ascii=False),
    "an anchor": CLEAN.replace("    uri: out", "    <<: &shared {uri: out}"),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_is_the_same_job(load, tmp_path, content):
    spec = load(content)
    assert spec == load(CLEAN)
    assert spec.model.uri == str(tmp_path / "my jobs/my models/tiny 🙂")
    assert (spec.verification.max_kl, spec.engine.args["swap_space"]) == (0.001, 0.001)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_named_json_is_read_as_json(load, encoding):
    assert load(json.dumps(DOCUMENT, indent="\t").encode(encoding), suffix="JSON") == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "suffix", "words"),
    [
        (json.dumps(DOCUMENT, indent="\t"), "yaml", "end its name in .json"),
        (json.dumps(DOCUMENT), "yaml", "end its name in .json"),
        (CLEAN, "json", "is not valid JSON: Expecting value: line 1"),
        ('{"kind": 1, "kind": 2}', "json", "repeats `kind`"),
    ],
    ids=["tabs", "an escaped emoji", "YAML", "a repeated key"],
)
def test_a_file_that_its_parser_cannot_read_is_refused(load, content, suffix, words):
    with pytest.raises(StageError, match=words):
        load(content, suffix=suffix)


def test_a_link_to_a_dataset_file_keeps_the_name_that_tells_its_format(load, tmp_path):
    (tmp_path / "my jobs").mkdir()
    (tmp_path / "blob").touch()
    (tmp_path / "my jobs/rows.jsonl").symlink_to("../blob")

    assert load(CLEAN).dataset.uri == str(tmp_path / "my jobs/rows.jsonl")


def test_one_of_several_jobs_is_chosen_by_name(load):
    both = f"{CLEAN}---\n{SECRET}---\n{OTHER}"
    assert [load(both, name).dataset.samples for name in ("mine", "other")] == [1000, 7]
    with pytest.raises(StageError, match="it holds 2 jobs, so choose one with --name: mine, other"):
        load(both)
    with pytest.raises(StageError, match="none of its jobs are named third"):
        load(both, "third")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("samples:", "smaples:", "spec.dataset.smaples: unknown field. Did you mean samples?"),
        ("maxKl", "max_kl", "Did you mean maxKl?"),
        ("quantization:", "quantisation:", "Did you mean quantization?"),
        ("    uri: out", "    url: out", "spec.output.url: unknown field. Did you mean uri?"),
        ("  engine:", "  dataParallel: 2\n  engine:", "mean spec.parallelism.dataParallel?"),
        ("  engine:", "  pods: {env: [{nmae: A}]}\n  engine:", "Did you mean name?"),
        ("    maxKl: 0.001", "    serving:", "line 17: write `serving: {}`"),
        ("uri: out", "uri: 2024", "spec.output.uri: must be text: put it in quotes"),
        (
            "output:\n    uri: out",
            "output: out",
            "spec.output: must be a mapping of fields, such as uri",
        ),
        ("  engine:", "  parallelism: {gpuMemory: 80GB}\n  engine:", "each GPU, such as 80Gi"),
        ("uri: out", "uri: s3:/b/out", "output.uri lacks a slash"),
        ("uri: out", "uri: $HOME/out", "output.uri begins with a variable"),
        ("spec:", "compression:", "nested configs are not read"),
        ("    uri: out", "\turi: out", "at line 19, column 1"),
        ("uri: out", 'uri: "a\\0b"', "neither text nor a number"),
        ("0.001}", "[" * 99 + "]" * 99 + "}", "nested too deeply"),
        ("{swap_space: 0.001}", "&me {again: *me}", "nested too deeply"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(load, old, new, words):
    with pytest.raises(StageError) as caught:
        load(CLEAN.replace(old, new))
    assert words in caught.value.message


def test_an_empty_switch_is_named_inside_a_list(load):
    job = textwrap.indent(CLEAN.replace("maxKl: 0.001", "serving:"), "  ")
    with pytest.raises(StageError, match=r"line 20: write `serving: \{\}`"):
        load(f"kind: List\nitems:\n-\n{job}")


ODDITIES = [None, True, -1, 1e999, 10**30, "", "~x", "s3://", "http://[", [], {}, [[]], {1: 2}]
SCRAPS = [*b":-[]{}&*!|>'\"%@#,? \t\n\\", 0, 0xFF]
TAGS = [b"!!int ", b"!!float ", b"!!bool ", b"!!timestamp ", b"!!binary ", b"!!set ", b"\n---\n"]


def with_an_oddity(draw):
    document = parent = copy.deepcopy(DOCUMENT)
    while isinstance(parent[key := draw.choice(list(parent))], dict) and draw.random() < 0.8:
        parent = parent[key]
    parent[draw.choice([key, key, 5, None])] = draw.choice(ODDITIES)
    return yaml.safe_dump(document, sort_keys=False)


def with_a_scrap(draw):
    content = bytearray(CLEAN.encode())
    if draw.random() < 0.3:
        return bytes(content).replace(b": ", b": " + draw.choice(TAGS), 1 + draw.randrange(3))
    for _ in range(1 + draw.randrange(3)):
        start = draw.randrange(len(content))
        content[start : start + draw.randrange(4)] = bytes([draw.choice(SCRAPS)])
    return bytes(content)


@pytest.mark.parametrize("damage", [with_an_oddity, with_a_scrap])
def test_no_file_ends_in_a_traceback(load, damage):
    draw, causes = random.Random(0), set()
    for _ in range(200):
        try:
            load(damage(draw))
            causes.add(None)
        except StageError as error:
            causes.add(error.cause)
    assert causes == {None, "InvalidSpec"}
