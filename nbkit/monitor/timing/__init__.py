"""Where the time goes: timers, and finding the rank that holds the others up."""
