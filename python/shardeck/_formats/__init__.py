"""One file for each maker's format of token files or of shards."""

from shardeck._formats.arrow import ArrowColumn
from shardeck._formats.files import FORMATS, Files, Found, find
from shardeck._formats.foreign import what_it_is
from shardeck._formats.loss_masks import NO_TARGET
from shardeck._formats.parts import Opening, Part, Parts, Table, label, token_type
