"""What the commands share: planning each task's work, scoring it, and evaluating it."""
