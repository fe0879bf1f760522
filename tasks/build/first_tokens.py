"""The step that builds shards only as far as --max-tokens.

The training splits get the longest run of documents from their start that fits the limit, however the work is spread.
Shards are built in order, and only as many at once as seem to be needed. The shard in which the limit falls is known
once all before it are done. That shard is built again, up to the tokens that are left, and later ones are left out.

Held-out records are never limited. An archive may hold them beside its training records, so an archive that comes after
the limit is still read for those.
"""

from shardmill.format.receipt import Receipt, Receipts
from shardmill.tasks.build.receipts import whole_receipt
from shardmill.tasks.build.revisions import is_current
from shardmill.tasks.build.steps import BuildShards
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.executor import Requirements
from shardmill.tasks.run.reporter import Reporter

_USUAL_TOKENS_PER_BYTE = 0.2


def build_step(plan: Plan, requirements: Requirements, reporter: Reporter) -> BuildShards:
    """Return the step that builds a plan's shards: all of them, or only those that --max-tokens leaves."""
    step_class = BuildFirstTokens if plan.job.encode.max_tokens else BuildShards
    return step_class(plan, requirements, reporter)


class BuildFirstTokens(BuildShards):
    """Its `units` start as all the plan's shards, and are cut down once it is known where the limit falls."""

    def __init__(self, plan: Plan, requirements: Requirements, reporter: Reporter) -> None:
        super().__init__(plan, requirements, reporter)
        self._settled = 0  # how many units, from the first, are sure to be needed as they are
        self._tokens_left = plan.job.encode.max_tokens or 0  # after the settled units
        self._tokens_per_byte = _USUAL_TOKENS_PER_BYTE * (plan.job.read.sample or 1)

    def first_wanted(self) -> list[Shard]:
        return self.revise(running=set())

    def revise(self, running: set[str]) -> list[Shard]:
        self._settle()
        wanted = [*self.units[: self._settled], *self._likely_needed()]
        return [s for s in wanted if s.key not in self.receipts and s.key not in running and s.key not in self.failures]

    def final_receipts(self) -> Receipts:
        """An archive that comes after the limit is part of the version only if it gave something."""
        self.units = [shard for shard in self.units if shard.token_limit != 0 or _holds_any(self.receipts[shard.key])]
        return super().final_receipts()

    def _likely_needed(self) -> list[Shard]:
        """Return the unsettled shards that are held out, and as many training ones as should reach the limit."""
        needed = []
        expected_tokens = 0.0
        for shard in self.units[self._settled :]:
            if shard.token_limit is None:
                needed.append(shard)
            elif expected_tokens < self._tokens_left:
                needed.append(shard)
                expected_tokens += self._expected_tokens(shard)
        return needed

    def _expected_tokens(self, shard: Shard) -> float:
        receipt = self.receipts.get(shard.key)
        if shard.key in self.failures or (receipt and receipt.is_cut_short):
            return self._tokens_left  # No later shard is of any use.
        return receipt.training_tokens if receipt else shard.weight * self._tokens_per_byte

    def _settle(self) -> None:
        """Go on through the units in order, for as long as their receipts show what becomes of each."""
        while self._settled < len(self.units):
            shard = self.units[self._settled]
            if shard.token_limit is None:
                self._settled += 1
                continue
            receipt = self.receipts.get(shard.key)
            if receipt is None:
                # If an earlier run has built this shard up to the very tokens that are left, the limit falls here.
                shortened = shard.limited(self._tokens_left)
                if shortened is not shard and self._find_receipt(shortened):
                    self._end_with(shortened)
                return
            if receipt.training_tokens > self._tokens_left:
                self._end_with(shard.limited(self._tokens_left))
            elif receipt.is_cut_short or receipt.training_tokens == self._tokens_left:
                self._end_with(shard)
            else:
                self._tokens_left -= receipt.training_tokens
                measured = receipt.training_tokens / max(shard.weight, 1)
                self._tokens_per_byte = (self._tokens_per_byte + measured) / 2
                self._settled += 1

    def _end_with(self, last: Shard) -> None:
        """Put this shard in the place of the first unsettled one, and keep only the held-out records after it."""
        later = []
        for shard in self.units[self._settled + 1 :]:
            if shard.token_limit is None:
                later.append(shard)
            elif shard.may_have_held_out:
                later.append(shard.limited(0))
        self.units = [*self.units[: self._settled], last, *later]
        self._settled = len(self.units)
        for shard in [last, *later]:
            if shard.token_limit is not None:
                self._find_receipt(shard)

    def _find_receipt(self, shard: Shard) -> bool:
        """Look for the receipt of a limited shard, whose key the plan didn't have. Return whether there is one."""
        if shard.key not in self.receipts and not self.plan.job.write.repair:
            receipt = whole_receipt(self.plan.output, shard.key)
            if receipt and is_current(receipt, shard, self.plan.recipe):
                self.receipts[shard.key] = receipt
        return shard.key in self.receipts


def _holds_any(receipt: Receipt) -> bool:
    return bool(receipt.has_held_out or receipt.rejects)
