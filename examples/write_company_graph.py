"""Writes the input files of docs/prediction.md to the working directory: a synthetic graph of firms."""

import csv
import random
from pathlib import Path

CITIES = ["paris", "rome", "oslo", "lima", "cairo", "tokyo", "delhi", "quito", "dakar", "perth"]
SECTORS = ["steel", "food", "software", "shipping"]
OLD_FIRMS = ["globex", "initech", *(f"firm{index}" for index in range(148))]
NEW_FIRMS = ["acme", *(f"startup{index}" for index in range(19))]
MISSING_FRACTION = 0.09


def write_rows(file_name, rows):
    with Path(file_name).open("w", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)


def generate_evidence(firm, cities, sectors, rng):
    """Returns triples that imply the city and the sector of `firm`: its office, its founder and its suppliers."""
    founder = f"{firm}_founder"
    same_sector_firms = [other for other in OLD_FIRMS if other != firm and sectors[other] == sectors[firm]]
    return [
        (firm, "has_office_in", cities[firm]),
        (founder, "founded", firm),
        (founder, "lives_in", cities[firm]),
        *((firm, "buys_from", supplier) for supplier in rng.sample(same_sector_firms, 3)),
    ]


def choose_other(values, excluded_value, rng):
    return rng.choice([value for value in values if value != excluded_value])


def main():
    rng = random.Random(0)
    cities = {firm: rng.choice(CITIES) for firm in OLD_FIRMS + NEW_FIRMS}
    sectors = {firm: rng.choice(SECTORS) for firm in OLD_FIRMS + NEW_FIRMS}

    graph = []
    for firm in OLD_FIRMS:
        graph += generate_evidence(firm, cities, sectors, rng)
        graph.append((firm, "active_in", sectors[firm]))
        if firm not in ("globex", "initech"):
            graph.append((firm, "based_in", cities[firm]))
    # Leave something to find: random triples are missing, globex has no city, and initech has a wrong one.
    graph = [triple for triple in graph if rng.random() >= MISSING_FRACTION]
    graph.append(("initech", "based_in", choose_other(CITIES, cities["initech"], rng)))
    write_rows("kg.tsv", graph)
    write_rows("names.tsv", [("globex", "label", "Globex Corporation")])
    write_rows("today.tsv", [triple for firm in NEW_FIRMS for triple in generate_evidence(firm, cities, sectors, rng)])

    labelled_rows = []
    for firm in NEW_FIRMS[1:]:
        labelled_rows.append((firm, "based_in", cities[firm], "true"))
        labelled_rows.append((firm, "based_in", choose_other(CITIES, cities[firm], rng), "false"))
    write_rows("labelled.tsv", labelled_rows)
    candidate_cities = [cities["acme"], choose_other(CITIES, cities["acme"], rng), "atlantis"]
    write_rows("candidates.tsv", [("acme", "based_in", city) for city in candidate_cities])


if __name__ == "__main__":
    main()
