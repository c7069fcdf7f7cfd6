"""One file for each maker's format of token files."""

from shardeck._formats.arrow import ArrowColumn
from shardeck._formats.files import FORMATS, Files, Found, check_format, find
from shardeck._formats.loss_masks import NO_TARGET
from shardeck._formats.parts import Opening, Part, Parts, check_type, label, token_type
from shardeck._formats.sizes import what_it_is
