"""Build a case, read back what was stored, and compare it with the oracle's answer."""

import json
import math
import tempfile
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from tests.support.building import build, column, rows, write
from tests.together import containers, oracle
from tests.together.cases import BROKEN, SHAPES, is_tokenized, other_records

# With --no-tokenize, the flags of a shape are accepted only beside one of these.
OPTIONS_THAT_JUDGE_RECORDS = {"sample", "validation_fraction", "language", "filter", "decontaminate", "dedup"}
OPTIONS_THAT_JUDGE_RECORDS |= {"score", "mask_pii"}
PROBE_PADDING = 120  # With so many further records, a probe's share can't be plausible if it takes all or none.


class Trial:
    """One case with a folder to build it in. The properties share its first build, and leave that as it is."""

    def __init__(self, case, folder, tokenizer):
        self.case = case
        self.folder = folder
        self.tokenizer = tokenizer
        self.first_output = folder / "first"

    @cached_property
    def sources(self):
        return containers.store(self.case, self.case.container, self.folder / "sources")

    @cached_property
    def first_build(self):
        return self.build(self.sources, self.first_output)

    def build(self, sources, output, **more_options):
        options = self.case.options | more_options
        if is_tokenized(self.case) or OPTIONS_THAT_JUDGE_RECORDS & options.keys():
            options |= SHAPES[self.case.shape]
        tokenizer = self.tokenizer if is_tokenized(self.case) else None
        return build(**sources, output=output, tokenizer=tokenizer, max_rejected=1, **options)

    def check(self, built, output, container):
        """Assert that a build from this container stored the oracle's rows, and counted as the oracle does."""
        expected = oracle.expect(self.case, containers.files_as_read(self.case, container), self._fates)
        stored = self.read(built, output)
        assert sorted(stored) == sorted(expected.splits)
        for split, expected_rows in expected.splits.items():
            assert stored[split] == self._in_comparable_order(expected_rows), f"the rows of {split} differ"
        counts = _counts(built)
        assert {name: counts[name] for name in expected.counts} == expected.counts

    def read(self, built, output):
        """Return each split's rows in the form in which the oracle gives them."""
        splits = {}
        for split, totals in built.manifest.splits.items():
            stored = [_with_plain_messages(row) for row in rows(output, split)]
            assert totals.rows == len(stored)
            if "pack" in self.case.options:
                stored = [document for row in stored for document in _unpacked(row, self.case.options["pack"])]
            splits[split] = self._in_comparable_order(stored)
        return splits

    def _in_comparable_order(self, documents):
        """Packing orders documents by where shards end, so only then is their order left out of a comparison."""
        if "pack" not in self.case.options:
            return documents
        return sorted(documents, key=lambda document: (document["input_ids"], document.get("loss_mask")))

    @cached_property
    def _fates(self):
        options = self.case.options
        sampled = set()
        moved = set()
        if "sample" in options:
            sampled = self._probe("train", options["sample"], sample=options["sample"], seed=options["seed"])
        if "validation_fraction" in options:
            share = options["validation_fraction"]
            moved = self._probe("validation", share, validation_fraction=share)
        return oracle.Fates(sampled, moved)

    def _probe(self, split, share, **options):
        """Return the identities of the records that these options, with no other, put in the split.

        The probe reads one copy of each record, under another id and in another order, from plain JSON Lines, and
        tokenizes it. So a case agrees with it only if a record's fate depends on nothing but the shape's columns.
        """
        case = self.case
        records = [record for file in case.files for record in file.records if record != BROKEN]
        records = [result for record in records for result in oracle.transformed(case, record)]
        records += [oracle.masked(case, record) for record in records]
        distinct = {oracle.identity(case, record): record for record in records + other_records(case, PROBE_PADDING)}
        probes = [record | {"id": identity} for identity, record in sorted(distinct.items())]

        blanks = [record for record in probes if oracle.is_blank(case, record)]
        useless = [record for record in probes if record not in blanks and oracle.teaches_nothing(case, record)]
        sound = [record for record in probes if record not in blanks + useless]
        chosen = self._ids_in_split(sound, split, tokenizer=self.tokenizer, keep=["id"], **options)
        deviation = math.sqrt(share * (1 - share) / len(sound))
        assert abs(len(chosen) / len(sound) - share) < 5 * deviation, f"{options} chose {len(chosen)} of {len(sound)}"

        # These are documents only where nothing is tokenized, so it takes such a build to learn their fates.
        never_tokenized = useless if is_tokenized(case) else useless + blanks
        if never_tokenized:
            ids = {record["id"] for record in never_tokenized}
            chosen |= ids & self._ids_in_split([*sound, *never_tokenized], split, no_tokenize=True, **options)
        return chosen

    def _ids_in_split(self, records, split, **options):
        folder = Path(tempfile.mkdtemp(prefix="probe-", dir=self.folder))
        build(write(folder / "in.jsonl", records), folder / "out", **SHAPES[self.case.shape], **options)
        return set(column(folder / "out", "id", split=split))


def _counts(built):
    counts = built.manifest.counts
    return {
        "read": counts.read,
        "skipped": counts.skipped + counts.transform_skipped,
        "rejected": counts.rejected + counts.transform_rejected,
        "dropped": counts.dropped,
        "documents": counts.documents,
        "tokens": counts.tokens,
    }


def _with_plain_messages(row):
    """A stored conversation is JSON text, or structs with a null for each absent key, as its source had it."""
    if "messages" not in row:
        return row
    messages = json.loads(row["messages"]) if isinstance(row["messages"], str) else row["messages"]
    plain = [{key: value for key, value in message.items() if value is not None} for message in messages]
    return row | {"messages": plain}


def _unpacked(row, most_tokens):
    lengths = row.pop("doc_lengths")
    assert sum(lengths) == len(row["input_ids"]) <= most_tokens
    spans = pairwise(accumulate(lengths, initial=0))
    return [{name: values[start:end] for name, values in row.items()} for start, end in spans]
