"""Get a model's files onto this machine, from a disk, a store or the Hub. Planning does this, and workers never do."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardmill.common.text import listed
from shardmill.common.watchdog import on_beat
from shardmill.errors import ShardmillError, UsageError
from shardmill.format.large_files import local_copy
from shardmill.options.score_rule import FASTTEXT_SUFFIXES, ScoreRule
from shardmill.storage import Location
from shardmill.storage.faults import http_status
from shardmill.storage.location import pin_commits

CONFIG = "config.json"
FASTTEXT_FILE = "model"

_PICKLED_WEIGHTS = "pytorch_model"
_CLASSIFIER_SUFFIXES = (".json", ".txt", ".model", ".safetensors")
_REMEDY = "Name a fastText file, a classifier's folder or Hub name, or FILE.py:FN."


def find_model_files(rule: ScoreRule, storage_options: dict[str, Any]) -> dict[str, Path]:
    """Return a classifier's files by their names, or else a fastText model as the one file FASTTEXT_FILE."""
    location = Location(rule.model, pin_commits([rule.model], storage_options))
    if entry := location.stat():
        return {FASTTEXT_FILE: local_copy(location, entry.size, entry.identity)}
    if not location.is_web and (entries := location.walk()):
        return {
            role: local_copy(location / name, entries[name].size, entries[name].identity)
            for role, name in _choose(entries, rule).items()
        }
    if rule.may_be_on_hub:
        return _download_from_hub(rule)
    raise UsageError(f"there is no such file or folder. {_REMEDY}")


def _choose(names: Collection[str], rule: ScoreRule) -> dict[str, str]:
    """Return the files that make up the model in a folder, each under the name that it is to have."""
    on_top = sorted(name for name in names if "/" not in name)
    has_safetensors = any(name.endswith(".safetensors") for name in on_top)
    pickled = [name for name in on_top if name.startswith(_PICKLED_WEIGHTS)]
    if CONFIG in on_top and (has_safetensors or pickled):
        wanted = [name for name in on_top if name.endswith(_CLASSIFIER_SUFFIXES) and name not in pickled]
        return {name: name for name in (wanted if has_safetensors else wanted + pickled)}
    candidates = [name for name in sorted(names) if name.endswith(FASTTEXT_SUFFIXES)]
    if len(candidates) == 1:
        return {FASTTEXT_FILE: candidates[0]}
    if candidates:
        folder = f"hf://{rule.model}" if rule.may_be_on_hub and not Path(rule.model).exists() else rule.model
        raise UsageError(f"it has several models: {listed(candidates)}. Name one, as in {folder}/{candidates[0]}.")
    raise UsageError(f"it has neither a {CONFIG} with weights, nor a .bin or .ftz file. {_REMEDY}")


def _download_from_hub(rule: ScoreRule) -> dict[str, Path]:
    from huggingface_hub import HfApi, constants, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    repository, _, revision = rule.model.partition("@")
    try:
        if constants.HF_HUB_OFFLINE:
            folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=[]))
            chosen = _choose(Location(folder).walk(), rule)
        else:
            chosen = _choose(HfApi().list_repo_files(repository, revision=revision or None), rule)
            with_beats = _bar_that_beats()
            patterns = list(chosen.values())
            folder = Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=patterns, tqdm_class=with_beats)
            )
    except ShardmillError:
        raise
    except Exception as error:
        if http_status(error) in (401, 403, 404) or isinstance(error, LocalEntryNotFoundError):
            raise UsageError(
                f"it is no local path, and the Hub has no such model that you may read. {_REMEDY} For a gated model, "
                "set HF_TOKEN."
            ) from error
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ShardmillError(
            f"can't fetch the model {rule.model} from the Hub: {cause}. Check the network, or set HF_HUB_OFFLINE=1 to "
            "use the cached copy."
        ) from error
    return {role: folder / name for role, name in chosen.items()}


def _bar_that_beats() -> Any:
    """Return a class of progress bars that tell the watchdog of their progress. A large model takes many minutes."""
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    beat = on_beat.get()  # The download runs on other threads.

    class Beating(tqdm):
        def update(self, n: Any = 1) -> Any:
            beat()
            return super().update(n)

    return Beating
