"""Where each rank's time goes, and who holds up whom."""
