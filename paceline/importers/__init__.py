"""Other trainers' settings, translated into paceline's by tables."""
