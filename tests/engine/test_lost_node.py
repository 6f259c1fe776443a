import json
import sys

from tests.support import lost_node
from tests.support.commands import run
from tests.support.isolation import isolated


def test_a_rank_comes_back_on_the_node_that_replaces_its_own(tmp_path):
    command = [*isolated(), sys.executable, "-m", lost_node.__name__, tmp_path]
    result = run(command)
    (warning,) = [line for line in result.stderr.splitlines() if "is lost" in line]
    assert "rank 1 is lost, and will be started again: one of its nodes has died" in warning

    places = [json.loads(path.read_text()) for path in tmp_path.glob("unit-*")]
    assert len(places) == lost_node.UNITS
    assert places.count({"127.0.0.3": "0"}) >= 2
    assert any("127.0.0.6" in place for place in places)
    assert all(len(set(place.values())) == 1 for place in places)
