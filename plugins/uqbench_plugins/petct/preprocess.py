"""The paper's preprocessing of PET and CT."""

import copy

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from uqbench import UqbenchError
from uqbench.data import Study, compute_suv_factor
from uqbench_plugins.petct import MetalOptions, ResampleOptions, RetinexOptions
from uqbench_plugins.petct.volumes import make_volume_like, resample_volume

AIR_HU = -1000.0
WATER_ATTENUATION_PER_MM = 0.0096
"""The linear attenuation coefficient of 511 keV photons in water."""


def require_pet(study: Study, transform_name: str) -> sitk.Image:
    """Return the PET of `study`, or raise an error that names the transform if there is none."""
    if study.pet is None:
        raise UqbenchError(f"The transform {transform_name} requires PET. Add --set data.pet=true.")
    pet: sitk.Image = study.pet
    return pet


def resample_study(options: ResampleOptions, study: Study) -> Study:
    """Resample both volumes to one grid: the CT's slices, with square pixels of `options.mm`."""
    ct = study.ct
    old_spacing = ct.GetSpacing()
    new_spacing = (options.mm, options.mm, old_spacing[2])
    size = [
        max(1, round(voxel_count * old / new))
        for voxel_count, old, new in zip(ct.GetSize(), old_spacing, new_spacing, strict=True)
    ]
    grid = sitk.Image(size, sitk.sitkFloat32)
    grid.SetSpacing(new_spacing)
    grid.SetDirection(ct.GetDirection())
    origin_index = [(new / old - 1) / 2 for old, new in zip(old_spacing, new_spacing, strict=True)]
    grid.SetOrigin(ct.TransformContinuousIndexToPhysicalPoint(origin_index))
    pet = None if study.pet is None else resample_volume(study.pet, grid)
    return Study(resample_volume(ct, grid, AIR_HU), pet, study.header)


def convert_to_suv(options: object, study: Study) -> Study:
    """Convert the PET to standardised uptake values by body weight, unless it is in those units already."""
    pet = require_pet(study, "suv")
    header = copy.deepcopy(study.header)
    if header.get("Units") == "GML":
        return study
    try:
        if header.get("Units") != "BQML":
            raise ValueError(f"its units are {header.get('Units')}; expected BQML")
        factor = compute_suv_factor(header)
    except (ValueError, OverflowError) as error:
        raise UqbenchError(f"The PET of {header.get('PatientID')} cannot be converted to SUV: {error}.") from None
    header.Units = "GML"
    return Study(study.ct, pet * factor, header)


def correct_attenuation(options: object, study: Study) -> Study:
    """Scale each projection of the PET by its attenuation in the CT, unless the PET is corrected already."""
    from skimage.transform import iradon, radon

    pet = require_pet(study, "attenuation")
    header = copy.deepcopy(study.header)
    applied_corrections = np.ravel(header.get("CorrectedImage") or []).tolist()
    if "ATTN" in applied_corrections:
        return study
    hounsfield = sitk.GetArrayFromImage(resample_volume(study.ct, pet, AIR_HU)).clip(AIR_HU, 3000)
    # Bone's excess over water is about half as large at 511 keV as at CT energies.
    relative_attenuation = 1 + np.where(hounsfield > 0, 0.5, 1) * hounsfield / 1000
    attenuation_per_pixel = WATER_ATTENUATION_PER_MM * pet.GetSpacing()[0] * relative_attenuation
    height, width = hounsfield.shape[1:]
    edge_length = max(height, width)
    padding = ((0, edge_length - height), (0, edge_length - width))
    angles = np.linspace(0, 180, 2 * edge_length, endpoint=False)
    corrected_planes = []
    for activity, attenuation in zip(sitk.GetArrayFromImage(pet), attenuation_per_pixel, strict=True):
        activity_sinogram = radon(np.pad(activity, padding), angles, circle=False)
        attenuation_sinogram = radon(np.pad(attenuation, padding), angles, circle=False)
        # Only the lost activity is reconstructed, so that back-projection does not blur the measured image.
        lost_activity = iradon(activity_sinogram * np.expm1(attenuation_sinogram), angles, edge_length, circle=False)
        corrected_planes.append(activity + lost_activity[:height, :width])
    header.CorrectedImage = [*applied_corrections, "ATTN"]
    return Study(study.ct, make_volume_like(np.maximum(corrected_planes, 0), pet), header)


def inpaint_metal(options: MetalOptions, study: Study) -> Study:
    """Replace metal in the CT, and a margin of `options.margin_mm` around it, by biharmonic interpolation."""
    from skimage.restoration import inpaint_biharmonic

    hounsfield = sitk.GetArrayFromImage(study.ct)
    for plane in hounsfield:
        metal_mask = plane >= options.threshold
        if metal_mask.any():
            distance_mm = ndimage.distance_transform_edt(~metal_mask, study.ct.GetSpacing()[1::-1])
            plane[:] = inpaint_biharmonic(plane, distance_mm <= options.margin_mm)
    return Study(make_volume_like(hounsfield, study.ct), study.pet, study.header)


def apply_retinex(options: RetinexOptions, image: np.ndarray) -> np.ndarray:
    """Remove smooth shading from `image`, `[channels, height, width]` in [0, 1], by multi-scale Retinex.

    The result is the log ratio of each pixel to its Gaussian surround, averaged over three scales.
    """
    positive_image = image + 0.01
    sigmas = options.scale * image.shape[-1] * np.array([0.5, 1, 2])
    log_surrounds = [np.log(ndimage.gaussian_filter(positive_image, (0, sigma, sigma))) for sigma in sigmas]
    return np.asarray(0.5 + (np.log(positive_image) - np.mean(log_surrounds, axis=0)) / 3)
