"""Read the Hub's repositories, at one commit for a whole build, and within its rate limits.

The Hub counts each request for a file, and answers with a signed link to a CDN, which it doesn't count.
huggingface_hub's own file system asks anew for every range, reads ahead of it, and keeps listings for ever.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from shardmill.common.watchdog import beat
from shardmill.errors import UsageError

COMMITS = "hub_commits"
"""The storage option that takes a build's commits to its workers. URLs stay as typed, so keys outlast a commit."""

_URL = re.compile(
    r"""hf://(?!buckets/)
    (?P<root>
        (?:(?P<kind>dataset|space|model)s/)?
        (?P<name>[^/@]+(?:/[^/@]+)?)
        (?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?
    )
    (?:/(?P<file>.*))?""",
    re.VERBOSE,
)
# The Hub's oldest datasets also go by a name with no owner, such as imdb. The rest of such a URL is a path.
_URL_WITHOUT_OWNER = re.compile(r"hf://(?P<root>(?P<kind>dataset)s/(?P<name>[^/@]+))(?P<revision>)/(?P<file>.*)")
_SILENT_SECONDS = 120


class _HubPath(NamedTuple):
    root: str  # The repository as it was typed, such as "datasets/owner/name@main".
    file: str  # The path within it.
    repository: dict[str, Any]  # The arguments by which huggingface_hub's functions take the repository.


def ends_in_revision(url: str) -> bool:
    """Return whether the URL is that of a whole repository, with one revision after it."""
    found = _URL.fullmatch(url)
    return found is not None and not found["file"] and "@" not in (found["revision"] or "@")


def is_repository(url: str) -> bool:
    """Return whether the URL lies in a repository of the Hub. One in a bucket of the Hub doesn't."""
    return url.startswith("hf://") and bool(_URL.fullmatch(url))


class HubFiles:
    """As much of an fsspec file system as reading the Hub needs. Its methods have fsspec's names and results."""

    def __init__(self, options: dict[str, Any]) -> None:
        from huggingface_hub import HfApi

        self._api = HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
        self._commits: dict[str, str] = options.get(COMMITS, {})
        self._links: dict[str, str] = {}  # The signed link of each file, by its path.

    def _strip_protocol(self, url: str) -> str:
        return url.removeprefix("hf://")

    def _parse(self, path: str) -> _HubPath:
        found = _URL.fullmatch(f"hf://{path}")
        assert found
        ownerless = _URL_WITHOUT_OWNER.fullmatch(found[0])
        if ownerless and found["root"] not in self._commits and ownerless["root"] in self._commits:
            found = ownerless
        revision = self._commits.get(found["root"]) or unquote(found["revision"] or "main")
        repository = {"repo_id": found["name"], "repo_type": found["kind"] or "model", "revision": revision}
        return _HubPath(root=found["root"], file=found["file"] or "", repository=repository)

    def commit_of(self, path: str) -> dict[str, str]:
        """Return an entry for the `COMMITS` option, which pins the repository of this path."""
        from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

        try:
            return self._ask_for_commit(path)
        except (RepositoryNotFoundError, HFValidationError):
            if ownerless := _URL_WITHOUT_OWNER.fullmatch(f"hf://{path}"):
                with suppress(RepositoryNotFoundError, HFValidationError):
                    return self._ask_for_commit(ownerless["root"])
            raise

    def _ask_for_commit(self, path: str) -> dict[str, str]:
        root, _, repository = self._parse(path)
        commit = self._commits.get(root)
        if not commit:
            only_sha: Any = ["sha"]  # By default the answer would hold every file's name.
            commit = str(self._api.repo_info(**repository, expand=only_sha, timeout=_SILENT_SECONDS).sha)
        return {root: commit}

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
            if found:  # A missing folder is an empty one, but a listing that breaks off is a fault.
                raise
        return found

    def cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        from huggingface_hub.utils import get_session  # type: ignore[attr-defined]

        kept_link = self._links.get(path)
        link = kept_link or self._ask_for_link(path)
        self._links[path] = link
        headers = self._headers_for(link)
        if end is not None:
            headers["Range"] = f"bytes={start}-{end - 1}"

        response = get_session().get(link, headers=headers, timeout=_SILENT_SECONDS)
        if kept_link and response.status_code in (401, 403):  # The link has expired.
            self._links.pop(path, None)
            return self.cat_file(path, start, end)
        if response.status_code >= 300:
            raise _Refusal(response)
        return bytes(response.content)

    def _ask_for_link(self, path: str) -> str:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        _, file, repository = self._parse(path)
        url = hf_hub_url(filename=file, endpoint=self._api.endpoint, **repository)
        # By default it asks for a Xet file's description in place of the redirect. Its link is then the Hub's own URL.
        metadata = get_hf_file_metadata(
            url, token=self._api.token, timeout=_SILENT_SECONDS, headers={"Accept": "*/*"}, endpoint=self._api.endpoint
        )
        return str(metadata.location)

    def _headers_for(self, link: str) -> dict[str, str]:
        """Return the headers of a download. The user's token goes to the Hub itself, and nowhere else."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        target = urlsplit(link)
        hub = urlsplit(self._api.endpoint)
        is_hub = (target.scheme, target.netloc) == (hub.scheme, hub.netloc)
        return build_hf_headers(token=self._api.token if is_hub else False) | {"Accept-Encoding": "identity"}

    def pipe_file(self, path: str, *_: Any, **__: Any) -> None:
        raise UsageError(f"hf://{self._parse(path).root} can only be read. Build to another place, and upload that.")


class _Refusal(OSError):
    """A download was refused. This takes the place of the HTTP library's error, which would show the signed link."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"the server answered {response.status_code}")
        self.response = response


def _describe(root: str, entry: Any) -> dict[str, Any]:
    """Return a file or folder of huggingface_hub's as fsspec would describe it."""
    name = f"{root}/{entry.path}"
    if not hasattr(entry, "blob_id"):
        return {"name": name, "type": "directory"}
    return {"name": name, "type": "file", "size": entry.size, "blob_id": entry.blob_id}
