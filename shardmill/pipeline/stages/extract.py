"""Replace the HTML of web pages with their main text, and drop the responses that are no pages."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.common.packages import installed_version
from shardmill.common.text import format_size
from shardmill.common.watchdog import beat
from shardmill.curate.documents import Documents
from shardmill.curate.main_text import LARGEST_PAGE, TooDeep, has_markup, load_extractor
from shardmill.errors import UsageError
from shardmill.format.arrays import string_array
from shardmill.format.funnel import EXTRACT
from shardmill.options.budget import Budget
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.funnel_counter import count_judgement
from shardmill.pipeline.long_documents import check_room_to_judge
from shardmill.pipeline.lookup import with_urls_and_ids
from shardmill.pipeline.recipe import Recipe
from shardmill.pipeline.stage import Account, Batches, Context, StreamingStage
from shardmill.records.batch import Records, as_list
from shardmill.sources.columns import ColumnRequest, Pages, match_name
from shardmill.sources.formats.html import BODY, PAGE_KIND, PageKind

_NO_TEXT = "no_text"
_TOO_LARGE = "too_large"
_TOO_DEEP = "too_deep"
_MEANINGS = {
    PageKind.ERROR.value: "The server answered with an error or a redirect.",
    PageKind.NOT_HTML.value: "The response is no web page.",
    _NO_TEXT: "The page has no main text.",
    _TOO_LARGE: f"The page is over {format_size(LARGEST_PAGE)}.",
    _TOO_DEEP: "The page nests its tags too deeply to be parsed in good time.",
}


class Extract(CurationStage):
    """The stage of --extract. It takes crawled responses and HTML files, and if it is named, any text with markup."""

    flag = "--extract"
    reasons = tuple(_MEANINGS)
    advice = "Check that the sources are web pages. To read them as they are, pass --extract none."
    edits = True

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._takes_any_text = recipe.curate.extract != "auto"
        self._library = recipe.curate.extract if self._takes_any_text else "resiliparse"
        self.packages = (self._library,)

    def applies(self) -> bool:
        return self.recipe.pages is Pages.AS_TEXT and not self.recipe.read.transform

    def check_options(self) -> None:
        load_extractor(self._library)
        if not self.recipe.shape.is_single_text and not self.recipe.read.transform:
            raise UsageError("--extract makes a single text of a page, so it can't take chat or pairs. Drop it.")

    def check_columns(self) -> None:
        """A page's text may serve only to judge it, and not be stored at all."""
        name = self.recipe.read.text_column
        if any(match_name(one, self.recipe.kept_names) for one in (name, name.partition(".")[0])):
            super().check_columns()

    def needs(self) -> list[ColumnRequest]:
        return [ColumnRequest(PAGE_KIND, flag="", need="none")]

    def key(self) -> dict[str, Any]:
        version = installed_version(self._library)
        return {"extract": {"library": self._library, "version": version, "any_text": self._takes_any_text}}

    def judge(self, batch: Batch, context: Context) -> Judgement:
        return self.extract(batch, context.budget)

    def meaning(self, reason: str) -> str:
        return _MEANINGS[reason]

    def extract(self, batch: Batch, budget: Budget) -> Judgement:
        sizes = batch.documents.sizes
        check_room_to_judge(budget, batch.records.origins, np.where(sizes > LARGEST_PAGE, 0, sizes))
        pages = zip(batch.documents.identities.to_pylist(), batch.records.inputs[PAGE_KIND], sizes, strict=True)
        reasons = []
        texts = []
        for html, kind, size in pages:
            text, reason = self._text_of(html, kind, size)
            texts.append(text)
            reasons.append(self.reasons.index(reason) + 1 if reason else 0)
            beat()
        return Judgement(reasons, texts=pa.array(texts, pa.string()))

    def _text_of(self, html: str | None, kind: PageKind | None, size: int) -> tuple[str | None, str | None]:
        """Return a record's new text, and the reason to drop it, if there is one."""
        if kind is None and not (self._takes_any_text and html and has_markup(html)):
            return html, None
        if kind in (PageKind.ERROR, PageKind.NOT_HTML):
            return None, kind
        if size > LARGEST_PAGE:
            return None, _TOO_LARGE
        try:
            text = load_extractor(self._library)(html or "").strip()
        except TooDeep:
            return None, _TOO_DEEP
        return (text, None) if text else (None, _NO_TEXT)


class ExtractFirst(StreamingStage):
    """It takes the place of `Extract` where there is a transform, which must get the main text."""

    name = EXTRACT

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.stage = Extract(recipe)
        self.packages = self.stage.packages

    def applies(self) -> bool:
        return self.recipe.pages is Pages.AS_TEXT and bool(self.recipe.read.transform)

    def check_options(self) -> None:
        self.stage.check_options()

    def key(self) -> dict[str, Any]:
        return self.stage.key()

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        for records in batches:
            batch = self._as_batch(with_urls_and_ids(records, self.recipe))
            judgement = self.stage.judge(batch, context)
            count_judgement(self.stage, judgement, context, before=batch, after=Documents.of_texts(judgement.texts))
            yield account.drop(self._with_texts(records, judgement.texts), np.asarray(judgement.reasons) > 0)

    def sample(self, batches: Batches, budget: Budget) -> Batches:
        """Yield what `run` would, and count nothing. Planning tries the transform on this."""
        for records in batches:
            judgement = self.stage.extract(self._as_batch(records), budget)
            pages = self._with_texts(records, judgement.texts).where(np.asarray(judgement.reasons) == 0)
            if len(pages):
                yield pages

    def _as_batch(self, records: Records) -> Batch:
        """Return records that have just been read in the form in which `Extract` takes them."""
        nulls = [None] * len(records)
        name = match_name(self.recipe.read.text_column, records.columns)
        values = as_list(records.columns[name]) if name else nulls
        texts = string_array([value if isinstance(value, str) else "" for value in values])
        with_kinds = replace(records, inputs={PAGE_KIND: records.columns.get(PAGE_KIND, nulls)})
        return Batch.of(with_kinds, Documents.of_texts(texts), first=0)

    def _with_texts(self, records: Records, texts: pa.Array) -> Records:
        columns = {name: values for name, values in records.columns.items() if name != PAGE_KIND}
        name = match_name(self.recipe.read.text_column, columns)
        if name:
            pairs = zip(as_list(columns[name]), texts.to_pylist(), strict=True)
            columns[name] = [text if isinstance(value, str) else value for value, text in pairs]
        has_bodies = PAGE_KIND in records.columns and name != BODY
        return replace(records, columns=columns, lent=(BODY,) if has_bodies else ())
