"""The model card, read with the Hub's own parser and a Markdown parser."""

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from quantcal_worker.report.card import render_card
from quantcal_worker.report.files import read_report
from quantcal_worker.workspace.context import JobContext
from tests.support import reports
from tests.support.injected import LOOSE
from tests.support.jobs import load_spec, write_job
from tests.support.modern import write_modern_model
from tests.support.written import PLAIN

SOURCE_CARD = (
    "---\r\nlicense: other\r\nlicense_name: own-1.0\r\nmodel-index: []\r\n---\r\nMMLU 99.\r\n"
)
HOSTILE = "x\n```\n````\n# <script>alert(1)</script> | [a](b) ![c](d) <http://e> *f*"


@pytest.fixture
def run(job, quantcal, engines, model, tmp_path):
    def run(*flags, quantization=(), **sections):
        settings = {"scheme": "w4a16", "groupSize": 32} | PLAIN | dict(quantization)
        path = job(quantization=settings, verification=LOOSE, **sections)
        result = quantcal("run", *flags, path)
        assert result.exit_code == 0, result.output
        return JobContext.open(load_spec(path))

    (model / "README.md").write_bytes(SOURCE_CARD.encode())
    return run


def blocks(text, language):
    return [each.content for each in MarkdownIt().parse(text) if each.info == language]


def test_it_has_the_figures_the_recipe_and_the_licence_but_no_path(run, tmp_path):
    run(engine={"args": {"download_dir": "/private/place"}}, output={"copyFiles": ["README.md"]})

    card = ModelCard.load(tmp_path / "out/model/README.md")
    assert card.data.to_dict() == {
        "license": "other",
        "license_name": "own-1.0",
        "tags": ["quantcal", "compressed-tensors", "w4a16"],
    }
    assert "It has 4.51 bits a weight" in card.text
    assert "| KL divergence from the source | | 0.0800 |" in card.text
    assert "| Perplexity | 10.00 | 11.00 |" in card.text
    assert blocks(card.text, "sh") == ["vllm serve . --tensor-parallel-size 1\n"]
    assert yaml.safe_load(*blocks(card.text, "yaml")) == {
        "dataset": {"samples": 20},
        "quantization": {"scheme": "w4a16", "groupSize": 32} | PLAIN,
        "verification": LOOSE,
    }
    assert not any(each in card.content for each in (tmp_path.name, "private", "jsonl", "MMLU"))
    assert (tmp_path / "out/model/README.source.md").read_bytes() == SOURCE_CARD.encode()


@pytest.mark.parametrize(
    ("family", "scheme", "flags", "warning"),
    [
        ("gpt_oss_mxfp4", "fp8-dynamic", " --moe-backend marlin", "only vLLM reads MXFP4 experts"),
        ("glm4_moe", "nvfp4a16", "", "leaves out the global scales"),
    ],
)
def test_it_tells_what_a_loader_would_silently_get_wrong(
    quantcal, engines, rows, tmp_path, family, scheme, flags, warning
):
    source = write_modern_model(tmp_path / family, family)
    verification = LOOSE | {"args": {"moe_backend": "marlin"}}
    settings = {"scheme": scheme} | PLAIN
    job = write_job(tmp_path, source, rows, quantization=settings, verification=verification)
    assert quantcal("run", job).exit_code == 0

    card = (tmp_path / "out/model/README.md").read_text()
    assert blocks(card, "sh") == [f"vllm serve . --tensor-parallel-size 1{flags}\n"]
    assert warning in card


def test_the_readme_of_a_private_folder_is_not_published(run, tmp_path):
    run()

    assert sorted(path.name for path in tmp_path.glob("out/model/*.md")) == ["README.md"]
    assert "README.source.md" not in (tmp_path / "out/model/README.md").read_text()


def test_an_edited_card_stays_until_the_checkpoint_is_replaced(run, engines, tmp_path):
    card = tmp_path / "out/model/README.md"
    run()
    card.write_text("Mine.")
    run()
    assert (card.read_text(), len(engines)) == ("Mine.", 2)

    run("--overwrite", quantization={"scheme": "w8a16"})
    assert "in w8a16" in card.read_text()


def test_it_names_the_hubs_repositories_and_users_text_stays_text(run):
    job = run(quantization={"ignore": [HOSTILE]})
    report = read_report(job.workspace.root).replace(tasks=[reports.score(HOSTILE, HOSTILE)])
    on_the_hub = JobContext(
        job.spec.replace(model=job.spec.model.replace(uri="hf://org/my_model_@main")),
        job.plan.replace(commit="c0ffee", public_dataset="org/rows"),
        job.workspace,
    )
    vars(on_the_hub)["layout"] = job.layout

    card = ModelCard(render_card(on_the_hub, report))
    assert (card.data.base_model, card.data.datasets) == ("org/my_model_", ["org/rows"])
    assert yaml.safe_load(*blocks(card.text, "yaml"))["quantization"]["ignore"] == [HOSTILE]
    page = MarkdownIt().enable("table").render(card.text)
    assert (
        '<a href="https://huggingface.co/org/my_model_">org/my_model_</a>, at commit c0ffee' in page
    )
    assert [page.count(tag) for tag in ("<script", "<img", "<a ", "<em", "<h1")] == [0, 0, 1, 0, 1]
    assert page.count("<td>") == 3 * 3 + 6
