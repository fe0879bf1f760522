"""Get a tokenizer's files, from a folder or the Hub. The flow does this once; workers never do."""

import re
from pathlib import Path
from typing import Any

from shardmill.common.threads import map_ahead
from shardmill.errors import MissingError, ShardmillError, UsageError
from shardmill.format.paths import TOKENIZER_FILES
from shardmill.storage import Location
from shardmill.storage.faults import http_status

GENERATION_CONFIG = "generation_config.json"  # read for its stop tokens, and not stored
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")
_REMEDY = "Pass --tokenizer a Hub name, a folder with a tokenizer.json, or that file."
_SENTENCEPIECE = (
    "To convert it, install transformers, sentencepiece and protobuf, and run "
    'AutoTokenizer.from_pretrained(MODEL).save_pretrained("converted"), where MODEL is the Hub name, or the folder '
    "with this file and the model's config. Then pass --tokenizer converted."
)
_TIKTOKEN = (
    "The file lacks its pattern and special tokens, so load it as a tiktoken.Encoding, as the model's own code does. "
    'To convert that, run transformers.integrations.tiktoken.convert_tiktoken_to_fast(encoding, "converted"). '
    "Then pass --tokenizer converted."
)


def fetch_tokenizer(name: str, options: dict[str, Any], *, for_chat: bool = False) -> dict[str, bytes]:
    """tokenizer.json, and those of its companion files that exist."""
    wanted = (*TOKENIZER_FILES, *[GENERATION_CONFIG] * for_chat)
    location = Location(name, options)
    if not location.is_local or Path(location.url).exists():
        files = _from_store(location, wanted)
    elif _HUB_NAME.fullmatch(name) and not name.endswith(".json"):
        files = _from_hub(name, wanted)
    else:
        raise UsageError(f"the tokenizer {location} doesn't exist. {_REMEDY}")
    if not location.is_local or Path(location.url).exists():
        _refuse_other_forms(name, location, files.get("tokenizer.json"))
    if "tokenizer.json" not in files:
        raise UsageError(f"the tokenizer {name} has no tokenizer.json. {_REMEDY}")
    return files


def _refuse_other_forms(name: str, location: Location, definition: bytes | None) -> None:
    if definition is None and not location.is_web:
        for other in sorted(location.walk()):
            if other.endswith((".model", ".tiktoken", ".spm")):
                _refuse_other_forms(name, location / other, (location / other).read())
    elif definition and re.match(rb"(\S+ \d+\r?\n){3}", definition):
        raise UsageError(f"the tokenizer {name} is a tiktoken file, and shardmill needs a tokenizer.json. {_TIKTOKEN}")
    elif definition and re.match(rb"\n.\n", definition, re.DOTALL) and not definition.lstrip().startswith(b"{"):
        raise UsageError(
            f"the tokenizer {name} is a SentencePiece model, and shardmill needs a tokenizer.json. {_SENTENCEPIECE}"
        )


def _from_store(location: Location, wanted: tuple[str, ...]) -> dict[str, bytes]:
    places = {name: location / name for name in wanted}
    if location.stat():
        folder, _, base = location.url.rpartition("/")
        # Only the usual name says that the files beside it belong to this tokenizer.
        beside = wanted if base == "tokenizer.json" else ()
        places = {name: Location(f"{folder}/{name}", location.options) for name in beside}
        places["tokenizer.json"] = location
    files = {}
    for name, place in places.items():
        try:
            files[name] = place.read()
        except MissingError:
            continue
    return files


def _from_hub(name: str, wanted: tuple[str, ...]) -> dict[str, bytes]:
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = name.partition("@")

    def download(file: str) -> bytes | None:
        try:
            return Path(hf_hub_download(repository, file, revision=revision or None)).read_bytes()
        except Exception as error:
            status = http_status(error)
            answered = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
            refused = answered or status in (401, 403, 404) or constants.HF_HUB_OFFLINE
            if not refused:  # going on without a file that may exist could change the end token
                cause = str(error.__cause__ or error).partition("\n")[0]
                raise ShardmillError(
                    f"can't fetch {file} of the tokenizer {name} from the Hub: {cause}. "
                    "Check the network, or set HF_HUB_OFFLINE=1 to use the cached copy."
                ) from error
            if file == "tokenizer.json":
                raise UsageError(
                    f"the tokenizer {name} is not a local path, and the Hub has no tokenizer.json under that "
                    f"name that you may read. {_REMEDY} For a gated model, set HF_TOKEN. "
                    f"It may have only a SentencePiece model. {_SENTENCEPIECE}"
                ) from error
            return None

    found = zip(wanted, map_ahead(download, wanted), strict=True)
    return {file: data for file, data in found if data is not None}
