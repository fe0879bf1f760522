"""Settle the options for conversations that a job leaves to its data, or to its dataset's earlier versions."""

import datetime
from difflib import get_close_matches
from typing import Any

from shardmill.chat.conversation import spells_messages
from shardmill.errors import SourceError, UsageError
from shardmill.format.manifest import Manifest
from shardmill.options import EncodeOptions, Job
from shardmill.options.encode import first_chat_flag
from shardmill.options.shape import ColumnRole, shape_of
from shardmill.pipeline.recipe import Recipe
from shardmill.records.batch import Records, as_list, values_at
from shardmill.sources.columns import ColumnRequest, match_path, no_column
from shardmill.sources.listing import Listing
from shardmill.tasks.plan.first_records import Sampler


def with_chat_settled(job: Job, listing: Listing, latest: Manifest | None) -> Job:
    """Return the job with --chat set if its prompts are conversations, and with the chat template's date."""
    options = job.encode
    if not shape_of(options).has_loss_mask:
        return job
    samples = _first_records(job, listing)
    if not shape_of(options).is_chat and _holds_messages(options, samples):
        options = options.model_copy(update={"chat": True})

    if job.tokenizer:
        is_chat = shape_of(options).is_chat
        if not is_chat:
            _check_nothing_needs_chat(options, samples)
        if samples:
            _check_names(options, samples)
        published_date = latest.recipe.get("chat_template", {}).get("date") if latest else None
        if is_chat and published_date and not options.template_date:
            options = options.model_copy(update={"template_date": datetime.date.fromisoformat(published_date)})
    return job.model_copy(update={"encode": options})


def _first_records(job: Job, listing: Listing) -> list[Records]:
    if job.read.transform:  # It may make any columns of those that the sources have.
        return []
    try:
        return Sampler(job, Recipe.of(job), listing).sample(wanted=None)
    except (UsageError, SourceError):  # They are raised again when the columns are checked.
        return []


def _holds_messages(options: EncodeOptions, samples: list[Records]) -> bool:
    names = [options.prompt_column, options.completion_column, options.chosen_column]
    values = [_first_value(name, samples) for name in names if name]
    return any(isinstance(value, list | dict) for value in values) or spells_messages(values[0])


def _check_nothing_needs_chat(options: EncodeOptions, samples: list[Records]) -> None:
    if flag := first_chat_flag(options):
        raise UsageError(f"{flag} applies to conversations, and these prompts are text. Add --chat, or drop it.")
    if options.chosen_column and options.system_column and _first_value(options.system_column, samples):
        raise UsageError(
            f"{samples[0].origins.url(0)} has system messages, which only a conversation has a place for. "
            'Add --chat, or pass --system-column "" to leave them out.'
        )


def _first_value(name: str, samples: list[Records]) -> Any:
    """Return the first value of a column that isn't empty, or None."""
    for records in samples:
        if path := match_path(name, records.columns):
            for value in as_list(values_at(records, path)):
                if value:
                    return value
    return None


def _check_names(options: EncodeOptions, samples: list[Records]) -> None:
    """Raise if the user has named a column that isn't there. A record may lack these, so that would pass in silence."""
    present = list(dict.fromkeys(name for records in samples for name in records.columns))
    defaults = EncodeOptions()
    named = [
        (ColumnRole.INPUT, options.input_column, defaults.input_column),
        (ColumnRole.HISTORY, options.history_column, defaults.history_column),
        (ColumnRole.SYSTEM, options.system_column, defaults.system_column),
        (ColumnRole.DOCUMENTS, options.documents_column, defaults.documents_column),
        (ColumnRole.TOOLS, options.tools_column, defaults.tools_column),
    ]
    for role, name, default in named:
        if not name or name == default or match_path(name, present):
            continue
        # Often only later records have tools, so that name is taken for a mistake only if a column is close to it.
        if role is not ColumnRole.TOOLS or get_close_matches(name, present):
            raise UsageError(f"{samples[0].origins.url(0)} {no_column(ColumnRequest(name, role.flag), present)}")
