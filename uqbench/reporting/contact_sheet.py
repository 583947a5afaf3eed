"""A contact sheet of a dataset's cases, preprocessed as a network receives them."""

import numpy as np
from PIL import Image, ImageDraw

from uqbench.data.store import PreparedDataset
from uqbench.io.intensity import to_uint8

_TILES_PER_ROW = 12
_ROWS_PER_BLOCK = 2
_TILE_SIZE = 96
_CAPTION_HEIGHT = 20
_BLOCK_HEIGHT = _ROWS_PER_BLOCK * _TILE_SIZE + _CAPTION_HEIGHT


def _render_previews(data: PreparedDataset, case_indices: np.ndarray, input_size: int) -> list[Image.Image]:
    """Return a 2D preview of the network input of each case at `case_indices`."""
    import torch

    from uqbench.training import device, image_renderer, volume_renderer

    renderer_class = volume_renderer.VolumeRenderer if data.traits.volume else image_renderer.ImageRenderer
    views = [data.columns["view"][index] for index in case_indices]
    cpu = device.DeviceConfig(torch.device("cpu"))
    renderer = renderer_class(data.images[case_indices], views, data.traits.window, input_size, cpu)
    inputs = renderer.render(torch.arange(len(case_indices)), None).numpy()
    if not data.geometry.has_pixels:  # Feature vectors are standardised, and shown as stripes.
        inputs = (0.5 + (inputs - inputs.mean(0)) / (4 * inputs.std(0) + 1e-12)).clip(0, 1).swapaxes(1, 3)
    previews = data.traits.task(inputs.shape[1], input_size).geometry.render_preview(inputs)
    return [Image.fromarray(to_uint8(255 * preview)) for preview in previews]


def _list_cases_by_class(data: PreparedDataset) -> list[tuple[str, np.ndarray]]:
    """Return the name and case indices of each class, or one block of all cases if the target has no classes."""
    if not data.traits.classes:
        return [("All cases", np.arange(len(data.labels)))]
    return [(name, np.flatnonzero(data.class_mask[:, index])) for index, name in enumerate(data.traits.classes)]


def render_contact_sheet(data: PreparedDataset, input_size: int) -> Image.Image:
    """Return an image with two rows of random cases under each class name.

    `input_size` is the edge length of the network's input. A volume takes three tiles, one for each plane.
    """
    blocks = _list_cases_by_class(data)
    tiles_per_case = data.geometry.preview_panel_count
    cases_per_row = _TILES_PER_ROW // tiles_per_case
    case_width = tiles_per_case * _TILE_SIZE
    if data.traits.volume:
        input_size = min(input_size, _TILE_SIZE)
    sheet = Image.new("RGB", (_TILES_PER_ROW * _TILE_SIZE, len(blocks) * _BLOCK_HEIGHT), "white")
    drawing = ImageDraw.Draw(sheet)
    for block_index, (name, case_indices) in enumerate(blocks):
        top = block_index * _BLOCK_HEIGHT
        drawing.text((3, top + 3), f"{name} ({len(case_indices):,})", "black", font_size=13)
        if not len(case_indices):
            continue
        sampled_indices = np.random.default_rng(0).permutation(case_indices)[: _ROWS_PER_BLOCK * cases_per_row]
        for preview_index, preview in enumerate(_render_previews(data, sampled_indices, input_size)):
            row, column = divmod(preview_index, cases_per_row)
            tile = preview.resize((case_width - 2, _TILE_SIZE - 2))
            sheet.paste(tile, (column * case_width, top + _CAPTION_HEIGHT + row * _TILE_SIZE))
    return sheet
