"""Computes mixtures of experts: the router's choice, and the chosen experts' MLPs on each platform."""
