"""Checks that the labels in the user's data are classes, and not measurements or misspellings."""

from collections.abc import Mapping, Sequence

from uqbench.config.input_options import format_setting
from uqbench.data.labels import find_continuous_label, find_typo, get_label_key
from uqbench.util.errors import UqbenchError

_TRUTH_WORDS = {"true", "false", "yes", "no"}


def check_labels(origin: str, counts: Mapping[str, int], declared_classes: Sequence[str]) -> None:
    """Raise an error if the labels in `counts`, other than `declared_classes`, do not look like classes."""
    declared_keys = set(map(get_label_key, declared_classes))
    if (example := find_continuous_label(counts.keys())) and get_label_key(example) not in declared_keys:
        raise UqbenchError(
            f"{origin} has {len(counts)} numbers such as {example}, which are a continuous quantity and not classes. "
            f"Group them into classes, or name another column. If they are classes, give "
            f"{format_setting('classes', example)}."
        )
    words = [label for label in counts if label.casefold() in _TRUTH_WORDS]
    if words and {"0", "1"} & counts.keys() and get_label_key(words[0]) not in declared_keys:
        raise UqbenchError(f"{origin} has both numbers and words such as {words[0]!r}. Write each class in one way.")
    check_typos(origin, counts, declared_classes)


def check_typos(origin: str, counts: Mapping[str, int], declared_classes: Sequence[str]) -> None:
    """Raise an error if a rare label in `counts`, other than `declared_classes`, nearly equals a common one."""
    if typo := find_typo(counts, declared_classes):
        label, other = typo
        raise UqbenchError(
            f"{origin} has {label!r} for {counts[label]} of its cases, which nearly equals {other!r}. Correct it; or "
            f"if it is meant, give {format_setting('classes', label)}."
        )
