"""Settle the options for conversations that a job leaves to its data, or to its dataset's earlier versions."""

import datetime
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from shardmill.chat.conversation import spells_messages
from shardmill.errors import SourceError, UsageError
from shardmill.format.manifest import Manifest
from shardmill.options import EncodeOptions, Job, chat_flag, has_loss_mask, is_chat
from shardmill.records.batch import Records, as_list
from shardmill.sources.columns import ColumnRequest, match_path, no_column
from shardmill.sources.listing import Listing
from shardmill.tasks.plan.schema import first_records


def with_chat_settled(job: Job, listing: Listing, latest: Manifest | None) -> Job:
    options, samples = job.encode, []
    if has_loss_mask(options) and not job.read.transform:
        with suppress(UsageError, SourceError):  # they are raised again when the columns are checked
            samples = first_records(job, listing)
    changes: dict[str, Any] = {}
    if has_loss_mask(options) and not is_chat(options):
        changes["chat"] = _holds_messages(options, samples)
        if (flag := chat_flag(options)) and not changes["chat"]:
            raise UsageError(f"{flag} applies to conversations, and these prompts are text. Add --chat, or drop it.")
        if options.chosen_column and not changes["chat"] and _first_value(options.system_column, samples):
            raise UsageError(
                f"{samples[0].origins.url(0)} has system messages, which only a conversation has a place for. "
                'Add --chat, or pass --system-column "" to leave them out.'
            )
    if samples:
        _check_names(options, samples)
    date = latest and latest.recipe.get("chat_template", {}).get("date")
    if date and not job.encode.template_date and (is_chat(job.encode) or changes.get("chat")):
        changes["template_date"] = datetime.date.fromisoformat(date)
    return job.model_copy(update={"encode": job.encode.model_copy(update=changes)})


def _holds_messages(options: EncodeOptions, samples: list[Records]) -> bool:
    names = (options.prompt_column, options.completion_column, options.chosen_column)
    firsts = [_first_value(name, samples) for name in names if name]
    return any(isinstance(value, list | dict) for value in firsts) or spells_messages(firsts[0])


def _first_value(name: str, samples: list[Records]) -> Any:
    for records in samples:
        if path := name and match_path(name, records.columns):
            values = as_list(records.columns[path[0]])
            for field in path[1:]:
                values = [value.get(field) for value in values if isinstance(value, dict)]
            if first := next(filter(None, values), None):
                return first
    return None


def _check_names(options: EncodeOptions, samples: list[Records]) -> None:
    """A record may lack these columns, so a misspelt one would be left out in silence."""
    names = list(dict.fromkeys(name for records in samples for name in records.columns))
    for kind in ("input", "history", "system", "tools"):
        name = getattr(options, f"{kind}_column")
        is_missing = (
            name and name != EncodeOptions.model_fields[f"{kind}_column"].default and not match_path(name, names)
        )
        if is_missing and (kind != "tools" or get_close_matches(name, names)):  # often only later records have tools
            raise UsageError(f"{samples[0].origins.url(0)} {no_column(ColumnRequest(name, f'--{kind}-column'), names)}")
