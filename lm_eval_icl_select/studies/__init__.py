"""The papers' experiments that need the model again: which prompts, and what they show."""
