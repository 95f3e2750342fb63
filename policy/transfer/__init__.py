"""Carries a snapshot from the learner's processes to a sampler's: whole, or as the changes since the last one."""
