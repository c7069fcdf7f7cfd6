"""Paths, URLs, listings and manifests, for any kind of data."""

from shardeck._files.places import Place, Places, absolute
from shardeck._files.settings import Settings
from shardeck._files.threads import Progress, map_side_by_side
