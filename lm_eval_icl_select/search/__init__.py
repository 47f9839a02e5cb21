"""The search for the best ordered set: measurements in, what to measure next out. No model."""
