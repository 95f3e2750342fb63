"""Ray: thin wrappers that make the three roles actors, and the driver's side of talking to them."""
