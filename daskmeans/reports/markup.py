"""HTML elements. Every string that is not `Markup` is escaped, so names and paths stay text."""

import base64
import html
import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any

from daskmeans.reports.text import format_value

# The user information and the query of a URL can hold credentials, and reports are passed on.
_URL = re.compile(r"(?P<scheme>\w://)(?:[^/\s]*@)?(?P<path>[^?\s]*)(?:\?[^\s=]+=\S*)?")
_VOID_TAGS = {"img", "meta"}
_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Markup(str):
    """A string of HTML."""


def build_element(tag: str, *children: Any, **attributes: str) -> Markup:
    """Return an element. Children that are None are left out; ``class_`` and ``http_equiv`` name HTML attributes."""
    pairs = (f' {name.rstrip("_").replace("_", "-")}="{html.escape(value)}"' for name, value in attributes.items())
    content = (
        child if isinstance(child, Markup) else html.escape(_URL.sub(r"\g<scheme>\g<path>", format_value(child)))
        for child in children
        if child is not None
    )
    return Markup(f"<{tag}{''.join(pairs)}>" + ("" if tag in _VOID_TAGS else f"{''.join(content)}</{tag}>"))


def build_section(title: str, description: str, *children: Any) -> Markup:
    heading, identifier = build_element("h2", title), title.lower().replace(" ", "-")
    return build_element("section", heading, build_element("p", description), *children, id=identifier)


def build_image(svg: bytes, description: str) -> Markup:
    image = build_element("img", src=f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", alt=description)
    return build_element("figure", image)


def build_fields(fields: Mapping[str, Any]) -> Markup:
    """Return a description list of the values that are not None."""
    pairs = ((build_element("dt", k), build_element("dd", value)) for k, value in fields.items() if value is not None)
    return build_element("dl", *(build_element("div", *pair) for pair in pairs))


def build_table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> Markup:
    """Return a table. A cell that is `Markup` must be a whole ``td`` element."""
    head = build_element("tr", *(build_element("th", name, scope="col") for name in header))
    body = (
        build_element("tr", *(cell if isinstance(cell, Markup) else build_element("td", cell) for cell in row))
        for row in rows
    )
    return build_element("figure", build_element("table", build_element("thead", head), build_element("tbody", *body)))


def build_page(title: str, subtitle: str, sections: Iterable[Markup | None]) -> str:
    head = build_element(
        "head",
        build_element("meta", charset="utf-8"),
        build_element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        build_element("meta", http_equiv="Content-Security-Policy", content=_CONTENT_POLICY),
        build_element("title", f"{title}: {subtitle}"),
        build_element("style", Markup(files(__package__).joinpath("style.css").read_text("utf-8"))),
    )
    header = build_element("header", build_element("h1", title), build_element("p", subtitle))
    body = build_element("body", header, build_element("main", *sections))
    return f"<!doctype html>\n{build_element('html', head, body, lang='en')}\n"
