"""The significance level. It has its own file, so that formatting text does not load SciPy."""

ALPHA = 0.05
