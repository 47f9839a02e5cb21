"""Token ids in, log-probabilities out, with every shared prefix computed once."""
