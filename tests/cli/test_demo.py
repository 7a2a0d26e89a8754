"""`foveal demo`: the denoiser, the pictures that it reads and writes, and its errors."""

import math
import re
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import foveal._cli
from foveal._cli import demo, images, main
from foveal._cli.denoise import PATCH, SCALE, WINDOW, _patches, denoise


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def photo():
    with Image.open(images.sample()) as image:
        return image.crop((200, 160, 264, 208))


def run_demo(capsys, *arguments):
    assert main(["demo", *map(str, arguments)]) == 0
    out, err = capsys.readouterr()
    assert not err
    return dict(line.split(maxsplit=1) for line in out.splitlines())


def gain(report):
    before, after = map(float, re.findall(r"(\S+) dB", report["PSNR"]))
    return after - before


def values(image):
    return np.atleast_3d(np.asarray(image)) / 255


def test_default_photograph(capsys):
    report = run_demo(capsys)
    assert report["image"] == "grace_hopper.jpg, 512x600, colour"
    assert gain(report) > 8.5
    assert re.match(r"[\d.]+ m?s", report["time"])
    if not torch.cuda.is_available():
        assert report["backend"] == "eager, float32 on the CPU"

    with Image.open("foveal-demo.png") as picture, Image.open(images.sample()) as original:
        written, clean = values(picture.convert("RGB")), values(original)
    assert written.shape == (652, 1060, 3)
    assert written[:40].min() < 0.1, "the labels are missing"
    noisy, denoised = written[40:640, 12:524], written[40:640, 536:1048]
    assert np.square(denoised - clean).mean() < np.square(noisy - clean).mean() / 7


@pytest.mark.hopper
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_hopper_serves_the_demo(capsys, mode):
    with Image.open(images.sample()) as image:
        image.convert(mode).save("photo.png")
    report = run_demo(capsys, "photo.png")
    assert report["backend"].startswith("hopper, float16")
    assert "first call" in report["time"]
    assert gain(report) > 8


def test_is_non_local_means():
    noisy = demo.add_noise(torch.linspace(0, 1, WINDOW * 9 * 3).view(WINDOW, 9, 3))  # One window covers it.
    patches = _patches(noisy.double() / demo.SIGMA).flatten(0, 1)
    assert patches.shape[-1] == PATCH * PATCH * 3
    weights = (-SCALE / 2 * torch.cdist(patches, patches).square()).exp().fill_diagonal_(math.exp(-SCALE))
    expected = weights @ noisy.double().flatten(0, 1) / weights.sum(-1, keepdim=True)
    torch.testing.assert_close(
        denoise(noisy, demo.SIGMA, torch.float32).flatten(0, 1), expected.float(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("mode", ["RGB", "L", "1"])
def test_half_precision_loses_nothing(photo, mode):
    clean = torch.from_numpy(values(photo.convert(mode).convert("RGB" if mode == "RGB" else "L"))).float()
    noisy = demo.add_noise(clean)
    half, single = (denoise(noisy, demo.SIGMA, dtype) for dtype in (torch.float16, torch.float32))
    assert demo.psnr(half, clean) == pytest.approx(demo.psnr(single, clean), abs=0.02)
    assert (half - single).abs().max() < 1 / 255


def deep(photo, dtype, white):
    return Image.fromarray((values(photo.convert("L"))[..., 0] * white).astype(dtype))


KINDS = {
    "grey.png": ("L", lambda photo: photo.convert("L")),
    "grey-alpha.png": ("L", lambda photo: photo.convert("LA")),
    "palette.gif": ("RGB", lambda photo: photo.quantize()),
    "with alpha.png": ("RGB", lambda photo: photo.convert("RGBA")),
    "cmyk.tif": ("RGB", lambda photo: photo.convert("CMYK")),
    "16-bit.png": ("L", lambda photo: deep(photo, "<u2", 65535)),
    "16-bit.tif": ("L", lambda photo: deep(photo, ">u2", 65535)),
    "32-bit.tif": ("L", lambda photo: deep(photo, "i4", 65535)),
    "float.tif": ("L", lambda photo: deep(photo, "f4", 1)),
}


@pytest.mark.parametrize("name", KINDS)
def test_kinds_of_image(capsys, tmp_path, photo, name):
    mode, convert = KINDS[name]
    convert(photo).save(name)
    pixels, notices = images.read(tmp_path / name)
    expected = values((convert(photo) if name == "palette.gif" else photo).convert(mode))  # A palette loses colours.
    assert (pixels.shape, pixels.dtype, notices) == (expected.shape, np.float32, [])
    assert np.abs(pixels - expected).mean() < 0.01
    assert gain(run_demo(capsys, name)) > 5


def test_one_bit_image(capsys, tmp_path, photo):
    bits = photo.convert("1", dither=Image.Dither.NONE)
    bits.save("bits.png")
    assert np.array_equal(images.read(tmp_path / "bits.png")[0][..., 0], np.asarray(bits))
    assert gain(run_demo(capsys, "bits.png")) > 3


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})])
def test_transparent_is_white(tmp_path, mode, options):
    Image.new(mode, (3, 2)).save("clear.png", **options)
    assert images.read(tmp_path / "clear.png")[0].min() == 1


@pytest.mark.parametrize(
    ("row", "dtype", "expected"),
    [
        ([0, 1000, 4000], "u2", [0, 0.25, 1]),
        ([-(2**31), 0, 2**31 - 1], "i4", [0, 0.5, 1]),
        ([-10, 0, 30, np.nan, np.inf, -np.inf], "f4", [0, 0.25, 1, 0, 1, 0]),
    ],
)
def test_unusual_range_is_stretched(tmp_path, row, dtype, expected):
    Image.fromarray(np.array([row], dtype)).save("range.tif")
    pixels, notices = images.read(tmp_path / "range.tif")
    assert pixels.ravel().tolist() == pytest.approx(expected)
    assert "as white" in notices[0]


@pytest.mark.parametrize("name", ["turned.jpg", "turned.tif"])
def test_exif_rotation(tmp_path, photo, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(name, exif=exif)
    assert np.abs(images.read(tmp_path / name)[0] - values(photo)).mean() < 0.03


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (300, 2), (7, 5)])
def test_tiny_images(capsys, size):
    Image.new("RGB", size, "grey").save("tiny.png")
    report = run_demo(capsys, "tiny.png")
    assert report["image"] == "tiny.png, {}x{}, colour".format(*size)
    assert gain(report) > (-0.1 if size == (1, 1) else 5)


@pytest.mark.parametrize(("size", "scaled"), [((4096, 80), "1024x20"), ((1, 9000), "1x1024")])
def test_large_image_is_scaled_down(capsys, size, scaled):
    Image.new("L", size, 128).save("large.png")
    report = run_demo(capsys, "large.png")
    assert report["image"] == f"large.png, {scaled}, grey"
    assert report["notice"] == "scaled down from {}x{}".format(*size)


@pytest.mark.parametrize(("name", "magic"), [("out.JPG", b"\xff\xd8"), ("out.pdf", b"%PDF"), ("out.svg", b"<?xml")])
def test_output_format_follows_the_name(capsys, tmp_path, photo, name, magic):
    photo.save("photo.png")
    (tmp_path / name).write_text("an earlier result")
    assert run_demo(capsys, "photo.png", "-o", name)["wrote"] == name
    assert (tmp_path / name).read_bytes().startswith(magic)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png", "cannot read missing.png: No such file"),
        ("missing.png -o earlier.png", "cannot read missing.png: No such file"),
        ("folder.png", "cannot read folder.png: "),
        ("text.png", "cannot read text.png: it is damaged, or not in an image format"),
        ("empty.png", "cannot read empty.png: it is damaged, or not in an image format"),
        ("truncated.png", "cannot read truncated.png: image file is truncated"),
        ("truncated.jpg", "cannot read truncated.jpg: image file is truncated"),
        ("photo.png -o missing/out.png", "out.png: No such file"),
        ("photo.png -o text.png/out.png", "cannot write text.png"),
        ("photo.png -o folder.png", "cannot write folder.png: it is a directory"),
        ("photo.png -o out.xyz", "cannot write out.xyz: its name must end in one of .png"),
        ("photo.png -o out", "cannot write out: its name must end in one of .png"),
        ("photo.png -o photo.png", "cannot write photo.png: it is the input image"),
        ("photo.png -o folder.png/../photo.png", "it is the input image"),
        ("photo.png -o link.png", "cannot write link.png: it is the input image"),
    ],
)
def test_errors_come_first_and_change_nothing(capsys, tmp_path, photo, arguments, message):
    photo.save("photo.png")
    photo.save("earlier.png")
    (tmp_path / "link.png").hardlink_to("photo.png")
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "text.png").write_text("not a picture")
    (tmp_path / "empty.png").touch()
    (tmp_path / "truncated.png").write_bytes((tmp_path / "photo.png").read_bytes()[:2000])
    (tmp_path / "truncated.jpg").write_bytes(images.sample().read_bytes()[:20000])

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    assert main(["demo", *arguments.split()]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(f"foveal: error: .*{re.escape(message)}.*\n", err)
    assert files() == before


@pytest.mark.parametrize(("module", "package"), [("matplotlib", "Matplotlib"), ("PIL", "Pillow")])
def test_missing_extra_is_named(capsys, monkeypatch, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, images.__name__)
    monkeypatch.delattr(foveal._cli, "images")
    assert main(["demo"]) == 1
    assert capsys.readouterr().err == f"foveal: error: demo needs {package}: pip install 'foveal[cli]'\n"


def test_interrupt_is_quiet(capsys, monkeypatch, tmp_path):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "denoise", interrupt)
    assert main(["demo"]) == 130
    assert not capsys.readouterr().err
    assert not list(tmp_path.iterdir())
