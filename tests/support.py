"""Helpers that several test modules share."""

import contextlib
import csv
import dataclasses
import http.server
import io
import tempfile
import threading
import urllib.parse
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from scipy import ndimage

from uqbench.config.run_config import make_dataset_config, make_run_config
from uqbench.data import Acquisition, Dataset, InputSpec, prepare, store
from uqbench.data.input_spec import apply_input_spec
from uqbench.data.split import make_split
from uqbench.pipeline.engine import Engine
from uqbench.scoring import Rows
from uqbench.training.device import select_device

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA_DIRECTORY = ROOT.parent / "shared" / "data"
requires_real_data = pytest.mark.skipif(
    not SHARED_DATA_DIRECTORY.is_dir(), reason="the real images are not beside the checkout"
)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_probabilities(result):
    """Return the probabilities `[cases, classes]` in the predictions.csv of a run."""
    rows = read_csv(result.run_dir / "predictions.csv")
    return np.array([[float(value) for name, value in row.items() if name.startswith("p_")] for row in rows])


def make_rows(class_probabilities, labels, uncertainty=None, groups=None, **fields):
    """Return `Rows`. By default each case is its own group, and its uncertainty is 1 minus its confidence."""
    class_probabilities = np.array(class_probabilities, float)
    uncertainty = 1 - class_probabilities.max(1) if uncertainty is None else np.array(uncertainty)
    groups = np.arange(len(class_probabilities)) if groups is None else np.unique(groups, return_inverse=True)[1]
    return Rows(class_probabilities, np.array(labels), uncertainty, groups, **fields)


def make_prepared_dataset(cases, images=None, classes=("a", "b")):
    """Prepare a dataset below the working directory. By default its images are uniform noise."""
    if images is None:
        images = np.random.default_rng(0).integers(0, 255, (len(cases), 28, 28), dtype=np.uint8)
    directory = Path(tempfile.mkdtemp(dir="."))
    store.write_dataset(Dataset(cases=cases, images=images, classes=classes, size=28), "test", directory)
    return store.read_dataset(directory)


def build_engine_and_fold(uq="softmax", settings=None, model="toy", data="blobs"):
    """Return a CPU engine for a one-fold split, and that fold."""
    plan = make_run_config(model, uq, data, {"split.folds": 1, **(settings or {})})
    dataset, _ = prepare.load_dataset(plan, None, False)
    engine = Engine(plan, dataset, make_split(dataset, plan.split), select_device("cpu", plan.train.precision))
    return engine, engine.make_fold(0, Path(tempfile.mkdtemp(dir=".")))


class LoopbackServer(http.server.ThreadingHTTPServer):
    """An HTTP server on a free loopback port.

    answer: maps a path and a query to the response's body, an error status, or None for 404.
    requests: the path, query and Range header of each request received.
    faults: one fault for each of the next responses: "busy" (503), "garbage" (another body), "cut" (half the body)
        or None.
    ranges: whether the server supports range requests.
    """

    def __init__(self, get_response):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.get_response = get_response
        self.requests = []
        self.faults = []
        self.supports_ranges = True
        self.url = f"http://127.0.0.1:{self.server_port}"


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    server: LoopbackServer

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        range_header = self.headers.get("Range")
        self.server.requests.append((url.path, query, range_header))
        fault = self.server.faults.pop(0) if self.server.faults else None
        is_blocked = self.headers["User-Agent"].startswith("python-requests")  # Zenodo blocks this user agent.
        body = 403 if is_blocked else self.server.get_response(url.path, query)
        if fault == "busy":
            return self.send_error(503)
        if body is None or isinstance(body, int):
            return self.send_error(body or 404)
        if fault == "garbage":
            body = b"<html>Maintenance</html>"
        status = 200
        if range_header and self.server.supports_ranges:
            first_byte, last_byte = range_header.removeprefix("bytes=").split("-")
            if int(first_byte) >= len(body):
                return self.send_error(416)
            stop_index = int(last_byte) + 1 if last_byte else None
            body = body[int(first_byte) : stop_index]
            status = 206
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_on_loopback(get_response) -> Iterator[LoopbackServer]:
    """Run a `LoopbackServer` in a thread for the duration of the block."""
    with LoopbackServer(get_response) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def load_prepared_dataset(name, root=None, settings=None, transforms=()):
    """Prepare and return the registered dataset `name`."""
    return prepare.load_dataset(make_dataset_config(name, settings, transforms), root, False)[0]


def convert_scan(scan, size, display):
    """Return the cube of edge length `size` that a run with `display` makes from `scan`."""
    spec = InputSpec((size,) * 3, dataclasses.replace(display, centred=scan.centred), Acquisition())
    return next(apply_input_spec(spec, [scan], (), scan.name).decoded.images())


def save_image(path, pixels, **arguments):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **arguments)


def make_texture(seed, size=64):
    """Return a tissue-like uint8 image with detail at several scales. Each `seed` gives an unrelated image."""
    rng = np.random.default_rng(seed)
    field = sum(width * ndimage.gaussian_filter(rng.normal(size=(size, size)), width) for width in (1, 2, 4))
    return (rng.uniform(80, 170) + rng.uniform(30, 70) * field).clip(0, 255).astype(np.uint8)


def make_zip_bytes(members):
    """Return the bytes of a zip file. `members` maps names to contents."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, body in members.items():
            archive.writestr(name, body)
    return content.getvalue()


def compute_within_fold_auroc(labels, scores, folds):
    """Return the mean of scikit-learn's AUROC in each fold, weighted by the fold's positive-negative pairs."""
    from sklearn.metrics import roc_auc_score

    labels = np.array(labels, bool)
    scores = np.array(scores, float)
    folds = np.array(folds)
    fold_masks = [folds == fold for fold in np.unique(folds)]
    fold_masks = [mask for mask in fold_masks if 0 < labels[mask].mean() < 1]
    pair_counts = [labels[mask].sum() * (~labels[mask]).sum() for mask in fold_masks]
    return np.average([roc_auc_score(labels[mask], scores[mask]) for mask in fold_masks], weights=pair_counts)


def make_dicom_bytes(pixels, photometric_interpretation="MONOCHROME2", **elements):
    """Return the bytes of a 16-bit DICOM file. `elements` maps DICOM keywords to values."""
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.CTImageStorage
    file.set_pixel_data(pixels, photometric_interpretation, 16)
    for name, value in elements.items():
        setattr(file, name, value)
    content = io.BytesIO()
    file.save_as(content, enforce_file_format=True)
    return content.getvalue()
