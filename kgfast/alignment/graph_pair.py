"""Two graphs and the pairs between them, read from rows or from a DBP15K or OpenEA directory."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kgfast.data.knowledge_graph import KnowledgeGraph
from kgfast.data.values import Values
from kgfast.errors import InputError, log
from kgfast.io.rows import PAIRS, TRIPLES, Rows, Source, read_rows

SIDES = ("left", "right")
_DBP15K_SUBDIRECTORIES = ("", "mtranse/0_3", "0_3")  # where a language pair's directory may have the standard split
_SINGLE_FILE_TEST_FRACTION = 0.7


@dataclass(frozen=True)
class GraphPair:
    """Two graphs that share no entity and no relation, even if names are equal.

    *Joint ids* number the entities, or the relations, of both graphs in one range, with the left graph's first.
    """

    left: KnowledgeGraph
    right: KnowledgeGraph

    def __getitem__(self, side: str) -> KnowledgeGraph:
        return self.left if side == "left" else self.right

    @property
    def num_entities(self) -> int:
        return len(self.left.entities) + len(self.right.entities)

    @property
    def num_relations(self) -> int:
        return len(self.left.relations) + len(self.right.relations)

    @property
    def num_triples(self) -> int:
        return len(self.left.triples) + len(self.right.triples)

    def concatenate_triples(self) -> Tensor:
        """Returns the triples of both graphs in joint ids."""
        entity_offset = len(self.left.entities)
        relation_offset = len(self.left.relations)
        right_triples = self.right.triples + torch.tensor([entity_offset, relation_offset, entity_offset])
        return torch.cat([self.left.triples, right_triples])

    def to_joint_ids(self, pairs: Tensor) -> Tensor:
        return pairs + torch.tensor([0, len(self.left.entities)])

    def lookup_ids(self, rows: Rows, sides: tuple[str, ...], unknown_outcome: str | None) -> tuple[Tensor, int]:
        """Converts rows of entity names to ids.

        Args:
            rows: Names, with a column for each of `sides`.
            sides: The graph that each column refers to.
            unknown_outcome: What happens to rows with an unknown name, such as `"are skipped"`, for the warning.
                If it is None, or if no row is valid, they raise `InputError` instead.

        Returns:
            The ids of the distinct valid rows in input order, and the number of distinct rows with an unknown name.
        """
        id_columns = [
            rows.names.select_columns(slice(column, column + 1)).map_to_ids(self[side].entities)
            for column, side in enumerate(sides)
        ]
        ids = np.hstack(id_columns)  # -1 for an unknown name

        # Deduplicate by id, so that two spellings of a known name are equal. An unknown name is identified by the
        # complement of its string code, which is negative and so differs from every id.
        row_keys = np.where(ids < 0, ~rows.names.codes, ids)
        _, first_index = np.unique(row_keys, axis=0, return_index=True)
        first_index = np.sort(first_index)
        is_valid = (ids[first_index] >= 0).all(1)
        valid_ids = ids[first_index[is_valid]]
        unknown_index = first_index[~is_valid]

        if len(unknown_index):
            first_problem = self._describe_unknown_row(rows, int(unknown_index[0]), sides)
            summary = f"{len(unknown_index):,} of {len(first_index):,} rows name an unknown entity"
            if unknown_outcome is None or not len(valid_ids):
                raise InputError(f"{first_problem} In total, {summary}.")
            log.warning("%s and %s. The first is at %s", summary, unknown_outcome, first_problem)
        return torch.from_numpy(valid_ids).long(), len(unknown_index)

    def _describe_unknown_row(self, rows: Rows, index: int, sides: tuple[str, ...]) -> str:
        """Returns the row's location, its first unknown name and the probable cause."""
        names = rows.names[index]
        unknown = [(name, side) for name, side in zip(names, sides, strict=True) if name not in self[side].entities]
        name, side = unknown[0]
        other_side = "right" if side == "left" else "left"
        message = f"{rows.format_location(index)}: {name!r} is not in the {side} graph"
        if name in self[other_side].entities:
            message += f", but is in the {other_side} graph; are the two swapped?"
        else:
            message += self[side].entities.format_suggestion(name) or "."
        if index == 0 and len(unknown) == len(names) > 1:
            message += " If this is a header, name its columns left and right."
        return message


def add_entities_from_values(graph: KnowledgeGraph, values: Values) -> KnowledgeGraph:
    """Returns `graph` with the entities that have values but no triple appended to its vocabulary."""
    new_names = {row[0] for row in values.rows} - graph.entities.ids_by_name.keys() - graph.relations.ids_by_name.keys()
    if not new_names:
        return graph
    return replace(graph, entities=graph.entities.append_names(sorted(new_names)))


def is_directory(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).is_dir()


class DatasetDirectory:
    """A directory in the layout of DBP15K or OpenEA, with two graphs, their known pairs and their test pairs."""

    def __init__(self, path: Source) -> None:
        assert isinstance(path, str | os.PathLike)
        directory = Path(path)
        self._dbp15k_directory = _find_dbp15k_directory(directory)
        if self._dbp15k_directory is not None:
            self._triples_prefix = self._dbp15k_directory / "triples"
            self._known_path = _choose_file(self._dbp15k_directory, "sup_pairs", "sup_ent_ids")
            self._test_path = _choose_file(self._dbp15k_directory, "ref_pairs", "ref_ent_ids")
            return
        fold_directory = _find_openea_fold(directory)
        if fold_directory is None:
            raise InputError(
                f"{directory} is a directory, but has neither DBP15K's files (triples_1, sup_pairs, ...) "
                "nor OpenEA's (rel_triples_1, 721_5fold/1/train_links, ...)"
            )
        self._triples_prefix = fold_directory.resolve().parent.parent / "rel_triples"
        self._known_path = fold_directory / "train_links"
        self._test_path = fold_directory / "test_links"

    def read_triples(self, side: str) -> Rows:
        """Returns one graph's triples, with ids replaced by names if the directory has the name files."""
        suffix = SIDES.index(side) + 1
        rows = read_rows(Path(f"{self._triples_prefix}_{suffix}"), TRIPLES, "triples")
        return self.replace_ids(rows, (f"ent_ids_{suffix}", f"rel_ids_{suffix}", f"ent_ids_{suffix}"))

    def read_split(self, test: bool) -> Rows:
        """Returns the test pairs or the known pairs, with ids not replaced."""
        has_single_file = self._test_path.name == "ref_ent_ids" and not self._known_path.exists()
        if not has_single_file:
            return read_rows(self._test_path if test else self._known_path, PAIRS, "pairs")
        # GCN-Align's copy of DBP15K has one file, with the test pairs first.
        rows = read_rows(self._test_path, PAIRS, "pairs")
        num_test_pairs = round(_SINGLE_FILE_TEST_FRACTION * len(rows))
        split = slice(num_test_pairs) if test else slice(num_test_pairs, None)
        return replace(rows, numbers=rows.numbers[split], names=rows.names[split])

    def replace_ids(self, rows: Rows, name_files: tuple[str, ...]) -> Rows:
        """Replaces the ids in column `i` by the names in the file `name_files[i]`, if that exists."""
        names_by_file = {filename: self._read_names(filename) for filename in dict.fromkeys(name_files)}
        return replace(rows, names=rows.names.replace_names([names_by_file[filename] for filename in name_files]))

    def _read_names(self, filename: str) -> dict[str, str]:
        if self._dbp15k_directory is None or not (self._dbp15k_directory / filename).is_file():
            return {}
        return {row[0]: row[1] for row in read_rows(self._dbp15k_directory / filename, PAIRS, filename).names}


def read_pairs(source: Source, graphs: GraphPair, test: bool) -> Rows:
    """Reads pairs from any source. For a data set directory, `test` selects its test pairs or its known pairs.

    DBP15K's ids are replaced by names if `graphs` use names.
    """
    rows = DatasetDirectory(source).read_split(test) if is_directory(source) else read_rows(source, PAIRS, "pairs")
    if not isinstance(source, str | os.PathLike) or rows.names[0][0] in graphs.left.entities:
        return rows
    directory = Path(source) if is_directory(source) else Path(source).parent
    if is_directory(source) or (directory / "triples_1").is_file():
        return DatasetDirectory(directory).replace_ids(rows, ("ent_ids_1", "ent_ids_2"))
    return rows


def _find_dbp15k_directory(directory: Path) -> Path | None:
    for subdirectory in _DBP15K_SUBDIRECTORIES:
        if (directory / subdirectory / "triples_1").is_file():
            return directory / subdirectory
    return None


def _find_openea_fold(directory: Path) -> Path | None:
    """Returns `directory` if it is a cross-validation fold, and otherwise the first fold below it."""
    if (directory / "train_links").is_file():
        return directory
    return min(directory.glob("*fold/1"), default=None)


def _choose_file(directory: Path, default_name: str, alternative_name: str) -> Path:
    """Returns the default file, unless only the alternative exists."""
    if (directory / alternative_name).exists() and not (directory / default_name).exists():
        return directory / alternative_name
    return directory / default_name
