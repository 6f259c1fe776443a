"""Of a model's folder, only what a loader needs is published."""

import json
import os
import shutil

import pytest

from quantcal_worker.model.source import SourceModel
from quantcal_worker.planning.side_files import choose_side_files
from tests.support.jobs import load_spec
from tests.support.written import PLAIN, write_checkpoint

FP8 = {"scheme": "fp8-dynamic"} | PLAIN
NEEDED = [
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("vocab.json", "merges.txt", "special_tokens_map.json", "tekken.json", "qwen.tiktoken"),
    *("chat_template.jinja", "additional_chat_templates/tools.jinja", "preprocessor_config.json"),
    *("LICENSE", "LICENSE-MODEL", "License.txt", "NOTICE.md", "USE_POLICY.md"),
]
PRIVATE = [
    *("job.yaml", "prod.env", ".env", "prompts.jsonl", "train.py", "README.md", "logs/vocab.json"),
    *("tokenizer_prompts.jsonl", "vocab_notes.txt", "license.key", "LICENSE_KEY.txt"),
    "trainer_state.json",
]


def put(folder, names, content="{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


@pytest.fixture
def choose(job):
    def chosen(*patterns, **sections):
        spec = load_spec(job(output={"copyFiles": list(patterns)}, **sections))
        return choose_side_files(spec, SourceModel(spec.model, spec.storage))

    return chosen


def test_a_folder_publishes_what_loaders_read_and_lists_the_rest(tmp_path, model, choose):
    put(model, NEEDED + PRIVATE)
    folder = write_checkpoint(tmp_path / "job", model, **FP8).folder
    assert (folder / "README.md").read_text() != (model / "README.md").read_text()
    present = [name for name in NEEDED + PRIVATE if (folder / name).exists()]
    assert present == [*NEEDED, "README.md"]
    assert choose().left_out == sorted(PRIVATE)


def test_remote_code_is_what_the_configs_name_and_what_that_needs(model, choose):
    files = {
        "modeling_own.py": "from .layers.block import Block\nfrom . import (\n  rope as train,\n)",
        "layers/__init__.py": "",
        "layers/block.py": "def f():\n    from ..shared import g",
        "shared.py": "from .modeling_own import Own",
        "rope.py": "",
        "tokenization_own.py": 'VOCAB_FILES_NAMES = {"vocab_file": "own.txt"}\nopen("prod.env")',
        "own.txt": "",
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["tokenization_own.Own", null]}}',
    }
    for name, content in files.items():
        put(model, [name], content)
    put(model, ["train.py", "layers/upload.py", "prod.env"])
    config = json.loads((model / "config.json").read_text())
    put(
        model, ["config.json"], json.dumps(config | {"auto_map": {"AutoModel": "modeling_own.Own"}})
    )
    assert choose().copied == sorted(files)


@pytest.mark.parametrize(
    ("pattern", "added"),
    [
        ("*.yaml", ["a.yaml"]),
        ("**.yaml", ["a.yaml"]),
        ("**/*.yaml", ["a.yaml", "docs/b.yaml"]),
        ("docs", ["docs/b.yaml", "docs/c[1].md"]),
        ("./docs/c[1].md", ["docs/c[1].md"]),
        ("**", ["a.yaml", "docs/b.yaml", "docs/c[1].md"]),
    ],
)
def test_a_pattern_adds_files_but_no_weights_and_none_that_misleads(
    model, choose, pattern, added, capsys
):
    put(model, ["a.yaml", "docs/b.yaml", "docs/c[1].md", ".env", "quant_model_description.json"])
    put(model, ["pytorch_model.bin", "consolidated.safetensors", "model.safetensors.bak", "w.npz"])
    assert choose(pattern).copied == added
    assert "matches no file" not in capsys.readouterr().err


def test_a_pattern_that_adds_nothing_is_warned_of(quantcal, job):
    patterns = ["*.safetensors", "../rows.jsonl"]
    result = quantcal("plan", job(quantization=FP8, output={"copyFiles": patterns}))
    assert result.exit_code == 0
    for pattern in patterns:
        assert f"copyFiles: {pattern} matches no file" in result.stderr


@pytest.mark.parametrize("uri", ["source/vocab.txt", "source/v*.txt", "link.txt"])
def test_a_dataset_is_published_only_if_it_is_named_in_full(tmp_path, model, choose, uri):
    put(model, ["vocab.txt", "merges.txt"])
    (tmp_path / "link.txt").symlink_to(model / "vocab.txt")
    assert choose("*.txt", dataset={"uri": uri}).copied == ["merges.txt"]
    assert choose(verification={"dataset": {"uri": uri}}).copied == ["merges.txt"]
    assert choose("vocab.txt", dataset={"uri": uri}).copied == ["merges.txt", "vocab.txt"]


def test_a_dataset_glob_does_not_cost_the_checkpoint_its_tokenizer(model, choose):
    put(model, ["tokenizer.json", "calib.json"])
    assert choose(dataset={"uri": f"{model}/*.json"}).copied == ["tokenizer.json"]


def test_a_cached_snapshot_publishes_the_repositorys_files_and_not_the_users(
    tmp_path, model, choose
):
    put(model, ["README.md", "figures/plot.png"])
    repository = tmp_path / "models--org--name"
    snapshot = repository / "snapshots/abc"
    (repository / "blobs").mkdir(parents=True)
    for number, file in enumerate(path for path in model.rglob("*") if path.is_file()):
        link = snapshot / file.relative_to(model)
        link.parent.mkdir(parents=True, exist_ok=True)
        blob = shutil.copy(file, repository / f"blobs/{number}")
        link.symlink_to(os.path.relpath(blob, link.parent))
    put(snapshot, ["job.yaml"])
    chosen = choose(model={"uri": str(snapshot)})
    assert (chosen.copied, chosen.left_out) == (["README.md", "figures/plot.png"], ["job.yaml"])
