"""Video grids: turning tensors into pictures, inline or in a file, and reading videos back.

::

    tensors -> clips.collect -> grid.Grid -> encode.encode -> a file, or a preview in the cell

A ``Grid`` draws its frames only when an encoder asks for them, and ``values`` turns their numbers into bytes.
"""

from nbkit.media.encode import save_video
from nbkit.media.grid import video_grid
from nbkit.media.preview import show_video
from nbkit.media.reading.read import VideoInfo, read_video, video_info
from nbkit.media.scrub import scrub_video

__all__ = ["VideoInfo", "read_video", "save_video", "scrub_video", "show_video", "video_grid", "video_info"]
