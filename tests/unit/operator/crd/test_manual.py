import re

from quantcal_api.outcome import Cause
from quantcal_api.status import Reason
from tests.support.checkout import ROOT


def test_troubleshooting_has_one_entry_for_each_reason():
    page = (ROOT / "docs/troubleshooting.md").read_text()

    assert sorted(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == sorted([*Reason, *Cause])
