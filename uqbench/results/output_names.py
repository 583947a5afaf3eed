"""Infer from the names of columns and arrays whether they hold outputs or labels. Other modules check the values."""

import collections
import re
import shlex
from collections.abc import Mapping, Sequence

from uqbench.data.columns import column_names
from uqbench.data.labels import normalize_text

NATIVE_PREFIX = "p_"
"""The prefix of the columns of probabilities that uqbench writes."""
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+|\d+")
_OUTPUT_WORD = re.compile(
    r"y?(log)?(p|pr|prob(a?s?|ability|abilities)|pred(s|ict|icted|ictions?)?|scores?|logits?|softmax|smx|sigmoid"
    r"|outputs?|conf|confidences?|risks?|oof|p?hat|posteriors?|fitted|samples)"
)
_NEUTRAL_WORDS = {"y", "class", "label", "of", "log", "pct", "percent"}
_STATISTIC_WORDS = {"id", "value", "values", "adj", "adjusted", "std", "sd", "se", "var", "variance", "entropy"}
_STATISTIC_WORDS |= {"uncertainty", "lower", "upper", "threshold", "error", "correct", "loss", "time", "brier"}
_NON_CLASS_NAMES = {"class", "label", "val", "max", "mean", "index", "idx"}
_PREDICTED_CLASS_NAMES = {"response", "decision", "argmax", "call"}
_INDEXED_TITLE = re.compile(r"(class|x|v|)[ _.]?(\d+)", re.IGNORECASE)
_TRUTH_NAMES = (
    *("labels", "targets", "y", "y_true", "y_test", "y_val", "y_label", "true", "true_y", "true_label", "true_labels"),
    *("true_class", "truth", "ground_truth", "gt", "gt_label", "actual", "actual_label", "actual_class", "obs"),
    *("observed", "outcome", "reference"),
)


def format_flag(parameter: str, value: str) -> str:
    """Return the command-line flag that sets `parameter` to `value`."""
    return f"--{parameter.replace('_', '-')} {shlex.quote(value)}"


def list_label_names() -> list[str]:
    """Return the usual names of a column or array of labels, the most likely first."""
    truth_names = [form for name in _TRUTH_NAMES for form in (name, name.replace("_", ""))]
    return list(dict.fromkeys([*column_names("label"), *truth_names]))


def split_words(title: str) -> list[str]:
    """Return the lower-case words and numbers of a snake_case, CamelCase or spaced `title`."""
    return [word.lower() for word in _WORD.findall(title)]


def has_output_word(title: str) -> bool:
    """Return whether `title` has a word such as prob, score or logit, and no prefix that gives it another role."""
    if title.lower().startswith(("u_", "set_", "meta_", "label_", "call_", "refer_", "uncertainty_")):
        return False
    return any(map(_OUTPUT_WORD.fullmatch, split_words(title)))


def is_output_name(title: str) -> bool:
    """Return whether `title` may name outputs, and not an id or a statistic such as p_value or prob_std."""
    return has_output_word(title) and _STATISTIC_WORDS.isdisjoint(split_words(title))


def is_generic_output_name(title: str) -> bool:
    """Return whether `title` names outputs and nothing else, as y_prob does."""
    return has_output_word(title) and all(map(_is_affix_word, split_words(title)))


def is_derived_name(title: str) -> bool:
    """Return whether `title` names a model's output, or a value that is computed from one."""
    words = set(split_words(title))
    return "id" not in words and (has_output_word(title) or bool(words & (_STATISTIC_WORDS | _PREDICTED_CLASS_NAMES)))


def is_predicted_class_name(title: str) -> bool:
    """Return whether `title` may name a column of predicted classes, as y_pred and decision do."""
    words = split_words(title)
    return any(word in _PREDICTED_CLASS_NAMES or re.search(r"pred|^y?hat$", word) for word in words)


def is_non_class_name(name: str) -> bool:
    """Return whether `name`, such as the suffix of p_value or pred_class, is a class only if a label matches it."""
    return name.casefold() in _STATISTIC_WORDS | _NON_CLASS_NAMES or is_generic_output_name(name)


def _is_affix_word(word: str) -> bool:
    return word in _NEUTRAL_WORDS or bool(_OUTPUT_WORD.fullmatch(word))


def extract_class_names(title: str) -> dict[tuple[str, str], str]:
    """Return each class name that `title` may hold, by the words before and after it.

    `prob_high_risk` gives "high_risk" for ("prob", ""), and "high" for ("prob", "risk").
    """
    if not has_output_word(title):
        match = _INDEXED_TITLE.fullmatch(title)
        return {(match[1].lower(), ""): match[2]} if match else {}
    spans = [match.span() for match in _WORD.finditer(title)]
    words = split_words(title)
    affix_indices = [index for index, word in enumerate(words) if _is_affix_word(word)]
    starts = [0, *(index + 1 for index in affix_indices)]
    stops = [len(words), *affix_indices]
    class_names = {}
    for start in starts:
        for stop in stops:
            prefix_words = words[:start]
            suffix_words = words[stop:]
            if start >= stop or not any(map(_OUTPUT_WORD.fullmatch, prefix_words + suffix_words)):
                continue
            start_offset = spans[start - 1][1] if prefix_words else 0
            stop_offset = spans[stop][0] if suffix_words else len(title)
            class_name = title[start_offset:stop_offset]
            if prefix_words:
                class_name = class_name.removeprefix("-")
            if suffix_words:
                class_name = class_name.removesuffix("-")
            class_names[" ".join(prefix_words), " ".join(suffix_words)] = class_name.strip(" _.:=()[]%")
    return class_names


def find_native_class_columns(titles: Mapping[str, str]) -> dict[str, str]:
    """Return the class name of each p_CLASS column."""
    prefix_length = len(NATIVE_PREFIX)
    return {name: title[prefix_length:].strip() for name, title in titles.items() if name.startswith(NATIVE_PREFIX)}


def list_column_groups(titles: Mapping[str, str]) -> list[dict[str, str]]:
    """Return each group of two or more columns whose titles differ only in a class name, as that name by column."""
    groups: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
    for column, title in titles.items():
        for affixes, class_name in extract_class_names(title).items():
            groups[affixes][column] = class_name
    return [group for group in groups.values() if len(group) > 1]


def _normalize_case(name: str) -> str:
    return normalize_text(name).casefold()


def _normalize_separators(name: str) -> str:
    return re.sub(r"(?<=\w)[ _.-]+(?=\w)", "_", _normalize_case(name))


def normalize_boolean(name: str) -> str:
    """Return "0" for false and "1" for true, and any other `name` without differences of case."""
    return {"false": "0", "true": "1"}.get(_normalize_case(name), _normalize_case(name))


def find_class(name: str, classes: Sequence[str]) -> int | None:
    """Return the index of the class `name`; or else of the only one that differs in case, spacing or number format."""
    for normalize in (str, _normalize_case, _normalize_separators, normalize_boolean):
        key = normalize(name)
        indices = [index for index, class_name in enumerate(classes) if normalize(class_name) == key]
        if len(indices) == 1:
            return indices[0]
    return None
