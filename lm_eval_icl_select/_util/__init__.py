"""Utilities that do not depend on few-shot selection: logging, hashing, files and workers."""
