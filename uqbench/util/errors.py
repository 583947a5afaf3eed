"""The exception type for errors that are reported to the user."""

import difflib
from collections.abc import Iterable


class UqbenchError(Exception):
    """An error that the user can fix. The command line prints its message without a traceback."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UqbenchError:
    """Return the error for an unknown name. Its message suggests the closest valid name.

    kind: what the name refers to, such as "model".
    name: the name that was not found.
    known: the valid names.
    """
    names = sorted(known)
    close_matches = difflib.get_close_matches(name.lower(), names, n=1)
    if close_matches:
        hint = f"Did you mean {close_matches[0]!r}?"
    elif names:
        hint = f"Choose from: {', '.join(names)}."
    else:
        hint = "There are none."
    return UqbenchError(f"Unknown {kind} {name!r}. {hint}")
