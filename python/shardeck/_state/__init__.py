"""The saved state's format, and what a run that loads one may change."""

from shardeck._state.descriptions import (
    WHOLE,
    Data,
    Part,
    Stage,
    Stretch,
    bare,
    comes_after,
    counts_of,
    earlier_stages,
    first_of,
    identity_of,
    is_same,
    is_same_selection,
    label,
    located,
    next_lap,
    number_in,
    rests_in,
    stages_of_the_lap,
    stretches_in,
)
from shardeck._state.progress import Progress
from shardeck._state.stages import NEW_LAP, Key, SavedRun
