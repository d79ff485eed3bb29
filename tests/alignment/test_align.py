import importlib
import os
import random

import numpy as np
import pytest
import torch

import kgfast
from kgfast import InputError, _native
from support.alignment import FAST_SETTINGS, SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs, write_rows


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("kgfast.alignment.align"), "train_task", lambda *_: pytest.fail("training started")
    )


def get_losses(aligner):
    return [epoch["loss"] for epoch in aligner.history]


def test_fused_kernels_train_an_accurate_aligner(native):
    result = align_synthetic_graphs(dim=32, epochs=25, device=native.device).evaluate(SYNTHETIC_GRAPH_PAIR.test)
    assert result["candidates"] > 100
    assert result["hits@1"] > 0.5
    assert {"attention_weights", "gather", "attention_score_grad"} <= set(native.launched_kernels)
    assert any(kernel.startswith("info_nce") for kernel in native.launched_kernels)


def test_wrong_known_pairs_give_low_accuracy():
    left_names, right_names = zip(*SYNTHETIC_GRAPH_PAIR.known, strict=True)
    wrong_pairs = list(zip(left_names, right_names[1:] + right_names[:1], strict=True))
    aligner = kgfast.align(SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right, wrong_pairs, dim=32, epochs=25)
    assert aligner.evaluate(SYNTHETIC_GRAPH_PAIR.test)["hits@1"] < 0.15


def test_kernels_match_reference_loss_curve(native):
    settings = {"dim": 16, "epochs": 6, "dropout": 0.0, "device": native.device}
    fused_losses = get_losses(align_synthetic_graphs(**settings))
    launch_count = len(native.launched_kernels)
    with kgfast.use_backend("reference"):
        reference_losses = get_losses(align_synthetic_graphs(**settings))
    assert len(native.launched_kernels) == launch_count
    tolerance = 0.01 * (max(reference_losses) - min(reference_losses))
    assert fused_losses == pytest.approx(reference_losses, abs=tolerance)


def test_seed_determines_result_and_preserves_global_random_state():
    matches = align_synthetic_graphs(seed=3).match()
    torch.rand(1)
    state = torch.get_rng_state()
    assert align_synthetic_graphs(seed=np.int64(3)).match() == matches != align_synthetic_graphs(seed=4).match()
    assert torch.equal(torch.get_rng_state(), state)


def test_result_ignores_row_order_and_duplicates():
    rng = random.Random(0)
    shuffled = [
        rng.sample(rows + rows[:9], len(rows) + 9)
        for rows in (SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right, SYNTHETIC_GRAPH_PAIR.known)
    ]
    assert kgfast.align(*shuffled, **FAST_SETTINGS).match() == align_synthetic_graphs().match()


def test_files_and_dataframes_match_row_input(tmp_path):
    pd = pytest.importorskip("pandas")
    left = write_rows(tmp_path / "left.tsv", SYNTHETIC_GRAPH_PAIR.left)
    pairs = write_rows(tmp_path / "pairs.tsv", SYNTHETIC_GRAPH_PAIR.known)
    assert (
        kgfast.align(left, pd.DataFrame(SYNTHETIC_GRAPH_PAIR.right), str(pairs), **FAST_SETTINGS).match()
        == align_synthetic_graphs().match()
    )


def test_equal_names_do_not_share_embeddings():
    def match_prefixed_copy(prefix):
        copy = [[prefix + name for name in row] for row in SYNTHETIC_GRAPH_PAIR.left]
        aligner = kgfast.align(
            SYNTHETIC_GRAPH_PAIR.left,
            copy,
            [(name, prefix + name) for name, _ in SYNTHETIC_GRAPH_PAIR.known],
            **FAST_SETTINGS,
        )
        return [(left, right.removeprefix(prefix), score) for left, right, score in aligner.match()]

    assert match_prefixed_copy("") == match_prefixed_copy("copy:")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_ignores_callers_grad_mode(mode):
    with mode():
        aligner = align_synthetic_graphs()
    assert aligner.match() == align_synthetic_graphs().match()


def test_training_ignores_callers_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert len(align_synthetic_graphs().match()) >= len(SYNTHETIC_GRAPH_PAIR.test)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("tails", [("a", "b"), ("c", "d")], ids=["only self-loops", "one edge"])
def test_aligns_minimal_graphs(tails):
    left = [("a", "r", tails[0]), ("c", "r", "c")]
    right = [("b", "r", tails[1]), ("d", "r", "d")]
    assert [match[:2] for match in kgfast.align(left, right, [("a", "b")], **FAST_SETTINGS).match()] == [("c", "d")]


def test_settings_are_applied_and_recorded(tmp_path):
    (tmp_path / "settings.toml").write_text("epochs = 9\nbatch_size = 16\n")
    aligner = align_synthetic_graphs(config=tmp_path / "settings.toml", epochs=3, seed=7)
    assert (len(aligner.history), aligner.recipe.batch_size, aligner.seed) == (3, 16, 7)


LEFT_NAME, RIGHT_NAME = SYNTHETIC_GRAPH_PAIR.test[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((LEFT_NAME + "x", RIGHT_NAME), f"'{LEFT_NAME}x' is not in the left graph; did you mean '{LEFT_NAME}'"),
        ((LEFT_NAME, "nobody"), "'nobody' is not in the right graph"),
        ((RIGHT_NAME, LEFT_NAME), "are the two swapped"),
    ],
)
def test_unknown_entity_error_names_file_and_line(tmp_path, forbid_training, row, message):
    pairs = write_rows(tmp_path / "pairs.tsv", [("left", "right"), *SYNTHETIC_GRAPH_PAIR.known[:3], (), row])
    with pytest.raises(InputError, match=rf"pairs\.tsv, line 6: .*{message}.*1 of 4 rows"):
        kgfast.align(SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right, pairs, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_unrecognized_header_error_suggests_column_names(tmp_path):
    pairs = write_rows(tmp_path / "pairs.tsv", [("Chinese", "English"), *SYNTHETIC_GRAPH_PAIR.known])
    with pytest.raises(InputError, match=r"line 1: .* If this is a header, name its columns left and right"):
        kgfast.align(SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right, pairs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "seed must be"),
        ({"seed": 1.5}, "seed must be"),
        ({"epoch": 3}, "there is no setting 'epoch'"),
        ({"device": "gpu"}, "device must be something like 'cpu'"),
        ({"device": "cuda:99"}, "cannot use device 'cuda:99': torch"),
        ({"device": "meta"}, "cannot use device 'meta'"),
        ({"dim": 10**9}, "needs about .* GiB.*lower dim"),
    ],
)
def test_invalid_options_are_rejected_before_training(forbid_training, options, message):
    with pytest.raises(InputError, match=message):
        align_synthetic_graphs(**options)


def test_unwritable_output_path_is_rejected_before_training(tmp_path, forbid_training, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        align_synthetic_graphs(out=tmp_path / "file")
    with pytest.raises(NotADirectoryError):
        align_synthetic_graphs(out=tmp_path / "file" / "run")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere, whatever the directory's mode
    with pytest.raises(PermissionError):
        align_synthetic_graphs(out=tmp_path)


def test_bfloat16_loss_matches_float32_loss(monkeypatch):
    def train_and_get_losses(use_bfloat16):
        monkeypatch.setattr(_native, "has_bfloat16_products", lambda _: use_bfloat16)
        return get_losses(align_synthetic_graphs(recipe="paper", epochs=6))

    bfloat16_losses = train_and_get_losses(use_bfloat16=True)
    float32_losses = train_and_get_losses(use_bfloat16=False)
    assert bfloat16_losses != float32_losses
    assert bfloat16_losses == pytest.approx(float32_losses, abs=0.02)
