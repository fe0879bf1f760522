"""Drop documents by --language, --filter and --decontaminate, and then the duplicates among those that are left."""

from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.common.text import format_size, size_flag
from shardmill.curate.contamination import Contamination
from shardmill.curate.documents import Documents, read_documents
from shardmill.curate.filters import Filter
from shardmill.curate.language import Language
from shardmill.curate.rule import Rule, Sieve
from shardmill.curate.tally import Tally
from shardmill.dedup import keys
from shardmill.errors import TooLargeError
from shardmill.format.arrays import Array
from shardmill.options import is_chat, is_curated, needs_compiler
from shardmill.options.budget import COMPILER_MEMORY, CURATION_COPIES, Budget
from shardmill.pipeline.stage import Account, Batches, Context, Stage
from shardmill.pipeline.stages.split import is_for_validation
from shardmill.records.batch import Records
from shardmill.sources.columns import ColumnRequest, match_name

_DUPLICATES = Sieve("dedup", keys.KINDS)
_REASON_BITS = 12  # a verdict is 0, or a rule's number above that of its reason


class Curate(Stage):
    def applies(self) -> bool:
        return is_curated(self.recipe.curate)

    def needs(self) -> list[ColumnRequest]:
        return list(self._columns.values())

    @property
    def _columns(self) -> dict[str, ColumnRequest]:
        """Where all columns are stored, to ask for one that the first records lack would hide its being lost."""
        kept, keeps_all = [column.name for column in self.recipe.kept], self.recipe.keeps_all
        columns = self.recipe.document_columns.items()
        return {part: c for part, c in columns if c.need != "none" or not keeps_all or match_name(c.name, kept)}

    def key(self) -> dict[str, Any]:
        index = self.recipe.eval_index
        own = [url.rpartition("/")[2] for url in index.own_files] if index else []
        return {"decontaminate": {"names": index.names, "sha256": index.file.sha256, "held_out": own}} if index else {}

    def memory(self) -> int:
        index = self.recipe.eval_index
        return COMPILER_MEMORY * needs_compiler(self.recipe.curate) + (index.file.size if index else 0)

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        rules, matcher, ledger = self._rules(context), context.matcher, context.ledger
        tally = Tally(ledger, [*rules, _DUPLICATES] if matcher else rules)
        for records in batches:
            columns = {part: records.inputs[column.name] for part, column in self._columns.items()}
            documents, bad = read_documents(columns, is_chat=is_chat(self.recipe.encode))
            records = tally.records = account.reject(records, bad)
            if needs_compiler(self.recipe.curate):
                _check_fits(records, documents, context.budget)
            known = matcher.recall(documents) if matcher else None
            verdicts, left = self._judge(rules, documents, known, tally)
            kept = account.drop(records, verdicts > 0)
            if any(rule.edits for rule in rules):
                kept = self._with_texts(kept, left)
            if matcher:
                reasons = matcher.match(left, kept, self._ranks(kept), verdicts)
                kept = account.drop(kept, reasons > 0)
                tally.count(_DUPLICATES, reasons, left, left)
                tally.first = matcher.first = matcher.first + len(records)
                ledger.tallies.rows += len(kept) * context.only_curation
            yield kept
        if matcher:
            matcher.finish()

    def _rules(self, context: Context) -> list[Rule]:
        options, index = self.recipe.curate, self.recipe.eval_index
        return [
            *([Language(options.language)] if options.language else []),
            *(Filter(name, options) for name in options.filter),
            *([Contamination(index, context.read_eval_index)] if index else []),
        ]

    def _judge(
        self, rules: list[Rule], documents: Documents, known: Array | None, tally: Tally
    ) -> tuple[Array, Documents]:
        """The verdicts, and the documents that are left."""
        verdicts = np.zeros(len(documents), np.uint16)
        for number, rule in enumerate(rules):
            if known is None or rule.edits:
                reasons, edited = rule.judge(documents)
            else:
                numbers, reasons = np.divmod(known[documents.rows], 1 << _REASON_BITS)
                reasons, edited = reasons * (numbers == number), documents
            if isinstance(rule, Contamination):
                reasons[self._are_test_items(tally.records)[documents.rows]] = 0
            verdicts[documents.rows] = (number << _REASON_BITS | reasons) * (reasons > 0)
            tally.count(rule, reasons, documents, edited)
            documents = edited.where(reasons == 0)
        return verdicts, documents

    def _are_test_items(self, records: Records) -> Array:
        own = tuple(f"{url}/" for url in self.recipe.eval_index.own_files) if self.recipe.eval_index else ()
        if not own or records.split == "train":
            return np.zeros(len(records), np.bool_)
        return np.array([f"{file.url}/".startswith(own) for file in records.origins.files], np.bool_)

    def _with_texts(self, records: Records, documents: Documents) -> Records:
        name = self.recipe.read.text_column
        stored = match_name(name, records.columns)
        columns = records.columns | ({stored: documents.bodies} if stored else {})
        return replace(records, inputs=records.inputs | {name: documents.bodies}, columns=columns)

    def _ranks(self, records: Records) -> Array:
        if records.split == "train" and self.recipe.read.validation_fraction:
            return np.where(is_for_validation(self.recipe, records), keys.MOVED_TO_VALIDATION, keys.TRAIN)
        return np.full(len(records), keys.TRAIN if records.split.startswith("train") else keys.HELD_OUT)


def _check_fits(records: Records, documents: Documents, budget: Budget) -> None:
    size = int(documents.sizes.max(initial=0))
    if not budget.has_room(CURATION_COPIES * size):
        row, needed = int(documents.sizes.argmax()), budget.needed(CURATION_COPIES * size)
        cause = (
            f"has a document of {format_size(size)} at {records.origins.place(row)}, which needs about "
            f"{format_size(needed)} to judge. Pass --worker-memory {size_flag(needed)}, or reject such records with a "
            "lower --max-record-size."
        )
        raise TooLargeError({records.origins.url(row): cause})
