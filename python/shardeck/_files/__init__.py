"""Paths, URLs, listings and manifests, for any kind of data."""

from shardeck._files.listings import Listing, in_order
from shardeck._files.places import Place, Places
from shardeck._files.settings import Settings
from shardeck._files.threads import side_by_side
from shardeck._files.urls import absolute
