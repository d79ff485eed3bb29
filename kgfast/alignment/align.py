"""`kgfast.align`: reads two graphs, fits the text matcher, and trains the encoder."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kgfast._checks import as_seed
from kgfast._torch_state import use_default_torch_modes, use_seed
from kgfast.alignment.aligner import Aligner, restore_aligner
from kgfast.alignment.graph_pair import (
    SIDES,
    DatasetDirectory,
    GraphPair,
    add_entities_from_values,
    is_directory,
    read_pairs,
)
from kgfast.alignment.models import ALIGNMENT_RECIPES
from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.data.values import Values, read_values, respell_values
from kgfast.errors import InputError, NoRowsError, log
from kgfast.io import TRIPLES, Source, read_rows
from kgfast.io.rows import Rows
from kgfast.train.checkpoints import RunDirectory, build_job_details, compute_digest
from kgfast.train.loop import train_task
from kgfast.train.recipes import resolve_batching, resolve_overrides
from kgfast.train.resources import require_memory_to_read, require_memory_to_train, resolve_device
from kgfast.train.shared_memory import enable_shared_memory
from kgfast.train.workers import count_local_workers, join_process_group

if TYPE_CHECKING:
    from kgfast.alignment.text.text_matcher import TextMatcher


@use_default_torch_modes()
def align(
    left: Source | None = None,
    right: Source | None = None,
    pairs: Source | None = None,
    *,
    left_values: Source | None = None,
    right_values: Source | None = None,
    text: bool = True,
    text_model: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    recipe: str = "default",
    config: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: bool | None = None,
    distributed: bool = False,
    **settings: Any,
) -> Aligner:
    """Learns which entities of two graphs are the same, from their names, values and structure, and any known pairs.

    Args:
        left: The left graph's triples: a file, rows of three names, or a DataFrame. Or a DBP15K or OpenEA directory,
            which has both graphs.
        right: The right graph's triples.
        pairs: Known `left, right` pairs, in any of those forms. Default, for a directory: its training pairs.
        left_values: Rows of entity, attribute and value for the left graph. Literals among the triples are values too.
            A graph with values needs no triples.
        right_values: The same for the right graph.
        text: Compare names and values, with a weight estimated for each attribute. If false, `pairs` is required.
        text_model: The name or directory of a sentence-transformers model, which compares texts by meaning. Or a `.npz`
            file with the arrays `names`, `sides` and `vectors`. Default: none, and nothing is downloaded.
        out: The directory to save the run in.
        overwrite: Replace an existing run in `out`.
        resume: Continue from the checkpoint in `out`, if there is one. The data and settings must be the same.
        recipe: The model and its settings: `"default"`, `"paper"` (decentRL's) or `"gat"` (that paper's baseline).
        config: A TOML file of settings.
        seed: The random seed. On a CPU, the same seed, data and thread count give the same model.
        device: The device for training and matching.
        progress: Show progress on standard error. Default: if that is a terminal or a notebook.
        distributed: Train together with the other processes that `torchrun` started, or those of torch's process
            group. Each makes the same call and gets the model, and rank 0 saves it.
        **settings: Such as `bootstrap`, `epochs` and `dim`. They override `recipe` and `config`.
    """
    if not text and any(argument is not None for argument in (left_values, right_values, text_model)):
        raise InputError("--left-values, --right-values and --text-model cannot be used with --no-text (text=False)")
    overrides = resolve_overrides(ALIGNMENT_RECIPES, recipe, config, settings)
    seed = as_seed(seed)
    target_device = resolve_device(device, distributed)
    with (
        join_process_group(distributed, target_device) as process_group,
        enable_shared_memory(process_group, None) as workers,
        use_seed(seed, target_device),
        RunDirectory(out, overwrite, resume, workers) as run_directory,
    ):
        if not workers.is_rank_zero:
            progress = False
        require_memory_to_read(count_local_workers(workers), left, right, left_values, right_values)
        dataset_path = left if left is not None and right is None and is_directory(left) else None
        graphs, values = _read_graphs(
            dataset_path, {"left": left, "right": right}, {"left": left_values, "right": right_values}, text
        )
        known_pairs = _read_known_pairs(graphs, pairs, dataset_path)

        resolved_recipe = resolve_batching(
            ALIGNMENT_RECIPES[recipe], overrides, graphs.num_entities, graphs.num_triples, workers.size
        )
        require_memory_to_train(
            resolved_recipe,
            lambda variant: variant.estimate_training_bytes(graphs),
            target_device,
            count_local_workers(workers),
        )

        text_matcher, confidence_tensors = _fit_text_matcher(graphs, values, known_pairs, text, text_model)
        input_digests = {
            "left": compute_digest(graphs.left),
            "right": compute_digest(graphs.right),
            "pairs": compute_digest(known_pairs),
        }
        training_pairs = known_pairs
        if text_matcher is not None:
            input_digests["text"] = text_matcher.compute_digest()
            training_pairs = text_matcher.training_pairs

        finished_run = run_directory.begin_job(build_job_details(resolved_recipe, seed, input_digests), progress)
        if finished_run:
            return restore_aligner(finished_run, target_device)

        if len(training_pairs):
            task = resolved_recipe.build_task(graphs, training_pairs, target_device)
            history = train_task(
                task, progress, run_directory.resume_snapshot, run_directory.checkpoint_callback, workers
            )
            embeddings = task.compute_final_embeddings()
            encoder_weights = task.encoder.export_weights()
        else:  # no matched entity has a triple, so only text is used
            history = []
            embeddings = {side: torch.zeros(len(graphs[side].entities), 1, device=target_device) for side in SIDES}
            encoder_weights = {}

        aligner = Aligner(
            _graphs=graphs,
            _known_pairs=known_pairs,
            _embeddings=embeddings,
            _encoder_weights=encoder_weights,
            _text_matcher=text_matcher,
            _confidence_tensors=confidence_tensors,
            _num_trained_entities={side: len(graphs[side].entities) for side in SIDES},
            _pending_triples={side: [] for side in SIDES},
            _input_digests=input_digests,
            recipe_name=recipe,
            recipe=resolved_recipe,
            seed=seed,
            history=history,
        )
        if run_directory.path is not None:
            # Saving the confidence spares each `match` from fitting it. If memory is too low, the run is still saved.
            with suppress(InputError):
                aligner._get_confidence()
            aligner.save(run_directory.path, overwrite=True)  # the directory's contents were checked before training
    return aligner


def _read_graphs(
    dataset_path: Source | None,
    triple_sources: dict[str, Source | None],
    value_sources: dict[str, Source | None],
    use_text: bool,
) -> tuple[GraphPair, dict[str, Values]]:
    """Returns both graphs and each side's values. A `dataset_path` replaces the `triple_sources`."""
    dataset = None if dataset_path is None else DatasetDirectory(dataset_path)
    if dataset is None and any(triple_sources[side] is None and value_sources[side] is None for side in SIDES):
        raise InputError("align requires triples or values for each of two graphs, or one DBP15K or OpenEA directory")
    graphs = {}
    values = {}
    for side in SIDES:
        value_source = value_sources[side]
        if dataset is None:
            rows = _read_triples(triple_sources[side], side, use_text, allow_empty=value_source is not None)
        else:
            rows = dataset.read_triples(side)
        graph = KnowledgeGraph.from_rows(rows) if rows else _make_empty_graph()
        value_rows = [] if rows is None else list(rows.values)
        if value_source is not None:
            value_rows += respell_values(graph, read_values(value_source, f"{side}_values"), warns=False)
        values[side] = Values(value_rows)
        graphs[side] = add_entities_from_values(graph, values[side])
    return GraphPair(graphs["left"], graphs["right"]), values


def _read_triples(source: Source | None, side: str, use_text: bool, allow_empty: bool) -> Rows | None:
    if source is None:
        return None
    try:
        return read_rows(source, TRIPLES, side, keeps_values=use_text)
    except NoRowsError:
        if allow_empty:
            return None
        raise


def _make_empty_graph() -> KnowledgeGraph:
    return KnowledgeGraph(Vocabulary([]), Vocabulary([]), torch.empty(0, 3, dtype=torch.int64))


def _read_known_pairs(graphs: GraphPair, pairs: Source | None, dataset_path: Source | None) -> Tensor:
    """Returns `[P, 2]`, sorted and distinct: `pairs`, or by default the data set's training pairs."""
    source = dataset_path if pairs is None else pairs
    if source is None:
        return torch.empty(0, 2, dtype=torch.int64)
    # Published splits include a few entities that have no triple. In the user's own pairs, those are errors.
    unknown_outcome = "are left out" if pairs is None else None
    known_pairs, _ = graphs.lookup_ids(read_pairs(source, graphs, test=False), SIDES, unknown_outcome)
    return known_pairs.unique(dim=0)


def _fit_text_matcher(
    graphs: GraphPair,
    values: dict[str, Values],
    known_pairs: Tensor,
    use_text: bool,
    text_model: str | os.PathLike[str] | None,
) -> "tuple[TextMatcher | None, dict[str, Tensor]]":
    """Returns the text matcher and its confidence tensors, or `(None, {})` to align by structure alone."""
    if use_text:
        from kgfast.alignment.text.text_matcher import TextMatcher  # deferred: SciPy is slow to import

        result = TextMatcher.fit(graphs, values, known_pairs, text_model)
        if result is not None:
            text_matcher, confidence = result
            return text_matcher, confidence.as_tensors()

    if not len(known_pairs) or not all(len(graphs[side].triples) for side in SIDES):
        cause = "text is turned off"
        if use_text:
            cause = "too few names or values match, apart from ids that may be equal by coincidence"
        raise InputError(
            f"there is nothing to align by: {cause}. Provide triples with known pairs (--pairs), more distinctive "
            "values (--left-values, --right-values) or, for graphs in different languages, a --text-model"
        )
    if any(values.values()):
        log.warning("Values are no more similar in the known pairs than in random pairs, so only structure is used")
    return None, {}
