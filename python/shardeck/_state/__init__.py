"""The saved state's format, and what a run that loads one may change."""

from shardeck._state.descriptions import (
    WHOLE,
    Data,
    Description,
    Stretch,
    has_corpora,
    label,
    located,
    rest_of,
    rests_in,
)
from shardeck._state.progress import Stage, stages_of_the_lap
from shardeck._state.stages import NEW_LAP, Key, RecipeNote, SavedRun
