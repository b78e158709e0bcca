"""Saving and reading flat keys. Every route, through any planner, ends here."""
