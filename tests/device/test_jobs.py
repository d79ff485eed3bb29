"""Runs every job on a fake GPU. A model must give the same results there as on the CPU."""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch

import kgfast
from kgfast import _native
from kgfast.alignment.decoders import MATCH_DECODERS
from kgfast.alignment.models import ALIGNMENT_RECIPES
from kgfast.prediction.models import MODELS
from kgfast.train import loop
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs
from support.fake_cuda import use_fake_cuda
from support.prediction import ECONOMY, fit_economy, generate_labelled_triples
from support.prediction_schedules import set_min_steps_per_epoch
from support.resuming import interrupt_job, read_checksums

TRIPLE = ECONOMY.new_triples[0]
EXAMPLES = [*generate_labelled_triples(ECONOMY.train[:6])]
SINGLE_STEP_SETTINGS = {"batch_size": 10**6, "neighbors": 4, "negatives": 8}


@pytest.fixture(autouse=True)
def allow_single_step_epochs(monkeypatch):
    set_min_steps_per_epoch(monkeypatch, 1)


def fit_briefly(model="dan", **options):
    settings = {"batch_size": 10**6, "path_edges": 32} if model == "paths" else SINGLE_STEP_SETTINGS
    epochs = 3 if model == "neighbor-t" else 1
    return fit_economy(model=model, **settings | {"epochs": epochs} | options)


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def get_column(table, name):
    return [getattr(row, name) for row in table]


def compute_predictor_outputs(run_directory, device):
    model = kgfast.load(run_directory, device=device).extend(ECONOMY.new_triples).calibrate(EXAMPLES)
    return [
        None if model.model == "paths" else model.extend(refresh=True).embed(),
        get_column(model.predict(*TRIPLE[:2], top=1, explain=True), "score"),
        get_column(model.explain(TRIPLE, answer="head"), "weight"),
        get_column(model.classify(EXAMPLES), "score"),
        model.evaluate(ECONOMY.test[:1])["mrr"],
    ]


@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        ("dan", "default"),
        mark_slow("dan", "paper"),
        *(mark_slow(model, "default") for model in MODELS if model != "dan"),
    ],
)
def test_predictor_outputs_match_the_cpu(model, recipe, tmp_path):
    with use_fake_cuda() as gpu:
        fit_briefly(model, recipe=recipe, device="cuda", out=tmp_path)
        gpu_outputs = compute_predictor_outputs(tmp_path, "cuda")
    assert ("kgfast::follow_paths" if model == "paths" else "kgfast::gather") in gpu.launched_ops
    torch.testing.assert_close(gpu_outputs, compute_predictor_outputs(tmp_path, "cpu"), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", [model for model in MODELS if "paper" in MODELS[model]("classification")])
def test_paper_recipes_train_in_mini_batches_without_bfloat16(model):
    with use_fake_cuda(capability=(7, 5)) as gpu:
        predictor = fit_briefly(model, recipe="paper", task="classification", mini_batch=True, parts=1, device="cuda")
    assert 0 < predictor.history[-1]["valid_accuracy"] <= 1 and torch.bfloat16 not in gpu.dtypes


def compute_aligner_outputs(run_directory, device, decoders):
    aligner = kgfast.load(run_directory, device=device).extend([("new", *SYNTHETIC_GRAPH_PAIR.left[0][1:])])
    return [
        aligner.extend(refresh=True).embed(side="right").shape,
        aligner.embed(),
        get_column(aligner.match(["new"], one_to_one=True, explain=True), "score"),
        get_column(aligner.explain(SYNTHETIC_GRAPH_PAIR.test[0]), "score"),
        [aligner.evaluate(SYNTHETIC_GRAPH_PAIR.test, decoder=decoder)["mrr"] for decoder in decoders],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ALIGNMENT_RECIPES)
def test_aligner_outputs_match_the_cpu(recipe, tmp_path):
    decoders = MATCH_DECODERS if recipe == "default" else ["csls"]
    with use_fake_cuda() as gpu:
        align_synthetic_graphs(recipe=recipe, bootstrap=True, held_out=0.6, device="cuda", out=tmp_path)
        assert torch.bfloat16 in gpu.dtypes
    with use_fake_cuda(capability=(7, 5)) as gpu:
        align_synthetic_graphs(recipe=recipe, epochs=1, mini_batch=True, parts=1, device="cuda")
        gpu_outputs = compute_aligner_outputs(tmp_path, "cuda", decoders)
        assert "kgfast::gather" in gpu.launched_ops and torch.bfloat16 not in gpu.dtypes
    torch.testing.assert_close(gpu_outputs, compute_aligner_outputs(tmp_path, "cpu", decoders), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", [partial(fit_briefly, mini_batch=True, parts=1), align_synthetic_graphs], ids=["mini-batches", "alignment"]
)
def test_resumed_run_equals_uninterrupted_run(gpu, job, tmp_path):
    job = partial(job, epochs=2, device="cuda")
    job(out=tmp_path / "uninterrupted")
    interrupt_job(job, tmp_path / "resumed", after=1)
    job(out=tmp_path / "resumed", resume=True)
    assert read_checksums(tmp_path / "resumed") == read_checksums(tmp_path / "uninterrupted")


@pytest.mark.slow
def test_reports_and_large_graph_code_paths_run_on_a_gpu(gpu, tmp_path, monkeypatch):
    for limit in (
        "evaluate._MAX_ENCODED_ENTITIES",
        "inductive_embeddings._MAX_FITTED_ENTITIES",
        "models.lan._MAX_COUNTED_EDGES",
    ):
        monkeypatch.setattr(f"kgfast.prediction.{limit}", 100)
    monkeypatch.setattr("kgfast.alignment.aligner.MIN_CALIBRATION_PAIRS", 30)
    aligner = align_synthetic_graphs(label_rounds=0, device="cuda")
    assert aligner.is_calibrated and all(0 <= score <= 1 for score in get_column(aligner.match(), "score"))
    for model in (fit_briefly("lan", device="cuda"), aligner):
        model.report(tmp_path / "report.html", overwrite=True)
        assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "options", [{}, {"mini_batch": True}, mark_slow({"recipe": "paper", "mini_batch": True})], ids=str
)
def test_sync_free_gpu_code_trains_the_same_weights_as_the_cpu(options):
    options = options | {"batch_size": len(ECONOMY.train)}
    with use_fake_cuda(capability=(7, 5)) as gpu, pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "_use_gpu_generator", nullcontext)  # uses the CPU's random numbers
        gpu_outputs = fit_briefly(device="cuda", **options).embed()
    with mock.patch.object(_native, "get_loss_dtype", return_value=torch.float32):
        torch.testing.assert_close(gpu_outputs, fit_briefly(**options).embed(), rtol=1e-3, atol=1e-3)


def test_diverged_loss_stops_training_despite_asynchronous_reads(gpu):
    losses = [*loop._read_losses(torch.full((), value, device="cuda") for value in (1.0, 2.0, 3.0))]
    assert losses == [1, 2, 3]
    with pytest.raises(FloatingPointError, match="the loss became"):
        fit_briefly(learning_rate=1e6, batch_size=len(ECONOMY.train), device="cuda")


@pytest.mark.parametrize(("mini_batch", "sync_count", "max_launches"), [(False, 1, 450), (True, 2, 1200)])
def test_dan_step_synchronizes_once_per_micro_batch(monkeypatch, mini_batch, sync_count, max_launches):
    run_step = loop._run_step
    counts_before_steps = []

    def record_and_run_step(*arguments):
        counts_before_steps.append((len(gpu.syncs), len(gpu.launched_ops)))
        return run_step(*arguments)

    monkeypatch.setattr(loop, "_run_step", record_and_run_step)
    with use_fake_cuda() as gpu:
        predictor = fit_briefly(mini_batch=mini_batch, batch_size=len(ECONOMY.train) // 2, device="cuda")
        predictor.predict(*ECONOMY.train[0][:2])  # fills the caches that calibration uses
        calibrated_start = len(gpu.syncs)
        predictor.predict(*ECONOMY.train[0][:2])
        raw_start = len(gpu.syncs)
        predictor.predict(*ECONOMY.train[0][:2], raw=True)
    assert raw_start - calibrated_start <= 32, gpu.syncs[calibrated_start:raw_start]
    assert len(counts_before_steps) >= 4
    # The first step is skipped, because it initialises the optimiser's state.
    for (syncs_before, launches_before), (syncs_after, launches_after) in pairwise(counts_before_steps[1:]):
        assert syncs_after - syncs_before == sync_count, gpu.syncs[syncs_before:syncs_after]
        assert launches_after - launches_before <= max_launches
    assert len(gpu.syncs) - raw_start <= 22, gpu.syncs[raw_start:]
