"""Reading a file's frames. ``read`` picks a ``Decoder``: Pillow for pictures, and FFmpeg for videos."""
