"""Registration of PET to CT."""

from typing import Any

import numpy as np
import SimpleITK as sitk

from uqbench import UqbenchError
from uqbench.data import Study
from uqbench_plugins.petct import RegisterOptions
from uqbench_plugins.petct.preprocess import require_pet
from uqbench_plugins.petct.volumes import make_volume_like, resample_volume

_SOFT_TISSUE_LIMIT_HU = 300
_HISTOGRAM_BIN_COUNT = 32
_MAX_SAMPLE_COUNT = 100_000


def register_pet(options: RegisterOptions, study: Study) -> Study:
    """Register the PET of `study` to its CT, and resample it to the CT's grid."""
    pet = require_pet(study, "register")
    fixed = sitk.Clamp(study.ct, lowerBound=-_SOFT_TISSUE_LIMIT_HU, upperBound=_SOFT_TISSUE_LIMIT_HU)
    if options.kind == "syn":
        return Study(study.ct, _warp_with_syn(fixed, pet), study.header)
    try:
        transform = _fit_rigid_transform(fixed, pet)
        if options.kind == "bspline":
            transform = sitk.CompositeTransform([transform, _fit_bspline_transform(fixed, pet, transform)])
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise UqbenchError(f"The PET of {study.header.get('PatientID')} cannot be registered: {cause}") from None
    return Study(study.ct, resample_volume(pet, study.ct, transform=transform), study.header)


def _create_registration_method(fixed: sitk.Image, initial_transform: Any) -> sitk.ImageRegistrationMethod:
    """Return a method that optimises `initial_transform` in place, on a Gaussian pyramid.

    Its metric is mutual information, which suits two modalities.
    """
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(_HISTOGRAM_BIN_COUNT)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1.0, _MAX_SAMPLE_COUNT / fixed.GetNumberOfPixels()), seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetShrinkFactorsPerLevel([2, 1])
    method.SetSmoothingSigmasPerLevel([4, 2])
    method.SetInitialTransform(initial_transform, inPlace=True)
    method.SetNumberOfWorkUnits(1)  # Sums in a fixed order, so the same study gives the same result.
    return method


def _fit_rigid_transform(fixed: sitk.Image, moving: sitk.Image) -> Any:
    centre_index = [voxel_count / 2 for voxel_count in fixed.GetSize()]
    transform = sitk.Euler3DTransform(fixed.TransformContinuousIndexToPhysicalPoint(centre_index))
    method = _create_registration_method(fixed, transform)
    method.SetOptimizerAsRegularStepGradientDescent(2.0, 0.02, 100, gradientMagnitudeTolerance=1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.Execute(fixed, moving)
    return transform


def _fit_bspline_transform(fixed: sitk.Image, moving: sitk.Image, rigid_transform: Any) -> Any:
    transform = sitk.BSplineTransformInitializer(fixed, [2, 2, 2])
    method = _create_registration_method(fixed, transform)
    method.SetMovingInitialTransform(rigid_transform)
    method.SetOptimizerAsLBFGSB(numberOfIterations=10, lowerBound=-10, upperBound=10)
    method.Execute(fixed, moving)
    return transform


def _warp_with_syn(fixed: sitk.Image, moving: sitk.Image) -> sitk.Image:
    """Return `moving` on the grid of `fixed`, after symmetric diffeomorphic registration by ANTs."""
    try:
        import itk

        volume_type = itk.Image[itk.F, 3]
        method = itk.ANTSRegistration[volume_type, volume_type, itk.D].New()
    except (ImportError, AttributeError):
        raise UqbenchError("register.kind=syn needs ANTs: pip install itk-ants") from None

    def convert_to_itk(volume: sitk.Image) -> Any:
        itk_volume = itk.image_from_array(sitk.GetArrayFromImage(volume).astype(np.float32))
        itk_volume.SetOrigin(volume.GetOrigin())
        itk_volume.SetSpacing(volume.GetSpacing())
        itk_volume.SetDirection(np.reshape(volume.GetDirection(), (3, 3)))
        return itk_volume

    method.SetFixedImage(convert_to_itk(fixed))
    method.SetMovingImage(convert_to_itk(moving))
    method.SetTypeOfTransform("SyN")
    method.SetRandomSeed(1)
    method.SetDisplacementFieldSubsamplingFactor(1)  # With any other factor, ITK prints a description of the field.
    method.Update()
    return make_volume_like(itk.array_from_image(method.GetWarpedMovingImage()), fixed)
