"""The paths of a dataset's files, relative to its folder. docs/format.md says what each holds."""

import re

from shardmill.common.text import inert
from shardmill.errors import DatasetError
from shardmill.storage import Location

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "chat_template.jinja",
)
GENERATION_CONFIG = "generation_config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_STORED_WITH_A_TOKENIZER = (*TOKENIZER_FILES, GENERATION_CONFIG, TOOL_TEMPLATE)

_OURS = re.compile(
    r"manifests/\d{8}\.json"
    r"|indexes/[0-9a-f]{64}\.parquet"
    r"|data/[^/]+/[0-9a-f]{32}-[0-9a-f]{12}-\d+\.parquet"
    r"|rejects/[0-9a-f]{32}-[0-9a-f]{12}\.jsonl"
    r"|origins/[0-9a-f]{32}-[0-9a-f]{12}\.parquet"
    r"|curation/[0-9a-f]{32}-[0-9a-f]{12}\.(jsonl|(all\.)?jsonl\.gz|fates\.parquet|hosts\.json\.gz|scan|run)"
    r"|curation/([0-9a-f]{32}\.json|[0-9a-f]{64}\.(json\.gz|evals))"
    r"|receipts/([0-9a-f]{32}\.json|[0-9a-f]{64}\.jsonl\.gz)"
    r"|assets/[0-9a-f]{64}"
    r"|leases/(build|gc|probe)-[0-9a-f]{12}\.json"
    rf"|tokenizers/[0-9a-f]{{32}}/({'|'.join(map(re.escape, _STORED_WITH_A_TOKENIZER))})"
)
_DATA_FILE = re.compile(r"(?P<root>.*)/data/[^/]+/[0-9a-f]{32}-[0-9a-f]{12}-\d+\.parquet")
_HALF_WRITTEN = re.compile(r"(.*/)?\.([^/]+)\.[0-9a-f]{8}\.tmp")


def manifest_path(version: int) -> str:
    return f"manifests/{version:08d}.json"


def index_path(sha256: str) -> str:
    return f"indexes/{sha256}.parquet"


def data_path(split: str, key: str, attempt: str, number: int) -> str:
    return f"data/{split}/{key}-{attempt}-{number}.parquet"


def rejects_path(key: str, attempt: str) -> str:
    return f"rejects/{key}-{attempt}.jsonl"


def origins_path(key: str, attempt: str) -> str:
    return f"origins/{key}-{attempt}.parquet"


def curation_path(name: str, suffix: str) -> str:
    return f"curation/{name}.{suffix}"


def receipt_path(key: str) -> str:
    return f"receipts/{key}.json"


def bundle_path(fingerprint: str) -> str:
    return f"receipts/{fingerprint}.jsonl.gz"


def tokenizer_path(tokenizer_hash: str, name: str) -> str:
    return f"tokenizers/{tokenizer_hash}/{name}"


def eval_index_path(sha256: str) -> str:
    return curation_path(sha256, "evals")


def asset_path(sha256: str) -> str:
    return f"assets/{sha256}"


def dataset_of_file(url: str) -> str | None:
    """Return the URL of the dataset that a file belongs to, if it is named as our data files are."""
    found = _DATA_FILE.fullmatch(url) if url.endswith(".parquet") else None
    return found["root"] if found else None


def is_ours(path: str) -> bool:
    """Return whether shardmill writes files of this name, finished or half-written. `gc` touches no other."""
    return bool(_OURS.fullmatch(final_name(path)))


def final_name(path: str) -> str:
    """Return the path that a half-written file is to get, or any other path as it is."""
    half_written = _HALF_WRITTEN.fullmatch(path)
    if half_written is None:
        return path
    folder, name = half_written.groups(default="")
    return folder + name


def inside(root: Location, path: str) -> Location:
    """Return the location of a path that was read from stored data, or raise if it would leave the dataset."""
    has_odd_step = any(step in ("", ".", "..") for step in path.split("/"))
    if has_odd_step or re.search(r"[\\:?\x00]", path):
        raise DatasetError(
            f'{root} refers to "{inert(path)}", which is outside the dataset. '
            "Its manifest or index was altered: restore it, or build it again."
        )
    return root / path
