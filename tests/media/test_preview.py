import base64
import io
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from nbkit import read_video, show_video, video_grid
from nbkit.media import scrub_video
from tests.media.footage import error, waves


def embedded(html):
    return [base64.b64decode(data) for data in re.findall(r'base64,([^"]+)', html)]


def test_a_small_clip_is_a_gif_enlarged_crisply(sink, tmp_path):
    show_video(waves(4, 16, 16), title="<i>")
    html = sink.shown[0].html()
    (tmp_path / "shown").write_bytes(*embedded(html))
    assert error(read_video(tmp_path / "shown"), waves(4, 16, 16)) < 3
    assert all(part in html for part in ("image/gif", 'width="192"', "pixelated", "&lt;i&gt;"))


@pytest.mark.parametrize("format", [None, "GIF", "mp4", "webp", "apng", "png"])
def test_the_budget_is_kept_and_a_reduction_is_told(sink, format):
    noise = torch.rand(3, 12, 128, 128, generator=torch.Generator().manual_seed(0))
    show_video(noise, format=format, max_bytes=20_000)
    (data,) = embedded(sink.shown[0].html())
    assert 2_000 < len(data) <= 20_000
    assert "Preview reduced to" in sink.shown[0].text()


def test_what_does_not_fit_as_a_gif_plays_as_mp4(sink):
    show_video(waves(32, 200, 200), max_bytes=100_000)
    assert "<video " in sink.shown[0].html()
    assert "reduced" not in sink.shown[0].text()


def test_an_impossible_budget_is_an_error():
    with pytest.raises(ValueError, match="max_bytes=10"):
        show_video(waves(), max_bytes=10)


def test_the_scrubber_shows_exact_frames_of_a_copy():
    clip = waves(5, 16, 16)
    expected, scrubber = video_grid(clip), scrub_video(clip)
    clip.zero_()
    scrubber.slider.value = 3
    (data,) = embedded(scrubber.children[0].value)
    assert np.array_equal(Image.open(io.BytesIO(data)), expected[3])
    assert "image/gif" in scrubber._repr_mimebundle_()["text/html"]


def test_many_ranks_previews_stay_few(sink):
    for rank in range(20):
        show_video(torch.full((1, 1, 2, 2), rank / 20))
    merged = type(sink.shown[0]).merge(dict(enumerate(sink.shown)))
    assert len(embedded(merged.html())) == 8
    assert merged.text().endswith("and 12 more ranks")


def test_ranks_previews_are_labelled_and_replaced_in_place(kernel):
    cell = kernel.run("""%%ranks
for step in range(3):
    nbkit.show_video(torch.full((1, 2, 4, 4), float(rank)), key="preview", title=f"step {step}")
""")
    (shown,) = cell.displays
    assert re.findall(r"\[rank (\d)\] step (\d)", shown["text/plain"]) == [("0", "2"), ("1", "2")]
    greys = [
        Image.open(io.BytesIO(data)).convert("L").getpixel((0, 0)) for data in embedded(shown["text/html"])
    ]
    assert greys == [0, 255]
    once = kernel.run("%%ranks\nnbkit.show_video(torch.full((1, 2, 4, 4), float(rank)))")
    assert all(label in once.text for label in ("rank 0", "rank 1"))
    assert len(embedded("".join(data["text/html"] for data in once.displays))) == 2


def test_importing_loads_no_codec():
    code = "import sys, nbkit.media; print({'av', 'imageio', 'ipywidgets', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
