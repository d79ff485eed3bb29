"""`kgfast demo`: link prediction and entity alignment on synthetic graphs."""

import time

import typer

import kgfast
from kgfast.cli import options
from kgfast.data.synthetic import EconomyDataset, generate_economy, generate_graph_pair

_ROWS_TO_SHOW = 3


def demo(seed: options.Seed = 0, device: options.Device = "cpu") -> None:
    """Run train, extend, predict, suggest, audit and align on synthetic graphs, offline."""
    data = generate_economy(seed=seed)
    predictor = _demonstrate_training(data, seed, device)
    _demonstrate_prediction(predictor, data)
    _demonstrate_maintenance(predictor, data)
    _demonstrate_alignment(seed, device)


def _demonstrate_training(data: EconomyDataset, seed: int, device: str) -> kgfast.Predictor:
    typer.echo("1. Train once, on a synthetic graph of firms, founders, cities and trades.")
    start_time = time.perf_counter()
    trained = kgfast.fit(data.train, seed=seed, device=device, dim=64)
    typer.echo(f"   {trained} took {time.perf_counter() - start_time:.0f} s.\n")

    typer.echo("2. Add new firms and founders, without retraining.")
    start_time = time.perf_counter()
    extended = trained.extend(data.new_triples)
    added_count = len(extended.entities) - len(trained.entities)
    typer.echo(f"   {added_count} entities took {1000 * (time.perf_counter() - start_time):.0f} ms.\n")
    return extended


def _demonstrate_prediction(predictor: kgfast.Predictor, data: EconomyDataset) -> None:
    firm, relation, true_tail = data.test[0]
    typer.echo(f"3. Predict the tail of a held-out triple: {firm} {relation} ? The true tail is {true_tail}.")
    predictions = predictor.predict(head=firm, relation=relation, top=_ROWS_TO_SHOW)
    for row in predictions:
        typer.echo(f"   {row.score:6.2f}  {row.tail}")

    typer.echo(f"\n4. Explain: how much the raw score of {predictions[0].tail} falls without each path to it.")
    for row in predictor.explain(predictions[0][:3], top=_ROWS_TO_SHOW, paths=True):
        typer.echo(f"   {row.weight:6.2f}  {row.path}")

    result = predictor.evaluate(data.test, candidates="trained")
    one_hop_mrr = result["baselines"]["one_hop"]["mrr"]
    frequency_mrr = result["baselines"]["frequency"]["mrr"]
    typer.echo(
        f"\nOver all {result['queries']} test queries, the mean reciprocal rank is {result['mrr']:.2f}.\n"
        f"The baselines reach {one_hop_mrr:.2f} (one-hop rule) and {frequency_mrr:.2f} (frequency).\n"
    )


def _demonstrate_maintenance(predictor: kgfast.Predictor, data: EconomyDataset) -> None:
    typer.echo("5. Suggest: the most probable missing triples of the whole graph.")
    for row in predictor.suggest(top=_ROWS_TO_SHOW):
        typer.echo(f"   {row.score:6.2f}  {' '.join(row[:3])}{' (true)' if row[:3] in data.test else ''}")

    firm, relation, city = data.train[0]
    wrong_triple = (city, relation, firm)
    typer.echo(f"\n6. Audit: the least supported triples, after adding the wrong triple {' '.join(wrong_triple)}.")
    predictor = predictor.extend([wrong_triple])
    audit_rows = predictor.audit(top=_ROWS_TO_SHOW)
    for row in audit_rows:
        typer.echo(f"   {row.score:6.2f}  {' '.join(row[:3])}")

    typer.echo(f"\n7. Remove the first, which leaves {predictor.extend(remove=[audit_rows[0][:3]])}.\n")


def _demonstrate_alignment(seed: int, device: str) -> None:
    data = generate_graph_pair(seed=seed)
    typer.echo(
        f"8. Align two synthetic graphs that name the same entities differently. {len(data.known):,} pairs are known, "
        f"and {len(data.test):,} are held out."
    )
    aligner = kgfast.align(data.left, data.right, data.known, seed=seed, device=device, dim=64)
    true_matches = dict(data.test)
    for left, right, score, *_ in aligner.match(true_matches.keys(), true_matches.values())[:_ROWS_TO_SHOW]:
        outcome = "correct" if true_matches[left] == right else f"wrong, should be {true_matches[left]}"
        typer.echo(f"   {score:6.2f}  {left:10}{right:10}{outcome}")
    result = aligner.evaluate(data.test)
    typer.echo(
        f"\nThe top candidate is correct for {result['hits@1']:.1%} of the pairs (Hits@1). "
        f"Random baseline: {1 / result['candidates']:.2%}."
    )
