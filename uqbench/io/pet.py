"""The units of PET, and the factors between them, from DICOM headers."""

import contextlib
import datetime
from collections.abc import Iterable
from typing import Any

SUV = "SUVbw"
ACTIVITY = "BQML"
_SECONDS_PER_DAY = 86_400
_MIN_MULTI_DAY_HALF_LIFE = 6 * 3600
_MAX_LEAD_SECONDS = 3600
"""A dynamic scan starts before its injection."""
_PHILIPS_FACTOR_TAGS = {SUV: 0x70531000, ACTIVITY: 0x70531009}
_MIN_DOSE_BECQUERELS = 1e5
_MAX_WEIGHT_KILOGRAMS = 1000


def get_pet_units(dataset: Any) -> str:
    """Return DICOM's code, such as "BQML" or "CNTS"; for an SUV, its type, such as "SUVbw". "" if none is stated."""
    units = str(dataset.get("Units") or dataset.get("RescaleType") or "").strip().upper()
    if units == "GML":
        return "SUV" + str(dataset.get("SUVType") or "BW").strip().lower()
    return "SUVbsa" if units == "CM2ML" else units


def compute_unit_factors(dataset: Any, acquisition_times: Iterable[str] = ()) -> dict[str, float]:
    """Return the factor from the rescaled values to each unit that the header allows, including their own.

    `acquisition_times` are those of the series' slices, as HHMMSS.
    """
    units = get_pet_units(dataset)
    if not units:
        return {}
    factors = {units: 1.0}
    if units == "CNTS":
        for name, tag in _PHILIPS_FACTOR_TAGS.items():
            with contextlib.suppress(KeyError, TypeError, ValueError):
                if (factor := float(dataset[tag].value)) > 0:
                    factors[name] = factor
    with contextlib.suppress(ValueError, OverflowError):
        suv_per_activity = compute_suv_factor(dataset, acquisition_times)
        if ACTIVITY in factors:
            factors.setdefault(SUV, factors[ACTIVITY] * suv_per_activity)
        elif SUV in factors:
            factors[ACTIVITY] = factors[SUV] / suv_per_activity
    return factors


def compute_suv_factor(dataset: Any, acquisition_times: Iterable[str] = ()) -> float:
    """Return the body-weight SUV of 1 Bq/ml. Raise ValueError, naming the element, if one is missing or invalid.

    dataset: the pydicom dataset of one slice.
    acquisition_times: the AcquisitionTime of each slice of the series, as HHMMSS.
    """
    decay_correction = dataset.get("DecayCorrection")
    if decay_correction not in ("START", "ADMIN"):
        raise ValueError(f"DecayCorrection is {decay_correction!r}; expected START or ADMIN")
    injection = (dataset.get("RadiopharmaceuticalInformationSequence") or [{}])[0]
    weight = _get_positive_number(dataset, "PatientWeight")
    grams = weight if weight > _MAX_WEIGHT_KILOGRAMS else 1000 * weight
    dose = _get_positive_number(injection, "RadionuclideTotalDose")
    becquerels = dose * 1e6 if dose < _MIN_DOSE_BECQUERELS else dose  # Some scanners write MBq.
    if decay_correction == "START":
        half_life = _get_positive_number(injection, "RadionuclideHalfLife")
        becquerels *= 0.5 ** (_compute_uptake_seconds(dataset, injection, acquisition_times, half_life) / half_life)
    if not becquerels >= 1:
        raise ValueError("the dose has decayed to 0 by SeriesTime")
    return grams / becquerels


def _compute_uptake_seconds(dataset: Any, injection: Any, acquisition_times: Iterable[str], half_life: float) -> int:
    """Return the time from the injection to the start of the scan."""
    start_datetime = str(injection.get("RadiopharmaceuticalStartDateTime") or "")
    start_time = injection.get("RadiopharmaceuticalStartTime") or start_datetime[8:]
    injection_seconds = _parse_seconds(start_time, "RadiopharmaceuticalStartTime")
    # A series that was processed later has the processing time as its SeriesTime, so the earliest time counts.
    scan_times = [time for time in (dataset.get("SeriesTime"), *acquisition_times) if time] or [""]
    delays = [_parse_seconds(time, "SeriesTime") - injection_seconds for time in scan_times]
    if half_life < _MIN_MULTI_DAY_HALF_LIFE:  # Anonymisers shift dates, so they count only where they must.
        return min((delay + _MAX_LEAD_SECONDS) % _SECONDS_PER_DAY - _MAX_LEAD_SECONDS for delay in delays)
    injection_date = datetime.date.fromisoformat(start_datetime[:8])
    scan_date = datetime.date.fromisoformat(str(dataset.get("SeriesDate")))
    return (scan_date - injection_date).days * _SECONDS_PER_DAY + min(delays)


def _get_positive_number(dataset: Any, keyword: str) -> float:
    value = float(dataset.get(keyword) or 0)
    if not value > 0:
        raise ValueError(f"{keyword} is missing or 0")
    return value


def _parse_seconds(time: object, keyword: str) -> int:
    digits = str(time).replace(":", "")[:6]
    if not digits.isdecimal():
        raise ValueError(f"{keyword} is {digits!r}; expected HHMMSS")
    digits = digits.ljust(6, "0")
    return 3600 * int(digits[:2]) + 60 * int(digits[2:4]) + int(digits[4:])
