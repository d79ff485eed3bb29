"""A run that a release saved opens in every later one, and gives the same results."""

import json
from pathlib import Path

import pytest

import kgfast

RELEASED = Path(__file__).parents[1] / "released"


def compute_results(model):
    """Goes through `extend`, which reads weights that a query alone does not."""
    if isinstance(model, kgfast.Aligner):
        rows = model.extend(left=[("new", "r0", "e1")]).match(["new"], top=3)
    else:
        extended = model.extend([("new", "r0", "e1")])
        rows = [*extended.predict(head="new", relation="r1", top=3), *extended.classify([("new", "r1", "e2")])]
    return [field for row in rows for field in row]


@pytest.mark.parametrize("manifest_path", sorted(RELEASED.glob("*/*/model.json")), ids=lambda path: path.parent.name)
def test_a_released_run_gives_its_recorded_results(manifest_path):
    recorded = json.loads((manifest_path.parent / "answers.json").read_bytes())
    assert compute_results(kgfast.load(manifest_path.parent)) == pytest.approx(recorded, abs=1e-3)


def test_format_3_keeps_its_removed_triples_and_values():
    model = kgfast.load(RELEASED / "format-3" / "dan-removed")
    assert model.labels == {"e1": "One", "departed": "Departed"}
    assert "departed" not in model.entities
    tails = {row.tail for row in model.predict("e0", "r0", top=100, keep_known=True)}
    assert tails == set(model.entities) - {"e11"}
    assert model.extend([("e0", "r0", "e11"), ("departed", "r1", "e2")]).extension.restored == 2
