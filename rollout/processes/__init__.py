"""Child processes that run users' and models' code, and can be killed with all that they have started."""
