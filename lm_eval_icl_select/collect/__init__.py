"""What to ask the model, and the resumable loop that asks it."""
