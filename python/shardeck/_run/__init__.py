"""Where a run stands, and which pass comes next. `docs/index.md` defines the terms.

A sampler has a `Run`: its order, its ranks, and a `Cursor` that holds its position. Each
sampler, batch sampler and loader has a `Dealer` of that run, which plans a `Pass` and begins it.
A `Host` is what a framework changes in all that.
"""

from shardeck._run.datasets import DatasetRange, Datasets
from shardeck._run.dealer import Dealer, LoaderDealer
from shardeck._run.overlaps import refuse_shared, sharing_tokens
from shardeck._run.passes import DIRECT, Consumer, Pass, Site, last_whole
from shardeck._run.ranks import Topology, default_group, given_group, own_process, process_groups
from shardeck._run.read_stats import COUNTS, ReadStats
from shardeck._run.run import Run
