import gzip
import shutil
import tarfile
from pathlib import Path

import lidc_files
import numpy as np
import pytest
import SimpleITK as sitk
from support import SHARED_DATA_DIRECTORY, load_prepared_dataset, make_texture, read_csv, requires_real_data, save_image
from volume_files import (
    ORIGIN,
    SPACING,
    make_ct_values,
    make_itk_image,
    save_enhanced_dicom,
    save_itk_volume,
    save_series,
)

import uqbench
from uqbench.data import File, read_volumes
from uqbench.data.audit import duplicates

pytestmark = pytest.mark.slow

SMALL_SIZE_SETTINGS = {"data.size": 24}
CLASSES = ("benign", "malignant")


def list_volume_files(path):
    return [File(file_path.name, file_path) for file_path in (sorted(path.iterdir()) if path.is_dir() else [path])]


def read_upright_volume(path, frames="refuse"):
    return read_volumes(list_volume_files(path), frames)[0].upright()


WRITERS = {
    "nifti": lambda path, values: save_itk_volume(path.with_suffix(".nii.gz"), values, "RAS"),
    "sagittal nifti": lambda path, values: save_itk_volume(path.with_suffix(".nii"), values, "ASL"),
    "nrrd": lambda path, values: save_itk_volume(path.with_suffix(".nrrd"), values, "IRP"),
    "metaimage": lambda path, values: save_itk_volume(path.with_suffix(".mhd"), values, "LPI"),
    "series": save_series,
    "coronal series": lambda path, values: save_series(path, values, "LIP"),
    "enhanced": lambda path, values: save_enhanced_dicom(path.with_suffix(".dcm"), values),
}


def write_class_directories(root, write_volume, count=12):
    for index in range(count):
        write_volume(root / CLASSES[index % 2] / f"p{index:02}", make_ct_values(index, index % 2))
    return root


def write_table(path, header, rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]))
    return path


@pytest.mark.parametrize("file_format", WRITERS)
def test_formats_and_axis_orders_give_same_volume(file_format, tmp_path):
    volume = read_upright_volume(WRITERS[file_format](tmp_path / "one", make_ct_values(0)))
    np.testing.assert_array_equal(volume.values, make_ct_values(0))
    np.testing.assert_allclose(volume.grid.origin, ORIGIN, atol=1e-4)
    np.testing.assert_allclose(volume.grid.steps, np.diag(SPACING)[::-1], atol=1e-4)
    actual = load_prepared_dataset(
        "folder", write_class_directories(tmp_path / "0", WRITERS[file_format], 4), SMALL_SIZE_SETTINGS
    )
    expected = load_prepared_dataset(
        "folder", write_class_directories(tmp_path / "1", WRITERS["nifti"], 4), SMALL_SIZE_SETTINGS
    )
    assert actual.images.shape == (4, 1, 24, 24, 24)
    np.testing.assert_allclose(actual.images, expected.images, atol=0.13)
    assert actual.columns["digest"] == expected.columns["digest"]


def test_oblique_cube_matches_simpleitk(tmp_path):
    oblique = make_itk_image(make_ct_values(0).astype(np.float32))
    oblique.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.2, -0.3, 0.5).GetMatrix())
    sitk.WriteImage(oblique, tmp_path / "a.nrrd")
    volume = read_upright_volume(tmp_path / "a.nrrd")
    corner = volume.grid.centre - 15.5
    resampled = sitk.Resample(
        oblique, [32] * 3, sitk.Transform(), sitk.sitkLinear, corner.tolist(), [1] * 3, defaultPixelValue=np.nan
    )
    expected = sitk.GetArrayFromImage(resampled)
    actual = volume.cube(32, 32, volume.grid.centre)
    assert (np.isnan(actual) != np.isnan(expected)).mean() < 0.001
    assert np.nanmax(np.abs(actual - expected)) < 0.05


def test_downsampled_cube_is_averaged_and_aligned(tmp_path):
    z, y, x = np.mgrid[:60, :64, :64]
    volume = read_upright_volume(
        save_itk_volume(tmp_path / "a.nii", (x + 100 * ((x + y + z) % 2)).astype(np.int16), spacing=(1, 1, 1))
    )
    cube = volume.cube(12, 48, volume.grid.centre)
    np.testing.assert_allclose(cube, np.broadcast_to(50 + 9.5 + 4 * np.arange(12), cube.shape), atol=1e-3)


def test_positions_tilted_and_uneven_slices(tmp_path):
    depths = np.cumsum([0, 2, 2, 2, 1, 4, 4, 2, 2, 2, 2, 3])
    positions = [(0, 0.4 * z, z) for z in depths]
    ramp = np.array([10 * z + 4 * (0.4 * z + SPACING[1] * np.arange(28)) for z in depths])
    volume = read_upright_volume(
        save_series(tmp_path / "s", ramp[:, :, None].repeat(24, 2).round().astype(np.int16), positions=positions)
    )
    assert volume.remarks == ("uneven slices", "gantry tilt")
    _, y, z = volume.grid.centre
    offsets = np.arange(12) - 5.5
    expected = 10 * (z + offsets)[:, None] + 4 * (y + offsets)
    np.testing.assert_allclose(volume.cube(12, 12, volume.grid.centre)[..., 3], expected, atol=0.6)


def get_read_error(path):
    with pytest.raises(uqbench.UqbenchError, match=path.name) as error_info:
        read_upright_volume(path)
    return str(error_info.value)


def test_rejects_series_with_missing_slices(tmp_path):
    positions = [(0, 0, 2 * index + 20 * (index > 5)) for index in range(14)]
    assert "slices are missing" in get_read_error(save_series(tmp_path / "gap", make_ct_values(0), positions=positions))


def test_rejects_corrupt_volume_files(tmp_path):
    nifti = save_itk_volume(tmp_path / "valid.nii", make_ct_values(0)).read_bytes()
    for name, content in (("a.nii", nifti[:-100]), ("b.nii.gz", gzip.compress(nifti)[:-900]), ("c.nrrd", b"text")):
        (tmp_path / name).write_bytes(content)
        assert "cannot be read as a volume" in get_read_error(tmp_path / name)


def test_rejects_oversized_volume(tmp_path):
    nifti = save_itk_volume(tmp_path / "valid.nii", make_ct_values(0)).read_bytes()
    (tmp_path / "huge.nii").write_bytes(nifti[:42] + np.array([2000] * 3, "<i2").tobytes() + nifti[48:])
    assert "2000 x 2000 x 2000 is more than the limit of 400 million voxels" in get_read_error(tmp_path / "huge.nii")


def test_4d_nifti_requires_fourth_axis_setting(tmp_path):
    sitk.WriteImage(
        sitk.JoinSeries([make_itk_image(make_ct_values(index)) for index in range(3)]), tmp_path / "time.nii"
    )
    assert "data.fourth_axis" in get_read_error(tmp_path / "time.nii")
    for index, volume in enumerate(read_volumes(list_volume_files(tmp_path / "time.nii"), "channels")):
        np.testing.assert_array_equal(volume.values, make_ct_values(index))


def test_4d_series_requires_fourth_axis_setting(tmp_path):
    for index in range(2):
        save_series(
            tmp_path / "echoes",
            make_ct_values(index),
            prefix=f"{index}-",
            SeriesInstanceUID="1.2",
            InstanceNumber=index,
        )
    assert "4D, with 2 volumes" in get_read_error(tmp_path / "echoes")
    np.testing.assert_array_equal(read_upright_volume(tmp_path / "echoes", "first").values, make_ct_values(0))


def test_selects_series_as_channels(tmp_path):
    for index in range(4):
        for channel_index, name in enumerate(("t2_tse", "t1_se")):
            save_series(
                tmp_path / "d" / CLASSES[index % 2] / f"p{index}",
                make_ct_values(10 * channel_index + index),
                prefix=name,
                SeriesDescription=name,
                StudyInstanceUID=f"1.{index}",
            )
            save_itk_volume(
                tmp_path / "n" / CLASSES[index % 2] / f"p{index}" / f"p{index}_{name[:2]}.nii.gz",
                make_ct_values(10 * channel_index + index),
            )
        save_itk_volume(
            tmp_path / "n" / CLASSES[index % 2] / f"p{index}" / f"p{index}_seg.nii.gz",
            (make_ct_values(index) > 0).astype(np.uint8),
        )
    with pytest.raises(uqbench.UqbenchError, match=r"contains 2 series: .*t1_se.*data.series"):
        load_prepared_dataset("folder", tmp_path / "d", SMALL_SIZE_SETTINGS)
    from_dicom = load_prepared_dataset("folder", tmp_path / "d", SMALL_SIZE_SETTINGS | {"data.series": "t1,t2"})
    assert from_dicom.images.shape[:2] == (4, 2)
    np.testing.assert_allclose(
        from_dicom.images, load_prepared_dataset("folder", tmp_path / "n", SMALL_SIZE_SETTINGS).images, atol=0.13
    )
    rows = [
        [
            *(f"n/{CLASSES[index % 2]}/p{index}/p{index}_{channel}.nii.gz" for channel in ("t1", "t2")),
            CLASSES[index % 2],
        ]
        for index in range(4)
    ]
    np.testing.assert_allclose(
        from_dicom.images,
        load_prepared_dataset(
            "table", write_table(tmp_path / "a.csv", ["t1", "t2", "label"], rows), SMALL_SIZE_SETTINGS
        ).images,
        atol=0.13,
    )
    rows = [[f"d/{CLASSES[index % 2]}/p{index}", CLASSES[index % 2]] for index in range(4)]
    from_table = load_prepared_dataset(
        "table",
        write_table(tmp_path / "b.csv", ["series", "label"], rows),
        SMALL_SIZE_SETTINGS | {"data.series": "t1,t2"},
    )
    np.testing.assert_array_equal(from_dicom.images, from_table.images)
    assert (
        len(load_prepared_dataset("folder", tmp_path / "d", {"data.kind": "images", "data.size": 28}).images)
        == 4 * 2 * 14
    )


def test_ct_keeps_hounsfield_units(tmp_path):
    for index in range(6):
        values = make_ct_values(index, True) // (1 + index) + 200 - 200 // (1 + index)
        save_itk_volume(tmp_path / "ct" / CLASSES[index % 2] / f"{index}.nii", values)
    for window_settings in ({}, {"data.window": "-1000,400"}):
        ct = load_prepared_dataset("folder", tmp_path / "ct", SMALL_SIZE_SETTINGS | window_settings)
        low, high = ct.traits.display.windows["channel 1"]
        np.testing.assert_allclose(low + ct.images[:, 0, 12, 12, 11].astype(float) * (high - low) / 255, 200, atol=1)


def test_mr_is_scaled_per_volume(tmp_path):
    for index in range(6):
        values = (make_ct_values(0, True) + 1000).astype(np.float32) * 3**index
        save_itk_volume(tmp_path / "mr" / CLASSES[index % 2] / f"{index}.nii", values)
    images = load_prepared_dataset("folder", tmp_path / "mr", SMALL_SIZE_SETTINGS).images
    np.testing.assert_allclose(images, np.broadcast_to(images[0], images.shape), atol=0.2)


def test_centres_and_masks_give_same_cube(tmp_path):
    rows = []
    for index in range(4):
        save_itk_volume(tmp_path / f"s{index // 2}.nii.gz", make_ct_values(index // 2), "RAI")
        mask = np.zeros((14, 28, 24), np.uint8)
        mask[4:7, 8 + index : 13 + index, 5:12] = 1
        save_itk_volume(tmp_path / f"m{index}.nrrd", mask, "ASL")
        point = np.array(ORIGIN) + np.array(SPACING) * (8, 10 + index, 5)
        rows.append(
            [f"s{index // 2}.nii.gz", CLASSES[index % 2], f"m{index}.nrrd", *point, 23 - 8, 27 - 10 - index, 13 - 5]
        )

    def load_cubes(column_names, column_slice, **settings):
        table = write_table(
            tmp_path / "t.csv", ["path", "label", *column_names], [[*row[:2], *row[column_slice]] for row in rows]
        )
        return load_prepared_dataset(
            "table",
            table,
            SMALL_SIZE_SETTINGS | {"data.spacing": 0.5} | {f"data.{key}": value for key, value in settings.items()},
        )

    by_mask = load_cubes(["mask"], slice(2, 3))
    assert len(set(by_mask.groups)) == 2 < len(set(by_mask.columns["digest"]))
    for by_centre in (load_cubes(["coordX", "coordY", "coordZ"], slice(3, 6)), load_cubes("ijk", slice(6, 9))):
        assert sorted(np.round(by_centre.images.mean((1, 2, 3, 4), float), 1)) == sorted(
            np.round(by_mask.images.mean((1, 2, 3, 4), float), 1)
        )
    with pytest.raises(uqbench.UqbenchError, match=r"in voxels or in millimetres.*data.centre"):
        load_cubes("xyz", slice(6, 9))
    with pytest.raises(uqbench.UqbenchError, match="lies outside"):
        load_cubes("xyz", slice(3, 6), centre="ras")


def test_zip_of_volumes_matches_directory(tmp_path):
    root = write_class_directories(tmp_path / "d", WRITERS["nifti"], 4)
    np.testing.assert_array_equal(
        load_prepared_dataset("folder", shutil.make_archive("z", "zip", root), SMALL_SIZE_SETTINGS).images,
        load_prepared_dataset("folder", root, SMALL_SIZE_SETTINGS).images,
    )


def test_mixed_images_and_volumes_require_data_kind(tmp_path):
    root = write_class_directories(tmp_path / "d", WRITERS["nifti"], 4)
    save_image(root / "benign" / "preview.png", make_texture(0))
    with pytest.raises(uqbench.UqbenchError, match="4 volumes and 1 images"):
        load_prepared_dataset("folder", root)
    assert len(load_prepared_dataset("folder", root, SMALL_SIZE_SETTINGS | {"data.kind": "volumes"}).images) == 4


def test_detects_flipped_transposed_and_noisy_duplicates(tmp_path):
    originals = [make_ct_values(index, shape=(40, 40, 40)) for index in range(30)]
    noise = np.random.default_rng(0).integers(-15, 15, originals[0].shape, np.int16)
    volumes = [*originals, originals[0][::-1], originals[1].transpose(2, 0, 1), originals[2] + noise]
    for index, values in enumerate(volumes):
        save_itk_volume(tmp_path / "d" / CLASSES[index > 1] / f"{index:02}.nii", values, spacing=(1, 1, 1))
    assert duplicates.find_duplicates(
        load_prepared_dataset("folder", tmp_path / "d", SMALL_SIZE_SETTINGS)
    ).certain.tolist() == [
        [0, 30],
        [1, 31],
        [2, 32],
    ]


def test_lidc_cubes_are_centred_on_nodules(tmp_path):
    root = lidc_files.write_lidc_tree(tmp_path / "lidc", patients=(1,))
    with pytest.raises(uqbench.UqbenchError, match="complete scans"):
        load_prepared_dataset("lidc", root, {"data.cubes": True})
    for z in np.arange(-70, 60, 2.5):
        if z not in lidc_files.SLICE_Z_POSITIONS:
            (next(root.glob("*/*/series")) / f"z{z}.dcm").write_bytes(lidc_files.create_ct_dicom(1, float(z)))
    data = load_prepared_dataset("lidc", root, {"data.cubes": True})
    assert (data.images.shape[1:], data.columns["view"][0]) == ((1, 56, 56, 56), 40 / 56)
    full_scan = make_itk_image(
        np.stack([lidc_files.generate_hounsfield_slice(1, z) for z in np.arange(-70, 60, 2.5)]).astype(float),
        (0.7, 0.7, 2.5),
        (0, 0, -70),
    )
    corner = np.array([70 * 0.7, 61 * 0.7, -10]) - 27.5
    expected = sitk.Resample(full_scan, [56] * 3, sitk.Transform(), sitk.sitkLinear, corner.tolist(), [1] * 3)
    np.testing.assert_allclose(
        data.images[data.columns["label"].index("malignant"), 0], sitk.GetArrayFromImage(expected), atol=0.6
    )


@requires_real_data
def test_real_files_match_published_geometry(tmp_path):
    root = SHARED_DATA_DIRECTORY / "volume-formats"
    with tarfile.open(root / "dicom.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    volume_by_name = {}
    for row in read_csv(root / "expected.csv"):
        name = row["file"].rpartition(":")[2]
        path = next(tmp_path.rglob(name)) if ":" in row["file"] else root / name
        if name == "enhanced-mr-bare":
            with pytest.raises(uqbench.UqbenchError, match="no grey slices with a position"):
                read_upright_volume(path)
            continue
        volumes = read_volumes(list_volume_files(path), "channels")
        volume_by_name[Path(name).name] = volumes[0].upright()
        if name != "classic-ct-tilted":
            assert sum(volume.values.sum(dtype=float) for volume in volumes) == float(row["sum"])
            np.testing.assert_allclose(
                volumes[0].grid.spacing[::-1], np.array(row["spacing_mm"].split(), float), atol=1e-3
            )
    assert volume_by_name["classic-ct-tilted"].remarks == ("uneven slices", "gantry tilt")
    for first, second, differing_count in (
        ("classic-mr-small", "2_gre_field_mapping_PMUlog.nii", 0),
        ("classic-mr-sagittal", "enhanced-mr-sagittal", 56),
    ):
        assert (volume_by_name[first].values != volume_by_name[second].values).sum() == differing_count
        np.testing.assert_allclose(volume_by_name[first].grid.origin, volume_by_name[second].grid.origin, atol=0.01)


@requires_real_data
def test_audit_detects_lidc_depth_shortcut(tmp_path):
    with np.load(SHARED_DATA_DIRECTORY / "lidc-3d" / "lidc_stacks.npz") as stacks:
        grey, scale, offset = (stacks[name] for name in ("grey", "hu_scale", "hu_offset"))
    stack_rows = [
        row for row in read_csv(SHARED_DATA_DIRECTORY / "lidc-3d" / "lidc_stacks.csv") if row["label_median"] in CLASSES
    ]
    rows = []
    for row in stack_rows[:400]:
        slices = slice(int(row["start"]), int(row["start"]) + int(row["n_slices"]))
        hounsfield = (grey[slices] * scale[slices, None, None] + offset[slices, None, None]).astype(np.int16)
        spacing = (*[float(row["pixel_spacing_mm"])] * 2, float(row["slice_step_mm"] or 2.5))
        path = save_itk_volume(tmp_path / f"{row['nodule_id']}.nii", hounsfield, spacing=spacing)
        rows.append([path.name, row["label_median"], row["patient_id"]])
    table = write_table(tmp_path / "t.csv", ["path", "label", "patient"], rows)
    report = uqbench.audit("table", data_root=table, settings=SMALL_SIZE_SETTINGS)
    assert any("depth alone predicts" in issue["message"] for issue in report["findings"])
    assert report["n_units"] >= report["n_groups"] - 2
