"""A task's rows, and their division into the candidate pool, the dev set and the test set."""
