"""Finds NIXL among the packages of the running environment, without importing it."""

import os
from importlib import metadata


def folder(version: str) -> str | None:
    """Where pip has put that version. `None` leaves the choice to `BUFFERRY_NIXL` and the default folder."""
    if os.environ.get("BUFFERRY_NIXL"):
        return None
    for name in "nixl-cu13", "nixl-cu12":
        for found in metadata.distributions(name=name):
            # Another version may be there for another library's sake.
            if found.version == version:
                return str(found.locate_file(""))
    return None
