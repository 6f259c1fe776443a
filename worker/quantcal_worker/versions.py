"""The installed versions, which plans, manifests and reports record."""

from functools import cache
from importlib import metadata

version = cache(metadata.version)
"""Each lookup would search all of site-packages."""
