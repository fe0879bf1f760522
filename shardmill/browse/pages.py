"""What each page shows. A method's arguments are its address's query, in which `v` is the number of a version."""

import random
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Query, Response
from fastapi.responses import RedirectResponse

from shardmill.browse.background import Background
from shardmill.browse.documents import DocumentShower
from shardmill.browse.histograms import histograms_of
from shardmill.browse.rendering import address, render
from shardmill.common.threads import map_ahead
from shardmill.errors import UsageError
from shardmill.explore import OnProgress
from shardmill.explore.breakdown import Grouping, break_down, has_hosts
from shardmill.explore.diff import changed_documents, changed_options
from shardmill.explore.examples import DroppedFinder
from shardmill.explore.facts import facts_of
from shardmill.explore.fate import Inquiry
from shardmill.explore.findings import Line, Named
from shardmill.explore.job import job_file
from shardmill.explore.lineage import how_it_was_made, rebuilding_warnings, upstream_of
from shardmill.explore.reasons import reasons_of
from shardmill.explore.search import Hit, Search
from shardmill.explore.texts import Texts
from shardmill.explore.upstream import Upstreams
from shardmill.explore.version import Version
from shardmill.format.manifest import list_versions, read_manifest

Count = Annotated[int, Query(ge=0)]

_VERSIONS_HELD = 4
_VERSIONS_LISTED = 30
_ROWS_ON_A_PAGE = 10
_DOCUMENTS_OF_A_ROW = 3
_TOKENS_IN_A_LIST = 300
_TOKENS_ON_A_PAGE = 10_000
_EXAMPLES_ON_A_PAGE = 20
_GROUPS_ON_A_PAGE = 100
_HITS_ON_A_PAGE = 50
_DIFF_EXAMPLES = 10


class _Opened(NamedTuple):
    """A version, with the helpers that hold what they have read of it."""

    version: Version
    texts: Texts
    dropped: DroppedFinder
    upstreams: Upstreams


class Pages:
    """The pages of one dataset. Without `v`, they show the version that this was made with."""

    def __init__(self, version: Version) -> None:
        self._root = version.root
        self._default = version.manifest.version
        self._open_cached = lru_cache(_VERSIONS_HELD)(self._open_anew)
        self._background = Background()

    def routes(self) -> dict[str, Callable[..., Response]]:
        pages = (self.funnel, self.dropped, self.sources, self.documents, self.row, self.search, self.fate, self.diff)
        return {"/": self.overview, "/random": self.random_rows} | {f"/{page.__name__}": page for page in pages}

    def overview(self, v: int | None = None) -> Response:
        version, texts, _, _ = self._open(v)
        numbers = list_versions(self._root)[::-1]
        values = {
            "version": version,
            "facts": facts_of(version),
            "how": how_it_was_made(version),
            "upstream": upstream_of(version),
            "job": job_file(version, rebuilding_warnings(version)),
            "histograms": histograms_of(version, texts),
            "manifests": list(map_ahead(partial(read_manifest, self._root), numbers[:_VERSIONS_LISTED])),
            "numbers": numbers,
        }
        return render("overview.html", values)

    def funnel(self, v: int | None = None) -> Response:
        version = self._open(v).version
        meanings = {reason.fate: reason.meaning for reason in reasons_of(version.manifest)}
        return render("funnel.html", {"version": version, "meanings": meanings})

    def dropped(self, stage: str, reason: str, v: int | None = None, start: Count = 0) -> Response:
        version, _, finder, _ = self._open(v)
        chosen = next((one for one in reasons_of(version.manifest) if one.fate == (stage, reason)), None)
        if chosen is None:
            raise UsageError(f'{version} dropped nothing as "{reason}". Choose a reason in its funnel.')
        sample = finder.sample([chosen.fate])
        examples = map_ahead(lambda one: finder.explain(*one), sample[start : start + _EXAMPLES_ON_A_PAGE])
        values = {"version": version, "reason": chosen, "examples": list(examples), "total": len(sample)}
        return render("dropped.html", values | {"start": start, "step": _EXAMPLES_ON_A_PAGE})

    def sources(self, v: int | None = None, by: Grouping = "source") -> Response:
        version = self._open(v).version
        work = self._background.ask(("sources", str(version), by), partial(break_down, version, by))
        values = {"version": version, "by": by, "has_hosts": has_hosts(version), "most": _GROUPS_ON_A_PAGE}
        return render("sources.html", values | work)

    def documents(self, v: int | None = None, split: str = "", start: Count = 0, seed: int | None = None) -> Response:
        version, texts, _, upstreams = self._open(v)
        split = version.choose_split(split)
        total = version.manifest.splits[split].rows
        rows = list(range(total)[start : start + _ROWS_ON_A_PAGE])
        shower = DocumentShower(version, texts, upstreams, start=0, most_tokens=_TOKENS_IN_A_LIST)
        show = partial(shower.row, split, most_documents=_DOCUMENTS_OF_A_ROW)
        if seed is None:
            shown = list(map(show, rows))
        else:  # Each is in another row group, so they are fetched side by side.
            shown = list(map_ahead(show, random.Random(seed).sample(range(total), min(total, _ROWS_ON_A_PAGE))))
        values = {"version": version, "split": split, "rows": shown, "is_random": seed is not None}
        return render("documents.html", values | {"start": start, "step": _ROWS_ON_A_PAGE, "total": total})

    def random_rows(self, v: int | None = None, split: str = "") -> Response:
        return RedirectResponse(address("/documents", v=v, split=split, seed=random.getrandbits(32)))

    def row(self, split: str, row: Count, v: int | None = None, start: Count = 0) -> Response:
        version, texts, _, upstreams = self._open(v)
        documents, _ = DocumentShower(version, texts, upstreams, start=start, most_tokens=_TOKENS_ON_A_PAGE).row(
            split, row
        )
        values = {"version": version, "split": split, "row": row, "documents": documents}
        return render("row.html", values | {"start": start, "step": _TOKENS_ON_A_PAGE})

    def search(self, v: int | None = None, q: str = "", ignore_case: bool = False, start: Count = 0) -> Response:
        version = self._open(v).version
        values: dict[str, Any] = {"version": version, "q": q, "ignore_case": ignore_case, "start": start}

        def find(on_progress: OnProgress) -> tuple[list[Hit], str]:
            search = Search(version, q, ignore_case=ignore_case)
            hits = search.hits(list(version.manifest.splits), on_progress)
            return list(islice(hits, start, start + _HITS_ON_A_PAGE)), search.caveat

        work = self._background.ask(("search", str(version), q, ignore_case, start), find) if q else {}
        return render("search.html", values | {"step": _HITS_ON_A_PAGE, "result": None, "progress": None} | work)

    def fate(self, v: int | None = None, kind: Literal["url", "id", "line"] = "url", q: str = "") -> Response:
        version = self._open(v).version

        def find(on_progress: OnProgress) -> tuple[Any, list[str]]:
            inquiry = Inquiry(Line.parse(q) if kind == "line" else Named(kind, q), on_progress)
            findings = inquiry.findings(version)
            return findings, inquiry.unreachable if findings else inquiry.unreachable + inquiry.gaps

        work = self._background.ask(("fate", str(version), kind, q), find) if q.strip() else {}
        return render("fate.html", {"version": version, "kind": kind, "q": q, "result": None, "progress": None} | work)

    def diff(self, v: int | None = None, old: int | None = None) -> Response:
        version = self._open(v).version
        numbers = list_versions(self._root)
        if old is None:
            old = max((number for number in numbers if number < version.manifest.version), default=None)
        values: dict[str, Any] = {"version": version, "numbers": numbers, "old": None, "progress": None}
        if old is not None:
            other = self._open(old).version
            compare = partial(changed_documents, other, version, _DIFF_EXAMPLES)
            values |= {"old": other, "changes": changed_options(other, version)}
            values |= self._background.ask(("diff", str(other), str(version)), compare)
        return render("diff.html", values)

    def _open(self, number: int | None) -> _Opened:
        return self._open_cached(self._default if number is None else number)

    def _open_anew(self, number: int) -> _Opened:
        version = Version(self._root, read_manifest(self._root, number))
        return _Opened(version, Texts(version), DroppedFinder(version), Upstreams())
