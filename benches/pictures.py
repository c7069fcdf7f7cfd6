"""`python -m benches.pictures FILE` draws each kind of order as position against index."""

import sys

from matplotlib.figure import Figure

import shardeck

BLOCKS = [100] * 24
ORDERS = {
    "DistributedSampler": shardeck.DistributedSampler(2400),
    "BlockShuffleSampler\nopen_blocks=1": shardeck.BlockShuffleSampler(BLOCKS, open_blocks=1),
    "BlockShuffleSampler\nopen_blocks=3, lanes=2": shardeck.BlockShuffleSampler(
        BLOCKS, open_blocks=3, lanes=2
    ),
    "MixtureSampler\n4:1, then 1:2": shardeck.MixtureSampler(
        [1800, 600], [(0, [4, 1]), (1200, [1, 2])], 2400
    ),
}

figure = Figure(figsize=(11, 3.2), dpi=90, layout="constrained")
for axes, (title, sampler) in zip(figure.subplots(1, 4, sharey=True), ORDERS.items(), strict=True):
    for rank, colour in enumerate(("#2a6f97", "#e07a1f")):
        axes.scatter(range(rank, 2400, 2), sampler.indices()[rank::2], s=1.5, color=colour)
    axes.set_title(title, fontsize=10)
    axes.set_xlabel("position")
figure.axes[0].set_ylabel("dataset index")
figure.savefig(sys.argv[1])
