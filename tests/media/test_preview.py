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
from nbkit.media import labels, scrub_video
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


@pytest.mark.parametrize("shape", [(4, 3, 8, 8), (3, 1, 8, 8), (1, 3, 8, 8)])
def test_what_may_be_images_is_not_drawn_as_a_clip_in_silence(sink, recwarn, shape):
    images, advice = torch.rand(shape), rf'For {shape[0]} images?, pass layout="b c h w"'
    for layout in ("b c h w", "c t h w"):
        video_grid(images, layout=layout)
    show_video(images)
    assert not recwarn
    assert re.search(advice, sink.shown[0].text())
    with pytest.warns(UserWarning, match=advice):
        video_grid({"input": images})


@pytest.fixture
def installed_fonts(monkeypatch):
    monkeypatch.setattr(labels, "_installed_fonts", lambda: fonts)
    labels._font_for.cache_clear()
    yield (fonts := [])
    labels._font_for.cache_clear()


def test_labels_that_no_font_has_are_numbered_and_left_to_the_browser(sink, installed_fonts):
    clip = waves(2, 16, 16)
    with pytest.warns(UserWarning, match=r"\[2\] 输出<b>\. Install one"):
        grid = video_grid({"λ": clip, "输出<b>": clip})
    assert torch.equal(grid, video_grid({"λ": clip, "[2]": clip}))
    show_video({"λ": clip, "输出<b>": clip})
    for html in (sink.shown[0].html(), scrub_video({"λ": clip, "输出<b>": clip}).children[0].value):
        assert "[2] 输出&lt;b&gt;" in html


def test_labels_are_drawn_in_an_installed_font_that_has_them(installed_fonts, tmp_path, recwarn):
    from fontTools.fontBuilder import FontBuilder
    from fontTools.pens.ttGlyphPen import TTGlyphPen

    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in ((0, 800), (1000, 800), (1000, 0)):
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "block"])
    font.setupCharacterMap({ord("入"): "block"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "block": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "block": (1000, 0)})
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Block", "styleName": "Regular"})
    font.save(tmp_path / "block.ttf")
    installed_fonts += [__file__, str(tmp_path / "block.ttf")]
    grid = video_grid({"入 x": waves(2, 16, 16)})
    assert (grid[0, 3:11, 4:15] == 255).all()
    assert not [each for each in recwarn if "font" in str(each.message)]


def test_the_scrubber_takes_a_title_and_unknown_options_name_the_function():
    scrubber = scrub_video(waves(2, 16, 16), title="step <3")
    assert "step &lt;3" in scrubber.children[0].value
    assert repr(scrubber).startswith("step <3")
    for function in (scrub_video, show_video):
        with pytest.raises(TypeError, match=rf"{function.__name__}\(\) has no option cols=.* columns"):
            function(waves(2, 16, 16), cols=2)
