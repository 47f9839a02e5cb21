"""The registry of selectors. Other packages add theirs through an entry point.

`selectors.base` is the API for writing one. A built-in selector is a constant named in capitals,
in the module that `_BUILT_IN` lists it under: `cbs_maxig` is `maxig.CBS_MAXIG`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.selectors.base import Selector

ENTRY_POINT_GROUP = "lm_eval_icl_select.selectors"

# Selector names by module. Not imported: every lm-eval process needs the names, few the code.
_BUILT_IN = {
    "base": ["random"],
    "auto": ["auto"],
    "search": ["search"],
    "retrieval": ["bm25", "knn", "dpp", "coverage"],
    "search_knn": ["search_knn"],
    "votek": ["votek"],
    "influence": ["influence", "influence_neg"],
    "datamodel": ["datamodel", "datamodel_neg"],
    "best_set": ["best_set", "best_set_neg"],
    "one_shot": ["one_shot", "one_shot_neg"],
    "similarity": ["similarity", "similarity_neg"],
    "perplexity": ["perplexity", "perplexity_neg"],
    "maxig": ["maxig", "cbs_maxig", "max_entropy", "cbs_max_entropy"],
}


class _SelectorRegistry(Mapping[str, Selector]):
    """A mapping from names to selectors, which imports a selector only when it is looked up.

    An entry point cannot replace a built-in selector.
    """

    @cached_property
    def _entries(self) -> dict[str, EntryPoint]:
        entries = {
            name: EntryPoint(name, f"{__name__}.{module}:{name.upper()}", ENTRY_POINT_GROUP)
            for module, names in _BUILT_IN.items()
            for name in names
        }
        for entry in entry_points(group=ENTRY_POINT_GROUP):
            entries.setdefault(entry.name, entry)
        return entries

    def __getitem__(self, name: str) -> Selector:
        entry = self._entries[name]
        try:
            selector = entry.load()
        except Exception as error:  # Third-party code may raise anything.
            selector = error
        if not isinstance(selector, Selector):
            raise UsageError(
                f"The selector {name} should be a Selector at {entry.value}, but loading it gave "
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
