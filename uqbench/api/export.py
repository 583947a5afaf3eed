"""`uqbench export`: write a run's predictor as an ONNX model."""

from pathlib import Path
from typing import cast

from uqbench.api.predict import NOTICE, PredictionRules, merge_folds, select_folds
from uqbench.exporting.destination import check_destination
from uqbench.results.stored_run import RunLike, StoredRun
from uqbench.targets.classification import require_classification
from uqbench.util import files
from uqbench.util.errors import UqbenchError


class ExportResult(PredictionRules):
    """The return value of `export`: the rules of `predict`, and these keys.

    directory: the absolute path of the export.
    files: the names of its files.
    max_difference: the largest difference between a probability of the ONNX model and the predictor's.
    check: the sentence that states it.
    """

    notice: str
    directory: str
    files: list[str]
    max_difference: float
    check: str


def export(run: RunLike, out: str | Path, *, fold: int = 0) -> ExportResult:
    """Write the predictor that `predict` applies as an ONNX model, with a model card and an example script.

    run: a result or a run directory, which may be from `adapt`.
    out: the directory to create. Only an earlier export is overwritten.
    fold: the index of the fold to export, from 0.

    Returns a dict of the predictor's rules, as `predict` gives them, with `directory`, `files`, and `max_difference`:
    the largest difference between its probabilities and the ONNX model's on synthetic inputs. Nothing is written if
    that is above 1e-4, or if a method cannot be exported.

    The model includes the preprocessing, the networks, the calibrators and the rules, and needs only ONNX Runtime.
    It holds no case's id, path, image or features.
    """
    stored_run = StoredRun.open(run)
    require_classification(stored_run.record.target, str(stored_run.directory), "export")
    if not (stored_run.has_networks or stored_run.record.parent):
        raise UqbenchError(f"{stored_run.directory} contains external predictions, and no predictor to export.")
    if isinstance(fold, str):
        raise UqbenchError(f"fold is {fold!r}; expected an index. The mean of the folds was never scored.")
    (fold_index,) = select_folds(stored_run, fold)
    directory = Path(out).expanduser().resolve()
    check_destination(directory)

    from uqbench.exporting.directory import write_documents, write_model
    from uqbench.exporting.models import check_exportable

    check_exportable(stored_run)
    with files.staged(directory) as temporary_directory:
        temporary_directory.mkdir()
        model = write_model(stored_run, fold_index, temporary_directory)
        rules, _ = merge_folds(stored_run.record, [fold_index], [model.traced.prediction])
        write_documents(stored_run, fold_index, model, rules, NOTICE, temporary_directory)
        check_destination(directory)  # Converting a large network takes minutes.
    file_names = sorted(path.name for path in directory.iterdir())
    check = {"max_difference": model.max_difference, "check": model.describe_check()}
    return cast(ExportResult, {"notice": NOTICE, **rules, "directory": str(directory), "files": file_names, **check})
