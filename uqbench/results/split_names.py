"""Read the held-out sets from a split's stored name, which is the only part of a record that lists them."""

import re

_HELD_OUT = re.compile(r", without (?P<names>.+?)(?=(, \d+% for validation)?$)")
_HELD_OUT_IN_TURN = re.compile(r"each of (?P<names>.+) held out in turn")


def list_held_out_names(split_name: str) -> list[str]:
    """Return the names of the sets that `--hold-out` took from the run's own dataset."""
    match = _HELD_OUT_IN_TURN.match(split_name) or _HELD_OUT.search(split_name)
    return match["names"].split(", ") if match else []


def format_split_name(split_name: str) -> str:
    """Return `split_name` for a heading, where "without SET" would suggest that there are no results on that set."""
    return _HELD_OUT.sub(r", \g<names> held out", split_name)
