"""From stored results to figures that can be trusted. No model is needed."""
