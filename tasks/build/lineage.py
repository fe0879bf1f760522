"""Record how a version is made, for its manifest."""

from shardmill.explore.lineage import as_upstream
from shardmill.format.lineage import Lineage, Upstream
from shardmill.format.versions import with_version
from shardmill.options.job_file import with_absolute_paths
from shardmill.storage import Location
from shardmill.tasks.plan.planner import Plan

# These say where the dataset is and how one run went, and have no bearing on what it holds.
_LEFT_OUT = {"output": True, "output_options": True, "run": True, "write": {"replace", "repair"}}


def lineage_of(plan: Plan) -> Lineage:
    job = plan.given_job.model_dump(mode="json", exclude_defaults=True, exclude=_LEFT_OUT)  # type: ignore[arg-type]
    job["source_options"] = plan.job.source_options  # These have the commit of each repository on the Hub.
    job = with_absolute_paths({name: value for name, value in job.items() if value})

    datasets = [(layout.root, layout.manifest) for layout in plan.listing.datasets if layout.manifest]
    versions = {root.url: manifest.version for root, manifest in datasets}
    for sources in (job.get("sources", []), *job.get("splits", {}).values()):
        sources[:] = [_pinned(Location(source), versions) for source in sources]

    upstream: dict[tuple[str, int], Upstream] = {}
    recorded = [one for root, manifest in datasets for one in as_upstream(root, manifest)]
    for one in sorted(recorded, key=lambda one: not one.is_direct):
        upstream.setdefault((one.url, one.version), one)
    layouts = {url: description for url, description in plan.listing.layouts.items() if description}
    return Lineage(job, layouts, list(upstream.values()))


def _pinned(source: Location, versions: dict[str, int]) -> str:
    """Return a source that is a dataset with the version that was read."""
    return with_version(source, versions[source.url]) if source.url in versions else source.url
