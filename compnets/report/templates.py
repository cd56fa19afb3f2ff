"""Filling in a page's template. Every value is escaped."""

from typing import Any

import jinja2

_TONES = {
    **dict.fromkeys(("passed", "proved", "bounded", "reproduced", "holds"), "good"),
    **dict.fromkeys(("falsified", "unexpected pass", "not reproduced", "fails", "error"), "bad"),
    "inconclusive": "unsure",
    **dict.fromkeys(("yes", "no"), "answer"),
    **dict.fromkeys(("expected failure", "not run", "not testable at this scale"), "off"),
}


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("compnets.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(TONES=_TONES, **values)
    return page.encode(errors="backslashreplace").decode()  # a file's name may hold a lone surrogate
