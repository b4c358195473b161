import math

import einops
import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbkit import video_grid
from nbkit.media import grid as grid_module

pytestmark = pytest.mark.filterwarnings("error")

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn]


def levels(values, **options):
    return video_grid(torch.as_tensor(values)[None], layout="h w", **options)[0, 0, :, 0].tolist()


@given(
    st.tuples(st.integers(1, 5), st.sampled_from([1, 3]), *[st.integers(1, 6)] * 3),
    st.sampled_from([*FLOATS, torch.uint8, torch.int64, torch.bool]),
    st.permutations("bcthw"),
    st.integers(1, 3),
    st.integers(0, 2),
    st.booleans(),
)
def test_every_pixel_lands_where_it_should(shape, dtype, axes, columns, padding, as_numpy):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    top = 1 if dtype in (*FLOATS, torch.bool) else 255
    videos = (values.round() if dtype is torch.bool else values * top).to(dtype)
    given = einops.rearrange(videos, f"b c t h w -> {' '.join(axes)}")
    if as_numpy and dtype not in (torch.bfloat16, torch.float8_e4m3fn):
        given = given.numpy()
    elif dtype in FLOATS:
        given = given.requires_grad_()
    grid = video_grid(given, layout=" ".join(axes), columns=columns, padding=padding, value_range=(0, top))
    count, _, frames, height, width = shape
    down, across = height + padding, width + padding
    assert grid.dtype == torch.uint8
    assert grid.shape == (frames, math.ceil(count / columns) * down - padding, columns * across - padding, 3)
    for index, clip in enumerate(videos.double() * 255 / top):
        y, x = index // columns * down, index % columns * across
        assert (grid[:, y : y + height, x : x + width] - clip.permute(1, 2, 3, 0)).abs().max() <= 0.5001


def test_long_clips_are_drawn_in_chunks(monkeypatch):
    clips = [torch.rand(3, 23, 4, 4), torch.rand(3, 7, 4, 4)]
    whole = video_grid(clips)
    monkeypatch.setattr(grid_module, "_CHUNK_BYTES", 5 * whole[0].numel())
    assert torch.equal(video_grid(clips), whole)


def test_other_layouts():
    videos = torch.rand(2, 3, 4, 5, 6)
    expected = video_grid(videos)
    flat = einops.rearrange(videos, "b c t h w -> (b t) 1 c h w")
    assert torch.equal(video_grid(flat, layout="(batch time) 1 c h w", sizes={"time": 4}), expected)
    assert torch.equal(video_grid(videos.transpose(1, 2), layout="NTCHW"), expected)
    assert torch.equal(video_grid(videos[None], layout="view b c t h w"), expected)
    assert torch.equal(video_grid(videos[:, :, 0], layout="b c h w"), expected[:1])
    assert torch.equal(video_grid(videos[0]), expected[:, :, :6])


def test_unequal_clips_are_centred_and_hold_their_last_frame():
    short = torch.tensor([10, 20], dtype=torch.uint8).reshape(1, 2, 1, 1)
    grid = video_grid([short, np.ones((3, 4, 3, 3), bool)], padding=0, background=0)
    assert grid[:, 1, 1, 0].tolist() == [10, 20, 20, 20]
    assert grid[0, :, :3].count_nonzero() == 3
    assert (grid[:, :, 3:] == 255).all()


def test_a_dict_gives_labelled_rows_that_wrap_together():
    rows = {"entrée": torch.zeros(4, 1, 1, 8, 40), "<out>": torch.ones(4, 1, 1, 8, 40)}
    frame = video_grid(rows, columns=2, padding=0)[0, :, :, 0].reshape(4, 16 + 8, 80)
    assert [tile.unique().tolist() for tile in frame[:, 16:]] == [[0], [255], [0], [255]]
    assert torch.equal(frame[0, :16], frame[2, :16])
    assert not torch.equal(frame[0, :16], frame[1, :16])


def test_values_are_rounded_and_clamped_never_wrapped():
    values = [-math.inf, -0.1, 0.002, 0.5, 0.999, 1.1, math.inf]
    for dtype in (torch.float32, torch.bfloat16):
        assert levels(torch.tensor(values, dtype=dtype)) == [0, 0, 1, 128, 255, 255, 255]
    with pytest.warns(UserWarning, match=r"clamped to 0\.\.255"):
        assert levels([-1, 7, 256]) == [0, 7, 255]


def test_one_range_serves_the_whole_batch():
    clips = [torch.full((1, 1, 1, 1), value) for value in (10.0, 20.0, 60.0)]
    assert video_grid(clips, value_range="auto", padding=0)[0, 0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("values", "told", "expected"),
    [
        ([-1.0, 0.0, 1.0], r"like -1\.\.1", [0, 128, 255]),
        ([-1.2, -0.6, 1.1], r"like -1\.\.1", [0, 51, 255]),
        ([0.0, 100.0, 255.0], r"like 0\.\.255", [0, 100, 255]),
        ([0, 1, 1], "mask", [0, 1, 1]),
        ([-4.0, 0.5, 3.0], r"span -4\.\.3", [0, 128, 255]),
    ],
)
def test_another_range_is_recognised_and_told(values, told, expected):
    with pytest.warns(UserWarning, match=told) as caught:
        assert levels(values) == expected
    assert caught[0].filename == __file__
    assert levels(values, value_range=(0, 1))[-1] == 255


@pytest.mark.parametrize("outlier", [-0.4, 40.0])
def test_an_outlier_does_not_change_the_range(outlier):
    assert levels([0.2] * 100 + [outlier])[0] == 51


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_is_magenta_and_counted(dtype):
    clip = torch.zeros(3, 2, 2, 2, dtype=dtype)
    clip[:, 0, 0, 0] = clip[1, 1, 1, 1] = math.nan
    with pytest.warns(UserWarning, match=r"^2 pixel\(s\) are NaN"):
        grid = video_grid(clip)
    assert grid[grid.any(-1).bool()].tolist() == [[255, 0, 255]] * 2


def test_alpha_and_colormaps():
    rgba = torch.tensor([[[1.0, 0, 0, 1], [1, 0, 0, 0]]])
    assert video_grid(rgba, layout="h w c")[0, 0].tolist() == [[255, 0, 0], [204, 204, 204]]
    coloured = video_grid(torch.tensor([[0.0, 1.0]]), layout="h w", colormap="viridis")[0, 0]
    np.testing.assert_allclose(coloured, matplotlib.colormaps["viridis"]([0.0, 1.0])[:, :3] * 255, atol=0.5)


@pytest.mark.parametrize(
    ("shape", "likely"),
    [
        ((8, 16, 3, 64, 64), '"b t c h w"'),
        ((8, 16, 64, 64, 3), '"b t h w c"'),
        ((16, 3, 64, 64), '"t c h w", or "b c h w"'),
        ((16, 64, 64, 3), '"t h w c"'),
        ((64, 64, 3), '"h w c"'),
        ((10, 28, 28), '"t h w"'),
    ],
)
def test_a_wrong_layout_suggests_the_likely_one(shape, likely):
    with pytest.raises(ValueError, match=f"Did you mean layout={likely}"):
        video_grid(torch.zeros(shape))


def test_a_possible_but_unlikely_layout_is_a_warning():
    with pytest.warns(UserWarning, match='layout="b t h w c"'):
        video_grid(torch.zeros(2, 4, 32, 32, 3))


@pytest.mark.parametrize(
    ("videos", "options", "message"),
    [
        ([], {}, "empty"),
        ({"a": [torch.zeros(3, 0, 2, 2)]}, {}, r"videos\['a'\]\[0\] has shape \(3, 0, 2, 2\)"),
        ("clip.mp4", {}, "read_video"),
        (torch.zeros(3, 1, 2, 2, dtype=torch.cfloat), {}, "complex"),
        (torch.zeros(5, 3, 1, 2, 2), {"rows": 2, "columns": 2}, "4 cells for 5 clips"),
        (torch.zeros(3, 1, 2, 2), {"value_range": (1, 0)}, r"\(1, 0\)"),
        (torch.zeros(3, 1, 2, 2), {"layout": "c t h h"}, "twice"),
        (torch.zeros(3, 1, 2, 2), {"layout": "(b t) c h w"}, "sizes="),
        (torch.zeros(3, 1, 2, 2), {"padding": -1}, "padding=-1"),
        (torch.zeros(3, 1, 2, 2), {"colormap": "magma"}, "one channel"),
        (torch.zeros(1, 1, 2, 2), {"colormap": "magmaa"}, "'magmaa'"),
    ],
)
def test_bad_input_is_named(videos, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        video_grid(videos, **options)
