// What the samples of several ops have in common. Internal.
#pragma once

#include <pullback/core/samples.h>

namespace pb::detail {

/// Packs the sequences at these offsets.
inline Filler offsets(std::vector<double> values) {
  return [values = std::move(values)](Draw& draw) { draw.values("cu_seqlens", values); };
}

/// In these `fields`, which start with the axes B and T, the tokens from the last of `cu_seqlens` on are padding.
inline void pad_after_sequences(Samples& s, const std::vector<std::string>& fields) {
  s.padding(fields, [first = fields.at(0)](const NamedTensors& inputs) {
    if (!inputs.contains("cu_seqlens")) return Tensor();
    const Index tokens = inputs.at(first).size(1), end = inputs.at("cu_seqlens").to_vector<Index>().back();
    Tensor is_padding = zeros({1, tokens}, {DType::boolean});
    fill(is_padding.narrowed(1, end, tokens - end), 1);
    return is_padding;
  });
}

/// Each way for `cu_seqlens` to be wrong. `sizes` gives nine tokens, and every size but B and Offsets.
inline void refuse_bad_offsets(Samples& s, std::string_view sizes) {
  const auto packed = [&](int batch, int count) {
    return text("B=", batch, " Offsets=", count, " +cu_seqlens ", sizes);
  };
  s.refuses(packed(2, 2), "cu_seqlens needs B = 1");
  s.refuses(packed(1, 0), "cu_seqlens must start at 0");
  s.refuses(packed(1, 3), "cu_seqlens must start at 0", offsets({1, 4, 9}));
  s.refuses(packed(1, 4), "cu_seqlens must never decrease", offsets({0, 6, -2e9, 9}));
  s.refuses(packed(1, 3), "cu_seqlens holds 2000000000", offsets({0, 4, 2e9}));
}

/// Between them, these reach every kernel's tails, and each way of splitting a reduction.
inline void reduction_samples(Samples& s, const std::string& attrs = "") {
  s.test("x=3x5" + attrs);
  s.test("x=2x3x4 axes=1" + attrs);
  s.test("x=5x37 axes=-1 keep=true" + attrs);
  s.test("x=2x3x4x5 axes=0,2" + attrs);
  s.test("x=3x1x4x2 axes=2,0 keep=true" + attrs);
  s.test("x=3x1x4 axes=1" + attrs);
  s.test("x=0x3 axes=1" + attrs);
  s.test("x=3x136 axes=1" + attrs);
  s.test("x=2x131x8 axes=1" + attrs);
  s.test("x=4099" + attrs);
  s.large("x=1000003" + attrs);
  s.large("x=5x70000 axes=1" + attrs);
  s.large("x=70000x24 axes=1" + attrs);
  s.large("x=70001x3 axes=0" + attrs);
  s.large("x=3x2050x776 axes=1" + attrs);
  s.refuses("x=2x3 axes=2" + attrs, "axis");
  s.refuses("x=2x3 axes=1,-1" + attrs, "twice");
}

/// Rows of a rotary op's tables.
inline void draw_positions(Draw& draw) {
  if (draw.has("positions")) draw.integers("positions", 0, draw.size("P"));
}

/// `spec` has three tokens and tables of four rows.
inline void refuse_stray_positions(Samples& s, const std::string& spec) {
  for (const int position : {-1, 4}) {
    s.refuses(spec, text("positions holds ", position),
              [position](Draw& draw) { draw.values("positions", {0, 1.0 * position, 3}); });
  }
}

}  // namespace pb::detail
