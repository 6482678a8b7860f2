#include <pullback/ops/detail/checks.h>
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/rope.h>

#include <cmath>

namespace pb {
namespace ops {

template <bool InPlace>
void Rotary<InPlace>::shapes(Dims& d) const {
  require(d["Pairs"] >= 1 && 2 * d["Pairs"] <= d["D"], "cos and sin must have 1 to D / 2 columns with D = ", d["D"],
          " (from x: ", x, "), got ", cos);
  detail::check_table_rows(cos, positions, d["T"]);
}

template <bool InPlace>
void Rotary<InPlace>::samples(Samples& s) {
  s.fill(detail::draw_positions);
  for (const char* style : names_of(RopeStyle{})) {
    for (const char* sizes :
         {"B=2 T=3 H=1 D=2 P=3 Pairs=1", "B=2 T=5 H=3 D=7 P=9 Pairs=3 +positions", "B=2 T=9 H=12 D=64 P=11 Pairs=32",
          "B=3 T=4 H=5 D=80 P=3 Pairs=10 +positions", "B=2 T=3 H=7 D=56 P=6 Pairs=16 +positions"}) {
      s.test(text(sizes, " style=", style));
    }
    s.large(text("B=2 T=300 H=80 D=192 P=4096 Pairs=32 +positions style=", style));
  }
  s.test("B=2 T=0 H=3 D=8 P=0 Pairs=4");

  s.refuses("B=1 T=3 H=1 D=6 P=3 Pairs=4", "1 to D / 2 columns");
  s.refuses("B=1 T=3 H=1 D=6 P=3 Pairs=0", "1 to D / 2 columns");
  s.refuses("B=1 T=3 H=1 D=6 P=2 Pairs=3", "a row for each");
  detail::refuse_stray_positions(s, "B=1 T=3 H=2 D=16 P=4 Pairs=8 +positions");
  if (!InPlace) s.bench("rope", "B=8 T=4096 H=32 D=128 P=4096 Pairs=64");
}

template void Rope::shapes(Dims&) const;
template void Rope::samples(Samples&);
template void RopeInPlace::shapes(Dims&) const;
template void RopeInPlace::samples(Samples&);

}  // namespace ops

RopeTables rope_tables(Index length, Index rotary_size, Device device, double theta) {
  require(rotary_size >= 2 && rotary_size % 2 == 0, "rope_tables: rotary_size must be even and positive, got ",
          rotary_size);
  require(theta > 0 && std::isfinite(theta), "rope_tables: theta must be positive and finite, got ", theta);
  std::vector<double> frequencies;
  for (Index i = 0; i < rotary_size; i += 2) {
    frequencies.push_back(std::pow(theta, -static_cast<double>(i) / static_cast<double>(rotary_size)));
  }
  return rope_tables(length, frequencies, device);
}

RopeTables rope_tables(Index length, std::span<const double> frequencies, Device device, double gain) {
  require(length >= 0, "rope_tables: length must not be negative, got ", length);
  require(!frequencies.empty() && std::ranges::all_of(frequencies, [](double f) { return std::isfinite(f); }),
          "rope_tables: frequencies must hold at least one number, and only finite ones");
  require(std::isfinite(gain), "rope_tables: gain must be finite, got ", gain);
  const Shape shape{length, std::ssize(frequencies)};
  const Buffer cos = empty(shape), sin = empty(shape);
  for (Index position = 0; position < length; ++position) {
    const std::span<float> cos_row = cos.row<float>(position), sin_row = sin.row<float>(position);
    for (std::size_t i = 0; i < frequencies.size(); ++i) {
      const double angle = static_cast<double>(position) * frequencies[i];
      cos_row[i] = static_cast<float>(gain * std::cos(angle));
      sin_row[i] = static_cast<float>(gain * std::sin(angle));
    }
  }
  if (device == Device::cpu) return {cos, sin};
  return {cos.copy({DType::fp32, device}), sin.copy({DType::fp32, device})};
}

Tensor rope(const Tensor& x, const RopeTables& tables, const RopeOptions& options, Location where) {
  return call(ops::Rope{x, tables.cos, tables.sin, options.positions, options.style}, where).y;
}

Tensor rope_(const Tensor& x, const RopeTables& tables, const RopeOptions& options, Location where) {
  return call(ops::RopeInPlace{x, tables.cos, tables.sin, options.positions, options.style}, where).y;
}

}  // namespace pb
