"""A recipe that has been read, with all its sources open."""

from fractions import Fraction
from numbers import Real
from typing import Any

from shardeck._base import show
from shardeck._corpus import blocklist, contents_of, take_fingerprints, why_not_balanced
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
        read = spec.read(given, secrets)
        self.origin, self.seed, options, self.stages, exclude, self.balanced = read

        def open_one(name: str) -> OpenSource:
            return OpenSource(self.origin, name, options[name], self.scale, secrets)

        paths = (str(each["path"]) for each in options.values())
        self.sources = dict(zip(options, side_by_side(open_one, list(options), paths), strict=True))
        take_fingerprints(contents_of(each.whole) for each in self.sources.values())
        check_are_apart(self.sources)
        self._hand_out(exclude)
        self._check_can_balance()

    def _check_can_balance(self) -> None:
        """Now, and not when the stage begins, which may be weeks later."""
        for stage in (stage for stage in self.stages if stage.name in self.balanced):
            for source in map(self.sources.__getitem__, stage.weights):
                isolation = source.settings["isolate_documents"]
                if reason := why_not_balanced(contents_of(source.train), isolation):
                    raise self.origin.refusal(
                        ("stages", stage.name, "balance"),
                        f"cannot apply, since the source {source.name!r} {reason}",
                    )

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
