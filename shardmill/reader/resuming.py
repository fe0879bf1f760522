"""Find the legs in which a stream goes on from a saved state: the state's own, or new ones that begin at its step."""

from contextlib import suppress

from shardmill.errors import UsageError
from shardmill.reader.io.catalog import Catalog
from shardmill.reader.order.continuing import continuation, pinned_versions
from shardmill.reader.order.legs import Leg, Weighting, from_step, with_later_legs
from shardmill.reader.state import LegState, PartState, Settings, State


def saved_legs(state: State, weightings: list[Weighting]) -> list[Leg]:
    """Return the state's legs, with the versions of the data that it names. Raise unless the Mix has those legs."""
    if not _has_same_changes(state, weightings):
        saved_steps = [leg.since.step for leg in state.all_legs[1:]]
        our_steps = [weighting.step for weighting in weightings[1:]]
        raise UsageError(
            f"this state is from a mix with changes at the steps {saved_steps}, not {our_steps}. Use the same, "
            "or call continue_from to change them."
        )
    pairs = zip(state.all_legs, weightings[-len(state.all_legs) :], strict=True)
    return [_saved_leg(saved, weighting, state.settings) for saved, weighting in pairs]


def continued_legs(state: State, weightings: list[Weighting], settings: Settings) -> list[Leg]:
    """Return the legs of a stream that goes on from a state, whatever data, weights and batch size that had."""
    current, *later = from_step(weightings, state.step)
    catalogs = pinned_versions(state, current.catalogs)
    weights = current.shares(settings.seq_len, catalogs)
    is_unchanged = (
        settings == state.settings
        and [catalog.digest for catalog in catalogs] == [part.digest for part in state.data]
        and weights == [part.weight for part in state.data]
    )
    if not is_unchanged:
        catalogs, since = continuation(state, catalogs, weights, settings)
        return with_later_legs(Leg(catalogs, weights, settings, since), later)

    if state.legs:
        with suppress(UsageError):  # If nothing differs, the earlier legs are kept too, for `seek` and `trace`.
            return saved_legs(state, weightings)
    return with_later_legs(Leg(catalogs, weights, settings, state.continuation, state.current_leg), later)


def _has_same_changes(state: State, weightings: list[Weighting]) -> bool:
    """Return whether the Mix ends with the state's changes, and has any others before the state's step.

    A state lacks the changes before its last `continue_from`.
    """
    if len(weightings) < len(state.all_legs):
        return False
    first, *later = weightings[-len(state.all_legs) :]
    saved_steps = [leg.since.step for leg in state.all_legs[1:]]
    return first.step <= state.step and [weighting.step for weighting in later] == saved_steps


def _saved_leg(saved: LegState, weighting: Weighting, settings: Settings) -> Leg:
    saved_weights = [part.weight for part in saved.data]
    has_same_count = len(saved.data) == len(weighting.catalogs)
    weights = weighting.shares(settings.seq_len)
    # The weights of a Mix of epochs depend on the data, so its versions must be found first.
    if has_same_count and (weights == saved_weights or weighting.counts_epochs):
        catalogs = [_version_in_state(ours, part) for ours, part in zip(weighting.catalogs, saved.data, strict=True)]
        weights = weighting.shares(settings.seq_len, catalogs)
        if weights == saved_weights:
            return Leg(catalogs, weights, settings, saved.since, saved)
    raise UsageError(
        f"this state is from a mix with the weights {saved_weights}, not {weights}. Use the same, "
        "or call continue_from to change them."
    )


def _version_in_state(catalog: Catalog, saved: PartState) -> Catalog:
    """Return the version of a dataset that has the content that a state was saved on."""
    if found := catalog.with_content(saved.digest):
        return found
    which = f"version {saved.version} of a dataset" if saved.version else "Parquet files"
    raise UsageError(
        f"this state is from other data: {which} with the content digest {saved.digest[:12]}, which "
        f"{catalog.name} doesn't hold. Open the same dataset and split, or restore that version if gc removed it."
    )
