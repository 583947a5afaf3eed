"""Jinja templates of the HTML pages and of the starter plugin."""

import functools
from typing import Any


@functools.cache
def _get_environment() -> Any:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("uqbench"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render_template(template_name: str, /, **context: Any) -> str:
    """Render the template at the path `template_name` in this package, with the variables in `context`."""
    return str(_get_environment().get_template(template_name).render(**context))
