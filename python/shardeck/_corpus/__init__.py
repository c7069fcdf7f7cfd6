"""A corpus, its splits and selections, and how it is cut into sequences."""

from shardeck._corpus.attention import AttentionCosts, why_not_balanced
from shardeck._corpus.contents import Contents, take_fingerprints
from shardeck._corpus.corpus import Corpus, contents_of, corpus_of
from shardeck._corpus.cutting import Cutting, Isolation, Shuffle, warn_of_cost
from shardeck._corpus.manifest import Manifest
from shardeck._corpus.opening import joined, open_files
from shardeck._corpus.overlap import part_at, sharing, starts_with, stretches_of
from shardeck._corpus.packing import MOST, Kind, Packing, TooLong
from shardeck._corpus.run_corpora import DocumentSpan, documents_in, indices_of, rebuilt
