"""A task's rows, and how they are split into the candidate pool, the dev set and the test set."""
