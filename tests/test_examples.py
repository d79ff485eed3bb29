"""The manual's examples run as written, its links resolve, and its API reference matches the code."""

import dataclasses
import doctest
import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import run
import torch
import typer
from speed import plots

import kgfast
from kgfast.alignment.models import ALIGNMENT_RECIPES
from kgfast.cli import app
from kgfast.data.splits import TASKS
from kgfast.data.synthetic import generate_economy, generate_graph_pair
from kgfast.experiments import load_catalogue
from kgfast.prediction.models import MODELS, build_recipes
from support import backends
from support.alignment import write_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs" / "reference.md").read_text()
CLI = typer.main.get_command(app)
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
DECIMAL_PATTERN = re.compile(r"\d+\.\d+")


def measure_accuracy(layer, code, capsys):
    """Runs the example script `code`, and returns the accuracy that it prints for `layer`."""
    exec(code, {"__name__": "__main__"})
    return float(re.match(rf"{layer}: accuracy ([\d.]+)", capsys.readouterr().out)[1])


def test_one_line_swaps_gatconv_for_danlayer(capsys):
    swapped = (ROOT / "examples" / "swap_gatconv.py").read_text()
    original, changed_lines = re.subn(r"^.*# was: ", "", swapped, flags=re.MULTILINE)
    assert changed_lines == 1
    assert "kgfast import" not in original
    assert measure_accuracy("GATConv", original, capsys) > 0.9
    with backends.use_installed_backend("cpu"):
        assert measure_accuracy("DANLayer", swapped, capsys) > 0.9


@pytest.mark.parametrize(("layer", "name"), [("DANLayer", "neighbor_sampling.py"), ("CompGCN", "compgcn.py")])
def test_an_example_learns(layer, name, capsys):
    with backends.use_installed_backend("cpu"):
        assert measure_accuracy(layer, (ROOT / "examples" / name).read_text(), capsys) > 0.9


def test_the_compgcn_example_computes_its_formula():
    example = runpy.run_path(str(ROOT / "examples" / "compgcn.py"))
    layer = example["CompGCN"](5, 4)
    triples = torch.stack([torch.randint(count, (30,)) for count in (8, 3, 8)], 1)
    x = torch.randn(9, 5, requires_grad=True)  # entity embeddings
    z = torch.randn(6, 5, requires_grad=True)  # embeddings of three relations and their inverses

    def average_messages(messages):
        return sum(messages) / len(messages) if messages else 0

    rows = [
        average_messages([layer.lin_in(x[head] * z[r]) for head, r, tail in triples.tolist() if tail == v])
        + average_messages([layer.lin_out(x[tail] * z[3 + r]) for head, r, tail in triples.tolist() if head == v])
        + layer.lin_loop(x[v] * layer.loop)
        for v in range(9)
    ]
    expected = torch.cat([torch.tanh(torch.stack(rows) / 3), layer.lin_relation(z)])
    with backends.use_installed_backend("cpu"):
        actual = torch.cat(layer(x, z, example["build_graphs"](triples, 9, 3)))
        inputs = [x, z, *layer.parameters()]
        grad_output = torch.randn_like(actual)
        actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
        expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(actual_gradients, expected_gradients)


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """Writes small versions of the examples' input files to the working directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    dataset = generate_economy(firms=60)
    graph_pair = generate_graph_pair(entities=1100, relations=10)  # enough known pairs to calibrate match scores

    def rename_firms(triples):
        """Gives a new firm and a trained firm the names that the examples use."""
        new_firm = dataset.test[0][0]
        trained_firm = dataset.train[0][0]
        return [[name.replace(new_firm, "acme").replace(trained_firm, "globex") for name in row] for row in triples]

    train = rename_firms(dataset.train)
    test = rename_firms(dataset.test)
    labelled = [(*train[0], "true"), (*train[0][::-1], "false")]
    files = {
        "kg.tsv": train,
        "today.tsv": rename_firms(dataset.new_triples),
        "names.tsv": [("globex", "label", "Globex Corporation")],
        "held-out.tsv": test,
        "candidates.tsv": test,
        "labelled.tsv": labelled,
        "ours.tsv": graph_pair.left,
        "theirs.tsv": graph_pair.right,
        "known.tsv": graph_pair.known,
        "test.tsv": graph_pair.test,
    }
    for name, rows in files.items():
        write_rows(tmp_path / name, rows)
    _, csv_example = CODE_BLOCK_PATTERN.findall((ROOT / "docs" / "input-files.md").read_text())[0]
    (tmp_path / "kg.csv").write_text(csv_example)


@pytest.fixture
def short_training(monkeypatch):
    """Makes `dim` and `epochs` small in the examples that do not set them."""

    def add_defaults(job, **defaults):
        def run_job(*args, **kwargs):
            settings = {name: kwargs.get(name) or default for name, default in defaults.items()}
            return job(*args, **kwargs | settings)

        return run_job

    monkeypatch.setattr(kgfast, "fit", add_defaults(kgfast.fit, dim=8, epochs=1))
    monkeypatch.setattr(kgfast, "align", add_defaults(kgfast.align, dim=8, epochs=2))  # bootstrapping needs two epochs


def parse_command(name, *arguments):
    """Checks that a kgfast command line is valid, without running it."""
    options = CLI.commands[name].make_context(name, list(arguments)).params
    assert options.get("experiment") in (None, *load_catalogue())


def check_script(path, *arguments):
    """Checks that a script exists and defines the flags in `arguments`, without running it."""
    source = (ROOT / path).read_text()
    if path == "benchmarks/run.py":
        parsed = run.parse_arguments(arguments)
        if arguments[0] == "reproduce":
            parse_command("reproduce", parsed.experiment, *parsed.options)
    elif "pytest" not in source:  # a script that runs pytest passes its arguments on
        assert all(f'"{argument}"' in source for argument in arguments if argument.startswith("--"))


def check_python_session(block, namespace, capsys, caplog):
    """Runs an interactive session, and checks that each statement logs and prints the lines shown below it."""
    for example in doctest.DocTestParser().get_examples(block):
        caplog.clear()
        capsys.readouterr()
        exec(compile(example.source, "<session>", "single"), namespace)
        assert caplog.messages + capsys.readouterr().out.splitlines() == example.want.splitlines()


def run_shell(block):
    """Runs a shell example. Slow commands (pip, scripts, and jobs on the public data sets) are only validated."""
    for line in block.replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case [] | ["torchrun", *_] | ["python", "-m", "build"] | [".ci/run"]:
                pass
            case ["kgfast", *arguments] if "DATA" in block:
                parse_command(*arguments)
            case ["kgfast", *arguments]:
                assert not CLI.main(arguments, "kgfast", standalone_mode=False), line
            case ["echo", *_]:
                subprocess.run(line, shell=True, check=True)
            case ["pip", "install", target]:
                extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
                assert target.startswith(".") and set(re.findall(r"\w+", target)) <= extras.keys()
            case ["python", *script] | [*script]:
                check_script(*script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("example_files", "short_training", "few_steps")
def test_the_examples_of_a_page_run_in_order(page, capsys, caplog):
    namespace = {}
    for language, block in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if language == "python" and block.startswith(">>>"):
            check_python_session(block, namespace, capsys, caplog)
        elif language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        elif language == "sh":
            run_shell(block)
        elif language == "console":  # a transcript, which may show a command that fails
            for arguments in re.findall(r"^\$ kgfast (.*)", block, re.MULTILINE):
                parse_command(*shlex.split(arguments))
        else:
            assert language in ("", "text"), "no test runs code blocks in this language"


def split_text_and_numbers(line):
    """Returns the text of `line` without its decimal numbers and with single spaces, and those numbers."""
    text = " ".join(DECIMAL_PATTERN.sub("#", line).split())
    return text, [float(number) for number in DECIMAL_PATTERN.findall(line)]


@pytest.mark.usefixtures("example_files")
def test_the_alignment_guide_shows_the_output_of_its_commands(capsys):
    """A `text` block shows lines that the preceding `sh` block prints. Scores vary slightly between processors."""
    checked_line_count = 0
    for language, block in CODE_BLOCK_PATTERN.findall((ROOT / "docs" / "alignment.md").read_text()):
        if language == "sh":
            run_shell(block)
            printed_numbers = dict(map(split_text_and_numbers, capsys.readouterr().out.splitlines()))
        elif language == "text":
            for line in block.replace("...\n", "").splitlines():
                text, numbers = split_text_and_numbers(line)
                assert printed_numbers[text] == pytest.approx(numbers, abs=0.02), line
                checked_line_count += 1
    assert checked_line_count > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", CODE_BLOCK_PATTERN.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_links_to_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text())) == {page.name for page in PAGES[1:]}


def test_the_plotted_speed_ups_match_the_table(tmp_path):
    speed_ups = plots.read_speed_ups()
    table_values = re.findall(
        r"([\d.]+)x \| ([\d.]+)x \|$", (ROOT / "docs" / "benchmarks.md").read_text(), re.MULTILINE
    )
    assert speed_ups
    assert {tuple(map(plots.format_ratio, ratios)) for ratios in speed_ups.values()} <= set(table_values)
    plots.plot_speed_ups(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_source_names_only_pages_that_exist():
    sources = [path.read_text() for path in ROOT.glob("kgfast/**/*.py")]
    referenced_pages = {page for source in sources for page in re.findall(r"docs/(\S+\.md)", source)}
    assert referenced_pages <= {page.name for page in PAGES}


def get_reference_section(heading):
    return REFERENCE.partition(f"# {heading}\n")[2].partition("\n#")[0]


def format_reference_entry(name, member):
    """Formats `member` as in the reference: a callable has its parameters and defaults, but no type annotations."""
    if not callable(member):
        return f"`{name}`"
    parameters = inspect.signature(member).parameters.values()
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"`{name}{inspect.Signature(untyped)}`".replace("'", '"')


def test_the_reference_has_every_command_with_its_flags():
    rows = re.findall(r"^\| \[?`(\w+)(.*)", get_reference_section("Commands"), re.MULTILINE)
    assert {name: set(re.findall(r"`(--[\w-]+)`", rest)) for name, rest in rows} == {
        name: {flag for option in command.params for flag in option.opts + option.secondary_opts if flag[:2] == "--"}
        for name, command in CLI.commands.items()
    }


def test_the_reference_has_every_public_name():
    documented_without_signature = {"Aligner", "Extension", "Graph", "InputError", "Predictor", "Table"}
    entries = [
        format_reference_entry(name, None if name in documented_without_signature else getattr(kgfast, name))
        for name in kgfast.__all__
    ]
    entries.append(format_reference_entry("Graph.from_edge_index", kgfast.Graph.from_edge_index))
    assert [entry for entry in entries if entry not in REFERENCE] == []


@pytest.mark.parametrize("model_class", [kgfast.Predictor, kgfast.Aligner])
def test_the_reference_has_every_member_of_a_model(model_class):
    names = {*dir(model_class), *(field.name for field in dataclasses.fields(model_class))}
    assert set(re.findall(r"`[^`]*`", get_reference_section(f"`{model_class.__name__}`"))) == {
        format_reference_entry(name, getattr(model_class, name, None)) for name in names if not name.startswith("_")
    }


def test_every_setting_is_described():
    recipes = [recipe for model in MODELS for task in TASKS for recipe in build_recipes(model, task).values()]
    settings = {
        field.name for recipe in (*recipes, *ALIGNMENT_RECIPES.values()) for field in dataclasses.fields(recipe)
    }
    assert settings <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / "recipes.md").read_text()))
