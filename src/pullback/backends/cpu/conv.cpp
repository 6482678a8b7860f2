// conv2d and its transpose in fp32, as direct convolutions. fp64 unfolds and multiplies, and is the reference.
//
// The images are laid out, padded, on one flat grid, with a plane for each channel and each phase of the stride. A tap
// is then a constant offset on that grid, so the output and the gradient of x are sums of shifted planes, and the
// gradient of a weight is a dot product. A task copies a tile of the grid's lines into the cache, and keeps a block of
// results in registers. The cells between the outputs are computed too, and dropped.
#include <pullback/backends/channels_last.h>
#include <pullback/backends/cpu/eigen.h>
#include <pullback/ops/conv.h>
#include <pullback/ops/reduce.h>

#include <numeric>

namespace pb::ops {
namespace {

namespace eigen = Eigen::internal;
using Packet = eigen::packet_traits<float>::type;
constexpr Index width = sizeof(Packet) / sizeof(float);

/// Twelve sums fit in registers. A group with one output channel has only one row, and a longer one.
template <int Rows>
constexpr int packets_of = Rows == 1 ? 8 : 3;
constexpr Index block_rows = 4, longest_block = packets_of<1> * width;
constexpr Index part_terms = 144, enough_tasks = 32;

Index padded_rows(Index rows) { return rows == 1 ? 1 : round_up(rows, block_rows); }

/// Cell c of a plane's axis is the pixel c step + first.
struct Phase {
  Index step = 1, first = 0;
  friend bool operator==(Phase, Phase) = default;
};

struct Plane {
  Phase down, across;
  friend bool operator==(Plane, Plane) = default;
};

struct Grid {
  struct Tap {
    Index plane, shift;
  };

  Grid(const Windows& w, Index batch)
      : height(cells_along(w.down)), line(cells_along(w.across)), lines(batch * height) {
    for (Index tap = 0; tap < w.taps(); ++tap) {
      const Index i = tap / w.across.taps * w.down.dilation, j = tap % w.across.taps * w.across.dilation;
      const Plane plane{{w.down.stride, i % w.down.stride - w.down.padding},
                        {w.across.stride, j % w.across.stride - w.across.padding}};
      const Index index = std::ranges::find(planes, plane) - planes.begin();
      if (index == std::ssize(planes)) planes.push_back(plane);
      taps.push_back({index, i / w.down.stride * line + j / w.across.stride});
    }
    halo = ceil_div(taps.back().shift, line);
  }

  /// The padding before a line or an image also serves as that after the previous one.
  static Index cells_along(const Sweep& s) {
    const Index read = s.windows + (s.taps - 1) * s.dilation / s.stride;
    return std::max({s.windows, ceil_div(s.size + s.padding, s.stride), read - s.padding / s.stride});
  }

  /// The lines in a tile of this many planes: enough to fill the blocks, and few enough for the L2 cache.
  Index tile_lines(Index count, Index least_cells) const {
    const Index most = ceil_div(std::clamp<Index>((1 << 17) / count, least_cells, 4096), line);
    return ceil_div(lines, ceil_div(lines, most));
  }
  /// The floats that a plane of a tile takes: an odd number of cache lines, so that the planes share no cache set.
  Index pitch(Index tile) const { return (ceil_div((tile + halo) * line + longest_block, 16) | 1) * 16; }

  /// Calls `f(cell, pixel, count)` for the pixels of one channel on each of `count` lines from `first`.
  template <class F>
  void for_each_line(const Tensor& images, Index channel, Plane plane, Index first, Index count, const F& f) const {
    const Index channels = images.shape()[1], rows = images.shape()[2], cols = images.shape()[3];
    const auto cell_from = [&](Index pixel) {
      return ceil_div(std::max<Index>(pixel - plane.across.first, 0), plane.across.step);
    };
    const Index left = cell_from(0), length = cell_from(cols) - left, begin = std::max<Index>(first, 0);
    const Index column = left * plane.across.step + plane.across.first, end = std::min(first + count, lines);
    for (Index at = begin, image = begin / height, row = begin % height; at < end && length > 0; ++at) {
      const Index y = row * plane.down.step + plane.down.first;
      if (y >= 0 && y < rows)
        f((at - first) * line + left, ((image * channels + channel) * rows + y) * cols + column, length);
      if (++row == height) row = 0, ++image;
    }
  }

  /// Fills `pitch` floats with those lines of a plane, and zeros.
  void read(float* to, Index pitch, const Tensor& images, Index channel, Plane plane, Index first, Index count) const {
    std::fill_n(to, pitch, 0.0F);
    const float* from = images.data<float>();
    for_each_line(images, channel, plane, first, count, [=](Index cell, Index pixel, Index length) {
      copy_line(to + cell, 1, from + pixel, plane.across.step, length);
    });
  }

  void write(const float* from, const Buffer& images, Index channel, Plane plane, Index first, Index count) const {
    float* to = images.data<float>();
    for_each_line(images, channel, plane, first, count, [=](Index cell, Index pixel, Index length) {
      copy_line(to + pixel, plane.across.step, from + cell, 1, length);
    });
  }

  static void copy_line(float* to, Index to_step, const float* from, Index from_step, Index length) {
    if (to_step == 1 && from_step == 1) {
      std::copy_n(from, length, to);
    } else {
      for (Index i = 0; i < length; ++i) to[i * to_step] = from[i * from_step];
    }
  }

  Index height, line, lines;  ///< Lines in an image, cells in a line, and lines in all.
  Index halo = 0;             ///< How many lines ahead a tap reads.
  std::vector<Plane> planes;
  std::vector<Tap> taps;
};

/// sums[row][cell] += the sum over k of weights[k][row] cells[offsets[k] + cell], for one block.
template <int Rows>
void add_shifted(float* sums, Index pitch, const float* weights, const float* cells, std::span<const Index> offsets) {
  constexpr int packets = packets_of<Rows>;
  Packet block[Rows * packets];
#pragma GCC unroll 12
  for (int i = 0; i < Rows * packets; ++i)
    block[i] = eigen::ploadu<Packet>(sums + i / packets * pitch + i % packets * width);
  for (const Index offset : offsets) {
#pragma GCC unroll 12
    for (int i = 0; i < Rows * packets; ++i) {
      const Packet shifted = eigen::ploadu<Packet>(cells + offset + i % packets * width);
      block[i] = eigen::pmadd(eigen::pset1<Packet>(weights[i / packets]), shifted, block[i]);
    }
    weights += Rows;
  }
#pragma GCC unroll 12
  for (int i = 0; i < Rows * packets; ++i) eigen::pstoreu(sums + i / packets * pitch + i % packets * width, block[i]);
}

/// The weight that joins term k to a row is first[row step + offsets[k]].
struct Weights {
  const float* first;
  Index step;
  std::span<const Index> offsets;
};

/// The same for `rows` rows of `count` cells. Taking `part_terms` at a time keeps a block's cells in the L1 cache.
/// `packed` has room for that many weights of each row.
template <int Rows>
void add_all_shifted(float* sums, Index pitch, Index rows, Index count, Weights weights, float* packed,
                     const float* cells, std::span<const Index> offsets) {
  for (Index k = 0; k < std::ssize(offsets); k += part_terms) {
    const Index terms = std::min(part_terms, std::ssize(offsets) - k);
    for (Index row = 0; row < rows; row += Rows) {
      const float* from[Rows];
      for (int i = 0; i < Rows; ++i) from[i] = weights.first + std::min(row + i, rows - 1) * weights.step;
      float* to = packed + row * terms;
      for (const Index offset : weights.offsets.subspan(k, terms)) {
        for (int i = 0; i < Rows; ++i) *to++ = from[i][offset];
      }
    }
    for (Index cell = 0; cell < count; cell += packets_of<Rows> * width) {
      for (Index row = 0; row < rows; row += Rows) {
        add_shifted<Rows>(sums + row * pitch + cell, pitch, packed + row * terms, cells + cell,
                          offsets.subspan(k, terms));
      }
    }
  }
}

/// sums[row][k] += the dot product of `count` cells of cotangents[row] and of cells + offsets[k].
template <int Rows>
void add_dots(float* sums, Index sums_pitch, Index rows, const float* cotangents, Index pitch, Index count,
              const float* cells, std::span<const Index> offsets) {
  constexpr int terms = packets_of<Rows>;
  const Index last = std::ssize(offsets) - 1;
  for (Index row = 0; row < rows; row += Rows, cotangents += Rows * pitch) {
    for (Index k = 0; k <= last; k += terms) {
      const float* shifted[terms];
      for (int j = 0; j < terms; ++j) shifted[j] = cells + offsets[std::min(k + j, last)];
      Packet block[Rows * terms] = {};
      for (Index cell = 0; cell < count; cell += width) {
#pragma GCC unroll 12
        for (int i = 0; i < Rows * terms; ++i) {
          block[i] = eigen::pmadd(eigen::ploadu<Packet>(cotangents + i / terms * pitch + cell),
                                  eigen::ploadu<Packet>(shifted[i % terms] + cell), block[i]);
        }
      }
#pragma GCC unroll 12
      for (int i = 0; i < Rows * terms; ++i) {
        if (row + i / terms < rows && k + i % terms <= last) {
          sums[(row + i / terms) * sums_pitch + k + i % terms] += eigen::predux(block[i]);
        }
      }
    }
  }
}

/// Where a tile's planes hold each tap of each of `channels` channels.
std::vector<Index> offsets_of(std::span<const Grid::Tap> taps, Index channels, Index planes, Index pitch) {
  std::vector<Index> offsets;
  offsets.reserve(channels * taps.size());
  for (Index channel = 0; channel < channels; ++channel) {
    for (const Grid::Tap tap : taps) offsets.push_back((channel * planes + tap.plane) * pitch + tap.shift);
  }
  return offsets;
}

/// One plane of `to` as a sum of shifted planes of `from`.
struct Correlation {
  const Tensor& from;
  std::span<const Plane> from_planes;
  Index lead;  ///< The lines of `from` that a tile holds before its own.
  std::span<const Grid::Tap> taps;
  const Buffer& to;
  Plane to_plane;
  Weights weights;  ///< Of the first group. A term is a channel of `from` and a tap, and a row is a channel of `to`.
  Index group_weights;
  const float* bias;
};

void correlate(const Grid& grid, Index groups, const Correlation& c) {
  const Index channels = c.from.size(1) / groups, rows = c.to.size(1) / groups, planes = std::ssize(c.from_planes);
  const Index block = rows == 1 ? 1 : block_rows;
  const Index tile = grid.tile_lines(channels * planes + rows, 480), tiles = ceil_div(grid.lines, tile);
  const Index pitch = grid.pitch(tile);
  const std::vector<Index> offsets = offsets_of(c.taps, channels, planes, pitch);

  // Few tiles share out their rows too.
  const Index share =
      std::min(round_up(std::max<Index>(rows * groups * tiles / enough_tasks, 128), block), padded_rows(rows));
  const Index shares = ceil_div(rows, share);
  cpu::parallel_for(
      groups * tiles * shares, ceil_div(1 << 20, share * std::ssize(offsets) * pitch), [&](Index begin, Index end) {
        const Buffer buffer = empty({channels * planes + share, pitch}), packed = empty({share, part_terms});
        float *const cells = buffer.data<float>(), *const sums = cells + channels * planes * pitch;
        for (Index task = begin; task < end; ++task) {
          const Index group = task / shares / tiles, first = task / shares % tiles * tile, top = task % shares * share;
          const Index count = std::min(tile, grid.lines - first), own = std::min(share, rows - top);
          for (Index k = 0; k < channels * planes; ++k) {
            grid.read(cells + k * pitch, pitch, c.from, group * channels + k / planes, c.from_planes[k % planes],
                      first - c.lead, count + grid.halo);
          }
          for (Index row = 0; row < round_up(own, block); ++row) {
            std::fill_n(sums + row * pitch, pitch,
                        c.bias != nullptr && row < own ? c.bias[group * rows + top + row] : 0);
          }
          Weights weights = c.weights;
          weights.first += group * c.group_weights + top * weights.step;
          const auto add = block == 1 ? add_all_shifted<1> : add_all_shifted<block_rows>;
          add(sums, pitch, own, count * grid.line, weights, packed.data<float>(), cells, offsets);
          for (Index row = 0; row < own; ++row)
            grid.write(sums + row * pitch, c.to, group * rows + top + row, c.to_plane, first, count);
        }
      });
}

/// A task takes some channels of a group, on a part of the tiles. The parts are summed in order.
void add_weight_gradient(const Grid& grid, Index groups, const Tensor& x, const Tensor& cotangent,
                         const Buffer& gradient) {
  const Index channels = x.size(1) / groups, rows = cotangent.size(1) / groups, planes = std::ssize(grid.planes);
  const Index taps = std::ssize(grid.taps), share = std::min(channels, round_up(ceil_div(576, taps + 3), 3));
  const Index tile = grid.tile_lines(share * planes + rows, 960), tiles = ceil_div(grid.lines, tile);
  const Index shares = ceil_div(channels, share), pitch = grid.pitch(tile);
  const Index parts = std::min(tiles, ceil_div(enough_tasks, groups * shares));
  const std::vector<Index> offsets = offsets_of(grid.taps, share, planes, pitch);
  const Buffer partial = zeros({parts - 1, gradient.numel()});

  const Index work = rows * share * taps * pitch * ceil_div(tiles, parts);
  cpu::parallel_for(groups * shares * parts, ceil_div(1 << 20, work), [&](Index begin, Index end) {
    const Buffer buffer = zeros({share * planes + padded_rows(rows), pitch});
    float *const cells = buffer.data<float>(), *const cotangents = cells + share * planes * pitch;
    for (Index task = begin; task < end; ++task) {
      const Index group = task / parts / shares, left = task / parts % shares * share, part = task % parts;
      const Index own = std::min(share, channels - left);
      float* sums = part == 0 ? gradient.data<float>() : partial.row<float>(part - 1).data();
      sums += (group * rows * channels + left) * taps;
      for (Index first = part * tile; first < grid.lines; first += parts * tile) {
        const Index count = std::min(tile, grid.lines - first);
        for (Index k = 0; k < own * planes; ++k) {
          grid.read(cells + k * pitch, pitch, x, group * channels + left + k / planes, grid.planes[k % planes], first,
                    count + grid.halo);
        }
        for (Index row = 0; row < rows; ++row)
          grid.read(cotangents + row * pitch, pitch, cotangent, group * rows + row, {}, first, count);
        (rows == 1 ? add_dots<1> : add_dots<block_rows>)(sums, channels * taps, rows, cotangents, pitch,
                                                         count * grid.line, cells,
                                                         std::span(offsets).first(own * taps));
      }
    }
  });
  Eigen::Map<cpu::RowArray<float>> total(gradient.data<float>(), gradient.numel());
  for (Index part = 1; part < parts; ++part) total += cpu::rows_of<float>(partial).row(part - 1);
}

/// Null where the op unfolds instead: in fp64, with no elements, or if most cells would be dropped.
std::optional<Grid> grid_of(const Conv2d& op) {
  if (op.x.dtype() != DType::fp32 || op.x.numel() == 0 || op.weight.numel() == 0) return {};
  const Windows w = op.windows();
  if (Grid::cells_along(w.down) * Grid::cells_along(w.across) > 3 * w.count()) return {};
  return Grid(w, op.x.size(0));
}

void convolve(const Grid& grid, const Conv2d& op, const Buffer& y) {
  const Index size = op.weight.numel();
  std::vector<Index> terms(size / op.weight.size(0));
  std::iota(terms.begin(), terms.end(), 0);
  const Weights weights{op.weight.data<float>(), std::ssize(terms), terms};
  correlate(grid, op.groups,
            {op.x, grid.planes, 0, grid.taps, y, {}, weights, size / op.groups, op.bias.data<float>()});
}

/// Each plane of `to` gets `bias` plus `from`, shifted back by the taps that read that plane. Pixels that no tap reads
/// are left as they are.
void convolve_transposed(const Grid& grid, const Conv2d& op, const Tensor& from, const Buffer& to, const float* bias) {
  const Tensor& weight = op.weight;
  const Index taps = std::ssize(grid.taps), group_weights = weight.numel() / op.groups;
  const std::array<Plane, 1> whole{};
  for (Index plane = 0; plane < std::ssize(grid.planes); ++plane) {
    std::vector<Grid::Tap> reversed, readers;
    for (Index tap = 0; tap < taps; ++tap) {
      if (grid.taps[tap].plane != plane) continue;
      reversed.push_back({0, grid.halo * grid.line - grid.taps[tap].shift});
      readers.push_back({0, tap});
    }
    const std::vector<Index> terms = offsets_of(readers, weight.size(0) / op.groups, 1, weight.size(1) * taps);
    const Weights weights{weight.data<float>(), taps, terms};
    correlate(grid, op.groups,
              {from, whole, grid.halo, reversed, to, grid.planes[plane], weights, group_weights, bias});
  }
}

}  // namespace

void Conv2d::cpu() {
  detail::make_dense(x);
  const std::optional<Grid> grid = grid_of(*this);
  grid ? convolve(*grid, *this, y) : compose();
}

void Conv2d::cpu_vjp() {
  detail::make_dense(x);
  const std::optional<Grid> grid = grid_of(*this);
  if (!grid) return vjp();
  const Tensor cotangent = y.grad.dense();
  if (x.wants_grad()) convolve_transposed(*grid, *this, cotangent, x.grad, nullptr);
  if (weight.wants_grad()) add_weight_gradient(*grid, groups, x, cotangent, weight.grad = zeros(weight.shape()));
  if (bias.wants_grad()) bias.grad = sum(sum(cotangent, {2, 3}), 0);
}

void ConvTranspose2d::cpu() {
  detail::make_dense(x);
  const Conv2d conv = adjoint(y);
  const std::optional<Grid> grid = grid_of(conv);
  if (!grid) return compose();
  assign(y, (bias.defined() ? bias.reshaped({bias.numel(), 1, 1}) : zeros({})).expanded(y.shape()));
  convolve_transposed(*grid, conv, x, y, bias.data<float>());
}

void ConvTranspose2d::cpu_vjp() {
  detail::make_dense(x);
  detail::make_dense(y.grad);
  const Conv2d conv = adjoint(y.grad);
  const std::optional<Grid> grid = grid_of(conv);
  if (!grid) return vjp();
  if (x.wants_grad()) convolve(*grid, conv, x.grad);
  if (weight.wants_grad()) add_weight_gradient(*grid, groups, y.grad, x, weight.grad = zeros(weight.shape()));
  if (bias.wants_grad()) bias.grad = sum(sum(y.grad, {2, 3}), 0);
}

}  // namespace pb::ops
