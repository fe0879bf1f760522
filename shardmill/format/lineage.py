"""A version's lineage: the job that built it, and the datasets that it was made from."""

from typing import Any

import msgspec

from shardmill.format.funnel import FunnelStage


class Upstream(msgspec.Struct):
    """A version of a dataset that was a source. This much is copied, so that it shows where that dataset is gone."""

    url: str
    version: int
    digest: str  # of its content
    job: dict[str, Any]
    funnel: list[FunnelStage]
    is_direct: bool  # If not, it was a source of another upstream dataset.


class Lineage(msgspec.Struct):
    job: dict[str, Any]  # as a job file has it, with absolute paths and without the options that have their defaults
    layouts: dict[str, str]  # what each source folder was read as, such as "version 3 of a Delta table"
    upstream: list[Upstream]
