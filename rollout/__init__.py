"""Sampling and scoring: from the rows of a data set to scored groups."""
