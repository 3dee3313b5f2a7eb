"""`--decode gpu` matches the loader workers' pixels, for every image format."""

import io
import pickle
import sys
from functools import partial

import pytest
import torch
from helpers import HAS_GPU, create_noise_image, create_orientation_exif
from PIL import Image

from data_shards.order import BatchPartition
from data_shards.reader import Split
from data_shards.sources import directory_source
from data_shards.stream import Stream
from data_shards.writer import pack
from fg_dist.autotune.checks import MismatchError
from fg_dist.engine.decode_check import DecodeCheck, require_similar_pixels
from fg_dist.kernels import crop
from fg_dist.transforms.decoding import (
    Jpeg,
    PendingBatch,
    PendingPixels,
    ViewFormat,
    collate_samples,
    load_image,
    require_decoder,
)
from fg_dist.transforms.jpeg_header import is_gpu_decodable
from fg_dist.transforms.one_view import ViewConfig, load_view
from fg_dist.transforms.two_views import ViewsConfig, load_views
from fg_dist.utils.errors import InputError

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*pin_memory")]

CUDA = torch.device("cuda")
ONE_VIEW = partial(load_view, ViewConfig("bicubic", "random"), 64)
TWO_VIEWS = partial(load_views, ViewsConfig(size=64))


@pytest.fixture(autouse=True)
def skip_interpreter(monkeypatch):
    """Triton's interpreter would take minutes for these sizes. The kernel has its own tests."""
    monkeypatch.setattr(crop, "can_run_triton", lambda device: device.type == "cuda")


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    image_directory, shard_directory = tmp_path_factory.mktemp("images"), tmp_path_factory.mktemp("shards")
    image = create_noise_image(8, 6).resize((200, 150), Image.Resampling.BICUBIC)
    image.save(image_directory / "plain.jpg")
    image.resize((151, 173)).save(image_directory / "plain-progressive.jpg", progressive=True)
    image.convert("L").save(image_directory / "plain-grey.jpg")
    image.convert("CMYK").save(image_directory / "cmyk.jpg")
    image.save(image_directory / "rgb.jpg", keep_rgb=True)
    image.save(image_directory / "rotated.jpg", exif=create_orientation_exif(6))
    image.save(image_directory / "lossless.png")
    image.resize((1400, 1100)).save(image_directory / "large.jpg")
    image.resize((1700, 100)).save(image_directory / "strip.jpg")
    (name,) = pack(directory_source.list_splits(image_directory), shard_directory, source="folder", workers=1)
    return Split(shard_directory / name)


def encode_jpeg(**options):
    create_noise_image(32, 32).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def load_pixels(split, transform, decode):
    stream = Stream(
        split,
        partial(transform, decode=decode),
        BatchPartition(9, 9),
        seed=0,
        collate=collate_samples,
    )
    ((batch,),) = stream.load_steps(range(1), workers=0, pin_memory=HAS_GPU)
    return batch["pixels"].to(CUDA).cpu()


def raise_nvjpeg_error(*_, **__):
    raise RuntimeError("Failed to decode batch: 6")


def return_wrong_sizes(jpegs, device):
    return [torch.zeros(3, 8, 8, dtype=torch.uint8, device=device) for _ in jpegs]


def test_only_plain_jpegs_are_deferred_to_gpu(split):
    names = [x.name for x in split.read_spaced(99) if isinstance(load_image(x, "gpu", min_size=512), Jpeg)]
    assert sorted(names) == ["plain", "plain-grey", "plain-progressive"]


@pytest.mark.parametrize(
    ("offset", "value", "expected"),
    [(11, 0x11, True), (11, 0x21, True), (11, 0x12, False), (11, 0x14, False), (1, 0xC9, False)],
    ids=["4:4:4", "4:2:2", "4:4:0", "1x4", "arithmetic"],
)
def test_frame_header_decides_whether_nvjpeg_is_used(offset, value, expected):
    content = bytearray(encode_jpeg(comment=b"\xff\xc9"))
    content[content.index(b"\xff\xc0") + offset] = value
    assert is_gpu_decodable(bytes(content), Image.open(io.BytesIO(content))) == expected


@pytest.mark.parametrize("transform", [ONE_VIEW, TWO_VIEWS], ids=["one view", "two views"])
def test_gpu_views_match_cpu_views(transform, split, gpu, caplog):
    expected, actual = (load_pixels(split, transform, decode) for decode in ("cpu", "gpu"))
    assert (actual.dtype, actual.shape) == (torch.uint8, expected.shape)
    # Unlike libjpeg, nvJPEG does not interpolate chroma.
    assert (actual.float() - expected).abs().flatten(1).mean(dim=1).max() < (2 if HAS_GPU else 0.1)
    assert "nvJPEG failed" not in caplog.text


@pytest.mark.parametrize("decode_jpeg", [raise_nvjpeg_error, return_wrong_sizes])
def test_batch_falls_back_to_cpu_if_nvjpeg_fails(decode_jpeg, split, gpu, monkeypatch, caplog):
    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", decode_jpeg)
    expected, actual = (load_pixels(split, TWO_VIEWS, decode) for decode in ("cpu", "gpu"))
    assert (actual.float() - expected).abs().max() <= 2
    assert caplog.text.count("decoded on the CPU") == 1


def test_decode_error_names_the_jpeg(gpu):
    jpegs = [Jpeg(encode_jpeg(), (32, 32), "intact"), Jpeg(encode_jpeg()[:100], (32, 32), "corrupt")]
    crops, view_format = [crop.Crop(0, 0, 32, 32, 8, 8)], ViewFormat(8, "bilinear")
    with pytest.raises(InputError, match=r"^corrupt "):
        PendingBatch([PendingPixels(jpeg, crops, view_format) for jpeg in jpegs]).to(CUDA)


def test_only_explicit_gpu_decoding_has_requirements(monkeypatch):
    require_decoder("auto", torch.device("cpu"))
    with pytest.raises(InputError, match="requires a GPU"):
        require_decoder("gpu", torch.device("cpu"))
    monkeypatch.setitem(sys.modules, "torchcodec", None)
    with pytest.raises(InputError, match="pip install torchcodec"):
        require_decoder("gpu", CUDA)


def test_check_rejects_only_faulty_decoders(split, gpu, monkeypatch):
    from torchcodec.decoders import decode_jpeg

    def decode_as_bgr(jpegs, device):
        return [image.flip(0) for image in decode_jpeg(jpegs, device=device)]

    check = pickle.loads(pickle.dumps(DecodeCheck(str(split.location), TWO_VIEWS, workers=0)))
    benchmark = check.create_benchmark(2, CUDA)
    assert benchmark("cpu") > 0 and benchmark("gpu") > 0
    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", decode_as_bgr)
    with pytest.raises(MismatchError, match="differs by"):
        benchmark("gpu")
    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", raise_nvjpeg_error)
    with pytest.raises(RuntimeError, match="every batch: Failed to decode"):
        benchmark("gpu")


@pytest.mark.parametrize("corrupt", [lambda x: x.flip(-1), lambda x: x.roll(1, -1)], ids=["flip", "shift"])
def test_check_detects_one_wrong_view(corrupt, split):
    expected = Stream(split, ONE_VIEW, BatchPartition(3, 3), seed=0).load_micro_batch(0)["pixels"]
    actual = torch.cat([expected[:2], corrupt(expected[2:])])
    with pytest.raises(MismatchError):
        require_similar_pixels(actual, expected)


def test_cache_key_depends_only_on_config(split, tmp_path):
    (tmp_path / "link").symlink_to(split.location)
    check = DecodeCheck(str(split.location), ONE_VIEW, workers=2)
    key = check.get_cache_key()
    assert check._replace(location=str(tmp_path / "link")).get_cache_key() == key and "0x" not in key
    assert check._replace(workers=3).get_cache_key() != key
    assert check._replace(transform=partial(load_view, ViewConfig(), 64)).get_cache_key() != key
