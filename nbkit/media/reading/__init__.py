"""From a file to frames: one source for each family of formats, behind ``read_video``."""
