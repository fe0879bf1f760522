"""Fill in the templates."""

from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi.responses import HTMLResponse

from shardmill.common.text import format_size, plural
from shardmill.explore.lineage import describe_options

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("shardmill.browse"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(number="{:,}".format, size=format_size, plural=plural, options=describe_options)


def address(path: str, **query: Any) -> str:
    return f"{path}?" + urlencode({name: value for name, value in query.items() if value is not None})


def render(template: str, values: dict[str, Any], status: int = 200) -> HTMLResponse:
    """Return a page. `values` must have the `version` that it shows, at which its links then stay."""

    def link(path: str, **query: Any) -> str:
        return address(path, **{"v": values["version"].manifest.version} | query)

    page = _TEMPLATES.get_template(template).render(values, link=link, page=template.removesuffix(".html"))
    return HTMLResponse(page.encode(errors="replace"), status)
