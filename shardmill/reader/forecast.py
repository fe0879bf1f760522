"""How much of each part of a Mix a run will train on, worked out from the datasets' sizes alone."""

import math

from shardmill.errors import UsageError
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.order.legs import Weighting


class Forecast(dict[str, dict[str, float]]):
    """The "tokens" and "epochs" of each part, by its name. It prints as a table."""

    def __repr__(self) -> str:
        total = sum(part["tokens"] for part in self.values())
        rows = [("part", "tokens", "share", "epochs")]
        for name, part in self.items():
            share = part["tokens"] / max(total, 1)
            rows.append((name, f"{part['tokens']:,}", f"{share:.1%}", f"{part['epochs']:,.2f}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for name, *figures in rows:
            aligned = [figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True)]
            lines.append("  ".join([name.ljust(widths[0]), *aligned]))
        return "\n".join(lines)


def forecast(weightings: list[Weighting], budget: float, *, seq_len: int | None, global_batch: int | None) -> Forecast:
    """Return what each part gives to the first `budget` tokens. Padding counts for nothing."""
    if isinstance(budget, str) or not 0 < budget < math.inf:
        raise UsageError(f"tokens is {budget!r}. It must be a positive number, such as 10e9.")
    if len(weightings) > 1 and not global_batch:
        raise UsageError("this Mix changes at given steps, so its forecast needs global_batch_size.")

    drawn = {catalog: 0.0 for weighting in weightings for catalog in weighting.catalogs}
    tokens_left = float(budget)
    for weighting, following in zip(weightings, [*weightings[1:], None], strict=True):
        shares = zip(weighting.catalogs, weighting.shares(seq_len), strict=True)
        in_mean_sample = [(catalog, share * _tokens_in_a_sample(catalog, seq_len)) for catalog, share in shares]
        samples = tokens_left / sum(tokens for _, tokens in in_mean_sample)
        if following and global_batch:
            samples = min(samples, (following.step - weighting.step) * global_batch)
        for catalog, tokens in in_mean_sample:
            drawn[catalog] += samples * tokens
            tokens_left -= samples * tokens

    result = Forecast()
    for catalog, tokens in drawn.items():
        part = result.setdefault(catalog.name, {"tokens": 0, "epochs": 0.0})
        part["tokens"] += round(tokens)
        part["epochs"] += tokens / int(catalog.tokens.sum())
    return result


def _tokens_in_a_sample(catalog: Catalog, seq_len: int | None) -> float:
    tokens = int(catalog.tokens.sum())
    if not tokens:
        raise UsageError(f"{catalog.name} has no tokens to count. Build it with a tokenizer.")
    return seq_len or tokens / int(catalog.rows.sum())
