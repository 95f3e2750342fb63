"""Episodes with several turns: tools, environments, and the tokens that pass between them and the model."""
