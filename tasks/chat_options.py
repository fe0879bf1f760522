"""Settle the options for conversations that a job leaves to its data, or to its dataset's earlier versions."""

import datetime
from contextlib import suppress
from typing import Any

from shardmill.config import Job, chat_flag, has_loss_mask, is_chat
from shardmill.errors import SourceError, UsageError
from shardmill.format.manifest import Manifest
from shardmill.records import as_list
from shardmill.sources.columns import ColumnRequest
from shardmill.sources.listing import Listing
from shardmill.tasks.schema import first_records


def with_chat_settled(job: Job, listing: Listing, latest: Manifest | None) -> Job:
    changes: dict[str, Any] = {}
    if has_loss_mask(job.encode) and not is_chat(job.encode):
        changes["chat"] = not job.read.transform and _holds_messages(job, listing)
        if (flag := chat_flag(job.encode)) and not changes["chat"]:
            raise UsageError(f"{flag} applies to conversations, and these prompts are text. Add --chat, or drop it.")
    date = latest and latest.recipe.get("chat_template", {}).get("date")
    if date and not job.encode.template_date and (is_chat(job.encode) or changes.get("chat")):
        changes["template_date"] = datetime.date.fromisoformat(date)
    return job.model_copy(update={"encode": job.encode.model_copy(update=changes)})


def _holds_messages(job: Job, listing: Listing) -> bool:
    names = (job.encode.prompt_column, job.encode.completion_column, job.encode.chosen_column)
    with suppress(UsageError, SourceError):  # they are raised again when the columns are checked
        samples = first_records(job, listing, tuple(ColumnRequest(name, "") for name in names if name))
        firsts = (next(filter(None, as_list(values)), None) for one in samples for values in one.columns.values())
        return any(isinstance(value, list | dict) for value in firsts)
    return False
