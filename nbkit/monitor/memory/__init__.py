"""Memory in use: this process's figures, and a live dashboard of every rank's."""
