"""The files that the commands keep in a run directory, with their readers and writers."""
