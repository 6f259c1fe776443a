"""Writes the checkpoint's model card, with the Hub's front matter.

A card is made to be published. So it names only Hub repositories, and of the job's spec it shows
only the sections that hold no URI and no engine argument.
"""

import re
from functools import cache
from typing import Any, Final

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from quantcal_api.spec import Quantization
from quantcal_worker.model.config import CARD
from quantcal_worker.model.source import SourceModel
from quantcal_worker.quantization.layout import SOURCE_CARD
from quantcal_worker.quantization.notes import on_other_loaders
from quantcal_worker.report import formatting
from quantcal_worker.report.contents import Report
from quantcal_worker.report.serve_command import portable_serve_command
from quantcal_worker.workspace.context import JobContext

_FRONT_MATTER: Final = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_LICENCE_KEYS: Final = ("license", "license_name", "license_link")
_RECIPE: Final[dict[str, Any]] = {
    "dataset": {"samples", "max_length", "seed"},
    "calibration": {"mtp", "kv_cache"},
    "quantization": set(Quantization.model_fields) - {"parallelism"},
    "verification": {"enabled", "max_kl", "max_perplexity_increase", "tasks"},
}


def render_card(job: JobContext, report: Report) -> str:
    spec, layout = job.spec, job.layout
    assert report.checkpoint
    repository = None
    if spec.model.uri.startswith("hf://"):
        repository = spec.model.uri.removeprefix("hf://").partition("@")[0].strip("/")
    front: dict[str, object] = {}
    if repository:
        front = {"base_model": repository, "base_model_relation": "quantized"}
    front |= _licence(layout.source)
    if job.plan.public_dataset:
        front["datasets"] = [job.plan.public_dataset]
    schemes = list(dict.fromkeys(group.preset for group in layout.plan.groups))
    front["tags"] = ["quantcal", report.checkpoint.format, *schemes]
    recipe = spec.model_dump(mode="json", include=_RECIPE, exclude_defaults=True)
    return _template().render(
        report=report,
        front=yaml.safe_dump(front, sort_keys=False),
        repository=repository,
        commit=job.plan.commit,
        dataset=job.plan.public_dataset,
        schemes=schemes,
        source_card=SOURCE_CARD if SOURCE_CARD in layout.copies else None,
        serve=portable_serve_command(job),
        unknown_to_vllm=layout.format.unknown_to_vllm(layout.plan),
        on_loaders=list(on_other_loaders(layout.plan, layout.source.config)),
        recipe=yaml.safe_dump({key: own for key, own in recipe.items() if own}, sort_keys=False),
    )


def _licence(source: SourceModel) -> dict[str, str]:
    """Returns what the source's card says of its licence, which holds for the checkpoint too."""
    if CARD not in source.non_weight_files:
        return {}
    found = _FRONT_MATTER.match(source.read(CARD).decode("utf-8-sig", errors="replace"))
    try:
        stated = yaml.safe_load(found[1]) if found else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    if not isinstance(stated, dict):
        return {}
    return {key: stated[key] for key in _LICENCE_KEYS if isinstance(stated.get(key), str)}


def _as_text(value: object) -> str:
    """Escapes whatever Markdown or HTML would read as markup."""
    return re.sub(r"[\\`*_\[\]<>&|~#!$:@]", r"\\\g<0>", " ".join(str(value).split()))


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("quantcal_worker.report"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= formatting.FILTERS | {"text": _as_text, "fenced": _fenced}
    return environment.get_template("card.md")
