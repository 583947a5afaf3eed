"""Selects the edge length that the user's files are resized to."""

import contextlib
import math
import statistics

from uqbench.config.input_options import FileOptions
from uqbench.data.contract import Source
from uqbench.data.manifest.model import Manifest
from uqbench.io.images import read_image_file
from uqbench.util.errors import UqbenchError

_VOLUME_SIZE = 64
_EXTRA_SET_IMAGE_SIZE = 128
"""For an evaluation set of a run whose own dataset has no `data.size`."""
_SIZE_MULTIPLE = 32
"""The total stride of most backbones."""
_MAX_SAMPLE_SIZE = 15


def select_input_size(manifest: Manifest, source: Source, options: FileOptions) -> int:
    """Return the edge length for the cases of `manifest`. If it is derived from the images, record the decision.

    It is `options.size`, or else the images' median longer edge, rounded up, and limited to `options.size_range`.
    """
    low, high = options.size_range
    if low > high:
        raise UqbenchError(f"data.size_range must be LOW,HIGH with LOW <= HIGH, such as 64,224; got {low},{high}.")
    if options.size:
        return options.size
    if manifest.is_volume:
        return _VOLUME_SIZE
    if source.like:
        return _EXTRA_SET_IMAGE_SIZE
    high = min(high, options.shorter or high)  # The crop cannot exceed the resized image.
    if low >= high or not (edge_lengths := _sample_edge_lengths(manifest)):
        return low
    median_length = statistics.median_high(edge_lengths)
    size = min(high, max(low, _SIZE_MULTIPLE * math.ceil(median_length / _SIZE_MULTIPLE)))
    if size != median_length:
        manifest.decisions.append(f"Images of about {median_length} px are resized to {size} px (data.size).")
    return size


def _sample_edge_lengths(manifest: Manifest) -> list[int]:
    """Return the longer edges of evenly spaced cases of `manifest`. Unreadable files are reported later."""
    edge_lengths = []
    for case in manifest.cases[:: max(1, math.ceil(len(manifest.cases) / _MAX_SAMPLE_SIZE))]:
        with contextlib.suppress(UqbenchError):
            if picture := read_image_file(case.scan.channels[0][0]):
                edge_lengths.append(max(picture.pixels.shape[:2]))
    return edge_lengths
