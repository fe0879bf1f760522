"""The versions of installed packages."""

from importlib import import_module, metadata


def installed_version(name: str) -> str:
    """Return the version of the package that is imported under this name."""
    return getattr(import_module(name), "__version__", None) or metadata.version(name)
