"""A YAML writer that preserves strings exactly and supports lm-eval's `!function` tag."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml


class Function(str):
    """A function's dotted name, which is written with lm-eval's `!function` tag."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    # Double quotes make line breaks and outer spaces visible, so that they survive editing.
    style = None if text.isprintable() and text == text.strip() else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(Function, lambda dumper, name: dumper.represent_scalar("!function", name))


def as_yaml(config: Mapping[str, Any], comment: str) -> str:
    """Return `config` as YAML, in its own key order, below `comment` as a header."""
    body = yaml.dump(dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    return "".join(f"# {line}\n" for line in comment.splitlines()) + body
