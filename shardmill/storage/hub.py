"""Read the Hub's repositories, at one commit for a whole build, and within its rate limits.

The Hub counts each request for a file, and answers with a signed link to a CDN, which it doesn't count.
huggingface_hub's own file system asks anew for every range, reads ahead of it, and keeps listings for ever.
"""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from shardmill.common.watchdog import beat
from shardmill.errors import UsageError

COMMITS = "hub_commits"
"""The store option that takes a build's commits to its workers. URLs stay as typed, so keys outlast a commit."""

_URL = re.compile(
    r"hf://(?!buckets/)(?P<root>(?:(?P<kind>dataset|space|model)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<file>.*))?"
)
_SILENT_SECONDS = 120


class _Path(NamedTuple):
    root: str
    file: str
    repository: dict[str, Any]  # as huggingface_hub's functions take it


def is_repository(url: str) -> bool:
    return url.startswith("hf://") and bool(_URL.fullmatch(url))


class HubFiles:
    """As much of an fsspec file system as reading needs."""

    def __init__(self, options: dict[str, Any]) -> None:
        from huggingface_hub import HfApi

        self._api = HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
        self._commits: dict[str, str] = options.get(COMMITS, {})
        self._links: dict[str, str] = {}

    def _strip_protocol(self, url: str) -> str:
        return url.removeprefix("hf://")

    def _parse(self, path: str) -> _Path:
        found = _URL.fullmatch(f"hf://{path}")
        assert found
        revision = self._commits.get(found["root"]) or unquote(found["revision"] or "main")
        repository = {"repo_id": found["name"], "repo_type": found["kind"] or "model", "revision": revision}
        return _Path(found["root"], found["file"] or "", repository)

    def commit_of(self, path: str) -> dict[str, str]:
        """An entry for COMMITS."""
        root, _, repository = self._parse(path)
        asked: dict[str, Any] = repository | {
            "expand": ["sha"],
            "timeout": _SILENT_SECONDS,
        }  # and not every file's name
        return {root: self._commits.get(root) or str(self._api.repo_info(**asked).sha)}

    def info(self, path: str) -> dict[str, Any]:
        root, file, repository = self._parse(path)
        found = self._api.get_paths_info(paths=[file], **repository) if file else []
        return _describe(root, found[0]) if found else {"type": "directory"}

    def find(self, path: str, detail: bool) -> dict[str, dict[str, Any]]:
        from huggingface_hub.errors import EntryNotFoundError

        root, folder, repository = self._parse(path)
        found = {}
        try:
            for entry in self._api.list_repo_tree(path_in_repo=folder, recursive=True, **repository):
                beat()
                found[entry.path] = _describe(root, entry)
        except EntryNotFoundError:
            if found:
                raise
        return found

    def cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

        is_old = path in self._links
        link = self._links[path] = self._links.get(path) or self._ask_for_link(path)
        is_hub = urlsplit(link)[:2] == urlsplit(self._api.endpoint)[:2]  # the token goes nowhere else
        headers = build_hf_headers(token=self._api.token if is_hub else False) | {"Accept-Encoding": "identity"}
        headers |= {} if end is None else {"Range": f"bytes={start}-{end - 1}"}
        response = get_session().get(link, headers=headers, timeout=_SILENT_SECONDS)
        if is_old and response.status_code in (401, 403):  # links expire
            self._links.pop(path, None)
            return self.cat_file(path, start, end)
        if response.status_code >= 300:
            raise _Refusal(response)
        return bytes(response.content)

    def _ask_for_link(self, path: str) -> str:
        from huggingface_hub import hf_hub_url

        _, file, repository = self._parse(path)
        url = hf_hub_url(filename=file, endpoint=self._api.endpoint, **repository)
        return str(self._api.get_hf_file_metadata(url=url, timeout=_SILENT_SECONDS).location)

    def pipe_file(self, path: str, *_: Any, **__: Any) -> None:
        raise UsageError(f"hf://{self._parse(path).root} can only be read. Build to another place, and upload that.")


class _Refusal(OSError):
    """The HTTP library's own error would show the signed link."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"the server answered {response.status_code}")
        self.response = response


def _describe(root: str, entry: Any) -> dict[str, Any]:
    if not hasattr(entry, "blob_id"):
        return {"name": f"{root}/{entry.path}", "type": "directory"}
    return {"name": f"{root}/{entry.path}", "type": "file", "size": entry.size, "blob_id": entry.blob_id}
