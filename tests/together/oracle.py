"""What the manual says that a build stores, worked out in plain Python with nothing of shardmill's.

`expect` takes the whole corpus through one step after another. It knows nothing of shards, batches or containers.
"""

import json
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from tests.together import transform
from tests.together.cases import BLOCKED_HOST, BROKEN, EMAIL, FOREIGN_SENTENCE, TEST_ITEM, TRAINING_SPLITS, is_tokenized
from tests.together.vocabulary import END, ROLES, ids_of

ID_COLUMNS = ("input_ids", "labels", "chosen_input_ids", "rejected_input_ids")
NO_LIMIT = 10**9
SHORT_LINE_RATIO = 0.67


class Fates(NamedTuple):
    """The identities of the records that a hash chooses. The manual doesn't say which hash, so a probe finds them."""

    sampled: set
    moved_to_validation: set


class Expected(NamedTuple):
    splits: dict  # Each split's rows. With --pack, they are the documents that its rows hold, in no particular order.
    counts: dict


@dataclass(frozen=True)
class Item:
    """A record on its way to being stored."""

    split: str
    record: dict
    row: dict | None = None


class Rejected(Exception):
    """The record can't be stored with these options."""


def expect(case, files, fates):
    """Return what a build stores that reads these files, in this order, with the case's options."""
    options = case.options
    counts = Counter(read=0, skipped=0, rejected=0, dropped=0)

    def leave_out(reason, before, after):
        counts[reason] += len(before) - len(after)
        return after

    items = [Item(file.split, record) for file in files for record in file.records]
    counts["read"] = len(items)
    items = leave_out("rejected", items, [item for item in items if item.record != BROKEN])
    items = [Item(item.split, record) for item in items for record in transformed(case, item.record)]
    if is_tokenized(case):
        items = leave_out("skipped", items, [item for item in items if not is_blank(case, item.record)])
    if "sample" in options:
        items = leave_out("dropped", items, [item for item in items if identity(case, item.record) in fates.sampled])
    items = leave_out("dropped", items, [item for item in items if _passes_curation(case, item.record)])
    if "dedup" in options:
        items = leave_out("dropped", items, _without_copies(case, items))
    if "score" in options:
        items = [replace(item, record=item.record | {"digits": _score(case, item.record)}) for item in items]
    if "score" in options and "where" in options:
        items = leave_out("dropped", items, [item for item in items if item.record["digits"] >= 6])
    items = [replace(item, record=masked(case, item.record)) for item in items]
    items = _with_rows(case, items, counts)
    if "max_tokens" in options:
        items = _within_token_limit(items, options["max_tokens"])
        counts.clear()  # Reading stops "soon after" the limit, so the manual doesn't say how many records are seen.
    if "validation_fraction" in options:
        items = [_moved_if_chosen(case, item, fates) for item in items]
    if "split_by" in options:
        items = [_in_split_of_grade(item, has_buckets=":" in options["split_by"]) for item in items]

    counts["documents"] = len(items)
    counts["tokens"] = sum(_count_tokens(item.row) for item in items)
    splits = {}
    for item in items:
        rows = _divided(item.row, options["pack"]) if "pack" in options else [item.row]
        splits.setdefault(item.split, []).extend(rows)
    return Expected(splits, dict(counts))


# Records


def identity(case, record):
    """Return what copies of a record have in common: the shape's columns, and no other."""
    return json.dumps([record[column] for column in case.columns], sort_keys=True)


def transformed(case, record):
    if "extract" in case.options and record["text"]:
        record = record | {"text": record["text"].removeprefix("<p>")}
    return transform.rewrite(record) if "transform" in case.options else [record]


def masked(case, record):
    return json.loads(json.dumps(record).replace(EMAIL, "email@example.com")) if "mask_pii" in case.options else record


def _score(case, record):
    return float(sum(transform.count_digits(_texts(case, record))))


def is_blank(case, record):
    return not any(text.strip() for text in _texts(case, record))


def teaches_nothing(case, record):
    if case.shape == "chat":
        return not any(map(_is_trained, record["messages"]))
    return case.shape == "preference" and record["chosen"] == record["rejected"]


def _is_trained(message):
    return message["role"] == "assistant" and message.get("weight") != 0 and not message.get("masked")


def _texts(case, record):
    """Return the texts that curation judges, which leave out a system message."""
    if case.shape == "chat":
        return [message["content"] for message in record["messages"] or [] if message["role"] != "system"]
    return [record[column] or "" for column in case.columns]


# Which records stay, and in which split


def _passes_curation(case, record):
    options = case.options
    texts = _texts(case, record)
    if "where" in options and record["grade"] == "2":
        return False
    if "block_urls" in options and BLOCKED_HOST in record["url"]:
        return False
    if "language" in options and any(FOREIGN_SENTENCE in text for text in texts):
        return False
    if "decontaminate" in options and any(TEST_ITEM in text for text in texts):
        return False
    if "filter" in options:
        lines = [text for text in texts if text.strip()]
        short_lines = [line for line in lines if len(line) <= options["thresholds"]["short_line_length"]]
        if not lines or len(short_lines) / len(lines) > SHORT_LINE_RATIO:
            return False
    return True


def _without_copies(case, items):
    """Keep the first of each record's copies, where those in held-out splits come before those in training splits."""
    held_out_first = sorted(range(len(items)), key=lambda place: items[place].split in TRAINING_SPLITS)
    seen = set()
    kept = []
    for place in held_out_first:
        record = items[place].record
        is_null = all(record[column] is None for column in case.columns)
        if is_null or identity(case, record) not in seen:
            kept.append(place)
        seen.add(identity(case, record))
    return [items[place] for place in sorted(kept)]


def _within_token_limit(items, limit):
    """Keep all held-out rows, and the longest run of training rows that fits. Each passage of --stride counts alone."""
    kept = []
    total = 0
    for item in items:
        if item.split in TRAINING_SPLITS:
            total += _count_tokens(item.row)
            if total > limit:
                continue
        kept.append(item)
    return kept


def _count_tokens(row):
    return sum(len(row.get(column, [])) for column in ID_COLUMNS)


def _moved_if_chosen(case, item, fates):
    if item.split in TRAINING_SPLITS and identity(case, item.record) in fates.moved_to_validation:
        return replace(item, split="validation")
    return item


def _in_split_of_grade(item, has_buckets):
    if item.split not in TRAINING_SPLITS:
        return item
    grade = item.record["grade"]
    bucket = "under_2" if grade == "1" else "from_2"
    return replace(item, split=f"train_{bucket if has_buckets else grade}")


# The rows of a record


def _with_rows(case, items, counts):
    """Return an item for each row that the records give, and count the records that give none."""
    results = []
    for item in items:
        if is_tokenized(case) and teaches_nothing(case, item.record):
            counts["skipped"] += 1
            continue
        try:
            results += [replace(item, row=row) for row in _rows(case, item.record)]
        except Rejected:
            counts["rejected"] += 1
    return results


def _rows(case, record):
    options = case.options
    kept = {column: record[column] for column in options.get("keep", [])}
    scores = {"digits": record["digits"]} if "score" in options and "pack" not in options else {}
    if not is_tokenized(case):
        return [(kept or record) | scores]
    rows = _ENCODERS[case.shape](record, options.get("max_length", NO_LIMIT), options.get("stride"))
    for row in rows:
        if "loss_mask" in row and len(row["input_ids"]) > options.get("pack", NO_LIMIT):
            raise Rejected
    return [row | kept | scores for row in rows]


def _text_rows(record, max_length, stride):
    ids = ids_of(record["text"])
    room = max_length - 1
    passages = [ids[:room]] if stride is None else _passages(ids, room, stride)
    return [{"input_ids": [*passage, END]} for passage in passages]


def _chat_rows(record, max_length, stride):
    ids = []
    mask = []
    for message in record["messages"]:
        said = [*ids_of(message["content"]), END]
        ids += [ROLES[message["role"]], *said]
        mask += [False] + [_is_trained(message)] * len(said)
    if not any(mask[:max_length]):
        raise Rejected
    return [{"input_ids": ids[:max_length], "loss_mask": mask[:max_length]}]


def _completion_rows(record, max_length, stride):
    prompt = ids_of(record["prompt"])
    ids = (prompt + ids_of(record["completion"]))[: max_length - 1]
    if len(ids) <= len(prompt):
        raise Rejected
    return [{"input_ids": [*ids, END], "loss_mask": _mask_after(prompt, [*ids, END])}]


def _preference_rows(record, max_length, stride):
    prompt = ids_of(record["prompt"])
    if len(prompt) >= max_length:
        raise Rejected
    row = {}
    for side in ("chosen", "rejected"):
        ids = [*prompt, *ids_of(record[side]), END][:max_length]
        row[f"{side}_input_ids"] = ids
        row[f"{side}_loss_mask"] = _mask_after(prompt, ids)
    if row["chosen_input_ids"] == row["rejected_input_ids"]:  # --max-length has cut off all that differed.
        raise Rejected
    return [row]


def _target_rows(record, max_length, stride):
    (row,) = _text_rows(record, max_length, stride)
    return [row | {"labels": [*ids_of(record["summary"]), END]}]


def _pair_rows(record, max_length, stride):
    first = ids_of(record["text"])
    second = ids_of(record["hypothesis"])
    room = max_length - 2
    if len(first) + len(second) <= room:
        return [_joined(first, second)]
    if stride is not None:
        return [_joined(first, passage) for passage in _passages(second, room - len(first), stride)]

    # Once the two are equally long, the one that began shorter is cut first.
    shorter, longer = sorted([first, second], key=len)
    while len(first) + len(second) > room:
        max(shorter, longer, key=len).pop()
    return [_joined(first, second)]


_ENCODERS = {
    "text": _text_rows,
    "chat": _chat_rows,
    "completion": _completion_rows,
    "preference": _preference_rows,
    "target": _target_rows,
    "pair": _pair_rows,
}


def _mask_after(prompt, ids):
    return [place >= len(prompt) for place in range(len(ids))]


def _joined(first, second):
    return {
        "input_ids": [*first, END, *second, END],
        "token_type_ids": [0] * (len(first) + 1) + [1] * (len(second) + 1),
    }


def _passages(ids, length, overlap):
    if length <= overlap:
        raise Rejected
    passages = []
    while len(ids) > length:
        passages.append(ids[:length])
        ids = ids[length - overlap :]
    return [*passages, ids]


def _divided(row, length):
    """Cut a document that is longer than a packed row."""
    starts = range(0, len(row["input_ids"]), length)
    return [{column: values[start : start + length] for column, values in row.items()} for start in starts]
