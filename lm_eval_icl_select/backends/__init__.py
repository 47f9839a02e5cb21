"""The language model: loading it, describing it, and sending it requests."""
