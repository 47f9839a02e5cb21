"""The selectors, by name. Other packages add theirs through an entry point."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.selectors.base import Selector

ENTRY_POINT_GROUP = "lm_eval_icl_select.selectors"

# As "file:NAME", because every lm-eval process needs the names, and few need the code.
_BUILT_IN = {
    "random": "base:RANDOM",
    "search": "search:SEARCH",
    "influence": "influence:INFLUENCE",
    "influence_neg": "influence:INFLUENCE_NEG",
    "datamodel": "datamodel:DATAMODEL",
    "datamodel_neg": "datamodel:DATAMODEL_NEG",
    "best_set": "best_set:BEST_SET",
    "best_set_neg": "best_set:BEST_SET_NEG",
    "one_shot": "one_shot:ONE_SHOT",
    "one_shot_neg": "one_shot:ONE_SHOT_NEG",
    "similarity": "similarity:SIMILARITY",
    "similarity_neg": "similarity:SIMILARITY_NEG",
    "perplexity": "perplexity:PERPLEXITY",
    "perplexity_neg": "perplexity:PERPLEXITY_NEG",
    "maxig": "maxig:MAXIG",
    "cbs_maxig": "maxig:CBS_MAXIG",
    "max_entropy": "maxig:MAX_ENTROPY",
    "cbs_max_entropy": "maxig:CBS_MAX_ENTROPY",
}


class _SelectorRegistry(Mapping[str, Selector]):
    @cached_property
    def _entries(self) -> dict[str, EntryPoint]:
        entries = {
            name: EntryPoint(name, f"{__name__}.{target}", ENTRY_POINT_GROUP)
            for name, target in _BUILT_IN.items()
        }
        for entry in entry_points(group=ENTRY_POINT_GROUP):
            entries.setdefault(entry.name, entry)
        return entries

    def __getitem__(self, name: str) -> Selector:
        entry = self._entries[name]
        try:
            selector = entry.load()
        except Exception as error:  # Someone else's code.
            selector = error
        if not isinstance(selector, Selector):
            raise UsageError(
                f"The selector {name} should be a Selector at {entry.value}, but that gave "
                f"{selector!r}. Correct or uninstall the package that declares it."
            )
        return selector

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


SELECTORS: Mapping[str, Selector] = _SelectorRegistry()
