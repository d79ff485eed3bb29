"""Jobs do not depend on the caller's global torch settings, and do not change them."""

from contextlib import contextmanager

import pytest
import torch

import kgfast
from kgfast.prediction import embedding_model
from kgfast.prediction.models.translation_network import TranslationNetwork
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs
from support.prediction import ECONOMY, fit_economy, generate_labelled_triples

pytestmark = pytest.mark.usefixtures("few_steps")


def get_torch_settings():
    cudnn = torch.backends.cudnn
    backends = (cudnn, cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)
    return {
        "fp32_precisions": [backend.fp32_precision for backend in backends],
        "default_dtype": torch.get_default_dtype(),
        "default_device": torch.get_default_device(),
        "num_threads": torch.get_num_threads(),
        "is_cudnn_enabled": cudnn.enabled,
        "is_deterministic": torch.are_deterministic_algorithms_enabled(),
    }


@contextmanager
def use_non_default_settings():
    conv_backend = torch.backends.cudnn.conv
    previous_precision = conv_backend.fp32_precision
    conv_backend.fp32_precision = "ieee"
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")  # a non-CPU default device that needs no GPU
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
        conv_backend.fp32_precision = previous_precision


def run_prediction_jobs(model_name, run_directory):
    fit_economy(model=model_name, epochs=1, out=run_directory)
    predictor = kgfast.load(run_directory).extend(ECONOMY.new_triples)
    triple = ECONOMY.train[0]
    examples = list(generate_labelled_triples(ECONOMY.train[:10]))
    results = [
        predictor.predict(*triple[:2]),
        predictor.explain(triple),
        predictor.calibrate(examples).classify(examples),
    ]
    predictor.save(run_directory, overwrite=True)
    return [*results, predictor.evaluate(ECONOMY.test[:2]), predictor.embed(triple[::2]).tolist()]


def run_alignment_jobs(recipe_name, run_directory):
    align_synthetic_graphs(recipe=recipe_name, out=run_directory)
    aligner = kgfast.load(run_directory).extend([("new", *SYNTHETIC_GRAPH_PAIR.left[0][1:])])
    aligner.save(run_directory, overwrite=True)
    return [
        aligner.match(),
        aligner.explain(SYNTHETIC_GRAPH_PAIR.test[0]),
        aligner.evaluate(SYNTHETIC_GRAPH_PAIR.test),
        aligner.embed().tolist(),
    ]


@pytest.mark.parametrize(
    ("run_jobs", "model_or_recipe"),
    [(run_prediction_jobs, "dan"), (run_prediction_jobs, "lstm"), (run_alignment_jobs, "default")],
)
def test_jobs_ignore_and_preserve_the_torch_settings(run_jobs, model_or_recipe, tmp_path, monkeypatch):
    # With these limits every entity counts as a hub, so `explain` computes a gradient.
    monkeypatch.setattr(embedding_model, "_MIN_TRIED_EDGES", 2)
    for network_class in (embedding_model.EmbeddingNetwork, TranslationNetwork):
        monkeypatch.setattr(network_class, "explanation_edge_budget", 2)
    expected = run_jobs(model_or_recipe, tmp_path / "default")
    with use_non_default_settings():
        initial_settings = get_torch_settings()
        initial_random_state = torch.get_rng_state()
        assert run_jobs(model_or_recipe, tmp_path / "non-default") == expected
        assert get_torch_settings() == initial_settings
        assert torch.get_rng_state().equal(initial_random_state)


def test_split_ignores_the_torch_settings():
    expected = kgfast.split(ECONOMY.train, task="classification")
    with use_non_default_settings():
        assert kgfast.split(ECONOMY.train, task="classification") == expected


def test_a_failed_job_preserves_the_torch_settings():
    with use_non_default_settings():
        initial_settings = get_torch_settings()
        with pytest.raises(kgfast.InputError):
            kgfast.fit([])
        assert get_torch_settings() == initial_settings
