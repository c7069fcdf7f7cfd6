"""A recipe that has been read, with all its sources open."""

from fractions import Fraction
from numbers import Real
from typing import Any

from shardeck._base import show
from shardeck._corpus import blocklist, contents_of, take_fingerprints
from shardeck._files import Settings, side_by_side
from shardeck._recipes import spec
from shardeck._recipes.overlaps import check_are_apart
from shardeck._recipes.sources import OpenSource


class OpenRecipe:
    def __init__(self, given: Any, scale: Any = 1, storage_options: Any = None) -> None:
        if isinstance(scale, bool) or not isinstance(scale, Real) or not 0 < float(scale) <= 1:
            raise ValueError(f"scale must be a number above 0, and at most 1, got {show(scale)}")
        self.scale = Fraction(repr(float(scale)))  # through its digits: 0.29 of 100 is 29
        secrets = Settings.checked(None, storage_options, None)
        self.origin, self.seed, options, self.stages, exclude = spec.read(given, secrets)

        def open_one(name: str) -> OpenSource:
            return OpenSource(self.origin, name, options[name], self.scale, secrets)

        paths = (str(each["path"]) for each in options.values())
        self.sources = dict(zip(options, side_by_side(open_one, list(options), paths), strict=True))
        take_fingerprints(contents_of(each.whole) for each in self.sources.values())
        check_are_apart(self.sources)
        self._hand_out(exclude)

    def _hand_out(self, exclude: dict[str, Any]) -> None:
        """Gives each source its own files of the shared blocklist, and checks every list."""
        sources = list(self.sources.values())
        with self.origin.blaming(("exclude",)):
            shares = blocklist.by_corpus([each.whole for each in sources], exclude)
        for source, share in zip(sources, shares, strict=True):
            if isinstance(own := source.blocklists[0], dict):
                with self.origin.blaming((*source.key, "exclude")):
                    if own and not blocklist.by_corpus([source.whole], own)[0]:
                        raise ValueError(
                            "none of its files is this source's. A blocklist for all sources goes "
                            "at the top of the recipe"
                        )
            source.blocklists.append(share)
            source.excluded(source.whole)
