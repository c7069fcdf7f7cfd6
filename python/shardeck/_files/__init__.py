"""Paths, URLs, listings and manifests, for any kind of data."""

from shardeck._files.listings import Listing, in_order
from shardeck._files.places import Place, Places, Settings, absolute
from shardeck._files.threads import side_by_side
