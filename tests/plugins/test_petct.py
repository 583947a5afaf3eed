"""Each preprocessing step undoes a known distortion of a real PET and CT pair."""

import copy

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from skimage.transform import iradon, radon
from support import (
    SHARED_DATA_DIRECTORY,
    build_engine_and_fold,
    load_prepared_dataset,
    make_texture,
    requires_real_data,
)

import uqbench
from uqbench.data import File, Study
from uqbench.nn import Labelled
from uqbench.testing import check_transform
from uqbench_plugins import augment, petct
from uqbench_plugins.augment import batches
from uqbench_plugins.petct import gan, preprocess
from uqbench_plugins.petct.register import register_pet
from uqbench_plugins.petct.volumes import make_volume_like, read_volume, resample_volume

pytestmark = pytest.mark.slow

STUDY_DIRECTORY = SHARED_DATA_DIRECTORY / "petct-ibsi-sts" / "STS_019"
to_array = sitk.GetArrayFromImage


def get_series_directory(modality):
    return STUDY_DIRECTORY / modality / "image"


def read_series(modality):
    return read_volume([File(path.name, path) for path in get_series_directory(modality).iterdir()])


@pytest.fixture(scope="module")
def study():
    ct, _ = read_series("CT")
    pet, pet_header = read_series("PET")
    return Study(ct, pet, pet_header)


def compute_rmse(actual, expected):
    return float(np.sqrt(np.mean((actual - expected) ** 2)))


def compute_centroid(volume):
    """Return the centroid of the cubed intensities of `volume`, in patient coordinates."""
    weights = to_array(volume) ** 3
    index = [float((weights * axis).sum() / weights.sum()) for axis in np.indices(weights.shape)[::-1]]
    return np.array(volume.TransformContinuousIndexToPhysicalPoint(index))


@requires_real_data
def test_volumes_match_the_itk_reader(study):
    for modality, volume in (("CT", study.ct), ("PET", study.pet)):
        file_names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(get_series_directory(modality)))
        expected = sitk.ReadImage(file_names, sitk.sitkFloat32)
        np.testing.assert_allclose(to_array(volume), to_array(expected), rtol=0, atol=1e-3, strict=True)
        assert volume.GetOrigin() == pytest.approx(expected.GetOrigin(), abs=1e-2)
        assert volume.GetSpacing() == pytest.approx(expected.GetSpacing(), abs=1e-2)


@requires_real_data
def test_resampling_preserves_patient_coordinates(study):
    resampled = preprocess.resample_study(petct.ResampleOptions(2.0), study)
    assert resampled.pet.GetSize() == resampled.ct.GetSize()
    assert resampled.pet.GetSpacing()[:2] == (2, 2)
    assert compute_centroid(resampled.pet) == pytest.approx(compute_centroid(study.pet), abs=0.5)


@requires_real_data
def test_suv_conversion_is_correct_and_idempotent(study):
    assert to_array(preprocess.convert_to_suv(None, study).pet).max() == pytest.approx(16.33, abs=0.01)
    header = copy.deepcopy(study.header)
    header.Units = "BQML"
    header.DecayCorrection = "START"
    header.PatientWeight = 80
    header.SeriesTime = "003000"
    tracer = header.RadiopharmaceuticalInformationSequence[0]
    tracer.RadiopharmaceuticalStartTime = "233000.00"
    tracer.RadionuclideHalfLife = 3600
    tracer.RadionuclideTotalDose = 4e8
    converted = preprocess.convert_to_suv(None, Study(study.ct, study.pet * (2e8 / 80_000), header))
    assert to_array(preprocess.convert_to_suv(None, converted).pet) == pytest.approx(to_array(study.pet), rel=1e-5)


@requires_real_data
@pytest.mark.parametrize("kind", ["rigid", "bspline", "syn"])
def test_registration_undoes_a_shift(study, kind, monkeypatch):
    if kind == "bspline":
        monkeypatch.setattr("uqbench_plugins.petct.register._MAX_SAMPLE_COUNT", 20_000)
    if kind == "syn":
        pytest.importorskip("itk")
    options = petct.RegisterOptions(kind)
    downsampled_ct = sitk.BinShrink(study.ct, [2, 2, 1])
    shifted_pet = sitk.Image(study.pet)
    shifted_pet.SetOrigin(np.add(study.pet.GetOrigin(), [7, -6, 0]))
    expected = register_pet(options, Study(downsampled_ct, study.pet, study.header)).pet
    actual = register_pet(options, Study(downsampled_ct, shifted_pet, study.header)).pet
    tolerance_mm = 2 if kind == "rigid" else 4.6
    assert np.linalg.norm(compute_centroid(actual) - compute_centroid(expected)) < tolerance_mm


@requires_real_data
def test_attenuation_correction_skips_corrected_pet(study):
    assert "ATTN" in study.header.CorrectedImage
    assert preprocess.correct_attenuation(None, study) is study


@requires_real_data
def test_attenuation_correction_restores_activity(study):
    expected = to_array(study.pet)
    angles = np.arange(0, 180, 1.5)
    hounsfield = to_array(resample_volume(study.ct, study.pet, -1000)).clip(-1000, 100)
    attenuation_per_pixel = 0.0096 * 4.688 * (1 + hounsfield / 1000)
    attenuated_planes = []
    for activity, attenuation in zip(expected, attenuation_per_pixel, strict=True):
        sinogram = radon(activity, angles, circle=False) * np.exp(-radon(attenuation, angles, circle=False))
        attenuated_planes.append(iradon(sinogram, angles, 28, circle=False))
    attenuated = np.array(attenuated_planes)
    header = copy.deepcopy(study.header)
    header.CorrectedImage = ["DECY"]
    corrected = preprocess.correct_attenuation(None, Study(study.ct, make_volume_like(attenuated, study.pet), header))
    actual = to_array(corrected.pet)
    tumour_mask = expected > 0.4 * expected.max()
    assert attenuated[tumour_mask].mean() / expected[tumour_mask].mean() < 0.6
    assert actual[tumour_mask].mean() / expected[tumour_mask].mean() == pytest.approx(1, abs=0.12)
    assert compute_rmse(actual, expected) < compute_rmse(attenuated, expected) / 3
    assert preprocess.correct_attenuation(None, corrected) is corrected


@requires_real_data
def test_metal_is_inpainted(study):
    expected = to_array(study.ct)
    corrupted = expected.copy()
    corrupted[20, 59:67, 59:67] = 1500
    corrupted[20, 60:66, 60:66] = 3071
    actual = to_array(preprocess.inpaint_metal(petct.MetalOptions(), Study(make_volume_like(corrupted, study.ct))).ct)
    assert compute_rmse(actual[20, 59:67, 59:67], expected[20, 59:67, 59:67]) < 30
    assert (np.delete(actual, 20, 0) == np.delete(expected, 20, 0)).all()


@pytest.mark.parametrize("source", ["generated", pytest.param("real", marks=requires_real_data)])
def test_retinex_removes_shading(source, request):
    if source == "generated":
        image = make_texture(0)[None] / 255
    else:
        image = (to_array(request.getfixturevalue("study").ct)[20:21] + 1000).clip(0, 1400) / 1400
    shaded = image * np.linspace(0.4, 1, image.shape[-1])
    expected = preprocess.apply_retinex(petct.RetinexOptions(), image)
    actual = preprocess.apply_retinex(petct.RetinexOptions(), shaded)
    assert compute_rmse(actual, expected) < 0.4 * compute_rmse(shaded, image)


@requires_real_data
def test_pet_is_cropped_as_a_second_channel(tmp_path, study):
    box = "<a><bndbox><xmin>50</xmin><ymin>50</ymin><xmax>80</xmax><ymax>80</ymax></bndbox></a>"
    annotated_z = study.ct.TransformIndexToPhysicalPoint((0, 0, 22))[2]
    for modality in ("CT", "PET"):
        (tmp_path / "dx" / modality).mkdir(parents=True)
        for path in get_series_directory(modality).iterdir():
            dataset = pydicom.dcmread(path)
            dataset.PatientID = "Lung_Dx-A0001"
            dataset.save_as(tmp_path / "dx" / modality / path.name)
            if modality == "CT" and abs(dataset.ImagePositionPatient[2] - annotated_z) < 0.1:
                (tmp_path / "dx" / f"{dataset.SOPInstanceUID}.xml").write_text(box)
    settings = {"data.pet": True, "data.size": 64, "data.field_mm": 62.5}
    data = load_prepared_dataset("lung-pet-ct-dx", "dx", settings, ["suv", "attenuation", "metal"])
    expected = to_array(resample_volume(study.pet, study.ct))[22, 33:97, 33:97] * 255 / 15
    assert np.abs(data.images[0, 1] - expected.clip(0, 255)).max() <= 1
    assert "large cell" not in data.traits.classes
    assert load_prepared_dataset("lung-pet-ct-dx", "dx", {}, ["resample", "retinex"]).images.shape == (1, 1, 96, 96)
    with pytest.raises(uqbench.UqbenchError, match=r"data\.pet=true"):
        load_prepared_dataset("lung-pet-ct-dx", "dx", {}, ["suv"])


def test_rejects_a_volume_transform_for_2d_data():
    with pytest.raises(uqbench.UqbenchError, match="which phantom does not read"):
        uqbench.run(transforms=["suv"])


@pytest.mark.parametrize("name", ["retinex", "rotate", "flip", "scale", "elastic", "lesion", "gan"])
def test_transforms_conform(name):
    check_transform(name)


def test_rotate_uses_the_papers_angles():
    torch.manual_seed(0)
    images = torch.zeros(60, 1, 41, 41)
    images[:, :, 19:22, 32:35] = 1
    rotated = batches.Rotate(None)(images, None)[0][:, 0]
    offsets = torch.arange(41) - 20
    angles = torch.atan2(-(rotated.sum(2) * offsets).sum(1), (rotated.sum(1) * offsets).sum(1)).rad2deg()
    assert set((angles / 5).round().mul(5).tolist()) == {0, 30, 60, 90, 120}


def test_lesion_is_pasted_with_its_source_label():
    _, fold = build_engine_and_fold(settings={"data.noise": 0})
    lesion = batches.Lesion(augment.LesionOptions(share=1))
    lesion.fit(fold.train, fold.task)
    images, labels = lesion(torch.zeros(40, 1, 28, 28), torch.zeros(40, dtype=torch.long))
    assert ((images[:, 0, 10:18, 10:18].mean((1, 2)) > 0.5) == labels).all()
    assert images[:, :, 0].max() == 0


def test_gan_generates_images_of_the_rare_class():
    engine, fold = build_engine_and_fold(settings={"data.noise": 0, "data.channels": 2})
    rows = np.concatenate([np.flatnonzero(engine.data.labels == 0), np.flatnonzero(engine.data.labels == 1)[:10]])
    transform = gan.Gan(petct.GanOptions(share=1, steps=150))
    torch.manual_seed(0)
    transform.fit(Labelled(engine.get_images(rows), torch.from_numpy(engine.data.labels[rows]), rows), fold.task)
    images, labels = transform(torch.zeros(32, 2, 28, 28), torch.zeros(32, dtype=torch.long))
    assert labels[32:].tolist() == [1] * 32
    assert images[32:].mean().item() == pytest.approx(2 / 3, abs=0.12)
