"""Selects the class that a sensitivity refers to."""

from uqbench import UqbenchError, unknown
from uqbench.data import Traits


def get_positive_index(traits: Traits, requested_name: str | None, subject: str, setting: str) -> int:
    """Return the index of the class `requested_name`, or else of the dataset's positive class.

    subject, setting: what needs the class, and the option that names it, for the error message.
    """
    name = requested_name or traits.positive
    if not name:
        raise UqbenchError(f"{subject} needs a positive class. Set {setting} to one of: {', '.join(traits.classes)}.")
    if name not in traits.classes:
        raise unknown("class", name, traits.classes)
    return list(traits.classes).index(name)
