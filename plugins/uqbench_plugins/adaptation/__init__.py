"""Methods that adapt a model to a new site, with a few labelled patients or with none."""

from collections.abc import Iterator
from dataclasses import dataclass

from uqbench import GEOMETRIES, TARGETS, MethodSpec, NoOptions, hookimpl, option

RESULT_VERSION = 1


@dataclass(frozen=True)
class TentOptions:
    epochs: int = option(1, "Number of passes over the site's images.", least=1)
    lr: float = option(1e-3, "Learning rate of Adam.", above=0)
    batch_size: int = option(32, "Maximum number of images in a step. Large images get smaller batches.", least=4)


_METHODS: list[tuple[str, str, str, type, str]] = [
    (
        "vector-scaling",
        "Fits a temperature, and a bias and a scale for each class.",
        "scaling:VectorScaling",
        NoOptions,
        "Guo et al. 2017, On calibration of modern neural networks, arXiv:1706.04599",
    ),
    (
        "refit-head",
        "Vector scaling, and a ridge-penalised linear correction on the features.",
        "scaling:RefitHead",
        NoOptions,
        "Steyerberg et al. 2004, Validation and updating of predictive logistic regression models, "
        "doi:10.1002/sim.1844",
    ),
    (
        "align",
        "Maps the quantiles of a site's probabilities onto those of the validation cases. Needs no labels.",
        "alignment:Align",
        NoOptions,
        "Roschewitz et al. 2023, Automatic correction of performance drift under acquisition shift in medical image "
        "classification, doi:10.1038/s41467-023-42396-y",
    ),
    (
        "label-shift",
        "Corrects for a site's class frequencies, which it estimates without labels.",
        "label_shift:LabelShift",
        NoOptions,
        "Saerens et al. 2002, Adjusting the outputs of a classifier to new a priori probabilities, "
        "doi:10.1162/089976602753284446; Alexandari et al. 2020, arXiv:1901.06852",
    ),
    (
        "adabn",
        "Re-estimates the batch norm statistics on a site's unlabelled images.",
        "normalisation:AdaBN",
        NoOptions,
        "Li et al. 2016, Revisiting batch normalization for practical domain adaptation, arXiv:1603.04779",
    ),
    (
        "tent",
        "Tunes the normalisation layers to minimise the entropy on a site's unlabelled images.",
        "normalisation:Tent",
        TentOptions,
        "Wang et al. 2021, Tent: fully test-time adaptation by entropy minimization, arXiv:2006.10726",
    ),
]


@hookimpl
def uqbench_methods() -> Iterator[MethodSpec]:
    for name, summary, class_path, options_class, citation in _METHODS:
        yield MethodSpec(
            name,
            summary,
            f"{__name__}.{class_path}",
            options_class,
            citation,
            replaceable=True,
            geometries=("image", "volume") if class_path.startswith("normalisation") else GEOMETRIES,
            targets=TARGETS,
        )
