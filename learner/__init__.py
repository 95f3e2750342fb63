"""Learning: from scored groups to the next version of the weights."""
