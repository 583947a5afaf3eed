"""Decodes the cases of a manifest into a dataset."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from uqbench.config.input_options import ColumnOptions, FileOptions, FolderOptions, TableOptions, format_setting
from uqbench.data import input_spec
from uqbench.data.columns import is_impersonal
from uqbench.data.contract import Case, Dataset, Source
from uqbench.data.decoding import Decoded, decode
from uqbench.data.input_spec import InputSpec
from uqbench.data.manifest import channels, classes, directory, grouping, input_size, masks
from uqbench.data.manifest.model import Manifest, ManifestCase
from uqbench.data.scans import Cubes, decode_scans
from uqbench.io.intensity import Display, Range
from uqbench.task.geometry import Augmentation
from uqbench.util.errors import UqbenchError

_EXCLUSION_NOTES = {directory.NOT_AN_IMAGE: "not images", directory.MASK: "masks of other images"}
_WINDOW = re.compile(r"\s*(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*,\s*(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*")


def load_manifest(manifest: Manifest, source: Source, options: FolderOptions | TableOptions) -> Dataset:
    """Decode the files of a manifest, and return their dataset.

    manifest: the result of `scan_directory` or `scan_table`. Its patients, exclusions and decisions are completed.
    source: the dataset's source. If it has `like`, the files are converted by that run's `InputSpec`.
    options: the dataset's `data.*` settings.
    """
    # Labels are checked before anything is decoded.
    classes.resolve_classes(dataclasses.replace(manifest, decisions=[]), options, source.like)
    size = input_size.select_input_size(manifest, source, options)
    decoded = _decode_cases(manifest, source, options, size)
    if options.masks == "auto" and not manifest.is_declared and _exclude_label_maps(manifest, decoded):
        decoded = _decode_cases(manifest, source, options, size)
    decoded_indices = {image_info.index for image_info in decoded.found}
    if not decoded_indices:
        raise UqbenchError(f"{manifest.origin} holds no image.")
    empty_files = [case.file for index, case in enumerate(manifest.cases) if index not in decoded_indices]
    manifest.exclude(empty_files, "ignored", "DICOM with no image")
    manifest.cases = [manifest.cases[image_info.index] for image_info in decoded.found]

    traits = _resolve_traits_and_patients(
        manifest, source, options, [image_info.patient for image_info in decoded.found]
    )
    if isinstance(decoded, Cubes) and decoded.display.centred:  # The lesions of one scan stay together.
        for case, scan_digest in zip(manifest.cases, decoded.scans, strict=True):
            case.patient = case.patient or (f"scan {scan_digest}" if scan_digest else None)
    is_training = _compute_training_mask(manifest.cases, source, [image_info.meta for image_info in decoded.found])
    if not source.like:
        _fit_windows(manifest, decoded, is_training, source, options)
    _record_display_decisions(manifest, decoded, size)
    cases = [
        Case(
            case.scan.name,
            case.label,
            case.patient,
            case.split,
            meta={**case.meta, **image_info.meta} if case.meta else image_info.meta,
            digest=image_info.digest,
            thumbnail=image_info.thumbnail,
            measurements=measurements,
        )
        for case, image_info, measurements in zip(
            manifest.cases, decoded.found, _list_measurements(decoded, options), strict=True
        )
    ]
    exclusion_counts = manifest.summarize()["excluded"]
    notes = [
        f"Files skipped as {text}: {exclusion_counts[key]}."
        for key, text in _EXCLUSION_NOTES.items()
        if key in exclusion_counts
    ]
    return Dataset(
        cases=cases,
        images=decoded.images(),
        size=size,
        volume=manifest.is_volume,
        augmentation=_make_augmentation(options),
        display=decoded.display,
        acquisition=input_spec.infer_acquisition(decoded, manifest.channel_names, is_training),
        nested_copies=exclusion_counts.get(directory.NESTED_COPY, 0),
        notes=[*notes, *manifest.notes, *decoded.notes],
        manifest=manifest,
        **traits,
    )


def attach_arrays(
    manifest: Manifest, arrays: Iterable[np.ndarray], source: Source, options: ColumnOptions, **fields: Any
) -> Dataset:
    """Return the dataset of a manifest whose images are already arrays.

    manifest: the result of `scan_rows`.
    arrays: the image of each of its cases, in order.
    source: the dataset's source.
    options: the dataset's `data.*` settings.
    fields: other fields of `Dataset`.
    """
    traits = _resolve_traits_and_patients(manifest, source, options, [None] * len(manifest.cases))
    cases = [Case(case.scan.name, case.label, case.patient, case.split, meta=case.meta) for case in manifest.cases]
    return Dataset(cases=cases, images=arrays, **traits, **fields)


def _resolve_traits_and_patients(
    manifest: Manifest, source: Source, options: FolderOptions | ColumnOptions, header_ids: Sequence[str | None]
) -> dict[str, Any]:
    """Complete the patients of `manifest`, and return the fields of `Traits` that it decides."""
    traits = classes.resolve_classes(manifest, options, source.like)
    try:
        grouping.assign_patients(manifest, options, header_ids)
    except UqbenchError:
        if source.needs_labels:  # Nothing is fitted on another set, so no patient can leak.
            raise
    meta_keys = [name for name, role in manifest.column_roles.items() if role == "metadata"]
    return traits | {
        "decisions": manifest.decisions,
        "private": [key for key in meta_keys if not is_impersonal(key)],
        "titles": {key: manifest.column_titles.get(key, key) for key in meta_keys},
    }


def _decode_cases(manifest: Manifest, source: Source, options: FileOptions, size: int) -> Decoded | Cubes:
    """Decode the cases of `manifest`: as the run `source.like` did if there is one, and otherwise by `options`."""
    scans = [case.scan for case in manifest.cases]
    if source.like:
        spec = InputSpec.from_traits(source.like, (size,) * (3 if source.like.volume else 2))
        if options.fourth_axis != "refuse":
            spec = dataclasses.replace(spec, display=dataclasses.replace(spec.display, frames=options.fourth_axis))
        if manifest.is_volume != spec.is_volume:
            contents = {True: "volumes", False: "no volumes"}
            raise UqbenchError(
                f"{manifest.origin} holds {contents[manifest.is_volume]}, and the run's data hold "
                f"{contents[spec.is_volume]}."
            )
        converted = input_spec.apply_input_spec(spec, scans, manifest.channel_names, manifest.origin)
        if source.needs_labels and converted.mismatches:
            raise UqbenchError(
                f"{manifest.origin}: {converted.mismatches[0]} Convert its files, or give their intensity window "
                "as --set sets.window=LOW,HIGH."
            )
        manifest.notes += converted.notes
        return converted.decoded

    if 0 < options.shorter < size:
        raise UqbenchError(f"data.shorter must be at least the size of the crop, {size}.")
    _parse_windows(options.window)
    fit = "pad" if options.fit == "auto" else options.fit
    display = Display(fit, None if options.window.lower() == "file" else {}, options.filter, options.shorter)
    if source.display:
        display = dataclasses.replace(display, units=source.display.units, reader_version=source.display.reader_version)
    if not manifest.is_volume:
        return decode([[files[0] for files in scan.channels] for scan in scans], size, display=display)
    display = dataclasses.replace(
        display,
        fit="pad" if options.spacing and fit == "stretch" else fit,  # Stretching would ignore the spacing.
        spacing=source.display.spacing if source.display else options.spacing,
        series=channels.get_series_words(options),
        frames=options.fourth_axis,
    )
    return decode_scans(scans, size, display, _compute_training_mask(manifest.cases, source))


def _exclude_label_maps(manifest: Manifest, decoded: Decoded | Cubes) -> bool:
    """Exclude from `manifest` the masks that only their values identify, and return whether there were any."""
    indices = {image_info.index for image_info in decoded.found if image_info.is_label_map}
    if not indices or len(indices) > masks.MAX_MASKS_PER_IMAGE * (len(decoded.found) - len(indices)):
        return False
    if manifest.from_table:
        raise UqbenchError(
            f"{manifest.origin} lists {manifest.cases[min(indices)].file} as an image, and it has the values of a "
            f"mask, as do {len(indices)} of its {len(manifest.cases)} files. If they are images, give "
            f"{format_setting('masks', 'none')}."
        )
    manifest.exclude((manifest.cases[index].file for index in sorted(indices)), "mask", directory.MASK)
    manifest.cases = [case for index, case in enumerate(manifest.cases) if index not in indices]
    return True


def _compute_training_mask(
    cases: Sequence[ManifestCase], source: Source, file_metas: Iterable[Mapping[str, Any]] | None = None
) -> list[bool]:
    """Return for each case whether a window or spacing may be fitted on it."""
    held_out = set(source.held_out)
    return [
        case.split in (None, "train")
        and not (held_out and any((key, str(value)) in held_out for key, value in {**case.meta, **meta}.items()))
        for case, meta in zip(cases, file_metas or itertools.repeat({}), strict=False)
    ]


def _parse_windows(text: str) -> list[Range]:
    """Return the windows of `data.window`: none, one for all values, or one for each channel."""
    if text.lower() in ("auto", "file"):
        return []
    matches = list(map(_WINDOW.fullmatch, text.split(";")))
    windows = [(float(match[1]), float(match[2])) for match in matches if match]
    if len(windows) < len(matches) or any(low >= high for low, high in windows):
        raise UqbenchError(f"data.window must be LOW,HIGH such as -1000,400, or auto or file, not {text!r}.")
    return windows


def _fit_windows(
    manifest: Manifest, decoded: Decoded | Cubes, is_training: Sequence[bool], source: Source, options: FileOptions
) -> None:
    """Set the windows of `decoded`: from `data.window`, from `source.display`, or fitted on the training cases."""
    windows = _parse_windows(options.window)
    window = windows[0] if windows else None
    if len(windows) > 1:
        if not manifest.is_volume or len(windows) != next(decoded.images()).shape[-1]:
            raise UqbenchError(
                f"data.window has {len(windows)} windows. Give one, or one for each channel of a volume."
            )
        windows_by_name = {f"channel {number}": limits for number, limits in enumerate(windows, 1)}
        decoded.display = dataclasses.replace(decoded.display, windows=windows_by_name)
    elif source.display:
        decoded.display = dataclasses.replace(decoded.display, windows=source.display.windows)
    elif options.window.lower() != "file":
        decoded.share_windows(window, is_training)
    if window and not decoded.display.windows:
        raise UqbenchError(f"data.window is for CT, 16-bit and float images, and {manifest.origin} has none.")


def _record_display_decisions(manifest: Manifest, decoded: Decoded | Cubes, size: int) -> None:
    """Add to the decisions of `manifest` how its files became the model's input."""
    display = decoded.display
    decisions = manifest.decisions
    windows = display.windows or {}
    if manifest.is_volume:
        if display.centred or display.fit != "stretch":
            position = " around its centre or mask" if display.centred else ""
            method = f"of {display.spacing:g} mm{position} (data.spacing)"
        else:
            method = "by stretching"
        decisions.append(f"Each case is a volume (data.kind), and becomes a cube of {size} voxels {method}.")
        if len(manifest.channel_names) > 1:
            decisions.append(f"Its channels are {', '.join(manifest.channel_names)} (data.series).")
    for scale, (low, high) in windows.items():
        subject = f"The values of {scale}" if manifest.is_volume else f"High-bit-depth {scale} values"
        subject = "CT, in Hounsfield units," if scale == "CT" else subject
        decisions.append(f"{subject} go from black at {low:g} to white at {high:g} in all files (data.window).")
    if manifest.is_volume and len(windows) < next(decoded.images()).shape[-1]:
        decisions.append("A channel with no such window is scaled in each volume alone, as suits MR (data.window).")


def _list_measurements(decoded: Decoded | Cubes, options: FileOptions) -> list[Any]:
    """Return each case's `measurements`, without those of the window or spacing that `options` fix."""
    fixed_keys = {"spacing"} if options.spacing else set()
    if options.window.lower() != "auto":
        fixed_keys |= {"scale", "span", "requested_window", "channel_spans"}
    return [
        {key: value for key, value in case.items() if key not in fixed_keys} or None
        for case in decoded.list_measurements()
    ]


def _make_augmentation(options: FileOptions) -> Augmentation:
    return Augmentation(
        options.degrees,
        flip_horizontal=options.flips != "none",
        flip_vertical=options.flips in ("both", "all"),
        tilt=min(options.degrees, Augmentation.degrees),
        flip_depth=options.flips == "all",
        swap_axes=options.flips == "all",
    )
