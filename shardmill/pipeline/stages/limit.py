"""Stop before the first document that would pass the shard's share of --max-tokens."""

from shardmill.pipeline.stage import Account, Batches, Context, Stage


class Limit(Stage):
    def applies(self) -> bool:
        return self.recipe.encode.max_tokens is not None

    def run(self, batches: Batches, account: Account, context: Context) -> Batches:
        if (left := context.token_limit) is None:
            yield from batches
            return
        for records in batches:
            over = records.token_edges[1:] > left
            yield account.drop(records, over)
            if over.any():
                context.ledger.is_cut_short = True
                return
            left -= int(records.token_edges[-1])
