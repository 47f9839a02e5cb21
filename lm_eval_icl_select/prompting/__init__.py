"""Building few-shot prompts from a task's templates, and scoring the model's answers to them."""
