"""``scrub_video``: a slider that steps through a grid's frames."""

import io
from typing import Any, Unpack

from nbkit.display.live import display_live
from nbkit.display.panels import WithStill, widget_bundle
from nbkit.media.clips import Videos
from nbkit.media.encode import DEFAULT_QUALITY, as_rate
from nbkit.media.grid import Grid, GridOptions, check_options, interleaved
from nbkit.media.preview import MAX_BYTES, Preview, enlarge, make_preview, zoom_for


def scrub_video(
    videos: Videos, *, fps: float = 16, title: str = "", **grid_options: Unpack[GridOptions]
) -> Any:
    """Return a widget that shows one exact frame at a time. Its ``slider`` holds the frame's number.

    In a saved notebook the widget displays as ``show_video`` would.

    Args:
        videos: The clips, as for ``video_grid``.
        fps: Frames per second, when it plays.
        title: A line above the picture.
        **grid_options: The options of ``video_grid``.
    """
    import ipywidgets
    from PIL import Image

    check_options("scrub_video", grid_options)
    rate, grid, fixed_scale = as_rate(fps), Grid(videos, **grid_options), "scale" in grid_options
    if not fixed_scale:
        enlarge(grid)
    width = grid.width * (1 if fixed_scale or grid.labelled else zoom_for(grid))
    # Drawn now, because training may go on to change the tensors.
    frames = [interleaved(frame) for frame in grid.frames()]
    fallback = make_preview(grid, rate, None, DEFAULT_QUALITY, MAX_BYTES, fixed_scale=fixed_scale)
    fallback.title = str(title)
    picture = ipywidgets.HTML()
    slider = ipywidgets.IntSlider(max=grid.length - 1, description="frame")
    play = ipywidgets.Play(max=grid.length - 1, interval=max(round(1000 / rate), 1))
    # The name differs between ipywidgets versions.
    play.set_trait("repeat" if play.has_trait("repeat") else "_repeat", True)
    ipywidgets.jslink((play, "value"), (slider, "value"))

    def draw(_: object = None) -> None:
        file = io.BytesIO()
        Image.fromarray(frames[slider.value]).save(file, "png", compress_level=1)
        frame = Preview(file.getvalue(), "png", width, f"frame {slider.value}", fallback.title, grid.caption)
        picture.value = frame.html()

    class Scrubber(ipywidgets.VBox):  # type: ignore[misc]
        """A slider over a picture, which is a still preview where widgets cannot run."""

        def _ipython_display_(self) -> None:
            display_live(WithStill(self, fallback))

        def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
            return widget_bundle(self, fallback)

        def __repr__(self) -> str:
            return fallback.text()

    slider.observe(draw, "value")
    draw()
    scrubber = Scrubber([picture, ipywidgets.HBox([play, slider])])
    scrubber.slider = slider
    return scrubber
