"""Helpers that know nothing about few-shot selection: logging, hashing, files and workers."""
