"""A conversation in a terminal, and what the user types or pipes into it."""
