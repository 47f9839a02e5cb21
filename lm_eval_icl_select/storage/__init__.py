"""The files that the commands keep in a run directory, and how each is read and written."""
