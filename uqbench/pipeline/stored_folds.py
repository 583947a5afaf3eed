"""Restores the networks and methods of a run directory, without the run's data."""

import numpy as np

from uqbench.config import keys, sources
from uqbench.nn.images import Images
from uqbench.nn.network import Network
from uqbench.pipeline import probe
from uqbench.pipeline.evaluator import Evaluator
from uqbench.pipeline.fold import FoldState, RunFold
from uqbench.pipeline.predictor import Predictor
from uqbench.pipeline.site_fit import SITE_DIRECTORY, read_site_fit
from uqbench.pipeline.site_weights import SiteWeights
from uqbench.results import run_directory
from uqbench.results.stored_run import StoredRun
from uqbench.training import device
from uqbench.util import progress
from uqbench.util.errors import UqbenchError


class StoredFolds(Evaluator):
    """The evaluator of a stored run. The constructor verifies the folds' files, and the probe of any user code."""

    def __init__(self, run: StoredRun, device_name: str, precision: str = "auto") -> None:
        self.run = run
        if (run.directory / run_directory.CONTENTS_FILE).exists():
            corrupt_name = run_directory.find_corrupt_file(run.directory, "fold")
            if corrupt_name:
                raise UqbenchError(f"{run.directory / corrupt_name} is damaged. Repeat the run's command to repair it.")
        if run.training_record.provenance.precision == "fp32":
            precision = "fp32"  # Half precision would change the predictions that were scored.
        hardware = device.select_device(device_name, precision)
        progress.say(f"Device: {hardware.name}, in {hardware.precision}.")
        super().__init__(
            run.plan,
            run.traits,
            run.local_metadata["shape"][0],
            hardware,
            run.local_metadata["resampling"],
            run.local_metadata.get("format"),
        )
        if (run.directory / "fold0" / probe.PROBE_FILE).exists():
            probe.check_probe(self, self.load_trained_predictor(0), run.directory / "fold0")
        else:
            self._warn_of_edited_plugins()

    def _warn_of_edited_plugins(self) -> None:
        """Warn of each plugin file whose digest differs from the record's. A run of format 1 or 2 has no probe."""
        choices = keys.list_prediction_components(self.plan)
        for plugin in dict.fromkeys(choice.plugin for choice in choices if choice.plugin.file):
            recorded_digest = self.run.training_record.provenance.plugins.get(plugin.name, {}).get("code")
            if recorded_digest != sources.hash_snapshot(plugin.source):
                progress.warn(f"{plugin.file} has changed since this run, which stores no probe to check it against.")

    def _get_trained_fold_index(self, fold_index: int) -> int:
        """Return the index under which a fold was trained, from which its seeds derive."""
        parent = self.run.record.parent
        return parent.fold if parent else fold_index

    def make_fold(self, fold_index: int) -> RunFold:
        """Return member 0 of a stored fold, which has no training data."""
        state = FoldState(self.factory, self.run.directory / f"fold{fold_index}")
        return RunFold(state, self._get_trained_fold_index(fold_index), self.run.fold_traits[fold_index])

    def load_trained_predictor(self, fold_index: int) -> Predictor:
        """Load a fold's samplers and calibrators. For a derived run, they are those of its parent."""
        return Predictor(self.make_fold(fold_index), self.composition).fit_calibrators(
            self.run.read_fold_artifacts(fold_index).read_calibration_data()
        )

    def load_predictor(self, fold_index: int) -> Predictor:
        """Load a fold's samplers and calibrators, with what a derived run has fitted to its site."""
        predictor = self.load_trained_predictor(fold_index)
        if self.run.record.parent:
            site_fit = read_site_fit(self.run)
            if site_weights := SiteWeights.read(self.run.directory / SITE_DIRECTORY):
                predictor = predictor.with_site_weights(site_weights)
            predictor.site_fit = site_fit
        return predictor

    def load_networks(self, fold_index: int) -> list[Network]:
        """Load the trained float network of each member of a fold."""
        trained_index = self._get_trained_fold_index(fold_index)
        return [
            self.factory.load_network(directory, trained_index, int(directory.name.removeprefix("member")))
            for directory in sorted(self.run.directory.glob(f"fold{fold_index}/member*"))
        ]

    def render_images(self, stored_images: np.ndarray, views: list[float], fold_index: int = 0) -> Images:
        """Return `stored_images` as network inputs, with a fold's window. `views` has the `Case.view` of each."""
        return self.create_renderer(stored_images, views, self.run.fold_traits[fold_index].window).get_images()
