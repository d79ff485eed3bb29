import subprocess
import sys

import pytest
from alignment import export_dbp15k

from kgfast.experiments.datasets import read_dbp15k


@pytest.mark.slow
def test_command_line_aligns_zh_en_with_default_settings(real_data, tmp_path):
    def run_command(arguments):
        # Falling back from the kernels to plain torch gives a RuntimeWarning, which this turns into an error.
        command = [sys.executable, "-W", "error::RuntimeWarning", "-m", "kgfast", *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout

    split = read_dbp15k(real_data)
    assert (len(split.known), len(split.test)) == (4500, 10_500)
    export_dbp15k.write_split(split, tmp_path)
    run_command("align left.tsv right.tsv --pairs known.tsv --out run")
    lines = run_command("match run --left test-left.txt --right test-right.txt").splitlines()[1:]
    correct_pairs = {tuple(line.split("\t")[:2]) for line in lines} & set(split.test)
    assert len(lines) == 10_500
    assert len(correct_pairs) / 10_500 >= 0.78
    confident_pairs = {(left, right) for left, right, score in map(str.split, lines) if float(score) >= 0.9}
    assert len(confident_pairs & correct_pairs) >= 0.9 * len(confident_pairs) > 3000
