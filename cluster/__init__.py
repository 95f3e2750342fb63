"""Hardware: what there is, who gets which part of it, and the Ray cluster that holds it."""
