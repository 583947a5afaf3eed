"""Match the class names of new cases with those of a model."""

from collections.abc import Sequence

from uqbench.data.labels import get_label_key, named_positive, unify_labels

_TRUTH_VALUES = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}


def get_truth_value(name: str) -> bool | None:
    """Return the value of a `name` such as "1", "1.0", "True" or "no", or None for any other name."""
    return _TRUTH_VALUES.get(get_label_key(name))


def find_class_indices(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Return the index in `classes` of each of `names`, in any spelling, or None for a name that is no class."""
    unified = unify_labels(names, classes)
    index_by_class = {name: index for index, name in enumerate(classes)}
    return [index_by_class.get(unified[name]) for name in names]


def match_class_names(names: Sequence[str], classes: Sequence[str], title: str = "") -> list[int] | None:
    """Return the index in `classes` of each of `names`, or None if any has no match.

    With two classes, 0 and 1 also match false and true, and a pair of names that shows its positive class, such as
    benign and malignant. `title` is the name of the column of `names`. If it is a class, then 1 means that class.
    """
    indices = find_class_indices(names, classes)
    if None not in indices:
        return [index for index in indices if index is not None]
    if len(classes) != 2:
        return None
    (title_index,) = find_class_indices([title], classes)
    true_class = named_positive(classes) if title_index is None else classes[title_index]
    truth_values = list(map(get_truth_value, names))
    if None in truth_values:
        positive = named_positive(names) if len(names) == 2 else None
        if not positive or None in map(get_truth_value, classes):
            return None
        truth_values = [name == positive for name in names]
    if true_class is None:
        return None
    true_index = classes.index(true_class)
    return [true_index if value else 1 - true_index for value in truth_values]
