"""Count a shard's documents by host and fate."""

from collections import Counter, defaultdict
from collections.abc import Callable

from shardmill.curate.url_lists import site_of
from shardmill.format.fates import Fate
from shardmill.format.hosts import HOSTS_OF_A_SHARD, HostCounts, HostsOfFate

_MOST_HELD = 50_000
_HELD_AFTER_PRUNING = 10_000


class HostCounter:
    """Counts hosts as their URLs spell them. Only the commonest are then brought to a plain form, which is slow."""

    def __init__(self) -> None:
        self._totals = Counter[str]()
        self._by_fate: dict[Fate, Counter[str]] = defaultdict(Counter)
        self._is_complete = True

    def add(self, fate: Fate, urls: list[str]) -> None:
        hosts = [url.split("/", 3)[2] for url in urls if "://" in url[:12]]
        self._totals.update(hosts)
        self._by_fate[fate].update(hosts)
        if len(self._totals) > _MOST_HELD:
            self._keep_commonest(_HELD_AFTER_PRUNING)

    def finish(self, redact: Callable[[str], str]) -> HostCounts | None:
        """Return the counts, or None if no document had a URL."""
        self._keep_commonest(HOSTS_OF_A_SHARD)
        plain_form = {host: redact(site_of(host)) for host in self._totals}
        fates = []
        for fate, counts in sorted(self._by_fate.items()):
            documents = Counter[str]()
            for host, count in counts.items():
                documents[plain_form[host]] += count
            fates.append(HostsOfFate(fate.stage, fate.reason, dict(documents)))
        return HostCounts(fates, self._is_complete) if self._totals else None

    def _keep_commonest(self, most: int) -> None:
        if len(self._totals) <= most:
            return
        self._is_complete = False
        self._totals = Counter(dict(self._totals.most_common(most)))
        for fate, counts in self._by_fate.items():
            self._by_fate[fate] = Counter({host: counts[host] for host in counts.keys() & self._totals.keys()})
