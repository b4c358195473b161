"""Checking what is installed."""

from importlib import metadata


def require_version(requirement: str, specifier: str = "") -> str:
    """Return a package's installed version, or raise ``ImportError`` if it is absent or out of range.

    Pre-releases such as torch's nightly builds count. The range may also be a second argument.

    >>> require_version("torch>=2.10,<99").startswith("2.")
    True
    """
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        wanted = Requirement(f"{requirement} {specifier}")
    except InvalidRequirement as error:
        raise ValueError(
            f"{f'{requirement} {specifier}'.strip()!r} is not a requirement like 'torch>=2.11,<3'."
        ) from error
    try:
        found = metadata.version(wanted.name)
    except metadata.PackageNotFoundError:
        raise ImportError(f"{wanted} is needed, but is not installed. Run: pip install '{wanted}'") from None
    if not wanted.specifier.contains(found, prereleases=True):
        raise ImportError(f"{wanted} is needed, but {found} is installed. Run: pip install '{wanted}'")
    return found
