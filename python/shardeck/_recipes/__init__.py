"""A recipe: its file, its sources, and the plan of its stages. Nothing here reads a token."""

from shardeck._recipes.opening import OpenRecipe
from shardeck._recipes.past import balanced_updates, scale_of
from shardeck._recipes.plan import Leg, legs_of
