import errno
import multiprocessing
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lidc_files import READINGS, create_annotation_xml, create_ct_dicom
from support import load_prepared_dataset, make_texture, make_zip_bytes, read_csv, read_probabilities

import uqbench
from uqbench.config.run_config import make_run_config
from uqbench.data import Case, Dataset, File, read_arrays, read_picture, read_rescaled, zip_members
from uqbench.data.split import make_split
from uqbench.pipeline.engine import Engine
from uqbench.results import case_table
from uqbench.training import store
from uqbench.training.device import select_device
from uqbench_plugins.baresnet.lidc.annotations import read_annotation

pytestmark = pytest.mark.slow

RUN_ARGUMENTS = ["run", "--model", "ecg-cnn", "--folds", "2", "--set", "data.patients=40"]


def test_predictions_do_not_depend_on_test_labels(monkeypatch, tmp_path):
    plan = make_run_config(
        "toy", "laplace+temperature+conformal", "blobs", {"train.patience": 2}, transforms=["lesion"]
    )
    predictions = []
    for variant in ("original", "flipped"):
        monkeypatch.setenv("UQBENCH_CACHE", str(tmp_path / f"{variant} cache"))
        dataset = load_prepared_dataset("blobs")
        split = make_split(dataset, plan.split)
        test_rows = split.folds[0].test
        if variant == "flipped":
            dataset.labels[test_rows] = 1 - dataset.labels[test_rows]
        (tmp_path / variant).mkdir()
        engine = Engine(plan, dataset, split, select_device("cpu"))
        predictions.append(engine.fit_fold(0, tmp_path / variant).predict(engine.get_images(test_rows)))
    assert (predictions[0].probabilities == predictions[1].probabilities).all()
    assert (predictions[0].sets == predictions[1].sets).all()


def test_random_patient_labels_leak_only_in_image_split(toy):
    rng = np.random.default_rng(0)
    cases = [Case(f"{patient}-{index}", "ab"[patient % 2], str(patient)) for patient in range(60) for index in range(8)]
    images = np.array([make_texture(int(case.group), 28) + rng.normal(0, 60, (28, 28)) for case in cases]).clip(0, 255)
    dataset = Dataset(cases=cases, images=images, classes=("a", "b"), size=28)
    grouped_auroc = toy(model="ecg-cnn", data=dataset, folds=2, epochs=8, split="group").metrics["auroc"]
    leaking_auroc = toy(model="ecg-cnn", data=dataset, folds=2, epochs=8, split="image").metrics["auroc"]
    assert grouped_auroc["low"] < 0.5 < grouped_auroc["high"] < leaking_auroc["low"]


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="a forked process cannot train here")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_concurrent_runs_train_once_and_keep_all_records(cli):
    def run_method(uq):
        torch.set_num_threads(1)  # The parent's OpenMP threads do not exist in a fork.
        sys.exit(cli(*RUN_ARGUMENTS, "--epochs", "2", "--uq", uq).exit_code)

    methods = ("softmax", "mc-dropout", "conformal", "laplace", "tta", "mc-dropout+conformal", "softmax", "tta")
    torch.optim.SGD([torch.zeros(1)])  # The first optimiser imports TorchDynamo, which the forks then share.
    processes = [multiprocessing.get_context("fork").Process(target=run_method, args=[uq]) for uq in methods]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    rows = uqbench.leaderboard()[0]["rows"]
    assert len(rows) == 6
    assert len({row["cost"]["train_seconds"] for row in rows}) == 1
    assert len(read_csv(next(Path("leaderboards").glob("*/leaderboard.csv")))) == 6


def test_sigint_exits_cleanly(tmp_path):
    def restore_default_sigint_handler():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    process = subprocess.Popen(
        [sys.executable, "-m", "uqbench", *RUN_ARGUMENTS, "--epochs", "500"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=restore_default_sigint_handler,
    )
    while not list(tmp_path.glob("cache/networks/.*.resume")) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate()
    assert stderr.split("\n", 1)[1].strip() == "Aborted!"
    assert process.returncode == 1
    assert not list(tmp_path.rglob("*.part"))


def test_full_disk_is_reported_and_leaves_no_partial_file(cli, monkeypatch, tmp_path):
    def fail_during_write(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(store, "save_tensors", fail_during_write)
        message = cli.error("run", "--model", "toy", "--data", "blobs", "--folds", 1)
    assert f"No space left on device: '{tmp_path / 'cache'}" in message
    assert not list(tmp_path.rglob("*.safetensors"))


def test_rebuilds_corrupt_cache_entries(toy, tmp_path):
    expected = read_probabilities(toy())
    shutil.rmtree("runs")
    for path in (tmp_path / "cache").rglob("*.*"):
        if path.suffix in (".npy", ".npz", ".safetensors"):
            path.write_bytes(path.read_bytes()[:100])
    assert (read_probabilities(toy()) == expected).all()


class FileCreatingPickle:
    def __reduce__(self):
        return Path.touch, (Path("unpickled").resolve(),)


def test_loading_weights_executes_no_code(toy):
    torch.save({"conv1.weight": FileCreatingPickle()}, "w.pth")
    for model in ("resnet18", "squeezenet"):
        with pytest.raises(uqbench.UqbenchError, match="does not hold weights"):
            toy(model=model, settings={"model.weights": "w.pth"})
    assert not Path("unpickled").exists()


def make_npz_bytes():
    np.savez_compressed("seed.npz", images=np.arange(50))
    return Path("seed.npz").read_bytes()


# For each format, a function that returns the bytes of a valid file, and one that reads a path.
READERS = {
    "annotation": (lambda: create_annotation_xml(1, READINGS), read_annotation),
    "slice": (lambda: create_ct_dicom(2, 0)[:1500], lambda path: read_rescaled(File(path.name, path))),
    "picture": (lambda: create_ct_dicom(2, 0), lambda path: read_picture(path.read_bytes(), path.name)),
    "predictions": (
        lambda: b'id,group,label,p_a,p_b,fold\n1,"x",a,0.5,0.5,0\n2,y,b,1e-1,90%,1\n',
        case_table.read_case_table,
    ),
    "arrays": (make_npz_bytes, lambda path: read_arrays(path, ["images"])),
    "zip": (lambda: make_zip_bytes({"a/b.png": b"12345"}), lambda path: [file.read() for file in zip_members(path)]),
}


@pytest.mark.parametrize("reader", READERS)
def test_corrupt_file_is_read_or_named_in_error(reader, tmp_path):
    make_content, read_file = READERS[reader]
    valid_content = make_content()
    rng = random.Random(0)
    messages = []
    for attempt in range(300):
        content = bytearray(valid_content)
        for _ in range(rng.randint(1, 4)):
            offset = rng.randrange(min(len(content), 1200))
            replacement = rng.choice([rng.randbytes(1), b"9", b",", b"\n", b"-"])
            replaced_length = rng.choice([1, 1, 1, 0, 8])
            content[offset : offset + replaced_length] = replacement
        path = tmp_path / f"fuzzed{attempt}"
        path.write_bytes(content)
        try:
            read_file(path)
        except uqbench.UqbenchError as error:
            messages.append(str(error))
    assert len(messages) > 20
    assert all("fuzzed" in message for message in messages)
