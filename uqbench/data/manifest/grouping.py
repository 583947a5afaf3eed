"""Completes the patients of a manifest, from a pattern, from DICOM headers or from paths."""

import re
from collections.abc import Sequence

from uqbench.config.input_options import ColumnOptions, FolderOptions, format_setting
from uqbench.data.identifiers import normalize_ids
from uqbench.data.labels import score_class_polarity
from uqbench.data.manifest.model import Manifest
from uqbench.data.patients import PatientEvidence, find_patients_in_paths, is_like_an_id
from uqbench.util.errors import UqbenchError

_NO_PATIENTS_ADVICE = f"If no two images share a patient, give {format_setting('patient_column', 'none')}."


def assign_patients(
    manifest: Manifest, options: FolderOptions | ColumnOptions, header_ids: Sequence[str | None]
) -> None:
    """Set the patient of each case of `manifest`. `header_ids` has the PatientID of each case's file, if it has one."""
    cases = manifest.cases
    patients: Sequence[str | None] = [case.patient for case in cases]
    if manifest.is_declared:
        return
    if options.patient_pattern:
        patients = _match_pattern(options.patient_pattern, manifest)
    elif options.patient_column.lower() == "none" and not manifest.has_patients:
        patients = [None] * len(cases)
        header_ids = [None] * len(cases)

    header_ids = normalize_ids([header_id or "" for header_id in header_ids])
    present_ids = list(filter(None, header_ids))
    has_constant_id = len(set(present_ids)) == 1 < len(present_ids)
    if has_constant_id:
        header_ids = [None] * len(cases)
    if options.patient_pattern or manifest.has_patients or options.patient_column.lower() == "none":
        patients = [patient or header_id for patient, header_id in zip(patients, header_ids, strict=True)]
    else:
        inferred_patients = _infer_patients(manifest, header_ids, has_constant_id=has_constant_id)
        # The images of one row are a group already.
        patients = _merge_patients(patients, inferred_patients) if any(patients) else inferred_patients
    for case, patient in zip(cases, normalize_ids([patient or "" for patient in patients]), strict=True):
        case.patient = patient

    labelled_cases = [case for case in cases if case.label]
    if labelled_cases and all(
        (case.patient or "").casefold() == (case.label or "").casefold() for case in labelled_cases
    ):
        raise UqbenchError(f"{manifest.origin} gives each patient's id as its class. Check which are the labels.")


def _match_pattern(pattern: str, manifest: Manifest) -> list[str | None]:
    """Return each case's patient: the first group of `pattern` in its path, or else the entire match."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UqbenchError(f"data.patient_pattern is not a regular expression: {error}.") from None
    patients: list[str | None] = []
    for case in manifest.cases:
        match = compiled.search(case.file.name)
        if not match:
            raise UqbenchError(
                f"data.patient_pattern finds no patient in {case.file.name}. End it with |$ to allow that."
            )
        patients.append(match.group(min(1, compiled.groups)) or None)
    manifest.decisions.append("Patients come from data.patient_pattern.")
    return patients


def _infer_patients(
    manifest: Manifest, header_ids: Sequence[str | None], *, has_constant_id: bool
) -> Sequence[str | None]:
    """Infer each case's patient from `header_ids` and the paths. `has_constant_id`: all headers had the same id."""
    cases = manifest.cases
    distinct_count = len(set(header_ids) - {None})
    # Ids of images that never repeat may have been generated for each file, so the paths are searched too.
    are_headers_sufficient = (
        all(header_ids) and distinct_count > 1 and (manifest.is_volume or distinct_count < len(cases))
    )
    evidence = None
    if not are_headers_sufficient:
        evidence = find_patients_in_paths(
            [case.file.name for case in cases],
            [case.label for case in cases],
            [case.inner_directories for case in cases],
            strict=not manifest.from_table,
        )
    if evidence and not evidence.is_conclusive:
        raise _make_ambiguity_error(manifest, evidence)
    if has_constant_id and not evidence:
        raise UqbenchError(
            f"Every DICOM header in {manifest.origin} has one PatientID, and the paths name no patients. "
            f"Give data.patient_pattern, or a table with a column of patients. {_NO_PATIENTS_ADVICE}"
        )
    if not evidence:
        if distinct_count:
            manifest.decisions.append("Patients come from the DICOM headers.")
        return header_ids
    header_remark = " The DICOM headers' one PatientID is ignored." if has_constant_id else ""
    manifest.decisions.append(f"Patients come from {evidence.location}, as with {evidence.examples}.{header_remark}")
    return _merge_patients(header_ids, evidence.patients) if distinct_count else evidence.patients


def _make_ambiguity_error(manifest: Manifest, evidence: PatientEvidence) -> UqbenchError:
    pattern = evidence.pattern + ("|$" if None in evidence.patients else "")
    advice = _NO_PATIENTS_ADVICE
    names = set(filter(None, evidence.patients))
    if not manifest.from_table and any(score_class_polarity(name) and not is_like_an_id(name) for name in names):
        advice += f" If those are the classes, give {format_setting('layout', 'site/class')}."
    return UqbenchError(
        f"The images of {manifest.origin} may show their patients in {evidence.location}: {evidence.examples}. "
        f"If so, give {format_setting('patient_pattern', pattern)}. {advice}"
    )


def _merge_patients(header_ids: Sequence[str | None], path_ids: Sequence[str | None]) -> list[str | None]:
    """Return `path_ids`, merged where they have the same entry of `header_ids`, which also fills in missing ones."""
    from scipy.cluster.hierarchy import DisjointSet

    patients = DisjointSet(filter(None, path_ids))
    path_id_by_header: dict[str, str] = {}
    for header_id, path_id in zip(header_ids, path_ids, strict=True):
        if header_id and path_id:
            patients.merge(path_id_by_header.setdefault(header_id, path_id), path_id)
    names = [
        path_id or (header_id and path_id_by_header.get(header_id, header_id))
        for header_id, path_id in zip(header_ids, path_ids, strict=True)
    ]
    return [patients[name] if name in patients else name for name in names]
