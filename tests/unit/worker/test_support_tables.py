"""The manual's tables of families, schemes and formats say what the code does."""

import re

from quantcal_api.schemes import PRESETS
from quantcal_worker.model.families import FAMILIES
from tests.support.checkout import ROOT


def rows_of(page, first_heading):
    """Returns the rows of the page's table that starts with this heading, by their headings."""
    text = (ROOT / "docs" / page).read_text()
    lines = text[text.index(f"| {first_heading} |") :].partition("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def test_the_table_of_families_is_the_codes():
    listed = {
        model_type: row
        for row in rows_of("models.md", "Family")
        for model_type in re.findall(r"`(\w+)`", row["`model_type`"])
    }
    assert listed.keys() == {name for name, family in FAMILIES.items() if family.architecture}
    for model_type, row in listed.items():
        family = FAMILIES[model_type]
        assert bool(row["Smoothed"]) == bool(family.smoothing_rules({})), model_type
        assert bool(row["Images"]) == family.architecture.endswith("ConditionalGeneration")
        assert family.can_serve_draft or not row["MTP layer"]


def test_the_table_of_schemes_is_the_codes():
    listed, scheme = set(), None
    for row in rows_of("quantization.md", "Scheme"):
        scheme = row["Scheme"] or scheme
        listed.add((scheme.strip("`"), row["Format"].strip("`")))
    # The API takes this pair so that stored jobs open, and `prepare` refuses it.
    listed.add(("w4a8", "compressed-tensors"))
    assert listed == {(name, form) for name, preset in PRESETS.items() for form in preset.formats}
