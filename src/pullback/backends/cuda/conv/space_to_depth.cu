// A thread gathers the 8 channels of one pack of the result.
#include <pullback/backends/cuda/conv/correlation.h>

#include <pullback/backends/cuda/kit/divisor.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda::conv {
namespace {

struct BlockedAxis {
  Divisor count, size;
  int padding, pixels;
  Index stride;
};

struct BlockedImages {
  const BFloat16* x;
  Index image_stride, channel_stride, packs_in_pixel, packs;
  Divisor channels;
  BlockedAxis down, across;
};

__global__ void gather_blocks(BlockedImages b, BFloat16* to) {
  if (thread_index() >= b.packs) return;
  int image = static_cast<int>(thread_index() / b.packs_in_pixel);
  const int first = static_cast<int>(thread_index() - image * b.packs_in_pixel) * 8;
  const int left = b.across.count.take(image) * b.across.size.value() - b.across.padding;
  const int top = b.down.count.take(image) * b.down.size.value() - b.down.padding;
  const BFloat16* x = b.x + image * b.image_stride;
  const auto element = [&](int i) {
    int row = first + i;
    const int channel = b.channels.take(row), column = left + b.across.size.take(row);
    const bool inside = row < b.down.size.value() && top + row >= 0 && top + row < b.down.pixels && column >= 0 &&
                        column < b.across.pixels;
    return inside
               ? convert<float>(x[channel * b.channel_stride + (top + row) * b.down.stride + column * b.across.stride])
               : 0.0F;
  };
  store_whole(to + thread_index() * 8, make_pack<BFloat16, 8>(element));
}

}  // namespace

Tensor space_to_depth(Stream stream, const Tensor& x, Blocks down, Blocks across) {
  const Buffer y =
      empty({x.size(0), down.count, across.count, round_up(down.size * across.size * x.size(1), 8)}, x.options());
  const auto along = [&](Blocks blocks, int axis) {
    return BlockedAxis{Divisor(blocks.count), Divisor(blocks.size), static_cast<int>(blocks.padding),
                       static_cast<int>(x.size(axis)), x.stride(axis)};
  };
  const BlockedImages images{x.data<BFloat16>(), x.stride(0),        x.stride(1),    y.cols() / 8,
                             y.numel() / 8,      Divisor(x.size(1)), along(down, 2), along(across, 3)};
  launch(gather_blocks, per_item(images.packs), stream, images, y.data<BFloat16>());
  return y;
}

}  // namespace pb::cuda::conv
