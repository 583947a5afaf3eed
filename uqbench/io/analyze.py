"""Analyze 7.5 and NIfTI volumes that are a pair of files, .hdr and .img, through nibabel."""

import math

import numpy as np

from uqbench.io.archives import File
from uqbench.io.grid import VolumeHeader, create_grid
from uqbench.io.imports import import_reader_library
from uqbench.io.nifti import RAS_TO_LPS


def read_analyze_header(file: File) -> VolumeHeader:
    """Read the geometry of the .hdr `file` with nibabel."""
    if file.member:
        raise ValueError("its voxels are in another file, so its zip must be unpacked")
    image = import_reader_library("nibabel").load(file.path)
    grid = create_grid(image.shape[:3], image.affine[:3, 3] * RAS_TO_LPS, image.affine[:3, :3].T * RAS_TO_LPS)
    return VolumeHeader(grid, math.prod(image.shape[3:]), lambda: np.asarray(image.dataobj).T.reshape(-1, *grid.shape))
