"""Reads the public data sets from a local directory, with the splits that the papers use.

Nothing is downloaded. The error for a missing data set gives its download URL.
"""

import hashlib
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from kgfast.errors import InputError
from kgfast.io import LABELLED, PAIRS, TRIPLES, read_names, read_rows

_ARCHIVE_SUFFIXES = (".tar.xz", ".tar.gz", ".tgz")
_STANDARD_FILES = {"train": "train.txt", "valid": "valid.txt", "test": "test.txt"}
_OOKB_FILES = {"train": "{subset}/train", "valid": "{subset}/dev", "new": "{subset}/aux", "test": "{subset}/test"}
_ALIGNMENT_FILES = {"left": "triples_1", "right": "triples_2", "known": "sup_pairs", "test": "ref_pairs"}
_DECENTRL_URL = "https://github.com/guolingbing/Decentralized-Attention-Network"
_CONVE_URL = "https://github.com/TimDettmers/ConvE/raw/master"
_BORDES_URL = "https://everest.hds.utc.fr/lib/exe/fetch.php?media=en:"
LANGUAGE_PAIRS = ("zh-en", "ja-en", "fr-en")
_OPEN_WORLD_FRACTION = 0.2  # of the DBP15K test pairs, whose entities are held out of training
NameRows = list[tuple[str, ...]]  # triples or pairs of names


@dataclass(frozen=True)
class PublicDataset:
    """The file layout of a public data set."""

    names: tuple[str, ...]  # the accepted names of its directory or archive, case-insensitive
    files: dict[str, str]  # the path suffix of the file for each role, such as "train"; may contain "{subset}"
    download_instructions: str

    @property
    def is_ookb(self) -> bool:
        """Whether it has out-of-knowledge-base (OOKB) entities, with auxiliary triples that are added at test time."""
        return "new" in self.files


FB15K_237 = PublicDataset(("FB15k-237",), _STANDARD_FILES, f"Download it from {_CONVE_URL}/FB15k-237.tar.gz")
WN18RR = PublicDataset(("WN18RR",), _STANDARD_FILES, f"Download it from {_CONVE_URL}/WN18RR.tar.gz")
WN18 = PublicDataset(("WN18", "wordnet-mlj12"), _STANDARD_FILES, f"Download it from {_BORDES_URL}wordnet-mlj12.tar.gz")
FB15K = PublicDataset(("FB15k",), _STANDARD_FILES, f"Download it from {_BORDES_URL}fb15k.tgz")
WN11_OOKB = PublicDataset(
    ("WN11-OOKB", "WN11-OOKB-raw"),
    _OOKB_FILES,
    "Download the data sets of Hamaguchi et al. (2017) from 2-OOKB-setting/datasets/OOKB in "
    "https://github.com/takuo-h/GNN-for-OOKB",
)
FB15K_OOKB = PublicDataset(
    ("FB15K-OOKB",),
    _OOKB_FILES,
    "Download the triples of Wang et al. (2019) from https://github.com/wangpf3/LAN/raw/master/data/fb15K.zip, "
    "in the order head, relation, tail",
)
DBP15K = PublicDataset(
    ("DBP15K",),
    {role: "DBP15K/{subset}/mtranse/0_3/" + name for role, name in _ALIGNMENT_FILES.items()},
    f"Download data/DBP15K, by Sun, Hu and Li (2017), from {_DECENTRL_URL}",
)
# The following data sets are used only to pretrain or evaluate the path model.
GRAIL = PublicDataset(
    ("GraIL",),
    {role: "{subset}/" + name for role, name in _STANDARD_FILES.items()},
    "Download the directory data, by Teru, Denis and Hamilton (2020), from https://github.com/kkteru/grail",
)
ILPC = PublicDataset(
    ("ILPC",),
    {
        "train": "{subset}/inference.txt",
        "valid": "{subset}/inference_validation.txt",
        "test": "{subset}/inference_test.txt",
    },
    "Download the directory data, by Galkin, Berrendorf and Hoyt (2022), from https://github.com/pykeen/ilpc2022",
)
UMLS = PublicDataset(("UMLS",), _STANDARD_FILES, f"Download it from {_CONVE_URL}/umls.tar.gz")
KINSHIPS = PublicDataset(("Kinships", "kinship"), _STANDARD_FILES, f"Download it from {_CONVE_URL}/kinship.tar.gz")
DATASETS = {dataset.names[0]: dataset for dataset in (FB15K_237, WN18RR, WN18, FB15K, WN11_OOKB, FB15K_OOKB, DBP15K)}


@contextmanager
def open_dataset_files(dataset: PublicDataset, data_directory: Path, subset: str = "") -> Iterator[dict[str, Path]]:
    """Yields the path of each of `dataset.files`, by role. Files extracted from an archive are deleted on exit."""
    suffixes = {role: suffix.format(subset=subset) for role, suffix in dataset.files.items()}
    dataset_path = _find_dataset(dataset, data_directory)
    if dataset_path is None:
        raise InputError(
            f"{data_directory} has no {dataset.names[0]}; expected a directory or a tar archive with "
            f"{', '.join(suffixes.values())}. {dataset.download_instructions}"
        )
    if dataset_path.is_dir():
        available_files = {path.as_posix(): path for path in dataset_path.rglob("*")}
        yield _select_files(dataset, dataset_path, suffixes, available_files)
        return
    with TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory) / dataset_path.name
        available_files = _extract_files(dataset_path, tuple(suffixes.values()), output_directory)
        yield _select_files(dataset, dataset_path, suffixes, available_files)


def _find_dataset(dataset: PublicDataset, data_directory: Path) -> Path | None:
    """Returns the directory of `dataset` in `data_directory`, or else its archive, or None."""
    if not data_directory.is_dir():
        return None
    paths_by_lowercase_name = {path.name.lower(): path for path in data_directory.iterdir()}
    for suffix in ("", *_ARCHIVE_SUFFIXES):
        for name in dataset.names:
            path = paths_by_lowercase_name.get(name.lower() + suffix)
            if path is not None:
                return path
    return None


def _extract_files(archive_path: Path, suffixes: tuple[str, ...], output_directory: Path) -> dict[str, Path]:
    """Extracts the archive's files whose names end in one of `suffixes`. Returns their paths by member name."""
    extracted_paths: dict[str, Path] = {}
    output_directory.mkdir()
    try:
        with tarfile.open(archive_path) as archive:
            for member in archive:
                if not (member.isfile() and member.name.endswith(suffixes)):
                    continue
                content = archive.extractfile(member)
                assert content is not None
                # Only the base name is used, so no member can write outside the directory. The index makes it unique.
                output_path = output_directory / f"{len(extracted_paths)}-{Path(member.name).name}"
                with output_path.open("wb") as file:
                    copyfileobj(content, file)
                extracted_paths[member.name] = output_path
    except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error):
        raise InputError(f"{archive_path} is truncated or not a tar archive; download it again") from None
    return extracted_paths


def _select_files(
    dataset: PublicDataset, dataset_path: Path, suffixes: dict[str, str], available_files: dict[str, Path]
) -> dict[str, Path]:
    """Returns, for each role in `suffixes`, the only one of `available_files` whose name ends in its suffix."""
    # Archives made on macOS have a hidden metadata file, `._NAME`, for each file.
    visible_names = [name for name in available_files if not Path(name).name.startswith(".")]
    selected_files = {}
    for role, suffix in suffixes.items():
        matching_names = sorted(name for name in visible_names if name.endswith(suffix))
        if not matching_names:
            raise InputError(f"{dataset_path} has no {suffix}. {dataset.download_instructions}")
        if len(matching_names) > 1:
            raise InputError(
                f"{dataset_path} has several files that end in {suffix}; keep one of {', '.join(matching_names)}"
            )
        selected_files[role] = available_files[matching_names[0]]
    return selected_files


class PredictionSplit(NamedTuple):
    train: NameRows
    valid: NameRows
    test: NameRows
    new: NameRows  # added with `extend` between training and testing


def read_split(
    dataset: PublicDataset, data_directory: Path, subset: str = "", is_open: bool = False
) -> PredictionSplit:
    """Reads a link prediction or triple classification data set.

    With `is_open`, the training triples of FB15k-237's open-world entities are moved to `new`.
    """
    with open_dataset_files(dataset, data_directory, subset) as files:
        rows_by_role = {role: list(read_rows(path, LABELLED, role).names) for role, path in files.items()}
    if dataset.is_ookb:
        # The OOKB protocol covers unseen entities only, so triples of unseen relations are dropped.
        trained_relations = {relation for _, relation, _ in rows_by_role["train"]}
        for role, rows in rows_by_role.items():
            rows_by_role[role] = [row for row in rows if row[1] in trained_relations]
        return PredictionSplit(**rows_by_role)
    unseen_entities = _read_open_world_entities(data_directory) if is_open else set()
    train, new = _partition_triples(rows_by_role["train"], unseen_entities)
    return PredictionSplit(train, rows_by_role["valid"], rows_by_role["test"], new)


def _partition_triples(triples: NameRows, unseen_entities: set[str]) -> tuple[NameRows, NameRows]:
    """Returns the triples that have no endpoint in `unseen_entities`, and those that have one."""
    seen_triples = [triple for triple in triples if unseen_entities.isdisjoint(triple[::2])]
    unseen_triples = [triple for triple in triples if not unseen_entities.isdisjoint(triple[::2])]
    return seen_triples, unseen_triples


def _read_open_world_entities(data_directory: Path) -> set[str]:
    path = data_directory / "FB15k-237-open-entities.txt"
    if not path.is_file():
        raise InputError(
            f"{path} is missing. It lists the unseen entities, one per line: those at the zero-based line numbers "
            "numpy.random.RandomState(0).permutation(14541)[:2908] of data/FB15k-237/entity2id.txt in "
            f"{_DECENTRL_URL}"
        )
    return {name for (name,) in read_names(path, "unseen").names}


class AlignmentSplit(NamedTuple):
    left: NameRows
    right: NameRows
    known: NameRows
    test: NameRows
    # These triples are added with `extend` between training and testing.
    new_left: NameRows
    new_right: NameRows


def _hash_name(name: str) -> str:
    return hashlib.blake2b(name.encode(), digest_size=8).hexdigest()


def read_dbp15k(data_directory: Path, language_pair: str = "zh-en", is_open: bool = False) -> AlignmentSplit:
    """Reads one language pair of DBP15K. With `is_open`, the entities of 20% of the test pairs are held out.

    The original ids leak the alignment: test pair i has the ids i and i + 10,500. Every id is therefore replaced by
    its hash, and the rows are sorted by those hashes.
    """
    schemas = {"left": TRIPLES, "right": TRIPLES, "known": PAIRS, "test": PAIRS}
    rows_by_role = {}
    with open_dataset_files(DBP15K, data_directory, language_pair.replace("-", "_")) as files:
        for role, schema in schemas.items():
            rows = read_rows(files[role], schema, role).names
            rows_by_role[role] = [tuple(map(_hash_name, row)) for row in rows]

    # This permutation reproduces the open-world split that decentRL's authors published.
    test = rows_by_role["test"]
    num_unseen = round(_OPEN_WORLD_FRACTION * len(test)) if is_open else 0
    unseen_pairs = [test[index] for index in np.random.RandomState(0).permutation(len(test))[:num_unseen]]
    left, new_left = _partition_triples(rows_by_role["left"], {pair[0] for pair in unseen_pairs})
    right, new_right = _partition_triples(rows_by_role["right"], {pair[1] for pair in unseen_pairs})

    # Drop the known pairs that have an entity with no training triple.
    left_entities = {name for triple in left for name in triple[::2]}
    right_entities = {name for triple in right for name in triple[::2]}
    known = [pair for pair in rows_by_role["known"] if pair[0] in left_entities and pair[1] in right_entities]
    return AlignmentSplit(*map(sorted, (left, right, known, test, new_left, new_right)))
