"""Checking what is installed."""

from importlib import metadata


def require_version(requirement: str, specifier: str = "") -> str:
    """Check that a package is installed in a range of versions. Pre-releases such as nightly builds count.

    Args:
        requirement: A requirement such as "torch>=2.11,<3", or only the package's name.
        specifier: The range, if ``requirement`` has none.

    Returns:
        The installed version.

    Raises:
        ImportError: The package is absent, or its version is out of range.
        ValueError: The requirement cannot be read.

    Examples:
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
