"""Detect from their values whether a model's outputs are probabilities, percentages, log-probabilities or logits."""

import enum
from collections.abc import Sequence

import numpy as np
import scipy

from uqbench.results.output_names import split_words

ROUNDING_ERROR = 0.0051
"""The maximum error of a probability that is rounded to two decimals."""
MIN_VALUE_COUNT = 20
"""With fewer values than this, logits may all lie between 0 and 1 by chance."""
_MAX_PROBABILITY = 1 + 1e-6
_MAX_SUM_TOLERANCE = 0.1
_MIN_FRACTION_ABOVE_ONE = 0.1
_MIN_HIGHEST_PERCENTAGE = 20
"""If no value exceeds this, a column without a percent sign is as likely to hold grades or logits."""


class Scale(enum.Enum):
    """The scale on which a table or array stores a model's outputs."""

    PROBABILITIES = "probabilities"
    PERCENTAGES = "percentages"
    LOG_PROBABILITIES = "log-probabilities"
    LOGITS = "logits"


def get_sum_tolerance(class_count: int) -> float:
    """Return how far from 1 the sum of `class_count` rounded probabilities may be."""
    return min(_MAX_SUM_TOLERANCE, ROUNDING_ERROR * class_count)


def find_invalid_rows(values: np.ndarray, *, exclusive: bool) -> np.ndarray:
    """Return a mask of the rows that are not probabilities, which must sum to 1 if the classes are `exclusive`."""
    invalid_mask = ((values < 0) | (values > _MAX_PROBABILITY)).any(-1)
    if exclusive:
        invalid_mask |= np.abs(values.sum(-1) - 1) > get_sum_tolerance(values.shape[-1])
    return np.asarray(invalid_mask)


def is_named_logits(titles: Sequence[str]) -> bool:
    """Return whether each of `titles` has the word logit."""
    return all({"logit", "logits"} & set(split_words(title)) for title in titles)


def find_named_scale(titles: Sequence[str]) -> Scale | None:
    """Return the scale that `titles` name, as logit, log_prob, risk_percent and p_benign do, or None."""
    words = {word for title in titles for word in split_words(title)}
    if is_named_logits(titles):
        return Scale.LOGITS
    if _is_named_percent(titles):
        return Scale.PERCENTAGES
    if any(word == "log" or word.startswith("logp") for word in words):
        return Scale.LOG_PROBABILITIES
    return Scale.PROBABILITIES if any(word == "p" or word.startswith("prob") for word in words) else None


def _is_named_percent(titles: Sequence[str]) -> bool:
    return any("%" in title or {"pct", "percent"} & set(split_words(title)) for title in titles)


def detect_scale(values: np.ndarray, titles: Sequence[str], *, logits: bool, exclusive: bool) -> Scale | None:
    """Return the scale of `values`, `[rows, columns]`, or None if neither they nor their `titles` show it.

    `logits` is the user's declaration. Without `exclusive`, each column is an independent binary outcome. Rows with
    NaN are ignored. Values that can only be probabilities are read as probabilities, whatever their titles.
    """
    values = values[~np.isnan(values).any(-1)]
    expects_logits = logits or is_named_logits(titles)
    is_conclusive = exclusive or values.size >= MIN_VALUE_COUNT or not expects_logits
    if is_conclusive and not find_invalid_rows(values, exclusive=exclusive).any():
        return Scale.PROBABILITIES
    if logits:
        return Scale.LOGITS
    words = {word for title in titles for word in split_words(title)}
    if expects_logits:
        are_sigmoids = values.size >= MIN_VALUE_COUNT and not find_invalid_rows(values, exclusive=False).any()
        return None if are_sigmoids else Scale.LOGITS
    if values.max() <= 0:
        is_named_log = any(word.startswith("log") for word in words)
        is_normalized = exclusive and not find_invalid_rows(np.exp(values), exclusive=True).any()
        return Scale.LOG_PROBABILITIES if is_normalized or (is_named_log and not exclusive) else None
    if find_invalid_rows(values / 100, exclusive=exclusive).any():
        return None
    spans_percentages = values.max() > _MIN_HIGHEST_PERCENTAGE and (values > 1).mean() > _MIN_FRACTION_ABOVE_ONE
    return Scale.PERCENTAGES if exclusive or _is_named_percent(titles) or spans_percentages else None


def convert_to_probabilities(values: np.ndarray, scale: Scale, *, exclusive: bool) -> np.ndarray:
    """Return probabilities that sum to 1 over the last axis.

    Without `exclusive`, that is a new axis, with each outcome's absence and presence.
    """
    if scale is Scale.LOGITS:
        if exclusive:
            return np.asarray(scipy.special.softmax(values, axis=-1))
        return np.asarray(scipy.special.expit(np.stack([-values, values], axis=-1)))
    probabilities = remove_scale(values, scale)
    if not exclusive:
        probabilities = probabilities.clip(max=1)
        return np.stack([1 - probabilities, probabilities], axis=-1)
    totals = probabilities.sum(-1, keepdims=True)
    return np.where(np.abs(totals - 1) > 1e-9, probabilities / totals, probabilities)


def remove_scale(values: np.ndarray, scale: Scale) -> np.ndarray:
    """Convert `values` on any `scale` except logits to probabilities, without normalising them."""
    if scale is Scale.LOG_PROBABILITIES:
        return np.asarray(np.exp(values))
    return values / 100 if scale is Scale.PERCENTAGES else values


def describe_scale(scale: Scale, titles: Sequence[str], *, logits: bool) -> list[str]:
    """Return a note if the detected `scale` differs from that implied by `titles` or `logits`; otherwise `[]`."""
    expected_scale = Scale.LOGITS if logits or is_named_logits(titles) else Scale.PROBABILITIES
    if scale is expected_scale:
        return []
    return [f"By their values the outputs are {scale.value}, and not {expected_scale.value}. They were read as such."]
