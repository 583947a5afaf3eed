"""The figures that need a run's images and networks: the feature space, and the galleries with Grad-CAM."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from uqbench.data.store import PreparedDataset
from uqbench.nn.images import Images
from uqbench.pipeline.stored_folds import StoredFolds
from uqbench.reporting.gradcam import compute_gradcam
from uqbench.reporting.plotting import CaptionedFigure, Plot, get_series_style, shorten_names
from uqbench.reporting.prediction_plots import subsample_indices
from uqbench.reporting.target_report import make_target_report
from uqbench.results.stored_run import StoredRun
from uqbench.task.geometry import ImageGeometry

_PANELS_PER_ROW = 8
_BLANK_HEATMAP_THRESHOLD = 1e-4
_PANEL_INCHES = 1.35
_TITLE_CHARACTERS_PER_PANEL = 22
_ROW_TITLES = ("Image", "Grad-CAM mean", "Grad-CAM SD", "Guided Grad-CAM")


def make_feature_space_plot(get_renderer: "Callable[[StoredRun], CaseRenderer]") -> Plot:
    """Return the feature-space plot. `get_renderer` is called with each run that is drawn."""
    return Plot(
        "feature-space",
        "First principal component",
        "Second principal component",
        "The backbone's features of the cases that one fold predicted.",
        lambda axes, run, series: get_renderer(run).draw_feature_space(axes),
        lambda run: run.has_dataset,
        separate_panels=True,
    )


def _describe_blank_heatmap(mean_heatmap: np.ndarray, heatmap: np.ndarray) -> str:
    """Return why `heatmap` is blank, or "" if it is not."""
    if not mean_heatmap.any():
        return "No region supports\nthis class"
    return "Identical in\nevery sample" if heatmap.max() < _BLANK_HEATMAP_THRESHOLD else ""


def _add_colour_bar(figure: Figure) -> None:
    height = figure.get_figheight()
    axes = figure.add_axes((0.35, 0.27 / height, 0.3, 0.1 / height))
    colour_bar = figure.colorbar(ScalarMappable(cmap="inferno"), axes, orientation="horizontal")
    colour_bar.set_ticks([0, 1], labels=["No evidence for the class", "Maximum for the case"], fontsize=8)


class CaseRenderer:
    """Draws a run's test cases with its stored networks. The constructor raises UqbenchError if a plugin is missing.

    A decision index is an index into the flattened labels, which have one element for each subproblem of each case.
    """

    def __init__(self, run: StoredRun, data: PreparedDataset, device: str) -> None:
        self.run = run
        self.data = data
        self.target_report = make_target_report(run.record.target, run)
        self.stored_folds = StoredFolds(run, device)
        self.geometry = self.stored_folds.factory.task.geometry
        assert run.test_cases.folds is not None
        self.case_folds = run.test_cases.folds

    def draw_feature_space(self, axes: Any) -> None:
        """Draw the first two principal components of the features of the cases of the first fold that has any."""
        fold_index = int(self.case_folds.min())
        case_indices = np.flatnonzero(self.case_folds == fold_index)
        case_indices = case_indices[subsample_indices(len(case_indices))]
        images = self._load_images(case_indices, fold_index)
        features = self.stored_folds.make_fold(fold_index).features(images).cpu().numpy()
        left_vectors, singular_values, _ = np.linalg.svd(features - features.mean(0), full_matrices=False)
        points = np.pad(left_vectors * singular_values, ((0, 0), (0, 1)))[:, :2]
        group_indices, group_names = self.target_report.assign_legend_groups(case_indices)
        for group_index, name in enumerate(shorten_names(group_names, 30)):
            style = get_series_style(group_index, len(group_names))
            x, y = points[group_indices == group_index].T
            label = name.lstrip("_")
            axes.plot(x, y, style.marker, markersize=2.5, color=style.colour, alpha=0.7, rasterized=True, label=label)

    def render_galleries(self) -> Iterator[CaptionedFigure]:
        """Yield the galleries of the most uncertain decisions and of the least uncertain errors, if they apply."""
        if not (self.geometry.has_pixels and self.target_report.has_galleries):
            return
        rows = self.run.cases.rows
        decision_indices = np.argsort(rows.uncertainty, axis=None, kind="stable")
        decision_indices = decision_indices[rows.labels.ravel()[decision_indices] >= 0]
        row_indices = decision_indices // len(self.run.record.target.list_subproblems())
        decision_indices = decision_indices[np.isin(row_indices, self.run.test_cases.select_one_row_per_case())]
        caption = (
            "The most uncertain cases. Grad-CAM is computed for the predicted class with the floating-point "
            "network. Its mean and standard deviation (SD) are over samples of any stochastic layers and ensemble "
            "members."
        )
        if self.geometry.preview_panel_count > 1:
            caption += " The axial, coronal and sagittal planes pass through the peak of the mean."
        yield self._render_gallery("most-uncertain", decision_indices[::-1], caption)
        error_indices = decision_indices[~rows.right.ravel()[decision_indices]]
        if len(error_indices):
            caption = "The incorrect predictions with the lowest uncertainty."
            yield self._render_gallery("confidently-wrong", error_indices, caption)

    def _load_images(self, case_indices: np.ndarray, fold_index: int) -> Images:
        """Return the test cases at `case_indices` as input for the networks of fold `fold_index`."""
        data_indices = [self.data.row_by_id[self.run.test_cases.ids[index]] for index in case_indices]
        data = self.data.get_fold_version(fold_index)
        views = [data.columns["view"][index] for index in data_indices]
        return self.stored_folds.render_images(data.images[data_indices], views, fold_index)

    def _format_titles(self, decision_indices: np.ndarray) -> Iterator[str]:
        """Yield the case id, label and prediction of each decision, wrapped to the width of its image."""
        case_ids = self.run.cases.ids or []
        width = _TITLE_CHARACTERS_PER_PANEL * self.geometry.preview_panel_count
        case_indices = decision_indices // len(self.run.record.target.list_subproblems())
        class_names = shorten_names(self.run.cases.classes, width - len("Label: "))
        for decision_index, case_index in zip(decision_indices, case_indices, strict=True):
            case_id = case_ids[case_index]
            if len(case_id) > 2 * width:
                case_id = f"…{case_id[1 - 2 * width :]}"
            id_lines = [case_id[start : start + width] for start in range(0, len(case_id), width)]
            yield "\n".join([*id_lines, *self.target_report.format_gallery_title_lines(decision_index, class_names)])

    def _compute_explanations(self, decision_indices: np.ndarray) -> list[list[np.ndarray]]:
        """Return the image and then the heatmaps of each decision, from the networks of the fold that tested it."""
        rows = self.run.cases.rows
        subproblem_count = len(self.run.record.target.list_subproblems())
        case_indices, subproblem_indices = np.divmod(decision_indices, subproblem_count)
        logit_indices = rows.classes * subproblem_indices + rows.predicted.ravel()[decision_indices]
        explanations: dict[int, list[np.ndarray]] = {}
        for fold_index in np.unique(self.case_folds[case_indices]).tolist():
            fold_mask = self.case_folds[case_indices] == fold_index
            networks = self.stored_folds.load_networks(fold_index)
            images = self._load_images(case_indices[fold_mask], fold_index)
            batches = compute_gradcam(networks, images, logit_indices[fold_mask])
            for batch_index, decision_index in enumerate(decision_indices[fold_mask]):
                explanations[decision_index] = [batch[batch_index] for batch in batches]
        return [explanations[index] for index in decision_indices]

    def _project_to_2d(
        self, image: np.ndarray, heatmaps: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return `image` in colour and in greyscale, and `heatmaps`. A volume is cut at the first heatmap's peak."""
        geometry = self.geometry
        peak = None
        if heatmaps and heatmaps[0].any():
            peak = tuple(map(int, np.unravel_index(heatmaps[0].argmax(), heatmaps[0].shape)))
        image, *heatmaps = (geometry.flatten_to_planes(values, peak) for values in (image, *heatmaps))
        channels = image.mean(0, keepdims=True) if self.stored_folds.volume_form and not geometry.volume else image
        colour_image = ImageGeometry(len(channels), geometry.size).render_preview(channels[None])[0]
        return colour_image, image.mean(0), heatmaps

    def _draw_column(self, column: np.ndarray, image: np.ndarray, heatmaps: list[np.ndarray]) -> None:
        """Draw `image` on the first axes of `column`, and overlay one of `heatmaps` on it in each of the others."""
        colour_image, grey_image, heatmaps = self._project_to_2d(image, heatmaps)
        column[0].imshow(colour_image)
        for axes, heatmap in zip(column[1:], heatmaps, strict=True):
            axes.imshow(grey_image, cmap="gray", vmin=0, vmax=1)
            axes.imshow(heatmap, cmap="inferno", vmin=0, vmax=1, alpha=0.9 if heatmap is heatmaps[-1] else 0.6)
            if reason := _describe_blank_heatmap(heatmaps[0], heatmap):
                axes.text(0.5, 0.5, reason, transform=axes.transAxes, ha="center", va="center", color="w", size=7)

    def _render_gallery(self, name: str, decision_indices: np.ndarray, caption: str) -> CaptionedFigure:
        """Return a figure with one column for each of the first `decision_indices`, as many as fit."""
        column_count = math.ceil(_PANELS_PER_ROW / self.geometry.preview_panel_count)
        decision_indices = decision_indices[:column_count]
        explanations = self._compute_explanations(decision_indices)
        row_count = len(explanations[0])
        height = _PANEL_INCHES * row_count + 1.2
        figure = Figure((_PANEL_INCHES * _PANELS_PER_ROW, height))
        axes_properties = {"xticks": [], "yticks": [], "frame_on": False}
        grid = figure.subplots(row_count, column_count, squeeze=False, subplot_kw=axes_properties)
        figure.subplots_adjust(
            left=0.025, bottom=0.45 / height, right=0.998, top=1 - 0.75 / height, wspace=0.04, hspace=0.04
        )
        titles = self._format_titles(decision_indices)
        for column, (image, *heatmaps), title in zip(grid.T, explanations, titles, strict=False):
            self._draw_column(column, image, heatmaps)
            column[0].set_title(title, fontsize=7)
        if row_count > 1:
            _add_colour_bar(figure)
        for axes, title in zip(grid[:, 0], _ROW_TITLES, strict=False):
            axes.set_ylabel(title, fontsize=8)
        return CaptionedFigure(name, figure, caption)
