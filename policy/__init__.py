"""What the learner and the samplers share: the model, its weights in transit, and the records of a run."""
