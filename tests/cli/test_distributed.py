"""Real workers under torchrun, on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import kgfast
from support.alignment import align_synthetic_graphs, write_rows
from support.prediction import ECONOMY, fit_economy
from support.resuming import interrupt_job

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# Each job is also run by one process. Starting workers takes longer than training, so they share one launch.
JOBS = """
import kgfast
from support.alignment import align_synthetic_graphs
from support.prediction import ECONOMY, fit_economy

def run(**options):
    return {
        "neighbor-t": fit_economy(model="neighbor-t", epochs=3, anneal=False, batch_size=512, **options).embed(),
        "from a file": kgfast.fit("kg.tsv", "dan", dim=8, epochs=2, batch_size=512, **options).embed(),
        "trained on": kgfast.fit(start="earlier", epochs=1, **options).embed(),
        "paper": fit_economy(recipe="paper", parts=3, **options).embed(),
        "bootstrap": align_synthetic_graphs(bootstrap=True, epochs=4, **options).embed(),
        "paper aligner": align_synthetic_graphs(recipe="paper", **options).embed(),
    }
"""
WORKER_SCRIPT = """
import os, torch
from kgfast.prediction.embedding_training import EmbeddingTask
rank = os.environ["RANK"]
validate = EmbeddingTask.compute_validation_metrics
shard_records = []

def find_mapped_file(tensor):
    for line in open("/proc/self/maps"):
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return line.split()[5] if "kgfast-" in line else None

def record_and_validate(task):
    rows = {len(task.module.state_dict()[name]) for name in task.sharded_keys}
    shard_records.append([task.adjacency.num_entities, *rows, find_mapped_file(task.adjacency.columns)])
    return validate(task)

EmbeddingTask.compute_validation_metrics = record_and_validate
torch.save(run(distributed=True), f"embeddings-{rank}.pt")
kgfast.fit("kg.tsv", "dan", dim=8, epochs=1, batch_size=512, distributed=True)
torch.save(shard_records[-1], f"shards-{rank}.pt")
for path in ("kg.tsv" if rank == "0" else "half.tsv", "broken.tsv"):
    try:
        kgfast.fit(path, "dan", distributed=True)
    except kgfast.InputError as error:
        print(error)
for _ in range(2):  # the second finds it finished, though only the first worker can see the directory
    torch.save(align_synthetic_graphs(out=f"run-{rank}", resume=True, distributed=True).embed(), f"resumed-{rank}.pt")
try:
    fit_economy(seed=int(rank), distributed=True)
except kgfast.InputError as error:
    print(error)
"""


@pytest.fixture(autouse=True)
def single_thread_in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    for name, value in {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONSAFEPATH": "1"}.items():
        monkeypatch.setenv(name, value)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def launch_torchrun(*arguments, workers=2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_output(launcher):
    try:
        out, err = launcher.communicate(timeout=300)
    finally:
        launcher.terminate()
    assert launcher.returncode == 0, err[-4000:]
    return out, err


def test_two_workers_give_the_same_result_as_one_process():
    Path("worker.py").write_text(JOBS + WORKER_SCRIPT)
    for name, rows in {"kg": ECONOMY.train, "half": ECONOMY.train[::2], "broken": [*ECONOMY.train, ("a", "b")]}.items():
        write_rows(Path(f"{name}.tsv"), rows)
    fit_economy(epochs=1, batch_size=512, mini_batch=True, out="earlier")
    launcher = launch_torchrun("worker.py")
    jobs = {}
    exec(JOBS, jobs)
    expected = jobs["run"](mini_batch=True)
    out, _ = wait_for_output(launcher)
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(f"embeddings-{rank}.pt"), expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(torch.load(f"resumed-{rank}.pt"), align_synthetic_graphs(mini_batch=True).embed())
    assert Path("run-0").is_dir() and not Path("run-1").exists()
    assert out.count("the workers were not all given worker 0's job") == 4
    assert "worker 1, the training data has changed" in out and out.count("broken.tsv, line") == 2
    (entities, rows, file), (_, other_rows, other_file) = (torch.load(f"shards-{rank}.pt") for rank in (0, 1))
    assert (rows, other_rows) == ((entities + 1) // 2, entities // 2) and file and file == other_file
    assert not list(Path("scratch").glob("*kgfast-*"))
    assert "worker 1, seed was 0 and is now 1" in out


def test_after_a_worker_is_killed_the_restarted_job_resumes_from_its_checkpoint():
    write_rows(Path("kg.tsv"), ECONOMY.train)
    command = ["-m", "kgfast", "train", "kg.tsv", "--out", "run", "--dim", "8", "--epochs", "3", "--resume"]
    launcher = launch_torchrun("--max-restarts=1", *command)
    checkpoint = Path("run/kgfast-checkpoint/model.json")
    while not checkpoint.exists() and launcher.poll() is None:
        time.sleep(0.01)
    for child in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split():
        if b"RANK=1" in Path(f"/proc/{child}/environ").read_bytes().split(b"\0"):
            os.kill(int(child), signal.SIGKILL)
    expected = fit_economy(epochs=3, mini_batch=True)
    out, err = wait_for_output(launcher)

    assert err.count("Resuming from epoch ") == err.count("Epoch 1/3") == out.count("Saved ") == 1
    assert len(json.loads(Path("run/model.json").read_bytes())["history"]) == 3
    torch.testing.assert_close(kgfast.load("run").embed(), expected.embed())


THREE_WORKER_SCRIPT = """
import os, tempfile, torch, kgfast

if os.environ["RANK"] == "2":  # as if on another machine
    tempfile.tempdir = os.path.abspath("elsewhere")
settings = {"dim": 8, "epochs": 3, "batch_size": 512, "parts": 4, "resume": True, "distributed": True}
torch.save(kgfast.fit("kg.tsv", "dan", out="interrupted", **settings).embed(), f"embeddings-{os.environ['RANK']}.pt")
"""


def test_a_run_resumes_on_another_number_of_workers_and_machines():
    def fit_model(**options):
        return kgfast.fit(ECONOMY.train, "dan", dim=8, epochs=3, batch_size=512, parts=4, **options)

    write_rows(Path("kg.tsv"), ECONOMY.train)
    Path("elsewhere").mkdir()
    Path("worker.py").write_text(THREE_WORKER_SCRIPT)
    interrupt_job(fit_model, Path("interrupted"), after=1)
    launcher = launch_torchrun("worker.py", workers=3)
    expected = fit_model().embed()
    _, err = wait_for_output(launcher)
    assert err.count("Resuming from epoch 1") == 1
    for actual in (kgfast.load("interrupted").embed(), *(torch.load(f"embeddings-{rank}.pt") for rank in range(3))):
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
