import io
import itertools
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from nbkit import read_video, save_video, video_grid
from nbkit.media import VideoInfo, video_info
from tests.media.footage import error, waves

FRAMES = 26
GOP = "keyint=8:min-keyint=8:bframes=3:b-adapt=0:scenecut=0"
OPEN_H264 = ("libx264", {"x264-params": f"open-gop=1:{GOP}"})
OPEN_HEVC = ("libx265", {"x265-params": f"open-gop=1:{GOP}:log-level=none:pools=none", "preset": "ultrafast"})
REFRESH = ("libx264", {"x264-params": "intra-refresh=1:keyint=8"})
VP9 = ("libvpx-vp9", {"g": "8", "cpu-used": "8"})
VP8 = ("libvpx", {"g": "8"})
MPEG4 = ("mpeg4", {"g": "8", "bf": "2"})
MPEG2 = ("mpeg2video", {"g": "8", "bf": "2"})
UNEVEN = list(itertools.accumulate([1, 1, 4, 2, 1, 7] * 5))[:FRAMES]


class Pipe(io.FileIO):
    """A muxer cannot go back in it to fill in lengths, as in a live recording."""

    def seekable(self):
        return False


def record(path, coding, times=range(FRAMES), rate=25, opener=io.FileIO, skip=0, **muxing):
    with opener(str(path), "w") as file, av.open(file, "w", options=muxing) as container:
        stream = container.add_stream(coding[0], rate, coding[1])
        stream.height, stream.width, packets = 48, 64, []
        for time, pixels in zip(times, video_grid(waves(len(times), 48, 64)).numpy(), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = time, 1 / Fraction(rate)
            packets += stream.encode(frame)
        packets += stream.encode()
        container.mux(packets[[i for i, packet in enumerate(packets) if packet.is_keyframe][skip] :])
    return path


@pytest.mark.parametrize(
    ("suffix", "coding", "options"),
    [
        *((suffix, OPEN_H264, {}) for suffix in ("mp4", "mkv", "ts", "avi", "flv")),
        ("mp4", OPEN_H264, {"times": UNEVEN}),
        ("mp4", OPEN_H264, {"times": range(100, 100 + FRAMES)}),
        ("mp4", OPEN_H264, {"times": range(-11, FRAMES - 11)}),
        ("mp4", OPEN_H264, {"movflags": "frag_keyframe+empty_moov"}),
        ("mkv", OPEN_H264, {"skip": 1}),
        ("mp4", OPEN_HEVC, {}),
        ("mkv", OPEN_HEVC, {"skip": 1}),
        ("mp4", REFRESH, {}),
        ("mp4", MPEG4, {}),
        ("avi", MPEG4, {"times": UNEVEN}),
        ("ts", MPEG2, {"skip": 1}),
        ("webm", VP9, {"times": UNEVEN}),
        ("webm", VP8, {}),
    ],
)
def test_every_start_agrees_with_a_plain_decode(tmp_path, suffix, coding, options):
    path = record(tmp_path / f"a.{suffix}", coding, **options)
    with av.open(path) as container:
        plain = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    whole = read_video(path)
    assert error(whole, torch.from_numpy(plain).permute(3, 0, 1, 2) / 255) < 2.5
    assert video_info(path).frames == len(plain)
    for start in range(len(plain)):
        assert torch.equal(read_video(path, start=start, stop=start + 2), whole[:, start : start + 2]), start
    assert torch.equal(read_video(path, start=7, step=5), whole[:, 7::5])


@pytest.mark.parametrize(
    ("suffix", "coding", "options"),
    [
        ("mp4", OPEN_H264, {"movflags": "faststart"}),
        ("mp4", OPEN_H264, {"movflags": "frag_keyframe+empty_moov+skip_trailer"}),
        *((suffix, OPEN_H264, {}) for suffix in ("mkv", "ts", "avi", "flv")),
        *((suffix, OPEN_H264, {"opener": Pipe}) for suffix in ("mkv", "avi", "flv")),
        ("webm", VP9, {}),
        ("ogg", VP8, {}),
    ],
)
def test_a_container_cut_short_is_refused(tmp_path, suffix, coding, options):
    path = record(tmp_path / f"a.{suffix}", coding, **options)
    data = path.read_bytes()
    assert read_video(path).shape[1] == FRAMES
    with av.open(path) as container:
        places = [packet.pos for packet in container.demux() if packet.size and packet.pos]
    for length in (places[len(places) // 2] + 9, places[-1] + 9):
        path.write_bytes(data[:length])
        for read in (read_video, video_info):
            with pytest.raises(ValueError, match=f"a.{suffix} cannot be read as a video"):
                read(path)


@pytest.mark.parametrize("suffix", ["gif", "apng", "webp", "jpg"])
def test_a_picture_cut_anywhere_gives_all_its_frames_or_an_error(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    path = tmp_path / f"a.{suffix}"
    first, *rest = map(Image.fromarray, video_grid(waves(3, 4, 4)).numpy())
    first.save(path, **({} if suffix == "jpg" else {"save_all": True, "append_images": rest}))
    data, whole = path.read_bytes(), read_video(path)
    for length in range(12, len(data) - 4):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="cannot be read as a video"):
            read_video(path)
    path.write_bytes(data + b"appended")
    assert torch.equal(read_video(path), whole)


@pytest.mark.parametrize(
    ("suffix", "coding"), [("mp4", OPEN_H264), ("webm", VP9), ("avi", MPEG4), ("ts", MPEG2)]
)
def test_info_and_rates_despite_rounded_times(tmp_path, suffix, coding):
    rate = Fraction(30000, 1001)
    path = record(
        tmp_path / f"a.{suffix}", coding, range(50, 50 + FRAMES) if suffix != "avi" else range(FRAMES), rate
    )
    assert video_info(path) == VideoInfo(FRAMES, pytest.approx(rate), 48, 64, pytest.approx(FRAMES / rate))
    whole = read_video(path)
    assert torch.equal(read_video(path, fps=rate), whole)
    assert torch.equal(read_video(path, fps=rate / 3, start=2, stop=20), whole[:, 2:20:3])
    assert torch.equal(read_video(path, fps=rate * 2), whole.repeat_interleave(2, 1))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "gif", "png", "webp"])
def test_a_rate_evens_out_uneven_frames(tmp_path, suffix):
    path, delays = tmp_path / f"a.{suffix}", [1, 4, 2, 1]
    if suffix in ("mp4", "mkv"):
        record(path, ("libx264", {"bf": "0"}), [0, 1, 5, 7])
    else:
        first, *rest = map(Image.fromarray, video_grid(waves(4, 48, 64)).numpy())
        first.save(path, save_all=True, append_images=rest, duration=[40 * delay for delay in delays])
    assert video_info(path) == VideoInfo(4, 12.5, 48, 64, 0.32)
    assert torch.equal(read_video(path, fps=25), read_video(path).repeat_interleave(torch.tensor(delays), 1))


@pytest.mark.parametrize(("suffix", "options"), [("jpg", {}), ("webp", {}), ("webp", {"lossless": True})])
def test_a_still_has_one_frame_and_is_turned_upright(tmp_path, suffix, options):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    Image.new("RGB", (30, 20)).save(path, **options)
    assert video_info(path) == VideoInfo(1, 0, 20, 30, 0)
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(path, exif=exif, **options)
    assert (video_info(path).height, *read_video(path, fps=10).shape) == (30, 3, 1, 30, 20)


def test_bad_choices_of_frames(tmp_path):
    path = save_video(waves(), tmp_path / "a.gif")
    for options, message in (
        ({"step": 0}, "step=0"),
        ({"fps": -1}, "fps=-1"),
        ({"step": 2, "fps": 4}, "one of"),
    ):
        with pytest.raises(ValueError, match=message):
            read_video(path, **options)
    assert read_video(path, step=4, max_bytes=40_000).shape[1] == 2


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def apng(layers, poster):
    """Of 4x4 pixels, from (left, top, RGBA pixels, disposal, blend). Encoders offer too few of these."""
    numbers = (struct.pack(">I", number) for number in itertools.count())

    def packed(pixels):
        return zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))

    data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">II5B", 4, 4, 8, 6, 0, 0, 0))
    data += chunk(b"acTL", struct.pack(">II", len(layers), 0))
    data += chunk(b"IDAT", packed(np.full((4, 4, 4), 255, np.uint8))) if poster else b""
    for index, (left, top, pixels, *modes) in enumerate(layers):
        data += chunk(
            b"fcTL", next(numbers) + struct.pack(">4I2H2B", *pixels.shape[1::-1], left, top, 1, 10, *modes)
        )
        data += (
            chunk(b"fdAT", next(numbers) + packed(pixels))
            if index or poster
            else chunk(b"IDAT", packed(pixels))
        )
    return data + chunk(b"IEND", b"")


@pytest.mark.parametrize("poster", [False, True])
def test_every_apng_disposal_and_blend_follows_the_specification(tmp_path, poster):
    generator, path = np.random.default_rng(0), tmp_path / "a.png"
    for modes in itertools.product(itertools.product(range(3), range(2)), repeat=2):
        boxes = [(0, 0, 4), (1, 0, 3), (0, 2, 2), (2, 2, 1)]
        layers = [
            (left, top, generator.integers(256, size=(side, side, 4), dtype=np.uint8), *mode)
            for (left, top, side), mode in zip(boxes, modes * 2, strict=True)
        ]
        canvas, expected = np.zeros((4, 4, 3)), []
        for left, top, pixels, disposal, blend in layers:
            region = canvas[top : top + len(pixels), left : left + len(pixels)]
            before, alpha = region.copy(), pixels[..., 3:] / 255
            region[:] = pixels[..., :3] * alpha + blend * before * (1 - alpha)
            expected.append(canvas.copy())
            region[:] = (region, 0, before)[disposal]
        path.write_bytes(apng(layers, poster))
        video = read_video(path)
        assert np.abs(video.permute(1, 2, 3, 0).numpy() * 255 - expected).max() < 1.5, modes
        assert torch.equal(read_video(path, start=2), video[:, 2:])


@pytest.mark.parametrize("disposal", [0, 1, 2, 3, [2, 0, 3, 1]])
def test_gif_disposals_agree_with_ffmpeg(tmp_path, disposal):
    frames = np.zeros((4, 6, 6, 4), np.uint8)
    for index, frame in enumerate(frames):
        frame[index : index + 2, index : index + 3] = (250 - 60 * index, 60 * index, 99, 255)
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, disposal=disposal)
    with av.open(tmp_path / "a.gif") as container:
        rgba = np.stack([frame.to_ndarray(format="rgba") for frame in container.decode(video=0)])
    video = read_video(tmp_path / "a.gif").permute(1, 2, 3, 0) * 255
    assert np.array_equal(video.round(), rgba[..., :3] * (rgba[..., 3:] > 0))


def claiming(path, side):
    """A small picture whose header states another size."""
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(path, **({} if path.suffix == ".jpg" else {"save_all": True, "append_images": [second]}))
    data = bytearray(path.read_bytes())
    if path.suffix == ".png":
        data[8:33] = chunk(b"IHDR", struct.pack(">II", side, side) + data[24:29])
    elif path.suffix == ".gif":
        data[6:10] = struct.pack("<HH", side, side)
    elif path.suffix == ".webp":
        data[24:30] = (side - 1).to_bytes(3, "little") * 2
    else:
        at = data.index(b"\xff\xc0") + 5
        data[at : at + 4] = struct.pack(">HH", side, side)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("suffix", ["png", "gif", "webp", "jpg"])
@pytest.mark.parametrize("options", [{}, {"size": 8}])
def test_a_picture_that_claims_to_be_huge_is_refused_unopened(tmp_path, monkeypatch, suffix, options):
    path = claiming(tmp_path / f"a.{suffix}", 60_000)
    monkeypatch.delattr(Image, "open")
    with pytest.raises(ValueError, match=r"60000x60000.*raise max_bytes"):
        read_video(path, **options)
    assert video_info(path).width == 60_000


@pytest.mark.parametrize("options", [{}, {"size": 8}])
@pytest.mark.parametrize("side", [2**24, 2**31 - 1])
def test_no_limit_still_gives_no_bare_memory_error(tmp_path, monkeypatch, side, options):
    path = claiming(tmp_path / "a.png", side)
    monkeypatch.delattr(Image, "new")
    with pytest.raises(ValueError, match=r"a\.png .*max_bytes"):
        read_video(path, max_bytes=None, **options)
