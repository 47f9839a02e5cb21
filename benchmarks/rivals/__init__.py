"""The benchmark of `search` and `auto` against their rivals, for docs/rivals.md."""
