"""Where ranks run: placement, local processes, launchers and joining."""
