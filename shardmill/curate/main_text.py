"""Take the main text out of a page's HTML, with resiliparse or trafilatura.

A page's text must depend on the page alone. So there is no time limit, and trafilatura's memory of earlier pages is
off. The pages that would take too long are told by their size and depth.
"""

import logging
import re
from collections.abc import Callable

from shardmill.common.text import MIB
from shardmill.errors import import_extra

LARGEST_PAGE = 5 * MIB  # Common Crawl cuts pages off at this size.

# resiliparse's time grows with the tags times their depth. Browsers stop nesting at 512.
_DEEPEST = 512
_TOO_DEEP = "body" + ">*" * _DEEPEST
_MOST_TAGS_UNCHECKED = 4000

_MARKUP = re.compile(r"</[a-z][\w:-]*\s*>|<(!doctype|html|body|div|p|br|li|img)[\s/>]", re.IGNORECASE)


class TooDeep(Exception):
    """A page's elements are nested too deeply to take its text in good time."""


def has_markup(text: str) -> bool:
    return bool(_MARKUP.search(text))


def load_extractor(library: str) -> Callable[[str], str]:
    """Return the function that takes the main text with this library, or raise if the library is not installed."""
    need = f"the text of web pages is taken by {library}"
    if library == "trafilatura":
        import_extra("trafilatura", "trafilatura", need)
        logging.getLogger("trafilatura").setLevel(logging.CRITICAL)  # The funnel tells of the pages that it gives up.
        return _by_trafilatura
    import_extra("resiliparse", "html", need)
    return _by_resiliparse


def _by_resiliparse(html: str) -> str:
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.html import HTMLTree

    tree = HTMLTree.parse(html)
    if html.count("<") > _MOST_TAGS_UNCHECKED and tree.body is not None and tree.body.query_selector(_TOO_DEEP):
        raise TooDeep
    return extract_plain_text(tree, main_content=True, alt_texts=False, list_bullets=False)


def _by_trafilatura(html: str) -> str:
    import trafilatura

    return trafilatura.extract(html, favor_precision=True, include_comments=False, deduplicate=False) or ""
