"""How a run balanced its steps. A state does not say, so the flags or the recipe must."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np

from shardeck._base import Indices
from shardeck._cli.orders import mapped_array
from shardeck._cli.run_corpora import RunCorpus
from shardeck._corpus import AttentionCosts, why_not_balanced
from shardeck._orders import Order
from shardeck._plans import Costs, Floats, GivenCosts
from shardeck._recipes import OpenRecipe, balanced_updates

#: An update's, or None if it was not balanced.
CostsIn = Callable[[int], Costs | None]


def costs_from(
    args: Namespace, recipe: OpenRecipe | None, order: Order, corpora: list[RunCorpus]
) -> CostsIn:
    if args.costs is not None:
        given = GivenCosts("--costs", mapped_array("--costs", args.costs), order)
        return lambda update: given
    found = _FoundCosts(corpora)
    if args.balance is not None or recipe is None:
        return lambda update: found if args.balance else None
    is_balanced = balanced_updates(recipe, args.saved)
    return lambda update: found if is_balanced(update) else None


class _FoundCosts:
    """Those of the corpora that were found, which need not be all."""

    agreed_on = "by attention"

    def __init__(self, corpora: list[RunCorpus]) -> None:
        self._corpora = corpora

    def of(self, indices: Indices, laps: Indices) -> Floats:
        costs = np.full(len(indices), np.nan)
        for each in self._corpora:
            own = (each.indices.start <= indices) & (indices < each.indices.stop)
            if not own.any():
                continue
            if reason := why_not_balanced(each.sequences.contents, True):
                raise ValueError(f"--balance cannot apply, since {each.name} {reason}")
            rows = indices[own] - each.indices.start
            costs[own] = AttentionCosts([each.sequences]).of(rows, laps[own])
        for index in indices[np.isnan(costs)][:1]:
            raise ValueError(
                f"the ranks of a balanced update depend on all its samples, but the corpus of "
                f"sample {index:,} was not given: pass it too"
            )
        return costs
