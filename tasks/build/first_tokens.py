"""The step that builds shards only as far as --max-tokens.

The training splits get the longest run of documents from their start that fits the limit, however the work is spread.
Shards are built in order, and only as many at once as seem to be needed. The shard in which the limit falls is known
once all before it are done. That shard is built again, up to the tokens that are left, and later ones are left out.

Held-out records are never limited. An archive may hold them beside its training records, so an archive that comes after
the limit is still read for those.
"""

from collections.abc import Iterator

from shardmill.errors import StorageError
from shardmill.format.receipt import Receipt, Receipts
from shardmill.tasks.build.json_sources import JsonSources
from shardmill.tasks.build.receipts import whole_receipt
from shardmill.tasks.build.revisions import is_current
from shardmill.tasks.build.steps import BuildShards
from shardmill.tasks.plan.planner import Plan
from shardmill.tasks.plan.shards import Shard
from shardmill.tasks.run.executor import Requirements
from shardmill.tasks.run.reporter import Reporter

_USUAL_TOKENS_PER_BYTE = 0.2
_CHOICES_PER_LIST = 8  # The units to start are chosen again when an eighth of them have ended.


def build_step(plan: Plan, requirements: Requirements, reporter: Reporter) -> BuildShards:
    """Return the step that builds a plan's shards: all of them, or only those that --max-tokens leaves."""
    step_class = BuildFirstTokens if plan.job.encode.max_tokens else BuildShards
    return step_class(plan, requirements, reporter)


class BuildFirstTokens(BuildShards):
    """Its `units` start as all the plan's shards, and are cut down once it is known where the limit falls."""

    is_revised = True
    units: list[Shard]

    def __init__(self, plan: Plan, requirements: Requirements, reporter: Reporter) -> None:
        super().__init__(plan, requirements, reporter)
        self.units = list(plan.shards)
        self._settled = 0  # how many units, from the first, are sure to be needed as they are
        self._tokens_left = plan.job.encode.max_tokens or 0  # after the settled units
        self._tokens_per_byte = _USUAL_TOKENS_PER_BYTE * (plan.job.read.sample or 1)
        self._sure = [shard for shard in plan.shards if shard.token_limit is None]  # needed wherever the limit falls
        self._first_training = next(number for number, shard in enumerate(plan.shards) if shard.token_limit)
        self._absent_key = ""  # the last key of which no receipt was found
        self._ended = 0  # how many units have ended in this run
        self._next_choice = 0  # At this count of them, the units to start are chosen again.
        self._known_failures = 0

    def first_wanted(self) -> list[Shard]:
        self._settle()
        return self._choose(running=set())

    def revise(self, running: set[str], just_ended: int) -> list[Shard] | None:
        """Choosing takes as long as the list is, so a long list is renewed only now and then, or if it is wrong."""
        self._ended += just_ended
        self._settle()
        if self._ended < self._next_choice and len(self.failures) == self._known_failures:
            return None
        self._known_failures = len(self.failures)
        return self._choose(running)

    def check(self, receipt: Receipt) -> None:
        """Bad shards are no reason to stop while the limit may still fall before all of them."""
        if self.units[self._first_training].key in self.receipts:
            super().check(receipt)
        else:
            self.forecast.add(receipt.counts)

    def final_receipts(self) -> Receipts:
        """An archive that comes after the limit is part of the version only if it gave something."""
        self.units = [shard for shard in self.units if shard.token_limit != 0 or _holds_any(self.receipts[shard.key])]
        return super().final_receipts()

    def _choose(self, running: set[str]) -> list[Shard]:
        self._sure = [shard for shard in self._sure if not self._has_ended(shard)]
        needed = [*self._likely_needed(), *self._sure]
        wanted = [shard for shard in needed if not self._has_ended(shard) and shard.key not in running]
        self._next_choice = self._ended + min(self._ended, len(wanted) // _CHOICES_PER_LIST)
        return wanted

    def _has_ended(self, shard: Shard) -> bool:
        return shard.key in self.receipts or shard.key in self.failures

    def _likely_needed(self) -> Iterator[Shard]:
        """Yield as many of the unsettled training shards as should reach the limit."""
        expected_tokens = 0.0
        for number in range(self._settled, len(self.units)):
            shard = self.units[number]
            if expected_tokens >= self._tokens_left:
                return
            if shard.token_limit is not None:
                yield shard
                expected_tokens += self._expected_tokens(shard)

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
            shortened = shard.limited(self._tokens_left)
            if receipt is None:
                if shortened is shard or not self._is_shortened_better(shard, shortened):
                    return
                self.units[self._settled] = shortened
                self._next_choice = 0
            elif _goes_past(receipt, self._tokens_left):
                self._end_with(shortened)
            elif receipt.is_cut_short or receipt.training_tokens == self._tokens_left:
                self._end_with(shard)
            else:
                self._tokens_left -= receipt.training_tokens
                measured = receipt.training_tokens / max(shard.weight, 1)
                self._tokens_per_byte = (self._tokens_per_byte + measured) / 2
                self._settled += 1

    def _is_shortened_better(self, shard: Shard, shortened: Shard) -> bool:
        """Return whether to read a shard that has no receipt only up to the tokens that are left.

        An earlier run may have done just that. Or the whole shard has failed, perhaps on something past the limit.
        """
        failure = self.failures.get(shard.key)
        may_be_in_data = failure is not None and not isinstance(failure, StorageError)
        return self._find_receipt(shortened) or may_be_in_data

    def _end_with(self, last: Shard) -> None:
        """Put this shard in the place of the first unsettled one, and keep only the held-out records after it."""
        settled = self._settled
        later = []
        for shard in self.units[settled + 1 :]:
            if shard.token_limit is None:
                later.append(shard)
            elif shard.may_have_held_out:
                later.append(shard.limited(0))
        self.units = [*self.units[:settled], last, *later]
        self._settled = len(self.units)
        self._sure = [last, *later, *(shard for shard in self.units[:settled] if shard.token_limit is None)]
        self._next_choice = 0
        for shard in [last, *later]:
            if shard.token_limit is not None:
                self._find_receipt(shard)

    def _find_receipt(self, shard: Shard) -> bool:
        """Look for the receipt of a limited shard, whose key the plan didn't have. Return whether there is one."""
        if shard.key not in self.receipts and shard.key != self._absent_key and not self.plan.job.write.repair:
            receipt = whole_receipt(self.plan.output, shard.key)
            json_sources = JsonSources(self.plan.recipe, self.plan.job.source_options)
            if receipt and is_current(receipt, shard, self.plan.recipe, json_sources):
                self.receipts[shard.key] = receipt
            else:
                self._absent_key = shard.key
        return shard.key in self.receipts


def _goes_past(receipt: Receipt, tokens_left: int) -> bool:
    """Return whether a shard has documents past the limit, or may have rejects after the one that just reaches it."""
    if receipt.training_tokens == tokens_left:
        return receipt.rejects is not None
    return receipt.training_tokens > tokens_left


def _holds_any(receipt: Receipt) -> bool:
    return bool(receipt.has_held_out or receipt.rejects)
