"""A page as HTML. The template escapes every value, and the page forbids itself scripts and requests."""

from __future__ import annotations

import re

from kernwright.report.page import Page
from kernwright.report.tidy import tidied
from kernwright.templates import Templates

# Controls, lone surrogates, and the marks that make text read in another order than it has.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_TEMPLATES = Templates(
    "kernwright.report",
    {
        "kind": lambda block: type(block).__name__,
        "code_spans": lambda text: re.split(r"`([^`\n]+)`", str(text)),
    },
)


def html_of(page: Page) -> str:
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], _TEMPLATES.render("page.html", page=tidied(page)))
