"""The owner's side: one state machine for the life of a group, and what it needs to run."""
