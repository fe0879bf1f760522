"""The names of a dataset's files."""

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

_OURS = re.compile(
    r"manifests/\d{8}\.json"
    r"|indexes/[0-9a-f]{64}\.parquet"
    r"|data/[^/]+/[0-9a-f]{32}-[0-9a-f]{12}-\d+\.parquet"
    r"|rejects/[0-9a-f]{32}-[0-9a-f]{12}\.jsonl"
    r"|origins/[0-9a-f]{32}-[0-9a-f]{12}\.parquet"
    r"|curation/([0-9a-f]{32}(-[0-9a-f]{12}\.(jsonl|scan|run)|\.json)|[0-9a-f]{64}\.(json\.gz|evals))"
    r"|receipts/([0-9a-f]{32}\.json|[0-9a-f]{64}\.jsonl\.gz)"
    r"|leases/(build|gc|probe)-[0-9a-f]{12}\.json"
    rf"|tokenizers/[0-9a-f]{{32}}/({'|'.join(map(re.escape, TOKENIZER_FILES))})"
)
_STAGED = re.compile(r"(.*/)?\.([^/]+)\.[0-9a-f]{8}\.tmp")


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


def is_ours(path: str) -> bool:
    """Whether shardmill writes files of this name, finished or half-written."""
    return bool(_OURS.fullmatch(final_name(path)))


def final_name(path: str) -> str:
    """The name that a half-written file is to get."""
    staged = _STAGED.fullmatch(path)
    return "".join(staged.groups("")) if staged else path


def inside(root: Location, path: str) -> Location:
    """A path that was read from stored data, which must stay within the dataset."""
    if any(part in ("", ".", "..") for part in path.split("/")) or re.search(r"[\\:?\x00]", path):
        raise DatasetError(
            f'{root} refers to "{inert(path)}", which is outside the dataset. '
            "Its manifest or index was altered: restore it, or build it again."
        )
    return root / path
