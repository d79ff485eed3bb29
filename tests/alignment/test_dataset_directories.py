import pytest

import kgfast
from kgfast import InputError
from kgfast.experiments.datasets import read_dbp15k
from support.alignment import FAST_SETTINGS, SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs, write_dbp15k, write_rows


def write_openea(directory):
    for fold, known in (("1", SYNTHETIC_GRAPH_PAIR.known), ("2", SYNTHETIC_GRAPH_PAIR.test[:5])):
        fold_directory = directory / "721_5fold" / fold
        fold_directory.mkdir(parents=True)
        write_rows(fold_directory / "train_links", known)
        write_rows(fold_directory / "test_links", SYNTHETIC_GRAPH_PAIR.test)
    write_rows(directory / "rel_triples_1", SYNTHETIC_GRAPH_PAIR.left)
    write_rows(directory / "rel_triples_2", SYNTHETIC_GRAPH_PAIR.right)


LAYOUT_WRITERS = {
    "DBP15K": write_dbp15k,
    "DBP15K, parent directory": lambda directory: write_dbp15k(directory / "mtranse" / "0_3"),
    "DBP15K, other file names": lambda directory: write_dbp15k(directory, "sup_ent_ids", "ref_ent_ids"),
    "OpenEA": write_openea,
}


@pytest.mark.parametrize("layout", LAYOUT_WRITERS)
def test_directory_input_matches_row_input(layout, tmp_path):
    LAYOUT_WRITERS[layout](tmp_path)
    aligner = kgfast.align(tmp_path, **FAST_SETTINGS)
    expected = align_synthetic_graphs()
    assert aligner.match() == expected.match()
    assert aligner.evaluate(tmp_path) == expected.evaluate(SYNTHETIC_GRAPH_PAIR.test)


def test_openea_fold_or_other_pairs_can_be_selected(tmp_path, monkeypatch):
    write_openea(tmp_path)
    monkeypatch.chdir(tmp_path / "721_5fold" / "1")
    assert (
        kgfast.align("../2", **FAST_SETTINGS).match()
        == kgfast.align(tmp_path, pairs=SYNTHETIC_GRAPH_PAIR.test[:5], **FAST_SETTINGS).match()
    )


def test_single_pair_file_ends_with_known_pairs(tmp_path):
    write_dbp15k(tmp_path)
    (tmp_path / "ref_ent_ids").write_text("".join((tmp_path / "ref_pairs").read_text().splitlines(True)[:10]))
    for name in ("sup_pairs", "ref_pairs"):
        (tmp_path / name).unlink()
    aligner = kgfast.align(tmp_path, **FAST_SETTINGS)
    assert (
        aligner.match()
        == kgfast.align(
            SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right, SYNTHETIC_GRAPH_PAIR.test[7:10], **FAST_SETTINGS
        ).match()
    )
    assert aligner.evaluate(tmp_path) == aligner.evaluate(SYNTHETIC_GRAPH_PAIR.test[:7])


def test_dbp15k_files_can_be_passed_individually(tmp_path):
    write_dbp15k(tmp_path)
    by_name = kgfast.align(tmp_path, pairs=tmp_path / "sup_pairs", **FAST_SETTINGS)
    by_id = kgfast.align(*(tmp_path / name for name in ("triples_1", "triples_2", "sup_pairs")), **FAST_SETTINGS)
    for aligner in (by_name, by_id):
        assert aligner.evaluate(tmp_path / "ref_pairs") == aligner.evaluate(tmp_path)
        assert aligner.evaluate(tmp_path)["unscored"] == 0


def test_errors_name_the_missing_input(tmp_path):
    with pytest.raises(InputError, match="neither DBP15K's"):
        kgfast.align(tmp_path)
    with pytest.raises(InputError, match="for each of two graphs"):
        kgfast.align(SYNTHETIC_GRAPH_PAIR.left)
    with pytest.raises(InputError, match="text is turned off"):
        kgfast.align(SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right, text=False)
    write_dbp15k(tmp_path)
    (tmp_path / "sup_pairs").unlink()
    with pytest.raises(FileNotFoundError, match="sup_pairs"):
        kgfast.align(tmp_path)


def test_open_split_has_published_sizes(real_data):
    split = read_dbp15k(real_data, "ja-en", is_open=True)
    assert [*map(len, (split.left, split.right, split.new_left, split.new_right))] == [57_585, 69_479, 19_629, 24_005]
