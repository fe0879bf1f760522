"""Images, audio and video, which are stored as `datasets` stores them: as a file's bytes with its name."""

from typing import Any

import pyarrow as pa

MEDIA_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})

_SUFFIXES_OF_KIND = {
    "Image": "jpg jpeg jpe jfif png apng gif bmp tif tiff webp avif heic jp2 j2k ppm pgm pbm pnm tga ico",
    "Audio": "wav flac mp3 ogg oga opus m4a aac aif aiff au caf w64 rf64 sph nist wma amr",
    "Video": "mp4 mkv avi mov mpeg mpg webm m4v",
}
_KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES_OF_KIND.items() for suffix in suffixes.split()}


def media_kind(name: str) -> str | None:
    """Return "Image", "Audio" or "Video", if a file's name or its suffix is that of one. `datasets` has these names."""
    return _KIND_OF_SUFFIX.get(name.rpartition(".")[2].lower())


def media_value(content: bytes, name: str) -> dict[str, Any]:
    return {"bytes": content, "path": name}
