"""Every frame and every bit of an image file reaches the shards."""

import io
import os
import tarfile
from contextlib import suppress

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import create_noise_image, create_orientation_exif
from PIL import Image, ImageOps, PngImagePlugin

import fg_dist
from data_shards.frames import count_frames, read_frame, read_frames
from data_shards.reader import Split
from data_shards.sources import Record
from data_shards.writer import pack
from fg_dist.utils.errors import InputError

RGB = np.array(create_noise_image(20, 12))
RGB[0, 0] = 255
RGB_12_BIT = RGB.astype(np.uint16) * 16 + 5
OPAQUE = np.full((12, 20, 1), 65_535, np.uint16)
FRAMES = [Image.new("RGB", (32, 16), color) for color in ("red", "lime", "blue")]


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def pack_samples(run_cli, input_directory, tmp_path):
    def pack_and_read(*flags):
        run_cli("shards", "folder", input_directory, tmp_path / "out", *flags)
        split = Split(tmp_path / "out/train")
        return {sample.name: sample for sample in split.read(range(len(split)))}

    return pack_and_read


def assert_close(actual, expected, tolerance=0):
    np.testing.assert_allclose(np.asarray(actual, int), np.asarray(expected, int), rtol=0, atol=tolerance)


def save_frames(path, frames=FRAMES, **options):
    first, *others = (frame.copy() for frame in frames)  # Pillow stores its encoder options on each image.
    first.save(path, save_all=True, append_images=others, **options)


def test_color_scaling_is_equal_across_bit_depths_and_layouts(input_directory, pack_samples):
    tiffs = {
        "12-bit": (RGB_12_BIT, {}),
        "16-bit": (RGB.astype(np.uint16) * 257, {}),
        "32-bit": (RGB.astype(np.uint32) << 24, {}),
        "signed": (RGB_12_BIT.astype(np.int16), {}),
        "alpha": (np.dstack([RGB_12_BIT, OPAQUE]), {}),
        "infrared": (np.dstack([RGB_12_BIT, 0 * OPAQUE]), {"extrasamples": ["unspecified"]}),
        "planar": (RGB_12_BIT.transpose(2, 0, 1), {"planarconfig": "separate", "compression": "zlib"}),
        "lzw": (RGB_12_BIT, {"compression": "lzw", "predictor": True, "byteorder": ">"}),
        "tiled": (RGB_12_BIT, {"tile": (16, 16), "compression": "zstd", "bigtiff": True}),
        "gdal": (RGB_12_BIT, {"photometric": "minisblack", "planarconfig": "contig"}),
        "float16": ((RGB / 255).astype(np.float16), {}),
        "float64": (RGB / 255, {}),
        "float-above-1": ((RGB / 250).astype(np.float32), {}),
        "float-counts": (RGB_12_BIT.astype(np.float32), {}),
    }
    for name, (samples, options) in tiffs.items():
        tifffile.imwrite(input_directory / f"{name}.tif", samples, **{"photometric": "rgb"} | options)
    for name, samples in {"png": RGB_12_BIT, "png-alpha": np.dstack([RGB_12_BIT, OPAQUE])}.items():
        (input_directory / f"{name}.png").write_bytes(imagecodecs.png_encode(samples))
    samples = pack_samples()
    assert samples.keys() == {*tiffs, "png", "png-alpha"}
    assert [name for name, x in samples.items() if not np.array_equal(x.photo(), RGB)] == []


@pytest.mark.parametrize("channel_count", [1, 3])
def test_16_bit_transparency_is_composited_on_white(channel_count, input_directory, pack_samples):
    samples = np.dstack([RGB_12_BIT[..., :channel_count], OPAQUE])
    samples[6:, :, -1] = 0
    (input_directory / "a.png").write_bytes(imagecodecs.png_encode(samples))
    photometric = "rgb" if channel_count == 3 else "minisblack"
    tifffile.imwrite(input_directory / "b.tif", samples, photometric=photometric, extrasamples=["unassalpha"])
    expected = np.broadcast_to(RGB[..., :channel_count], RGB.shape).copy()
    expected[6:] = 255
    for name in (packed := pack_samples()).keys() | {"a", "b"}:
        assert_close(packed[name].photo(), expected)


@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_16_bit_color_follows_exif_orientation(orientation, input_directory, pack_samples):
    tifffile.imwrite(input_directory / "a.tif", RGB_12_BIT, extratags=[(274, "H", 1, orientation)])
    content = imagecodecs.png_encode(RGB_12_BIT)
    PngImagePlugin.putchunk(
        chunk := io.BytesIO(), b"eXIf", create_orientation_exif(orientation).tobytes()[6:]
    )
    (input_directory / "b.png").write_bytes(content[:33] + chunk.getvalue() + content[33:])
    (expected := Image.fromarray(RGB)).getexif().update(create_orientation_exif(orientation))
    for name in (packed := pack_samples()).keys() | {"a", "b"}:
        assert_close(packed[name].photo(), ImageOps.exif_transpose(expected))


def test_heic_and_avif_follow_orientation_and_bit_depth(input_directory, pack_samples):
    pixels = np.full((64, 96, 3), 40, np.uint8)
    pixels[:32, :32] = 200
    lossless = {"quality": -1, "chroma": 444}
    exif = create_orientation_exif(6).tobytes()
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(input_directory / "a.HEIC", exif=exif, **lossless)
    for mode, samples in {"RGB;16": pixels, "I;16": pixels[..., 0]}.items():
        content = (samples.astype(np.uint16) * 257).tobytes()
        pillow_heif.from_bytes(mode, (96, 64), content).save(input_directory / f"{mode[0]}.hif", **lossless)
    content = imagecodecs.avif_encode(pixels.astype(np.uint16) * 16, bitspersample=12, speed=10)
    (input_directory / "b.avif").write_bytes(content)
    samples = pack_samples()
    assert_close(samples["a"].photo(), np.rot90(pixels, -1), 2)
    for name in ("R", "I", "b"):
        assert_close(samples[name].photo(min_size=8), pixels, 2)
    assert "HEIF" not in Image.OPEN


def test_16_bit_png_transparent_color_is_white(input_directory, pack_samples):
    content = imagecodecs.png_encode(RGB_12_BIT)
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"tRNS", RGB_12_BIT[3, 4].astype(">u2").tobytes())
    (input_directory / "a.png").write_bytes(content[:33] + chunk.getvalue() + content[33:])
    expected = RGB.copy()
    expected[3, 4] = 255
    assert_close(pack_samples()["a"].photo(), expected)


@pytest.mark.parametrize("chunk_offset", [33, -12], ids=["before_pixels", "after_pixels"])
def test_oversized_png_metadata_is_skipped(chunk_offset, input_directory, pack_samples):
    compressed = imagecodecs.zlib_encode(b"x" * 2**21)
    chunks = {"iCCP": b"a\0\0", "zTXt": b"a\0\0", "iTXt": b"XML:com.adobe.xmp\0\1\0\0\0"}
    Image.fromarray(np.rot90(RGB)).save(file := io.BytesIO(), "PNG", exif=create_orientation_exif(6))
    content = file.getvalue()
    for name, prefix in chunks.items():
        PngImagePlugin.putchunk(chunk := io.BytesIO(), name.encode(), prefix + compressed)
        parts = (content[:chunk_offset], chunk.getvalue(), content[chunk_offset:])
        (input_directory / f"{name}.png").write_bytes(b"".join(parts))
    samples = pack_samples()
    for name in chunks:
        assert_close(samples[name].photo(), RGB)
    with pytest.raises(ValueError, match="MAX_TEXT_CHUNK"):
        Image.open(input_directory / "iCCP.png").load()


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp", "avif", "heic"])
def test_every_frame_is_packed_as_a_sample(suffix, input_directory, pack_samples):
    path = input_directory / f"a.{suffix}"
    if suffix == "heic":
        heif_file = pillow_heif.HeifFile()
        for frame in FRAMES:
            heif_file.add_from_pillow(frame)
        heif_file.save(path, primary_index=1, thumbnails=[8])
    else:
        save_frames(path, lossless=True)
    samples = pack_samples("--shard_size=2", "--workers=1")
    assert list(samples) == ["a.frame0000", "a.frame0001", "a.frame0002"]
    for index, (sample, frame) in enumerate(
        zip(samples.values(), list(read_frames(path, path)), strict=True)
    ):
        assert_close(sample.photo(), FRAMES[index], 4)
        assert_close(frame, sample.photo())
        assert_close(read_frame(path.read_bytes(), path, index), frame)


def test_every_plane_of_a_16_bit_stack_is_a_frame(input_directory, pack_samples):
    stack = np.stack([np.roll(RGB_12_BIT[..., 0], shift, 1) for shift in range(5)])
    tifffile.imwrite(input_directory / "imagej.tif", stack, imagej=True, truncate=True)
    tifffile.imwrite(input_directory / "volume.tif", stack, volumetric=True, tile=(16, 16))
    tifffile.imwrite(input_directory / "bands.tif", stack, photometric="minisblack", planarconfig="separate")
    (input_directory / "apng.png").write_bytes(imagecodecs.apng_encode(np.stack([stack] * 3, axis=-1)))
    samples = pack_samples()
    assert len(samples) == 20
    for name, sample in samples.items():
        assert_close(np.array(sample.photo())[..., 0], stack[int(name[-4:])] >> 4)


def test_previews_thumbnails_and_pyramid_levels_are_not_frames(input_directory, pack_samples):
    with tifffile.TiffWriter(input_directory / "pyramid.tif") as tiff:
        tiff.write(RGB[::4, ::4], subfiletype=1)
        tiff.write(RGB, subifds=1)
        tiff.write(RGB[::2, ::2], subfiletype=1)
        tiff.write(RGB[::2, ::2], subfiletype=1)
        tiff.write(np.ones((12, 20), bool), subfiletype=4, photometric="mask")
    save_frames(input_directory / "camera.jpg", format="MPO")
    save_frames(input_directory / "sizes.tif", [FRAMES[0], FRAMES[1].reduce(2).convert("P")])
    samples = pack_samples()
    assert list(samples) == ["camera", "pyramid", "sizes.frame0000", "sizes.frame0001"]
    assert_close(samples["pyramid"].photo(), RGB)
    assert_close(samples["camera"].photo(), FRAMES[0], 2)
    assert_close(samples["sizes.frame0001"].photo(), FRAMES[1].reduce(2))


def test_stereo_mpo_views_are_frames():
    save_frames(file := io.BytesIO(), FRAMES[:2], format="MPO")
    content = bytearray(file.getvalue())
    second_entry = content.index(Image.open(file).mpinfo[0xB002][1]["Size"].to_bytes(4, "little")) - 4
    content[second_entry : second_entry + 4] = (0x020002).to_bytes(4, "little")  # The type "disparity".
    assert_close(list(read_frames(bytes(content), "stereo")), FRAMES[:2], 2)


def test_truncated_stack_is_skipped_with_warning(input_directory, pack_samples, caplog):
    FRAMES[0].save(input_directory / "a.png")
    save_frames(path := input_directory / "stack.tif")
    os.truncate(path, path.stat().st_size // 3)
    assert list(pack_samples()) == ["a"]
    assert "stack.tif cannot be read: the file is truncated or corrupt after page 1" in caplog.text


@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
def test_each_frame_gets_its_mask(drawn_on, input_directory, pack_samples, tmp_path):
    stored_ids = np.stack([np.tri(16, 32, offset, np.uint8) for offset in range(3)])
    upright_ids = np.rot90(stored_ids, -1, (1, 2))
    masks = list(map(Image.fromarray, upright_ids if drawn_on == "upright" else stored_ids))
    (tmp_path / "masks").mkdir()
    for name in "ab":
        tifffile.imwrite(
            input_directory / f"{name}.tif",
            255 * stored_ids,
            photometric="minisblack",
            extratags=[(274, "H", 1, 6, False)],
        )
    save_frames(tmp_path / "masks/a.tif", masks)
    for index, mask in enumerate(masks):
        mask.save(tmp_path / f"masks/b.frame{index:04}.png")
    samples = pack_samples("--masks", tmp_path / "masks")
    assert len(samples) == 6
    for name, sample in samples.items():
        assert_close(sample.labels().instances, upright_ids[int(name[-4:])])
        assert_close(np.array(sample.photo())[..., 0] // 255, upright_ids[int(name[-4:])])


@pytest.mark.parametrize(("image_frame_count", "mask_frame_count"), [(1, 3), (3, 1), (3, 2), (2, 3)])
def test_mask_frame_count_must_match_image(
    image_frame_count, mask_frame_count, input_directory, run_failing_cli, tmp_path
):
    (tmp_path / "masks").mkdir()
    save_frames(input_directory / "a.tif", FRAMES[:image_frame_count])
    save_frames(tmp_path / "masks/a.tif", FRAMES[:mask_frame_count])
    error = run_failing_cli(
        "shards", "folder", input_directory, tmp_path / "out", "--masks", tmp_path / "masks"
    )
    assert f"masks/a.tif has {mask_frame_count} frame(s)" in error


def test_mask_ids_keep_all_16_bits(input_directory, pack_samples, run_failing_cli, tmp_path):
    ids = np.repeat(np.array([0, 1000, 1001, 0], np.uint16), 8)[None].repeat(16, 0)
    (tmp_path / "masks").mkdir()
    for name in "abc":
        FRAMES[0].save(input_directory / f"{name}.png")
    tifffile.imwrite(tmp_path / "masks/a.tif", ids)
    (tmp_path / "masks/b.png").write_bytes(imagecodecs.png_encode(np.dstack([ids] * 3)))
    tifffile.imwrite(tmp_path / "masks/c.tif", np.dstack([ids % 999, 0 * ids, 0 * ids]))
    for name in (samples := pack_samples("--masks", tmp_path / "masks")).keys() | set("abc"):
        assert_close(samples[name].labels().instances, ids % 999)
    tifffile.imwrite(tmp_path / "masks/c.tif", np.dstack([ids, 0 * ids, 0 * ids]))
    argv = ("shards", "folder", input_directory, tmp_path / "other", "--masks", tmp_path / "masks")
    assert "c.tif has uint16 colours that are equal in 8 bits" in run_failing_cli(*argv)


def test_frame_name_collision_is_rejected(input_directory, run_failing_cli, tmp_path):
    save_frames(input_directory / "a.gif")
    FRAMES[0].save(input_directory / "a.frame0001.png")
    assert "both have the name a.frame0001" in run_failing_cli(
        "shards", "folder", input_directory, tmp_path / "out"
    )


def test_single_frame_readers_reject_multi_frame_file(run_cli, fusion_run, caplog, tmp_path):
    save_frames(path := tmp_path / "a.gif")
    with pytest.raises(InputError, match=r"a\.gif has 3 frames"):
        fg_dist.load(fusion_run).segment(path)
    with pytest.raises(InputError, match=r"a\.gif has 3 frames"):
        pack({"val": [Record("a", "a.gif", lambda: (path.read_bytes(), {}))]}, tmp_path, source="coco")
    FRAMES[0].save(tmp_path / "b.png")
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for name in ("a.gif", "b.png"):
            tar.add(tmp_path / name, name)
    assert "1 images" in run_cli("shards", "index", tmp_path)
    assert "0.tar has 3 frames" in caplog.text


def test_legacy_packed_animation_reads_first_frame(monkeypatch, tmp_path):
    save_frames(file := io.BytesIO(), format="GIF")
    with monkeypatch.context() as patch:
        patch.setattr("data_shards.decoders.pillow.PillowDecoder.count_frames", lambda _: 1)
        pack({"train": [Record("a", "a.gif", lambda: (file.getvalue(), {}))]}, tmp_path, source="folder")
    assert_close(Split(tmp_path / "train")[0].photo(), FRAMES[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["tiff", "apng", "heif"])
def test_corrupt_file_raises_only_input_error(image_format):
    file, stack = io.BytesIO(), np.stack([RGB_12_BIT[:4, :4]] * 2)
    if image_format == "tiff":
        tifffile.imwrite(file, stack, photometric="rgb", compression="zlib")
    elif image_format == "apng":
        file.write(imagecodecs.apng_encode(stack))
    else:
        pillow_heif.from_pillow(FRAMES[0]).save(file)
    rng = np.random.default_rng(0)
    for _ in range(100):
        content = bytearray(file.getvalue())
        content[rng.integers(len(content))] = rng.integers(256)
        with suppress(InputError):
            assert count_frames(bytes(content), "a") == len(list(read_frames(bytes(content), "a")))
