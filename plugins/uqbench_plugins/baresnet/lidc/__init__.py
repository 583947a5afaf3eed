"""LIDC-IDRI: annotations to nodules, DICOM to crops, crops to a dataset."""
