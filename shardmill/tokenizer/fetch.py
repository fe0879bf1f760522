"""Get a tokenizer's files, from a folder or the Hub. The flow does this once; workers never do."""

import re
from pathlib import Path
from typing import Any

from shardmill.chat.template import NAMED_TEMPLATE_FILES
from shardmill.common.threads import map_ahead
from shardmill.errors import MissingError, ShardmillError, UsageError
from shardmill.format.paths import GENERATION_CONFIG, TOKENIZER_FILES
from shardmill.format.tokenizer_files import DEFINITION
from shardmill.storage import Location
from shardmill.storage.faults import http_status

ADDED_TOKENS = "added_tokens.json"  # Its tokens go into the stored tokenizer.json.

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")
_REMEDY = "Pass --tokenizer a Hub name, a folder with a tokenizer.json, or that file."

# Tokenizers also come in two forms that must be converted first.
_OTHER_FORMS_SUFFIXES = (".model", ".tiktoken", ".spm")
_TIKTOKEN_OPENING = re.compile(rb"(\S+ \d+\r?\n){3}")  # Each line is a token and its rank.
_SENTENCEPIECE_OPENING = re.compile(rb"\n.\n", re.DOTALL)  # These are the first tags of its protobuf.
_SENTENCEPIECE_REMEDY = (
    "To convert it, install transformers, sentencepiece and protobuf, and run "
    'AutoTokenizer.from_pretrained(MODEL).save_pretrained("converted"), where MODEL is the Hub name, or the folder '
    "with this file and the model's config. Then pass --tokenizer converted."
)
_TIKTOKEN_REMEDY = (
    "The file lacks its pattern and special tokens, so load it as a tiktoken.Encoding, as the model's own code does. "
    'To convert that, run transformers.integrations.tiktoken.convert_tiktoken_to_fast(encoding, "converted"). '
    "Then pass --tokenizer converted."
)


def fetch_tokenizer(name: str, options: dict[str, Any], *, for_chat: bool = False) -> dict[str, bytes]:
    """Return the contents of tokenizer.json, and of those of its companion files that exist, by file name.

    `name` is a folder, a file or a Hub name. `options` are the storage options, for one that is a URL.
    """
    wanted = [*TOKENIZER_FILES, ADDED_TOKENS]
    if for_chat:
        wanted += [GENERATION_CONFIG, *NAMED_TEMPLATE_FILES.values()]

    location = Location(name, options)
    if not location.is_local or Path(location.url).exists():
        files = _read_from_storage(location, wanted)
        if DEFINITION in files:
            _refuse_other_form(name, files[DEFINITION])
        elif not location.is_web:
            _look_for_other_forms(name, location)
    elif _HUB_NAME.fullmatch(name) and not name.endswith(".json"):
        files = _download_from_hub(name, wanted)
    else:
        raise UsageError(f"the tokenizer {location} doesn't exist. {_REMEDY}")

    if DEFINITION not in files:
        raise UsageError(f"the tokenizer {name} has no tokenizer.json. {_REMEDY}")
    return files


def _read_from_storage(location: Location, wanted: list[str]) -> dict[str, bytes]:
    files = {}
    for file, place in _places_of(wanted, location).items():
        try:
            files[file] = place.read()
        except MissingError:
            continue
    return files


def _places_of(wanted: list[str], location: Location) -> dict[str, Location]:
    """Return where each file would be. `location` is the tokenizer's folder, or its definition under any name."""
    is_file = location.stat() is not None
    if not is_file:
        return {file: location / file for file in wanted}
    folder, _, file_name = location.url.rpartition("/")
    if file_name != DEFINITION:  # Only the usual name says that the files beside it belong to this tokenizer.
        return {DEFINITION: location}
    companions = {file: Location(f"{folder}/{file}", location.options) for file in wanted}
    return companions | {DEFINITION: location}


def _look_for_other_forms(name: str, folder: Location) -> None:
    """If a folder without a tokenizer.json has the tokenizer in another form, raise an error that says what to do."""
    for file in sorted(folder.walk()):
        if file.endswith(_OTHER_FORMS_SUFFIXES):
            _refuse_other_form(name, (folder / file).read())


def _refuse_other_form(name: str, content: bytes) -> None:
    if _TIKTOKEN_OPENING.match(content):
        raise UsageError(
            f"the tokenizer {name} is a tiktoken file, and shardmill needs a tokenizer.json. {_TIKTOKEN_REMEDY}"
        )
    if _SENTENCEPIECE_OPENING.match(content) and not content.lstrip().startswith(b"{"):
        raise UsageError(
            f"the tokenizer {name} is a SentencePiece model, and shardmill needs a tokenizer.json. "
            f"{_SENTENCEPIECE_REMEDY}"
        )


def _download_from_hub(name: str, wanted: list[str]) -> dict[str, bytes]:
    contents = map_ahead(lambda file: _download_file(name, file), wanted)
    return {file: content for file, content in zip(wanted, contents, strict=True) if content is not None}


def _download_file(name: str, file: str) -> bytes | None:
    """Return one file of the Hub's repository `name`, or None for a companion file that it doesn't have."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repository, file, revision=revision or None)).read_bytes()
    except Exception as error:
        if not _means_no_such_file(error):  # Going on without a file that may exist could change the end token.
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise ShardmillError(
                f"can't fetch {file} of the tokenizer {name} from the Hub: {cause}. "
                "Check the network, or set HF_HUB_OFFLINE=1 to use the cached copy."
            ) from error
        if file == DEFINITION:
            raise _not_on_hub(name, error) from error
        return None


def _not_on_hub(name: str, error: Exception) -> UsageError:
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if isinstance(error, RemoteEntryNotFoundError):  # The repository is there.
        return UsageError(
            f"the Hub's {name} has no tokenizer.json. It may have only a SentencePiece model. {_SENTENCEPIECE_REMEDY}"
        )
    return UsageError(
        f"the tokenizer {name} is not a local path, and the Hub has no model of that name that you may read. "
        f"Check its spelling. For a private or gated model, set HF_TOKEN. {_REMEDY}"
    )


def _means_no_such_file(error: Exception) -> bool:
    """Return whether the error is the Hub's answer that we can't have the file, as against a failure to ask it."""
    from huggingface_hub import constants
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if constants.HF_HUB_OFFLINE:  # The cache stands in for the Hub.
        return True
    if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
        return True
    return http_status(error) in (401, 403, 404)
