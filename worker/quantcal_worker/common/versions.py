"""Looks up the installed versions, which plans, manifests and reports record."""

from functools import cache
from importlib import metadata

version = cache(metadata.version)
"""Returns a package's version. It is cached, because each lookup searches all of site-packages."""
