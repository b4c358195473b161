import io
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from nbkit import read_video, save_video, video_grid
from nbkit.media import encode
from nbkit.media.grid import Grid
from nbkit.media.preview import Preview
from tests.media.footage import error, waves


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("videos")


@given(
    st.sampled_from(["mp4", "gif", "webp", "apng"]),
    st.tuples(st.integers(1, 5), st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from([1, 3]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_a_file_decodes_to_its_grid(folder, suffix, shape, channels, dtype):
    clip = waves(*shape)[:channels].to(dtype)
    expected = video_grid(clip).permute(3, 0, 1, 2) / 255
    video = read_video(save_video(clip, folder / f"clip.{suffix}", quality=90))
    frames, height, width = shape
    padded = (height + height % 2, width + width % 2) if suffix == "mp4" else (height, width)
    assert video.shape == (3, frames, *padded)
    exact = suffix == "apng" or (suffix == "gif" and channels == 1)
    assert error(video[..., :height, :width], expected) <= (0 if exact else 5)


@pytest.mark.parametrize("fps", [0.5, 12.5, 30000 / 1001, 120])
def test_mp4_is_playable_h264_at_the_right_rate(tmp_path, fps):
    data = save_video(waves(6), tmp_path / "clip.mp4", fps=fps).read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(io.BytesIO(data)) as container:
        (stream,) = container.streams
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert (codec.colorspace, codec.color_primaries, codec.color_trc) == (6, 1, 13)
        assert float(stream.duration * stream.time_base) == pytest.approx(6 / fps, abs=1e-3)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_shows_the_right_colours(tmp_path):
    from playwright.sync_api import sync_playwright

    colours = np.array(
        [[200, 30, 30], [30, 200, 30], [30, 30, 200], [128, 128, 128], [250, 220, 10]], np.uint8
    )
    clip = np.broadcast_to(colours.repeat(256, 0), (4, 1024, 1280, 3))
    data = save_video(clip, tmp_path / "bars.mp4", layout="t h w c").read_bytes()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1300, "height": 1100}, offline=True)
        page.set_content(Preview(data, "mp4", 1280, "").html())
        page.wait_for_function("document.querySelector('video').currentTime > 0")
        shot = np.asarray(Image.open(io.BytesIO(page.locator("video").screenshot())).convert("RGB"))
        browser.close()
    assert np.abs(shot[200, 128::256].astype(int) - colours).max() < 3


@given(st.integers(1, 40), st.floats(0.5, 240))
def test_a_gif_loops_and_lasts_as_long_as_it_should(folder, frames, fps):
    with Image.open(save_video(waves(frames, 4, 4), folder / "timed.gif", fps=fps)) as image:
        assert image.info["loop"] == 0
        delays = [frame.info["duration"] for frame in ImageSequence.Iterator(image)]
    assert min(delays) >= 20
    assert sum(delays) == pytest.approx(max(1000 * frames / fps, 20), abs=10)
    assert len(delays) == frames or fps > 50


def test_a_gif_keeps_flat_colours_exactly_even_in_frames_it_did_not_sample(tmp_path):
    clip = torch.zeros(3, 30, 16, 16, dtype=torch.uint8)
    clip[0, :, :8] = 201
    clip[1, 2, 0, 0] = 77
    assert error(read_video(save_video(clip, tmp_path / "flat.gif")), clip / 255) == 0


@pytest.mark.parametrize("count", [2, 255, 256])
@pytest.mark.parametrize("moving", [0, 0.1, 1])
def test_a_gif_of_up_to_256_colours_is_exact_however_close_they_are(tmp_path, count, moving):
    generator = np.random.default_rng(0)
    colours = np.stack(np.unravel_index(generator.permutation(512)[:count], (8, 8, 8))).astype(np.uint8)
    entries = generator.integers(count, size=(12, 64, 64))
    entries = np.where(generator.random(entries.shape) < moving, entries, entries[0])
    clip = torch.from_numpy(colours[:, entries])
    path = save_video(clip, tmp_path / "exact.gif")
    assert torch.equal(read_video(path), clip / 255)
    with av.open(path) as container:
        assert np.array_equal(
            [f.to_ndarray(format="rgb24") for f in container.decode(video=0)], video_grid(clip)
        )


def test_a_gif_outgrows_its_exact_palette_in_a_frame_that_was_not_sampled(tmp_path):
    clip = torch.zeros(3, 30, 96, 96)
    clip[:, 2, :32, :48] = waves(1)[:, 0]
    video = read_video(save_video(clip, tmp_path / "late.gif"))
    assert error(video[:, 2, :32, :48], clip[:, 2, :32, :48]) < 5
    assert error(video[:, 3:], clip[:, 3:]) < 1


def test_an_mp4_eases_its_colour_only_for_sharp_edges_on_flat_ground(tmp_path):
    flat = torch.zeros(3, 2, 64, 64)
    flat[0, :, 9:40, 9:40] = 1
    cases = [(flat, 75, 4), (flat, 100, -4), (waves(2), 75, -4), (torch.rand(3, 2, 64, 64), 75, -4)]
    for clip, quality, offset in cases:
        data = save_video(clip, tmp_path / "a.mp4", quality=quality).read_bytes()
        assert f"chroma_qp_offset={offset} ".encode() in data


def test_a_gif_follows_a_brief_change_of_scene(tmp_path):
    clip = waves(30, 96, 96)
    clip[2] = 0
    clip[:, 2] = clip[:, 2].flip(0)
    video = read_video(save_video(clip, tmp_path / "cut.gif"))
    assert max(error(video[:, frame], clip[:, frame]) for frame in range(30)) < 6


@pytest.mark.parametrize("suffix", ["mp4", "gif", "webp"])
def test_quality_trades_size_for_error(tmp_path, suffix):
    clip = waves(8, 64, 64)
    low, high = (save_video(clip, tmp_path / f"{q}.{suffix}", quality=q) for q in (0, 100))
    assert low.stat().st_size < high.stat().st_size
    assert error(read_video(low), clip) > error(read_video(high), clip)


def test_a_png_is_a_contact_sheet(tmp_path):
    clip = waves(4, 10, 10)
    sheet = read_video(save_video(clip, tmp_path / "sheet.png"))
    assert sheet.shape == (3, 1, 24, 24)
    assert error(sheet[:, 0, 14:, :10], clip[:, 2]) < 0.5


@pytest.mark.parametrize("path", ["~/OUT.MP4", "~/new folder/été 100%d: a#b?.Gif", "memory://videos/a.mp4"])
def test_paths_as_people_type_them(tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert save_video(waves(), path) == path
    assert error(read_video(path), waves()) < 6


@pytest.mark.parametrize("suffix", encode.FORMATS)
def test_an_interrupt_leaves_the_old_file(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"clip.{suffix}"
    path.write_text("old")
    frames = Grid.frames

    def interrupted(self, indices):
        for index, frame in zip(indices, frames(self, indices), strict=True):
            if index == 5:
                raise KeyboardInterrupt
            yield frame

    monkeypatch.setattr(Grid, "frames", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save_video(waves(20), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_long_encode_shows_progress(tmp_path, monkeypatch, sink):
    monkeypatch.setenv("NBKIT_LIVE", "1")
    monkeypatch.setattr(encode, "QUIET_S", 0)
    save_video(waves(), tmp_path / "long.mp4")
    assert [view.text().split()[2] for _, view, _ in (sink.frames[0], sink.frames[-1])] == ["0/8", "8/8"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("a.avi", {}, "'a.avi'.*mp4, gif"), ("a.gif", {"fps": 0}, "fps=0"), ("a.gif", {"quality": 101}, "101")],
)
def test_bad_options_write_nothing(tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        save_video(waves(), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def record(path, clip, codec="libx264", pix_fmt="yuv420p", rotation=0, aspect=None, bt709=False, lead=0):
    """A file as another tool writes it, with sound, short GOPs and its index at the end."""
    with av.open(str(path), "w") as container:
        sound = container.add_stream("libopus" if path.suffix == ".webm" else "aac", 48000)
        stream = container.add_stream(codec, 30, {"crf": "10", "g": "8", "x265-params": "log-level=none"})
        stream.height, stream.width, stream.pix_fmt = *clip.shape[2:], pix_fmt
        if rotation:
            stream.set_display_rotation(rotation)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if bt709:
            stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2
        colours = {"dst_colorspace": "ITU709", "dst_color_range": "JPEG"} if bt709 else {}
        for index, pixels in enumerate(video_grid(clip).numpy()):
            frame = av.VideoFrame.from_ndarray(pixels).reformat(format=pix_fmt, **colours)
            frame.pts, frame.time_base = index - lead, Fraction(1, 30)
            container.mux(stream.encode(frame))
        silence = av.AudioFrame.from_ndarray(np.zeros((2, 4800), np.float32), "fltp")
        silence.sample_rate, silence.pts = 48000, 0
        container.mux([*stream.encode(), *sound.encode(silence), *sound.encode()])
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"bt709": True}),
        ("a.mov", {"codec": "libx265", "pix_fmt": "yuv420p10le"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
    ],
)
def test_other_tools_files_and_a_frame_range(tmp_path, name, options):
    clip = waves(60, 64, 64)
    path = record(tmp_path / name, clip, **options)
    whole = read_video(path)
    assert error(whole, clip) < 3.5
    for start, stop in ((0, 3), (13, 21), (55, 99)):
        assert torch.equal(read_video(path, start=start, stop=stop), whole[:, start:stop])


def test_a_phones_rotation_trimming_and_pixel_shape_are_applied(tmp_path):
    clip = waves(20)
    upright = read_video(record(tmp_path / "portrait.mp4", clip, rotation=-90))
    assert error(upright, clip.rot90(-1, (2, 3))) < 4
    assert read_video(tmp_path / "portrait.mp4", size=(12, 10)).shape == (3, 20, 12, 10)
    assert error(read_video(record(tmp_path / "trimmed.mp4", clip, lead=3), start=1), clip[:, 4:]) < 4
    assert read_video(record(tmp_path / "wide.mp4", clip, aspect=Fraction(2))).shape == (3, 20, 32, 96)


def test_a_gif_with_partial_frames_under_the_wrong_name(tmp_path):
    frames = np.zeros((3, 8, 8, 3), np.uint8)
    frames[1:, 2, 2, 0] = frames[2:, 5, 5, 1] = 255
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "saved.mp4", "gif", save_all=True, append_images=rest, optimize=True)
    video = read_video(tmp_path / "saved.mp4", start=1)
    assert np.array_equal(video.permute(1, 2, 3, 0) * 255, frames[1:])
    assert read_video(tmp_path / "saved.mp4", size=4).shape == (3, 3, 4, 4)


@pytest.mark.parametrize("suffix", ["mp4", "gif", "webp", "apng"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.3, 0.8])
def test_a_cut_file_is_refused(tmp_path, suffix, kept):
    path = save_video(waves(30, 64, 64), tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=f"cut.{suffix} cannot be read as a video"):
        read_video(path)


def test_a_playlist_is_not_followed(tmp_path):
    save_video(waves(), tmp_path / "other.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(ValueError, match="cannot be read"):
        read_video(tmp_path / "list.mp4")


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_limits_say_what_to_do(tmp_path, suffix):
    path = save_video(waves(), tmp_path / f"clip.{suffix}")
    with pytest.raises(ValueError, match=r"8 frames of 48x32 .* 144\.0 KiB.*raise max_bytes"):
        read_video(path, max_bytes=100_000)
    assert read_video(path, stop=2, max_bytes=100_000).shape[1] == 2
    with pytest.raises(ValueError, match=r"start=8 is past the end .* 8 frames"):
        read_video(path, start=8)
    with pytest.raises(FileNotFoundError):
        read_video(tmp_path / "missing.mp4")
