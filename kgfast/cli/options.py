"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Run = Annotated[Path, Argument(metavar="RUN", help="A directory saved by `kgfast train`, `align` or `extend`.")]
RunOrTriples = Annotated[
    Path, Argument(metavar="RUN", help="A saved run, or a file of triples to use with the pretrained model.")
]
Values = Annotated[
    Path | None, Option(help="Rows of entity, attribute, value. An entity's label or name is shown next to its id.")
]
LeftValues = Annotated[Path | None, Option(help="Rows of entity, attribute, value for the left graph.")]
RightValues = Annotated[Path | None, Option(help="Rows of entity, attribute, value for the right graph.")]
TextModel = Annotated[
    str | None, Option(help="A sentence-transformers model, or a .npz with the arrays names, sides and vectors.")
]
OutputDirectory = Annotated[Path, Option(help="The directory to save the run in.")]
OutputTable = Annotated[Path | None, Option(help="A .tsv, .csv, .npz or .parquet file. Default: standard output.")]
OverwriteRun = Annotated[bool, Option("--overwrite", help="Replace an existing run in the output directory.")]
OverwriteFile = Annotated[bool, Option("--overwrite", help="Replace the output file if it exists.")]
Resume = Annotated[bool, Option("--resume", help="Continue from the run's last checkpoint, if it has one.")]
Calibrate = Annotated[
    Path | None,
    Option(help="Labelled triples to fit the thresholds on. A run from --task classification already has thresholds."),
]
Config = Annotated[Path | None, Option(help="A TOML file of settings.")]
Dim = Annotated[int | None, Option(help="The embedding dimension, which is the width of each layer.")]
Device = Annotated[str, Option(help="The device to compute on, such as cpu, cuda or cuda:1.")]
Seed = Annotated[int, Option(help="The random seed.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Bootstrap = Annotated[bool, Option("--bootstrap", help="Continue training on the model's most confident matches.")]
MinScore = Annotated[float | None, Option(help="Omit matches that score lower, such as 0.9.")]
OneToOne = Annotated[bool, Option("--one-to-one", help="Match each right entity at most once.")]
KnownTriples = Annotated[Path | None, Option(help="Additional true triples to filter out of the rankings.")]
PairDecoder = Annotated[str | None, Option(help="For pairs: nearest, csls (the default) or sinkhorn.")]
Candidates = Annotated[
    str | None,
    Option(help="For triples: all (the default) or trained. For pairs: those in TEST (test, the default) or unpaired."),
]
MiniBatch = Annotated[
    bool | None,
    Option(
        "--mini-batch/--whole-graph",
        help="Train on sampled subgraphs or on the full graph. Default: chosen by the graph's size.",
        show_default=False,
    ),
]
