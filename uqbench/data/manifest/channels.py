"""Decides which files make up each volume, and names its channels."""

import collections
import posixpath
import re
from collections.abc import Sequence

from uqbench.config.input_options import VolumeOptions, format_setting
from uqbench.data.input_spec import get_channel_key
from uqbench.data.manifest import masks
from uqbench.data.scans import Scan
from uqbench.io.archives import File
from uqbench.io.series import Frame, by_series, chosen_series, read_frames
from uqbench.io.volumes import read_grid
from uqbench.util.errors import UqbenchError
from uqbench.util.parallel import parallel_map

MIN_SLICE_COUNT = 8
"""A shorter series is as likely to be a manual selection of slices, each of which is a case."""
_PROBE_COUNT = 200
_MAX_RASTERS_PER_VOLUME = 20
"""With this many raster images for each volume file or more, the volumes are ignored."""
_RASTER_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
_SEQUENCE = re.compile(
    r"t1[a-z]{0,4}|t2[a-z]{0,4}|flair|adc|dwi|hbv|pdw?|swi|stir|ct|ctres|pet|suv|arterial|venous|portal|delayed"
)
_CHANNEL_NUMBER = re.compile(r"00(?:0\d|1[0-5])")
_BIDS_DATA_TYPES = ("anat", "dwi", "pet", "perf")
_SEPARATORS = re.compile(r"[ _.-]+")


def is_dicom_file(file: File) -> bool:
    """Return whether an image or volume file is DICOM."""
    return not file.is_volume() and file.suffix not in _RASTER_SUFFIXES


def is_volume_file(file: File) -> bool:
    """Return whether `file` holds a whole volume, also as multi-frame DICOM, and not one slice."""
    try:
        if file.is_volume():
            return min(read_grid([file]).shape) > 1
        return is_dicom_file(file) and len(read_frames(file)) > 1
    except UqbenchError:
        return file.is_volume()


def is_series(files: Sequence[File]) -> bool:
    """Return whether DICOM `files` are slices of a volume, and not single images such as the views of a mammogram."""
    return sum(bool(frame.orientation) for file in files[:_PROBE_COUNT] for frame in read_frames(file)) > 1


def contains_volumes(options: VolumeOptions, files: Sequence[File], origin: object) -> bool:
    """Return whether the cases among `files` are volumes. DICOM slices are, if most series are complete."""
    if options.kind != "auto":
        return options.kind == "volumes"
    volume_count = sum(map(File.is_volume, files))
    raster_count = sum(file.suffix in _RASTER_SUFFIXES for file in files)
    if raster_count and volume_count > raster_count / _MAX_RASTERS_PER_VOLUME:
        raise UqbenchError(
            f"{origin} holds {volume_count} volumes and {raster_count} images. Give --set data.kind=volumes, or images."
        )
    if volume_count or raster_count:
        return not raster_count and any(map(is_volume_file, filter(File.is_volume, files)))
    try:
        probed_series = by_series([frame for frame in _read_all_frames(files[:_PROBE_COUNT]) if frame.orientation])
        all_series = by_series(_read_all_frames(files)) if any(series[1:] for series in probed_series) else []
    except UqbenchError:  # Decoding them as images reports every unreadable file.
        return False
    stacks = [
        series
        for series in all_series
        if len({frame.position for frame in series}) >= MIN_SLICE_COUNT or series[-1].number > 0
    ]
    spans_directories = any(len({tuple(frame.file.folders) for frame in stack}) > 1 for stack in stacks)
    return not spans_directories and sum(map(len, stacks)) > sum(map(len, all_series)) / 2


def get_series_words(options: VolumeOptions) -> Sequence[str]:
    """Return the words of `data.series` that select channels."""
    return () if options.series == ("each",) else options.series


def select_series(files: Sequence[File], words: Sequence[str], origin: object) -> list[list[File]]:
    """Return the files of each channel, from the DICOM `files` of one study."""
    return _select_series_files([frame for file in files for frame in read_frames(file)], words, origin)


def _select_series_files(frames: Sequence[Frame], words: Sequence[str], origin: object) -> list[list[File]]:
    """Return the files of each channel that `words` select from `frames`, ignoring any series that is a mask."""
    all_series = by_series(frames)
    if len(all_series) > 1:
        scans = [series for series in all_series if not masks.are_masks(_list_files(series))]
        frames = [frame for series in scans or all_series for frame in series]
    return list(map(_list_files, chosen_series(frames, words, origin)))


def group_dicom_files(files: Sequence[File], options: VolumeOptions) -> list[Scan]:
    """Return a scan for each study among `files`, or with `data.series=each` for each series."""
    studies = collections.defaultdict(list)
    all_frames = _read_all_frames(files)
    if options.series == ("each",):
        all_frames = [frame for series in by_series(all_frames, skip_auxiliary=True) for frame in series]
    for frame in all_frames:
        identifier = frame.study if frame.study and options.series != ("each",) else frame.series
        studies[frame.patient, identifier, *frame.file.folders[:-2]].append(frame)
    scans = []
    for frames in studies.values():
        origin = posixpath.commonpath([str(frame.file) for frame in frames])
        channels = _select_series_files(frames, get_series_words(options), origin)
        scans.append(Scan(channels[0][0].name, channels))
    return scans


def list_ungrouped_scans(files: Sequence[File], options: VolumeOptions) -> list[Scan]:
    """Return a scan for each volume file and each DICOM series among `files`."""
    scans = [Scan(file.name, [[file]]) for file in files if file.is_volume()]
    return scans + group_dicom_files(list(filter(is_dicom_file, files)), options)


def group_volume_files(
    files: Sequence[File], options: VolumeOptions, *, class_depth: int = -1, is_one_case: bool = False
) -> tuple[list[Scan], list[str]]:
    """Return the scans that NIfTI, NRRD or MetaImage `files` make up, and the names of their channels.

    Files are one case's channels if their paths differ only in a sequence's name, such as `flair`, or in nnU-Net's
    channel number. The directories down to `class_depth` name no channel, since a class may be called `T1`.
    `is_one_case` says that a table's row names all of `files`.
    """
    words = [word.casefold() for word in get_series_words(options)]
    single_scans = [Scan(file.name, [[file]]) for file in files]
    if options.series and not words:
        return single_scans, []
    paths = [_split_path(file) for file in files]
    tokens = [_find_channel_token(path, words, class_depth) for path in paths]
    short_paths = [[*path[:-1], _drop_sequence_entities(path[-1])] for path in paths]
    if len(set(map(str, short_paths))) == len(paths):  # Otherwise those entities distinguish two scans of a sequence.
        paths = short_paths
    files_by_case: dict[object, dict[str, File]] = collections.defaultdict(dict)
    for file, path, token in zip(files, paths, tokens, strict=True):
        if token:
            case_files = files_by_case[_get_case_key(path, token, class_depth)]
            if (other_file := case_files.setdefault(token, file)) != file:
                raise UqbenchError(f"{other_file} and {file} are both the channel {token!r} of one case.")

    if not words:
        words = sorted(set(filter(None, tokens)))
        is_numbered = any(map(str.isdecimal, words))
        # Numbered scans, as in pancreas_0001, are no channels: those start at 0000 and are fewer than the cases.
        are_numbered_scans = is_numbered and (
            words[0] != "0000" or (len(files_by_case) < len(words) and not is_one_case)
        )
        grouped_count = sum(len(case_files) for case_files in files_by_case.values() if len(case_files) > 1)
        if are_numbered_scans or grouped_count <= len(files) / 2:
            return single_scans, []
        if None in tokens:
            raise UqbenchError(
                f"{files[tokens.index(None)]} is none of the channels {', '.join(words)} that other files are named "
                f"for. To leave it out, give {format_setting('series', ','.join(words))}."
            )
    if not files_by_case:
        raise UqbenchError(f"No file beside {files[0]} is named for the channel {words[0]!r}.")
    for case_files in files_by_case.values():
        if missing_words := [word for word in words if word not in case_files]:
            raise UqbenchError(
                f"The case of {next(iter(case_files.values()))} has no file for the channel {missing_words[0]!r}. "
                "data.series names the channels, and data.series=each makes every file a case."
            )
    scans = [
        Scan(case_files[words[0]].name, [[case_files[word]] for word in words]) for case_files in files_by_case.values()
    ]
    return scans, words


def _split_path(file: File) -> list[list[str]]:
    """Return the words of each directory of `file`, and last those of its stem."""
    return [_SEPARATORS.split(name) for name in file.name[: -len(file.suffix)].casefold().split("/")]


def _drop_sequence_entities(stem: list[str]) -> list[str]:
    """Return the words of a BIDS `stem` without `acq-` and `rec-`, whose values differ between a case's channels."""
    indices = {index for index, word in enumerate(stem) if word in ("acq", "rec") and stem[0] == "sub"}
    return [word for index, word in enumerate(stem) if not indices & {index, index - 1}]


def _find_channel_token(path: Sequence[Sequence[str]], words: Sequence[str], class_depth: int) -> str | None:
    """Return the last word of `path` that names a channel, which is one of `words` if there are any."""
    *directories, stem = path
    candidates = [*reversed(stem), *(name[0] for name in reversed(directories[class_depth + 1 :]) if len(name) == 1)]
    if not words:
        if _CHANNEL_NUMBER.fullmatch(stem[-1]):
            return stem[-1]
        return next(filter(_SEQUENCE.fullmatch, candidates), None)
    # A word of data.series may have several parts, as in t1_post.
    text = f" {' '.join(stem)} "
    if long_words := [word for word in words if f" {_SEPARATORS.sub(' ', word)} " in text and _SEPARATORS.search(word)]:
        return max(long_words, key=len)
    word_by_key = {get_channel_key(word): word for word in words}
    for index, candidate in enumerate(candidates):
        word = candidate if candidate in words else word_by_key.get(get_channel_key(candidate))
        if word and (index == 0 or not candidate.isdecimal()):
            return word
    return None


def _get_case_key(path: Sequence[Sequence[str]], token: str, class_depth: int) -> tuple[tuple[str, ...], ...]:
    """Return `path` without the words that name its channel."""
    *directories, stem = path
    if token.isdecimal():
        return (*map(tuple, directories), tuple(stem[:-1]))
    channel_keys = {*map(get_channel_key, _SEPARATORS.split(token)), "mr", "mri"}
    if len(stem) > 1 and stem[-2] == token and _SEQUENCE.fullmatch(stem[-1]):
        stem = stem[:-1]  # The channel `mr` may go on to name its sequence.
    names = [name for name in directories[class_depth + 1 :] if not (len(name) == 1 and name[0] in _BIDS_DATA_TYPES)]
    inner = [tuple(word for word in name if get_channel_key(word) not in channel_keys) for name in (*names, stem)]
    return (*map(tuple, directories[: class_depth + 1]), *filter(None, inner))


def _read_all_frames(files: Sequence[File]) -> list[Frame]:
    return [frame for frames in parallel_map(read_frames, files, "Reading DICOM headers") for frame in frames]


def _list_files(frames: Sequence[Frame]) -> list[File]:
    return list(dict.fromkeys(frame.file for frame in frames))
