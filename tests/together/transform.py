"""The transform of the cases that have one. It treats each record alone, so its result doesn't depend on batches."""


def rewrite(record):
    """Return the records that take this one's place: none, one or two, by the last digit of its id."""
    if record["id"].endswith("3"):
        return []
    edited = dict(record)
    for column in ("text", "prompt"):
        if (record.get(column) or "").strip():
            edited[column] = "7 " + record[column]
    if record["id"].endswith("6"):
        return [record, edited]
    return [edited]


def rewrite_batch(batch):
    records = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    results = [result for record in records for result in rewrite(record)]
    return {column: [result[column] for result in results] for column in batch}


def count_digits(texts):
    """This is the function of --score."""
    return [sum(map(str.isdigit, text)) for text in texts]
