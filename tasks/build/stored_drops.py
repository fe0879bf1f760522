"""Store what one attempt at a shard dropped: every document's fate, the counts by host, and examples."""

from functools import partial

import numpy as np

from shardmill.common.text import MIB
from shardmill.format.arrays import Array
from shardmill.format.dropped import Dropped, encode_dropped
from shardmill.format.fates import KEPT, Fate, FatesWriter
from shardmill.format.hosts import encode_hosts
from shardmill.format.index import store
from shardmill.format.paths import curation_path
from shardmill.format.receipt import StoredFile
from shardmill.format.writer import HashedUpload
from shardmill.pipeline.drop_log import DropLog, Drops
from shardmill.pipeline.planning import redacted, stages_of
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Origins, Records
from shardmill.storage import Location
from shardmill.tasks.build.dropped_document import DroppedDocument
from shardmill.tasks.build.example_sample import ExampleSample
from shardmill.tasks.build.host_counter import HostCounter
from shardmill.tasks.build.origin_names import OriginNames
from shardmill.tasks.plan.shards import Shard

# Most examples are soon replaced by others. So their evidence is found only at the end, or once their texts take this.
_MOST_UNFINISHED = 8 * MIB
_MOST_UNWRITTEN = 10_000  # documents, whose fates are quicker to write together
_FAST_GZIP = 1


class StoredDrops(DropLog):
    """The log that writes a shard's drops to the output. End it with `commit` or `discard`."""

    def __init__(self, root: Location, shard: Shard, recipe: Recipe, *, attempt: str, example_budget: int) -> None:
        self._root = root
        self._path = partial(curation_path, f"{shard.key}-{attempt}")
        self._recipe = recipe
        self._redact = partial(redacted, stages_of(recipe))
        self._names = OriginNames(shard)
        self._fates_writer = FatesWriter(root, self._path("fates.parquet"))
        self._unwritten: dict[Fate, list[Origins]] = {}
        self._unwritten_count = 0
        self._host_counter = HostCounter()
        self._sample = ExampleSample[DroppedDocument](shard, example_budget)
        self._unfinished_size = 0
        self._all_upload: HashedUpload | None = None
        # `commit` sets these.
        self.examples: StoredFile | None = None
        self.fates: StoredFile | None = None
        self.hosts: StoredFile | None = None
        self.all_dropped: StoredFile | None = None

    @property
    def files(self) -> list[StoredFile]:
        return [file for file in (self.examples, self.fates, self.hosts, self.all_dropped) if file]

    def needs_texts(self, fate: Fate, count: int) -> Array:
        if self._recipe.curate.keep_dropped:
            return np.arange(count)
        return np.array(list(self._sample.wanted(fate, count)), np.int64)

    def note_kept(self, records: Records) -> None:
        origins = records.origins
        if origins.urls is not None and origins.ids is not None and (any(origins.urls) or any(origins.ids)):
            self._note_fate(KEPT, origins)

    def note_dropped(self, drops: Drops) -> None:
        self._note_fate(drops.fate, drops.records.origins[drops.places])
        self._take_examples(drops)
        if self._recipe.curate.keep_dropped:
            documents = [self._take(drops, place, in_full=True) for place in drops.places.tolist()]
            self._store_in_full([document.finish(self._redact) for document in documents])

    def commit(self) -> None:
        self._write_fates()
        if examples := self._finished_examples():
            self.examples = store(self._root, self._path("jsonl.gz"), encode_dropped(examples))
        if counts := self._host_counter.finish(self._redact):
            self.hosts = store(self._root, self._path("hosts.json.gz"), encode_hosts(counts))
        self.fates = self._fates_writer.commit()
        if self._all_upload:
            self.all_dropped = self._all_upload.commit()

    def discard(self) -> None:
        """Give up the files that are being written. The caller removes any `files` that are finished."""
        self._fates_writer.discard()
        if self._all_upload:
            self._all_upload.discard()

    def _note_fate(self, fate: Fate, origins: Origins) -> None:
        self._unwritten.setdefault(fate, []).append(origins)
        self._unwritten_count += len(origins.numbers)
        if self._unwritten_count >= _MOST_UNWRITTEN:
            self._write_fates()

    def _write_fates(self) -> None:
        for fate, batches in self._unwritten.items():
            origins = Origins.join(batches)
            blanks = [""] * len(origins.numbers)
            urls = blanks if origins.urls is None else origins.urls.tolist()
            ids = blanks if origins.ids is None else origins.ids.tolist()
            files, runs = self._names.runs(origins.files)
            self._fates_writer.write(fate, files, runs, numbers=origins.numbers, urls=urls, ids=ids)
            self._host_counter.add(fate, urls)
        self._unwritten = {}
        self._unwritten_count = 0

    def _take_examples(self, drops: Drops) -> None:
        examples = []
        for index, random_number in self._sample.wanted(drops.fate, len(drops.places)).items():
            document = self._take(drops, int(drops.places[index]), in_full=False)
            self._unfinished_size += document.size
            examples.append((random_number, document))
        self._sample.add(drops.fate, len(drops.places), examples)
        if self._unfinished_size > _MOST_UNFINISHED:
            self._finished_examples()

    def _finished_examples(self) -> list[Dropped]:
        self._unfinished_size = 0
        return [document.finish(self._redact) for document in self._sample.examples()]

    def _take(self, drops: Drops, place: int, *, in_full: bool) -> DroppedDocument:
        within = self._names.describe(drops.records.origins.files[place])
        return DroppedDocument(drops, place, within, self._recipe, in_full=in_full)

    def _store_in_full(self, documents: list[Dropped]) -> None:
        if self._all_upload is None:
            self._all_upload = HashedUpload(self._root, self._path("all.jsonl.gz"))
        self._all_upload.write(encode_dropped(documents, _FAST_GZIP))
