"""A dataset with a custom layout: each slide is one image of many patients' tissue cores, with a CSV of labels.

    slides/slide1.png    a grid of cores
    slides/slide1.csv    row,column,patient,label, counted from 1; empty grid positions are omitted

uqbench run --plugin examples/tissue_array.py --data tissue-array --data-root slides
"""

from dataclasses import dataclass

import uqbench
from uqbench.data import (
    Augmentation,
    Case,
    Dataset,
    File,
    Source,
    list_files,
    pixel_digest,
    read_picture,
    read_table,
    resize,
)


@dataclass(frozen=True)
class Options(uqbench.ImageOptions):
    rows: int = uqbench.option(8, "Number of rows of cores on a slide.", least=1)
    columns: int = uqbench.option(12, "Number of columns of cores on a slide.", least=1)


def load_dataset(options: Options, source: Source) -> Dataset:
    """Crop one case from its slide for each line of the slides' CSV files."""
    files_by_name = {file.name: file for file in list_files(source)}
    cases = []
    images = []
    for slide in filter(File.is_image, files_by_name.values()):
        table_name = slide.name.removesuffix(slide.suffix) + ".csv"
        table = files_by_name.get(table_name)
        slide_image = read_picture(slide.read(), str(slide))
        if table is None or slide_image is None:
            raise uqbench.UqbenchError(f"{slide} must be a readable image, with its labels in {table_name}.")
        core_height = slide_image.pixels.shape[0] // options.rows
        core_width = slide_image.pixels.shape[1] // options.columns
        for line in read_table(table, ["row", "column", "patient", "label"]):
            row = int(line.number("row"))
            column = int(line.number("column"))
            if not (1 <= row <= options.rows and 1 <= column <= options.columns):
                raise line.error(f"row {row}, column {column} is outside the {options.rows}x{options.columns} grid")
            top = (row - 1) * core_height
            left = (column - 1) * core_width
            core = slide_image.pixels[top : top + core_height, left : left + core_width]
            case_id = f"{slide.name} {row}:{column}"
            label = line.text("label").lower()
            # With the slide as metadata, the audit detects whether the slide's staining alone predicts the label.
            metadata = {"slide": slide.name}
            cases.append(Case(case_id, label, line.text("patient"), meta=metadata, digest=pixel_digest(core)))
            images.append(resize(core, options.size))
    return Dataset(
        cases=cases,
        images=images,
        classes=sorted({str(case.label) for case in cases}),
        size=options.size,
        augmentation=Augmentation(degrees=180, flip_horizontal=True, flip_vertical=True),
    )


@uqbench.hookimpl
def uqbench_datasets() -> list[uqbench.DatasetSpec]:
    summary = "Cores cropped from tissue microarrays."
    layout = "images of slides, each with a .csv of the same name"
    return [uqbench.DatasetSpec("tissue-array", summary, load_dataset, Options, layout=layout)]
