import pytest
import torch

import kgfast
from kgfast import InputError
from kgfast.prediction.models.dan import DANRecipe
from kgfast.train.resources import get_total_memory, require_memory_to_train
from support.alignment import write_rows
from support.prediction import ECONOMY

CPU = torch.device("cpu")


@pytest.fixture
def set_memory_limit(tmp_path, monkeypatch):
    """Returns a function that writes a container's memory limit to a fake cgroup file."""
    monkeypatch.setattr("kgfast.train.resources._CGROUP_LIMIT_PATHS", [tmp_path / "missing", tmp_path / "memory.max"])
    return lambda limit: (tmp_path / "memory.max").write_text(f"{limit}\n")


def estimate_bytes(recipe: DANRecipe):
    return recipe.estimate_training_bytes(1_500_000, 9, 10**6)


@pytest.mark.parametrize(
    ("gibibytes", "num_workers", "remedy"),
    [
        (4.0, 1, r"use mini-batches \(--mini-batch\), which need \d.\d GiB"),
        (4.0, 4, "run fewer than 4 processes on this machine"),
        (1.6, 1, r"lower dim to \d+ \(--dim\) and use mini-batches"),
        (0.5, 1, "no lower dim is enough"),
    ],
)
def test_the_error_gives_the_estimate_and_the_smallest_remedy(set_memory_limit, gibibytes, num_workers, remedy):
    set_memory_limit(int(gibibytes * 2**30))
    with pytest.raises(InputError, match=rf"needs about [\d.]+ GiB, and cpu has {gibibytes} GiB; {remedy}"):
        require_memory_to_train(DANRecipe(), estimate_bytes, CPU, num_workers)


def test_a_file_that_cannot_fit_is_rejected_before_it_is_read(set_memory_limit, tmp_path):
    set_memory_limit(10_000)
    with pytest.raises(InputError, match=f"only to read about {len(ECONOMY.train) + 1:,} lines"):
        kgfast.fit(write_rows(tmp_path / "kg.tsv", [("not", "a triple"), *ECONOMY.train]))


def test_a_container_without_a_limit_has_the_physical_memory(set_memory_limit):
    set_memory_limit("max")
    assert get_total_memory(CPU) > 2**28
