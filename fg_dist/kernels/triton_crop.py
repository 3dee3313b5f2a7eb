"""The Triton kernel for `crop.crop_batch`. A program computes `BLOCK` pixels of one view.

It follows torch's resizing of uint8 on a CPU, which filters each row and rounds it before it filters the
columns. The loops use `while`, since Triton 3.6 interprets only constant bounds in `range`.
"""

import triton
import triton.language as tl


@triton.jit
def evaluate_filter(distance: tl.tensor, CUBIC: tl.constexpr, ANTIALIAS: tl.constexpr) -> tl.tensor:
    x = tl.abs(distance)
    if CUBIC:
        A: tl.constexpr = -0.5 if ANTIALIAS else -0.75  # Pillow's coefficient, or torch's.
        inner, outer = ((A + 2) * x - (A + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * A
        weight = tl.where(x < 1, inner, tl.where(x < 2, outer, 0.0))
    else:
        weight = tl.maximum(1 - x, 0.0)
    return weight


@triton.jit
def locate_taps(
    index: tl.tensor, length: tl.tensor, resized: tl.tensor, CUBIC: tl.constexpr, ANTIALIAS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return each output's centre and first tap, the tap count and the filter's frequency, on one axis."""
    scale = length.to(tl.float32) / resized.to(tl.float32)
    stretch = tl.maximum(scale if ANTIALIAS else 0 * scale, 1.0)
    radius = (2 if CUBIC else 1) * stretch
    centre = scale * (index.to(tl.float32) + 0.5) - 0.5
    first = tl.floor(centre - radius).to(tl.int32) + 1
    return centre, first, tl.ceil(2 * radius).to(tl.int32), 1 / stretch


@triton.jit
def get_tap(
    index: tl.tensor,
    centre: tl.tensor,
    frequency: tl.tensor,
    length: tl.tensor,
    CUBIC: tl.constexpr,
    ANTIALIAS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the index to read, which is always within the crop, and its weight."""
    weight = evaluate_filter((index.to(tl.float32) - centre) * frequency, CUBIC, ANTIALIAS)
    clamped = tl.minimum(tl.maximum(index, 0), length - 1)
    if ANTIALIAS:  # Pillow drops the taps beyond the border, where torch's filter repeats the border.
        weight = tl.where(index == clamped, weight, 0.0)
    return clamped, weight


@triton.jit
def round_to_uint8(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(value + 0.5), 0.0), 255.0)


@triton.jit(do_not_specialize=["size"])
def crop_views(
    images: tl.tensor,
    table: tl.tensor,
    output: tl.tensor,
    size: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
    CUBIC: tl.constexpr,
    ANTIALIAS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    area = size * size
    block_count = (area + BLOCK - 1) // BLOCK
    view = (tl.program_id(0) // block_count).to(tl.int64)
    pixel = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)
    is_inside = pixel < area
    row, column = tl.minimum(pixel // size, size - 1), pixel % size

    entry = table + view * COLUMN_COUNT
    image_width, image_height = tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32)
    left, top = tl.load(entry + 3), tl.load(entry + 4)
    width, height = tl.load(entry + 5).to(tl.int32), tl.load(entry + 6).to(tl.int32)
    column = tl.where(tl.load(entry + 11) != 0, size - 1 - column, column) + tl.load(entry + 9).to(tl.int32)
    row += tl.load(entry + 10).to(tl.int32)
    x_centre, x_first, x_count, x_frequency = locate_taps(column, width, tl.load(entry + 7), CUBIC, ANTIALIAS)
    y_centre, y_first, y_count, y_frequency = locate_taps(row, height, tl.load(entry + 8), CUBIC, ANTIALIAS)
    corner, plane = images + tl.load(entry) + top * image_width + left, image_width * image_height

    zeros = tl.zeros((BLOCK,), tl.float32)
    red, green, blue, total = zeros, zeros, zeros, zeros
    y_tap = 0 * y_count
    while y_tap < y_count:
        y, y_weight = get_tap(y_first + y_tap, y_centre, y_frequency, height, CUBIC, ANTIALIAS)
        row_red, row_green, row_blue, row_total = zeros, zeros, zeros, zeros
        x_tap = 0 * x_count
        while x_tap < x_count:
            x, x_weight = get_tap(x_first + x_tap, x_centre, x_frequency, width, CUBIC, ANTIALIAS)
            source = corner + (y * image_width + x)
            row_red += x_weight * tl.load(source).to(tl.float32)
            row_green += x_weight * tl.load(source + plane).to(tl.float32)
            row_blue += x_weight * tl.load(source + 2 * plane).to(tl.float32)
            row_total += x_weight
            x_tap += 1
        red += y_weight * round_to_uint8(row_red / row_total)
        green += y_weight * round_to_uint8(row_green / row_total)
        blue += y_weight * round_to_uint8(row_blue / row_total)
        total += y_weight
        y_tap += 1

    target = output + view * 3 * area + (3 * pixel if CHANNELS_LAST else pixel)
    stride = 1 if CHANNELS_LAST else area
    tl.store(target, round_to_uint8(red / total).to(tl.uint8), is_inside)
    tl.store(target + stride, round_to_uint8(green / total).to(tl.uint8), is_inside)
    tl.store(target + 2 * stride, round_to_uint8(blue / total).to(tl.uint8), is_inside)
