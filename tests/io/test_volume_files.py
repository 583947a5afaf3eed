"""NIfTI and NRRD against nibabel and SimpleITK; masks; windows; and the reading of stored runs."""

import dataclasses
import gzip
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support import convert_scan
from volume_files import ORIGIN, SPACING, make_ct_values, make_itk_image, save_itk_volume, save_series

from uqbench import UqbenchError
from uqbench.data import Display, File, Scan, decode_scans, read_volumes, zip_members

RAS_TO_LPS = np.array([-1, -1, 1])


def list_files(path):
    return [File(child.name, child) for child in (sorted(path.iterdir()) if path.is_dir() else [path])]


def assert_agrees_with_nibabel(files, expected, millimetres=1):
    volumes = read_volumes(files, "channels" if np.prod(expected.shape[3:]) <= 16 else "first")
    expected_values = expected.get_fdata().T.reshape(-1, *volumes[0].grid.shape)[: len(volumes)]
    np.testing.assert_allclose([volume.values for volume in volumes], expected_values, rtol=1e-5, atol=1e-4)
    for index in ([0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]):
        expected_point = nibabel.affines.apply_affine(expected.affine, index) * RAS_TO_LPS * millimetres
        np.testing.assert_allclose(
            volumes[0].grid.index_to_point(np.array(index[::-1])), expected_point, rtol=1e-6, atol=1e-9
        )


def create_affine(rng, shear=0.0):
    matrix = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.3, 4, 3) * rng.choice([-1, 1], 3)
    return nibabel.affines.from_matvec(matrix + shear * rng.normal(size=(3, 3)), rng.uniform(-200, 200, 3))


def test_random_nifti_headers_agree_with_nibabel(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(150):
        header = rng.choice([nibabel.Nifti1Header, nibabel.Nifti2Header])(endianness=rng.choice(["<", ">"]))
        shape = (*rng.integers(2, 7, 3), *rng.integers(1, 3, rng.integers(3)))
        header.set_data_shape(shape)
        header.set_data_dtype(rng.choice(["u1", "i1", "i2", "u2", "i4", "i8", "f4", "f8"]))
        header.set_qform(create_affine(rng), int(rng.integers(5)))
        header.set_sform(create_affine(rng, rng.choice([0, 1e-4, 0.05])), int(rng.integers(5)))
        header["scl_slope"] = rng.choice([0, 1, np.nan, 2.5, -0.5])
        header["scl_inter"] = rng.choice([0, -1024, 5.5])
        if rng.random() < 0.2:
            header["pixdim"][0] = 0
        unit, millimetres = [("unknown", 1), ("mm", 1), ("micron", 1e-3), ("meter", 1e3)][rng.integers(4)]
        header.set_xyzt_units(unit, "sec")
        header["vox_offset"] = header.single_vox_offset
        content = header.binaryblock + bytes(4) + rng.integers(0, 100, shape).astype(header.get_data_dtype()).tobytes()
        path = tmp_path / f"{index}{rng.choice(['.nii', '.nii.gz'])}"
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
        assert_agrees_with_nibabel(list_files(path), nibabel.load(path), millimetres)


def test_nibabel_samples_match_loose_and_zipped(tmp_path):
    paths = [path for path in Path(nibabel.__file__).parent.glob("tests/data/*.nii*") if "dconn" not in path.name]
    assert len(paths) >= 6
    for path in paths:
        assert_agrees_with_nibabel(list_files(path), nibabel.load(path))
        shutil.copy(path, tmp_path)
    archive = Path(shutil.make_archive(str(tmp_path.with_name("nibabel")), "zip", tmp_path))
    for member in zip_members(archive):
        if member.is_volume():
            assert_agrees_with_nibabel([member], nibabel.load(tmp_path / member.name))


def test_reads_nifti_with_bad_suffix_offset_and_sform(tmp_path):
    content = bytearray(save_itk_volume(tmp_path / "a.nii", make_ct_values(0)).read_bytes())
    content[108:112] = bytes(4)
    content[280:328] = bytes(48)
    for name, data in (("b.nii.gz", content), ("c.NII", gzip.compress(content))):
        (tmp_path / name).write_bytes(data)
        [volume] = read_volumes(list_files(tmp_path / name))
        np.testing.assert_array_equal(volume.values, make_ct_values(0))
        np.testing.assert_allclose(volume.grid.origin, ORIGIN)


def test_rejects_wrong_gzip_checksum(tmp_path):
    for name in ("a.nii.gz", "a.nrrd"):
        sitk.WriteImage(make_itk_image(make_ct_values(0)), tmp_path / name, useCompression=True)
        content = bytearray((tmp_path / name).read_bytes())
        content[-6] ^= 1
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UqbenchError, match=f"{name}.*CRC"):
            read_volumes(list_files(tmp_path / name))


def test_random_nrrd_headers_give_the_same_scan(tmp_path):
    rng = np.random.default_rng(0)
    values = make_ct_values(0, shape=(3, 4, 5))
    spaces = {"LPS": [1, 1, 1], "right-anterior-superior": [-1, -1, 1], "left-anterior-superior": [1, -1, 1]}
    units = {"mm": 1, "cm": 10, "m": 1000, "um": 1e-3, "µm": 1e-3, "microns": 1e-3}
    for index in range(60):
        affine = create_affine(rng)
        space = rng.choice(list(spaces))
        unit = rng.choice(list(units))
        vectors = [f"({','.join(map(str, column * spaces[space] / units[unit]))})" for column in affine[:3].T]
        list_axis = int(rng.integers(4))
        stored = np.stack([values.T, -values.T], list_axis)
        endian = rng.choice(["little", "big"])
        data = stored.astype(">i2" if endian == "big" else "<i2").tobytes("F")
        encoding = rng.choice(["raw", "gzip"])
        data = gzip.compress(data) if encoding == "gzip" else data
        lines = [
            *("NRRD0004", "type: short", "dimension: 4", f"sizes: {' '.join(map(str, stored.shape))}"),
            *(f"space: {space}", f'space units: "{unit}" "{unit}" "{unit}"', f"space origin: {vectors[3]}"),
            f"space directions: {' '.join([*vectors[:list_axis], 'none', *vectors[list_axis:3]])}",
            *(f"endian: {endian}", f"encoding: {encoding}"),
        ]
        if rng.random() < 0.3:
            lines.append(f"data file: {index}.raw")
            (tmp_path / f"{index}.raw").write_bytes(data)
            data = b""
        path = tmp_path / f"{index}{'.nrrd' if data else '.nhdr'}"
        path.write_bytes("\n".join([*lines, "", ""]).encode() + data)
        volumes = read_volumes(list_files(path), "channels")
        np.testing.assert_array_equal([volume.values for volume in volumes], [values, -values])
        np.testing.assert_allclose(volumes[0].grid.origin, affine[:3, 3])
        np.testing.assert_allclose(volumes[0].grid.steps, affine[:3, :3].T[::-1])


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_reads_2d_4d_and_colour_files_from_zip(suffix, tmp_path):
    channels = np.stack([make_ct_values(seed) for seed in range(3)]).clip(0, 255).astype("u1")
    (tmp_path / "d").mkdir()
    sitk.WriteImage(make_itk_image(channels[0])[:, :, 0], tmp_path / "d" / f"a{suffix}")
    sitk.WriteImage(sitk.JoinSeries(list(map(make_itk_image, channels))), tmp_path / "d" / f"b{suffix}")
    sitk.WriteImage(sitk.Compose(list(map(make_itk_image, channels))), tmp_path / "d" / f"c{suffix}")
    members = zip_members(Path(shutil.make_archive(str(tmp_path / "z"), "zip", tmp_path / "d")))
    for member, expected in zip(members, (channels[:1, :1], channels, channels), strict=True):
        volumes = read_volumes([member], "channels")
        np.testing.assert_array_equal([volume.values for volume in volumes], expected)
        np.testing.assert_allclose(volumes[0].grid.steps[1:], np.diag(SPACING)[1::-1], atol=1e-6)


def extract_cube(path, mask=None, display=None):
    source = Scan(path.name, [list_files(path)], mask=list_files(mask) if mask else ())
    return convert_scan(source, 8, display or Display(windows={"channel 1": (-1000, 400)}, spacing=2))


def create_mask():
    mask = np.zeros((14, 28, 24), "u1")
    mask[2:5, 5:10, 14:21] = 1
    return mask


MASK_WRITERS = {
    "ITK's default": lambda path, mask: save_itk_volume(path, mask, spacing=(1, 1, 1), origin=(0, 0, 0)),
    "spacing only": lambda path, mask: save_itk_volume(path, mask, origin=(0, 0, 0)),
    "origin only": lambda path, mask: save_itk_volume(path, mask, spacing=(1, 1, 1)),
    "identity affine": lambda path, mask: nibabel.save(nibabel.Nifti1Image(mask.T, np.eye(4)), path),
    "no affine": lambda path, mask: nibabel.save(nibabel.Nifti1Image(mask.T, None), path),
    "reoriented": lambda path, mask: save_itk_volume(path, mask, "ASR"),
    "cropped": lambda path, mask: sitk.WriteImage(make_itk_image(mask)[10:, 3:12, 1:], path),
    "finer": lambda path, mask: sitk.WriteImage(
        sitk.Expand(make_itk_image(mask), [2] * 3, sitk.sitkNearestNeighbor), path
    ),
    "noisy background": lambda path, mask: save_itk_volume(path, mask + np.float32(1e-5)),
}


@pytest.mark.parametrize("variant", MASK_WRITERS)
def test_mask_geometry_does_not_change_the_cube(variant, tmp_path):
    path = save_itk_volume(tmp_path / "scan.nii", make_ct_values(0))
    MASK_WRITERS[variant](tmp_path / "mask.nii", create_mask())
    centre = np.add(ORIGIN, np.multiply(SPACING, (17, 7, 3)))
    display = Display(windows={"channel 1": (-1000, 400)}, spacing=2)
    expected = convert_scan(Scan("scan", [list_files(path)], centre, coordinates="lps"), 8, display)
    np.testing.assert_allclose(extract_cube(path, tmp_path / "mask.nii"), expected, atol=0.2)


def test_rejects_mask_that_cannot_be_aligned(tmp_path):
    MASK_WRITERS["ITK's default"](tmp_path / "transposed.nii", create_mask().T)
    with pytest.raises(UqbenchError, match=r"transposed.nii cannot be positioned.*size \(14, 28, 24\) differs"):
        extract_cube(save_itk_volume(tmp_path / "scan.nii", make_ct_values(0)), tmp_path / "transposed.nii")
    MASK_WRITERS["identity affine"](tmp_path / "mask.nii", create_mask())
    with pytest.raises(UqbenchError, match=r"mask.nii cannot be positioned.*order of its rows"):
        extract_cube(save_series(tmp_path / "series", make_ct_values(0)), tmp_path / "mask.nii")


def test_non_finite_voxels_become_background(tmp_path):
    values = make_ct_values(0).astype("f4") + 1000
    values[::3, ::4, ::5] = 0
    expected = extract_cube(save_itk_volume(tmp_path / "zeros.nii", values))
    for name, missing in (("a.nii", np.nan), ("b.nrrd", np.inf)):
        values[::3, ::4, ::5] = missing
        np.testing.assert_array_equal(extract_cube(save_itk_volume(tmp_path / name, values)), expected)


def fit_windows(directory, volumes):
    scans = [
        Scan(str(index), [list_files(save_itk_volume(directory / f"{index}.nii", values))])
        for index, values in enumerate(volumes)
    ]
    cubes = decode_scans(scans, 16, Display("pad", {}), [True] * len(scans))
    cubes.share_windows()
    return cubes.display.windows


def test_detects_ct_despite_undershoot_and_padding(tmp_path):
    rng = np.random.default_rng(0)
    tissue = np.pad(rng.normal(1, 0.05, (10, 10, 10)), 3)
    resampled = ndimage.shift(tissue, 0.4, order=3).astype("f4")
    assert np.quantile(resampled, 0.05) < -0.02
    for gains in ([1000] * 8 + [8000] * 4, [600, 900, 1500, 3000] * 3, [1000] * 11 + [1]):
        assert fit_windows(tmp_path, [resampled * gain for gain in gains]) == {}
    ct = np.where(tissue > 0, 40 * tissue, -1000).astype("i2")
    ct[:, :3] = -8192
    ct[7:9, 7:9, 7:9] = 30000
    assert fit_windows(tmp_path, [ct] * 4) == {"channel 1": (-1024, 3071)}


def test_stored_run_keeps_its_reader_version(tmp_path):
    path = save_itk_volume(tmp_path / "scan.nii", make_ct_values(0))
    original = nibabel.load(path)
    flip = nibabel.affines.from_matvec(np.diag([-1, 1, 1]), [23, 0, 0])
    mirrored = nibabel.Nifti1Image(np.asarray(original.dataobj), original.affine @ flip)
    mirrored.set_qform(original.affine, 1, update_affine=False)
    nibabel.save(mirrored, tmp_path / "mirrored.nii")
    stored = {"windows": {"channel 1": [-1000, 400]}, "spacing": 2, "fit": "pad"}
    current = Display(**stored)
    expected = extract_cube(path, display=current)
    legacy = Display.from_stored(stored)
    np.testing.assert_array_equal(extract_cube(tmp_path / "mirrored.nii", display=legacy), expected)
    np.testing.assert_allclose(extract_cube(tmp_path / "mirrored.nii", display=current), expected[:, :, ::-1], atol=0.2)
    assert Display.from_stored(dataclasses.asdict(current)) == current


def test_readers_import_beside_directory_named_dl(tmp_path):
    (tmp_path / "dl").mkdir()
    save_itk_volume(tmp_path / "a.nii", make_ct_values(0))
    save_series(tmp_path / "series", make_ct_values(0))
    for pattern in ("*.nii", "series/*"):
        program = (
            "import pathlib, uqbench_plugins.baresnet.lidc.slices\n"
            "from uqbench.data import File, read_volumes\n"
            f"[volume] = read_volumes([File(path.name, path) for path in pathlib.Path().glob({pattern!r})])\n"
            "import dl\n"
            "print(volume.values.sum(dtype=int))"
        )
        output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
        assert int(output) == make_ct_values(0).sum()
