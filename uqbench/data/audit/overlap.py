"""Finds the patients and images that another dataset has in common with a run's dataset."""

import dataclasses
from pathlib import Path

import numpy as np

from uqbench.config import keys
from uqbench.data.audit.duplicates import find_connected_components, find_duplicates, find_equal_key_pairs
from uqbench.data.contract import apply_window
from uqbench.data.identifiers import get_id_key
from uqbench.data.store import PreparedDataset
from uqbench.data.thumbnails import THUMBNAIL_WIDTH
from uqbench.io.intensity import resize, to_uint8
from uqbench.util import cache, files


@dataclasses.dataclass(frozen=True)
class Overlap:
    """What some rows of another dataset have in common with a run's dataset. Each array has one entry for each row.

    patient_mask: whether the row's patient id occurs in the run's dataset.
    image_mask: whether the row's image has a duplicate in the run's dataset.
    unit_ids: equal for the rows that have a patient or an image in common with each other.
    """

    patient_mask: np.ndarray
    image_mask: np.ndarray
    unit_ids: np.ndarray


def find_overlap(
    run_data: PreparedDataset, used_rows: np.ndarray, other_data: PreparedDataset, other_rows: np.ndarray
) -> Overlap:
    """Return the overlap of `other_rows` of `other_data` with `used_rows` of `run_data`.

    The remaining rows of `run_data` were held out, so they cannot leak.
    """
    used_rows = np.unique(used_rows)

    def write_overlap(directory: Path) -> None:
        run_count = len(run_data.images)
        used_id_keys = set(_list_id_keys(run_data, used_rows)) - {None}
        other_id_keys = _list_id_keys(other_data, other_rows)
        pairs = find_duplicates(_concatenate_thumbnails(run_data, other_data, other_rows))
        clusters = find_connected_components(run_count + len(other_rows), pairs.exact, pairs.certain)
        other_clusters = clusters[run_count:]
        same_image_pairs = find_equal_key_pairs((other_clusters + 1).tolist())  # A key of 0 would match nothing.
        np.savez(
            directory / "overlap.npz",
            patients=[id_key in used_id_keys for id_key in other_id_keys],
            images=np.isin(other_clusters, clusters[used_rows]),
            units=find_connected_components(len(other_rows), find_equal_key_pairs(other_id_keys), same_image_pairs),
        )

    digests = [run_data.fingerprint, run_data.input_digest, other_data.fingerprint, other_data.input_digest]
    key = keys.make_stage_key("overlap", *digests, used_rows.tolist(), other_rows.tolist())
    with (
        cache.get_or_create_entry("data", key, write_overlap) as directory,
        np.load(directory / "overlap.npz") as arrays,
    ):
        return Overlap(arrays["patients"], arrays["images"], arrays["units"])


def _list_id_keys(data: PreparedDataset, rows: np.ndarray) -> list[str | None]:
    """Return the normalized patient id of each of `rows`, or None if it has no group."""
    groups = (data.columns["group"][row] for row in rows.tolist())
    return [get_id_key(group) if group else None for group in groups]


def _concatenate_thumbnails(
    run_data: PreparedDataset, other_data: PreparedDataset, other_rows: np.ndarray
) -> PreparedDataset:
    """Return `run_data` and `other_rows` of `other_data` as one dataset of grey thumbnails, for `find_duplicates`."""
    is_volume = run_data.traits.volume
    width = min(THUMBNAIL_WIDTH, *run_data.originals.shape[2:], *other_data.originals.shape[2:])
    cases = [(run_data, row) for row in range(len(run_data.images))]
    cases += [(other_data, row) for row in other_rows.tolist()]
    thumbnails = np.empty((len(cases), 3 if is_volume else 1, width, width), np.uint8)
    for index, (data, row) in enumerate(cases):
        channels = apply_window(data.originals[row], data.originals_window)
        planes = channels if is_volume else [channels.mean(0)]
        thumbnails[index] = [resize(to_uint8(255 * plane), width) for plane in planes]
    fingerprint = files.digest(
        run_data.fingerprint, other_data.fingerprint, other_data.input_digest, other_rows.tolist()
    )
    return dataclasses.replace(
        run_data,
        traits=dataclasses.replace(run_data.traits, augmented=False),
        columns={"digest": [data.columns["digest"][row] for data, row in cases]},
        images=thumbnails,
        fingerprint=fingerprint,
        originals=thumbnails,
        originals_window=(0, 255),
    )
