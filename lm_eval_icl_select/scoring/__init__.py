"""`icl-select score`: planning a run, sending its prompts to the model and saving the scores."""
