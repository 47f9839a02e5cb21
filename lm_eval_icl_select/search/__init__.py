"""The `search` selector's method: Bayesian optimisation over few-shot prompts.

A prompt is an ordered list of k pool examples. The search looks for the prompt with the best
metric, and measures most prompts on only a few rows. Read the modules in this order:

- `problem`: the search set, which drives the search, and the held-out rows, which test its result.
- `objective`: the quantity to maximise, which for classification is smoothed accuracy.
- `kernel`: the prior covariance between two prompts.
- `gaussian_process`: the surrogate model, which predicts any prompt's answer on any row.
- `posterior`: the estimate of each prompt given the measurements, and the best prompt so far.
- `sampling`: which examples new prompts are made from.
- `policy`: the initial design, the acquisition function, racing and the stopping rule.
- `bandit`: another policy and posterior, for a paid API that only writes text.
- `race`: not part of a search. It is how `auto` compares a searched prompt with retrieval.

This package never calls a language model. It takes measurements and returns what to measure next,
and `scoring.searching` runs the loop.
"""
