"""The public API for dataset plugins."""

from uqbench.data.columns import (
    column_names,
    is_impersonal,
    patient_column,
    side_of,
)
from uqbench.data.contract import Acquisition, Case, Dataset, Side, Source, Study, Traits, side_named
from uqbench.data.decoding import Decoded, Found, decode, drop_nested_copies, list_files, list_images
from uqbench.data.findings import listed_findings
from uqbench.data.input_spec import InputSpec
from uqbench.data.labels import (
    MOST_CLASSES,
    is_missing,
    likely_positive,
    named_positive,
)
from uqbench.data.manifest.directory import scan_directory
from uqbench.data.manifest.loading import attach_arrays, load_manifest
from uqbench.data.manifest.model import Exclusion, Manifest, ManifestCase
from uqbench.data.manifest.table import scan_table
from uqbench.data.manifest.table_rows import scan_rows
from uqbench.data.patients import is_like_an_id
from uqbench.data.scans import Cubes, Scan, decode_scans
from uqbench.io.archives import File, zip_members
from uqbench.io.arrays import read_arrays
from uqbench.io.grid import Volume
from uqbench.io.http import TCIA_URL, Fetcher, Refused
from uqbench.io.idc import IdcMirror
from uqbench.io.images import read_picture
from uqbench.io.intensity import Display, resize
from uqbench.io.pet import compute_suv_factor
from uqbench.io.pictures import Picture, pixel_digest
from uqbench.io.series import Frame, by_series, chosen_series, read_frames
from uqbench.io.slices import read_dicom_header, read_rescaled
from uqbench.io.table import WORKBOOKS, NoHeaderError, Row, column_name, read_table, write_table
from uqbench.io.volumes import read_volumes
from uqbench.task.geometry import Augmentation
from uqbench.task.labels import findings_in, findings_label
from uqbench.util.files import staged
from uqbench.util.parallel import parallel_map

__all__ = [
    "MOST_CLASSES",
    "TCIA_URL",
    "WORKBOOKS",
    "Acquisition",
    "Augmentation",
    "Case",
    "Cubes",
    "Dataset",
    "Decoded",
    "Display",
    "Exclusion",
    "Fetcher",
    "File",
    "Found",
    "Frame",
    "IdcMirror",
    "InputSpec",
    "Manifest",
    "ManifestCase",
    "NoHeaderError",
    "Picture",
    "Refused",
    "Row",
    "Scan",
    "Side",
    "Source",
    "Study",
    "Traits",
    "Volume",
    "attach_arrays",
    "by_series",
    "chosen_series",
    "column_name",
    "column_names",
    "compute_suv_factor",
    "decode",
    "decode_scans",
    "drop_nested_copies",
    "findings_in",
    "findings_label",
    "is_impersonal",
    "is_like_an_id",
    "is_missing",
    "likely_positive",
    "list_files",
    "list_images",
    "listed_findings",
    "load_manifest",
    "named_positive",
    "parallel_map",
    "patient_column",
    "pixel_digest",
    "read_arrays",
    "read_dicom_header",
    "read_frames",
    "read_picture",
    "read_rescaled",
    "read_table",
    "read_volumes",
    "resize",
    "scan_directory",
    "scan_rows",
    "scan_table",
    "side_named",
    "side_of",
    "staged",
    "write_table",
    "zip_members",
]
