"""Alignment by names and values, with and without known pairs."""

import functools
import random
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

import kgfast
from kgfast.data.synthetic import generate_graph_pair
from support.alignment import (
    FAST_SETTINGS,
    SYNTHETIC_GRAPH_PAIR,
    align_synthetic_graphs,
    collect_entity_names,
    write_rows,
)

COUNTERPARTS = dict(SYNTHETIC_GRAPH_PAIR.known + SYNTHETIC_GRAPH_PAIR.test)


def delete_random_character(text, rng):
    position = rng.randrange(len(text))
    return text[:position] + text[position + 1 :]


def rename_entities(triples, new_names):
    return [(new_names.get(head, head), relation, new_names.get(tail, tail)) for head, relation, tail in triples]


def generate_words(seed=0):
    return sorted(collect_entity_names(generate_graph_pair(entities=300, seed=seed).left))


class Records(NamedTuple):
    left_values: list
    right_values: list
    true_pairs: set


@functools.cache
def generate_records(num_products=600):
    """Returns two tables with different attribute names and coinciding row numbers. A third of each is dangling."""
    rng = random.Random(0)
    words = generate_words()
    products = [
        (" ".join(rng.sample(words, 3)), f"{rng.choice(words)[:2]}-{rng.randrange(9999)}") for _ in range(num_products)
    ]
    num_rows = 3 * num_products // 4
    left_products = rng.sample(range(num_rows), num_rows)
    right_products = rng.sample(range(num_products // 4, num_products // 4 + num_rows), num_rows)

    left_values = []
    for row, product in enumerate(left_products):
        title, code = products[product]
        fields = {"title": title, "code": code, "row": str(row)}
        left_values += [(f"a{row}", *field) for field in fields.items()]
    right_values = []
    for row, product in enumerate(right_products):
        title, code = products[product]
        fields = {"Name": delete_random_character(title, rng).upper(), "sku": code.replace("-", ""), "n": str(row)}
        right_values += [(f"a{row}", *field) for field in fields.items()]
    true_pairs = {
        (f"a{row}", f"a{right_products.index(product)}")
        for row, product in enumerate(left_products)
        if product in right_products
    }
    return Records(left_values, right_values, true_pairs)


@functools.cache
def align_records():
    left_values, right_values, _ = generate_records()
    return kgfast.align(left_values=left_values, right_values=right_values)


def match_pairs(aligner, min_score=0.5):
    return {row[:2] for row in aligner.match(one_to_one=True, min_score=min_score)}


def test_records_are_matched_without_edges_or_known_pairs():
    true_pairs = generate_records().true_pairs
    assert len(match_pairs(align_records()) ^ true_pairs) <= 0.03 * len(true_pairs)
    confident_pairs = match_pairs(align_records(), 0.9)
    assert len(confident_pairs - true_pairs) <= 0.01 * len(true_pairs) < len(confident_pairs) / 50


def test_product_code_gets_weight_and_row_number_does_not():
    weights = align_records().text_weights["left"]
    assert weights["title"] > 0.2
    assert weights["code (code)"] > 0.2
    assert weights["row (code)"] == weights[" (code)"] == 0


def test_result_ignores_row_order_and_survives_saving(tmp_path):
    left, right, _ = generate_records()
    kgfast.align([], [], left_values=left[::-1], right_values=right[::-1], out=tmp_path)
    assert kgfast.load(tmp_path).match(explain=True) == align_records().match(explain=True)
    with pytest.raises(kgfast.InputError, match="no vectors"):
        align_records().embed()


def test_explanation_names_matching_values():
    pair = min(generate_records().true_pairs)
    title = next(
        text for name, attribute, text in generate_records().left_values if (name, attribute) == (pair[0], "title")
    )
    assert {row[2:4] for row in align_records().explain(pair)} == {("title", "Name"), ("code", "sku")}
    assert f"{title} = " in align_records().match([pair[0]], explain=True)[0].because


def test_extend_adds_and_replaces_values(tmp_path):
    new_values = {
        "left_values": [("x", "title", "Quartz Jumping Wolves")],
        "right_values": [("y", "Name", "quartz jumping wolve")],
    }
    align_records().extend(**new_values).save(tmp_path)
    extended = kgfast.load(tmp_path)
    assert ("x", "y") in match_pairs(extended)
    assert len(match_pairs(extended) ^ match_pairs(align_records())) < 5
    assert ("x", "y") not in match_pairs(extended.extend(left_values=[("x", "title", "Something Else")]))
    with pytest.raises(kgfast.InputError, match="structure alone"):
        align_synthetic_graphs().extend(**new_values)


@functools.cache
def align_partly_named_graphs():
    """Returns an aligner and the true pairs. A fifth of the right entities have their left name, in Cyrillic."""
    cyrillic = str.maketrans("bdfgklmnprstvzaeiou", "бдфгклмнпрствзаеиоу")
    names = {right: left.lower().translate(cyrillic) for left, right in sorted(COUNTERPARTS.items())[::5]}
    true_pairs = [(left, names.get(right, right)) for left, right in COUNTERPARTS.items()]
    return kgfast.align(
        SYNTHETIC_GRAPH_PAIR.left, rename_entities(SYNTHETIC_GRAPH_PAIR.right, names), dim=32
    ), true_pairs


def test_few_transliterated_names_train_the_encoder():
    aligner, true_pairs = align_partly_named_graphs()
    assert aligner.evaluate(true_pairs)["hits@1"] > 0.95
    assert len(match_pairs(aligner) - {*true_pairs}) < 5
    left, right = (
        torch.nn.functional.normalize(aligner.embed(names, side=side))
        for names, side in zip(zip(*true_pairs, strict=True), ("left", "right"), strict=True)
    )
    assert ((left @ right.T).argmax(1) == torch.arange(len(true_pairs))).float().mean() > 0.9
    assert {bool(row.left_relation) for row in aligner.explain(min(true_pairs))} == {False, True}


def test_new_entity_is_matched_by_name(tmp_path):
    aligner, true_pairs = align_partly_named_graphs()
    aligner.save(tmp_path)
    extended = kgfast.load(tmp_path).extend(
        [("Moskva", SYNTHETIC_GRAPH_PAIR.left[0][1], true_pairs[0][0])],
        [("Москва", SYNTHETIC_GRAPH_PAIR.right[0][1], true_pairs[0][1])],
    )
    assert ("Moskva", "Москва") in match_pairs(extended)


def rename_to_row_numbers(shared_ids, template="row_{}"):
    """Returns both graphs and the known pairs with row numbers as names. Counterparts' are equal if `shared_ids`."""
    left_names = {
        name: template.format(row) for row, name in enumerate(sorted(collect_entity_names(SYNTHETIC_GRAPH_PAIR.left)))
    }
    right_names = {right: left_names[left] for left, right in COUNTERPARTS.items()}
    if not shared_ids:
        shuffled_names = random.Random(0).sample(list(right_names.values()), len(right_names))
        right_names = dict(zip(right_names, shuffled_names, strict=True))
    known = [(left_names[left], right_names[right]) for left, right in SYNTHETIC_GRAPH_PAIR.known]
    return (
        rename_entities(SYNTHETIC_GRAPH_PAIR.left, left_names),
        rename_entities(SYNTHETIC_GRAPH_PAIR.right, right_names),
        known,
    )


def test_coincidental_ids_are_ignored_and_rejected_alone():
    left, right, known = rename_to_row_numbers(shared_ids=False)
    with_text = kgfast.align(left, right, known, text=True, **FAST_SETTINGS)
    without_text = kgfast.align(left, right, known, text=False, **FAST_SETTINGS)
    assert with_text.text_weights is None
    assert with_text.embed().equal(without_text.embed())
    assert with_text.match() == without_text.match()
    with pytest.raises(kgfast.InputError, match=r"nothing to align by.*ids"):
        kgfast.align(left, right)


def test_ids_confirmed_by_edges_are_used():
    matches = match_pairs(kgfast.align(*rename_to_row_numbers(shared_ids=True)[:2], **FAST_SETTINGS))
    assert sum(left == right for left, right in matches) > 0.95 * len(COUNTERPARTS)


def test_names_contradicted_by_known_pairs_are_ignored():
    shuffled = dict(
        zip(COUNTERPARTS.values(), random.Random(0).sample([*COUNTERPARTS], len(COUNTERPARTS)), strict=True)
    )
    known = [(left, shuffled[right]) for left, right in SYNTHETIC_GRAPH_PAIR.known]
    assert (
        kgfast.align(
            SYNTHETIC_GRAPH_PAIR.left, rename_entities(SYNTHETIC_GRAPH_PAIR.right, shuffled), known, **FAST_SETTINGS
        ).text_weights
        is None
    )


def build_value_rows(prefix, **columns):
    """Converts table columns to `(entity, attribute, value)` rows, with entities named by `prefix` and row number."""
    return [
        (f"{prefix}{row}", attribute, str(value))
        for attribute, values in columns.items()
        for row, value in enumerate(values)
    ]


@pytest.mark.parametrize("template", ["{}", "Customer No. {}", "row_{}_x", "-", "2020-01-{:02}"])
def test_serial_numbers_and_blanks_alone_are_rejected(template):
    ids = [template.format(row) for row in range(99)]
    left = build_value_rows("l", name=generate_words()[::3], id=ids)
    right = build_value_rows("r", name=["x" * length for length in range(1, 10)], id=ids)
    with pytest.raises(kgfast.InputError, match="nothing to align by"):
        kgfast.align(left_values=left, right_values=right)


@pytest.mark.parametrize("template", ["kg_entity_{}", "node #{}"])
def test_serial_names_do_not_overrule_few_known_pairs(template):
    left, right, known = rename_to_row_numbers(shared_ids=False, template=template)
    assert kgfast.align(left, right, known[:5], **FAST_SETTINGS).text_weights is None


def test_keys_and_words_are_used_despite_row_numbers_and_dissimilar_known_pairs():
    keys = random.Random(0).sample(range(10**12, 10**13), 300)
    left = build_value_rows("l", id=range(200), isbn=keys[:200])
    right = build_value_rows("r", id=range(200), isbn=keys[100:])
    expected = {(f"l{row + 100}", f"r{row}") for row in range(100)}
    assert match_pairs(kgfast.align(left_values=left, right_values=right)) == expected

    left, right, true_pairs = generate_records()
    dangling_left = sorted({row[0] for row in left} - {name for name, _ in true_pairs})
    dangling_right = sorted({row[0] for row in right} - {name for _, name in true_pairs})
    dissimilar_pairs = list(zip(dangling_left[:12], dangling_right[:12], strict=True))
    aligner = kgfast.align(None, None, dissimilar_pairs, left_values=left, right_values=right)
    assert len(match_pairs(aligner) & true_pairs) > 0.95 * len(true_pairs)


def test_equal_names_in_unrelated_tables_get_low_probabilities():
    rng = random.Random(0)
    words = generate_words()
    left, right = (
        build_value_rows(
            side,
            name=[f"{rng.choice(words[:40])} {rng.choice(words[40:100])}" for _ in range(200)],
            city=rng.choices(words[100:120], k=200),
        )
        for side in "lr"
    )
    assert len(match_pairs(kgfast.align(left_values=left, right_values=right))) <= 3


def test_embeddings_contradicted_by_known_pairs_are_ignored(tmp_path, caplog):
    names = [*COUNTERPARTS, *COUNTERPARTS.values()]
    sides = ["left"] * len(COUNTERPARTS) + ["right"] * len(COUNTERPARTS)
    np.savez(
        tmp_path / "a.npz", names=names, sides=sides, vectors=np.random.default_rng(0).normal(size=(len(names), 8))
    )
    assert align_synthetic_graphs(text_model=tmp_path / "a.npz").text_weights is None
    assert "it is not used" in caplog.text


def test_unrelated_words_are_rejected():
    unrelated_names = dict(
        zip(sorted(collect_entity_names(SYNTHETIC_GRAPH_PAIR.right)), generate_words(seed=1), strict=False)
    )
    with pytest.raises(kgfast.InputError, match="nothing to align by"):
        kgfast.align(SYNTHETIC_GRAPH_PAIR.left, rename_entities(SYNTHETIC_GRAPH_PAIR.right, unrelated_names))


def test_user_embeddings_replace_text(tmp_path):
    embedded_pairs = dict(sorted(COUNTERPARTS.items())[::3])
    vectors = np.random.default_rng(0).normal(size=(len(embedded_pairs), 64))
    sides = ["left"] * len(embedded_pairs) + ["right"] * len(embedded_pairs)
    np.savez(
        tmp_path / "embeddings.npz",
        names=[*embedded_pairs, *embedded_pairs.values()],
        sides=sides,
        vectors=np.vstack([vectors, vectors]),
    )
    kgfast.align(
        SYNTHETIC_GRAPH_PAIR.left,
        SYNTHETIC_GRAPH_PAIR.right,
        text_model=tmp_path / "embeddings.npz",
        out=tmp_path / "run",
        **FAST_SETTINGS,
    )
    assert kgfast.load(tmp_path / "run").evaluate([*COUNTERPARTS.items()])["hits@1"] > 0.95
    np.savez(tmp_path / "bad.npz", names=[*embedded_pairs], vectors=vectors)
    with pytest.raises(kgfast.InputError, match="must hold the arrays"):
        kgfast.align(SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right, text_model=tmp_path / "bad.npz")


def test_text_model_matches_across_languages_and_encodes_only_new_texts(monkeypatch, caplog):
    words = {"dog": "Hund", "house": "Gebäude", "tree": "Baum", "water": "Nass", "horse": "Pferd"}
    concept_ids = {word: concept_id for concept_id, pair in enumerate(words.items()) for word in pair}
    encoded_sentences = []

    def encode_sentences(sentences, **_):
        encoded_sentences.extend(filter(None, sentences))
        return torch.eye(8)[[concept_ids.get(sentence, 7) for sentence in sentences]]

    package = SimpleNamespace(
        SentenceTransformer=lambda *_, **__: SimpleNamespace(encode=encode_sentences), __spec__=True
    )
    monkeypatch.setitem(sys.modules, "sentence_transformers", package)
    left = build_value_rows("l", word=words.keys())
    right = build_value_rows("r", word=words.values())
    aligner = kgfast.align(left_values=left[:4], right_values=right[:4], text_model="some-model")
    extended = aligner.extend(left_values=left[4:], right_values=right[4:], text_model="some-model")
    assert match_pairs(extended) == {(f"l{row}", f"r{row}") for row in range(5)}
    assert sorted(encoded_sentences) == sorted(concept_ids)
    assert ("l4", "r4") not in match_pairs(aligner.extend(left_values=left[4:], right_values=right[4:]))
    assert "by their spelling alone" in caplog.text


def test_commands_align_rdf_and_read_their_own_output(command):
    for side, rows in zip("lr", generate_records(num_products=60)[:2], strict=True):
        lines = [f'<x:{side}/{name}> <x:{attribute}> "{text}" .\n' for name, attribute, text in rows]
        Path(f"{side}.nt").write_text("".join(lines))
    assert "by text" in command("align l.nt r.nt --out run").out
    assert command("match run --one-to-one --min-score 0.5 --out same.nt").status == 0
    assert "Hits@1  1.000" in command("evaluate run same.nt").out
    write_rows(Path("more.tsv"), [("x:l/new", "x:title", "Something Else")])
    assert "left: Added 1 entities" in command("extend run --left-values more.tsv --out live").out
    assert command("report live same.nt").status == 0
    assert "cannot be used with --no-text" in command("align l.nt r.nt --no-text --left-values more.tsv --out b").status
