#include <pullback/autograd/observer.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/detail/checks.h>
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/split_rope.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {

template <bool Gated>
void HeadSplit<Gated>::shapes(Dims& d) const {
  const bool has_keys = parts != HeadParts::q;
  require(heads >= 1 && (kv_heads >= 1 || !has_keys), "heads and kv_heads must be given, and at least 1; got ", heads,
          " and ", kv_heads);
  require(has_keys || kv_heads == 0, "kv_heads must be 0 if parts is q, got ", kv_heads);
  require(std::max(heads, kv_heads) <= d["W"] && d["W"] % all_heads() == 0, "the last axis of x must hold ",
          Gated ? "2 * " : "", heads, parts == HeadParts::qkv ? " + 2 * " : " + ", kv_heads, " heads of one size, got ",
          x);
  const Index size = head_size();
  require(d["Pairs"] >= 1 && 2 * d["Pairs"] <= size, "cos and sin must have 1 to D / 2 columns with D = ", size,
          " (the size of a head), got ", cos);
  detail::check_table_rows(cos, positions, d["T"]);
  require(has_keys || !k_norm.defined(), "k_norm must be absent if parts is q");
  require(!has_keys || q_norm.defined() == k_norm.defined(), "q_norm and k_norm must be given together, but ",
          q_norm.defined() ? "k_norm" : "q_norm", " is missing");
  require(!q_norm.defined() || q_norm.numel() == size, "q_norm and k_norm must have the size of a head, ", size,
          ", got ", q_norm);
  detail::check_eps(eps);
  d["H"] = heads;
  d["G"] = kv_heads;
  d["D"] = size;
}

template <bool Gated>
void HeadSplit<Gated>::compose() {
  const Index batch = x.size(0), length = x.size(1), size = head_size();
  const std::vector<Tensor> cut =
      split(reshape(x, {batch, length, all_heads(), size}), {heads + gate_heads(), kv_heads, value_heads()}, 2);
  const std::vector<Tensor> halves =
      Gated ? split(reshape(cut[0], {batch, length, heads, 2 * size}), {size, size}, 3) : std::vector{cut[0]};
  if (Gated) gate = clone(halves[1]);
  const auto normalized = [&](const Tensor& part, const Tensor& weight, const char* name) {
    const NameScope scope(name);
    return weight.defined() ? rms_norm(part, weight, {eps, zero_centered}) : part;
  };
  q = rope(normalized(halves[0], q_norm, "q_norm"), {cos, sin}, {positions, style});
  k = rope(normalized(cut[1], k_norm, "k_norm"), {cos, sin}, {positions, style});
  const Tensor& values = cut[parts == HeadParts::qk ? 1 : 2];
  v = value_norm ? normalized(values, full({size}, zero_centered ? 0 : 1, x.options()), "v_norm") : clone(values);
}

template <bool Gated>
bool HeadSplit<Gated>::cuda_applies() const {
  const bool has_kernel =
      !is_extended() || (q_norm.defined() && style == RopeStyle::half && (value_norm || parts != HeadParts::qk));
  const Index pack = 16 / size_of(x.dtype());
  return has_kernel && head_size() % pack == 0 && cos.cols() % pack == 0 && threads_per_head() <= 32 &&
         x.cols() <= INT32_MAX;
}

template <bool Gated>
void HeadSplit<Gated>::samples(Samples& s) {
  s.fill(detail::draw_positions);
  struct Sizes {
    int heads, kv_heads, size;
    const char* others;
  };
  const auto spec = [](const Sizes& z, const char* style, bool normed, HeadParts held = HeadParts::qkv) {
    const int stacked = (Gated ? 2 : 1) * z.heads + (held == HeadParts::qkv ? 2 : 1) * z.kv_heads;
    return text(z.others, " W=", stacked * z.size, " heads=", z.heads, " kv_heads=", z.kv_heads, " style=", style,
                held == HeadParts::qkv  ? ""
                : held == HeadParts::qk ? " parts=qk"
                                        : " parts=q",
                normed ? text(" Dn=", z.size, " +q_norm", held == HeadParts::q ? "" : " +k_norm") : "");
  };
  s.test(spec({3, 1, 32, "B=2 T=3 P=6 Pairs=8 zero_centered=true +positions"}, "half", true));
  s.test(spec({2, 3, 16, "B=2 T=3 P=3 Pairs=8 eps=0.1 value_norm=true"}, "half", true));
  s.test(spec({2, 3, 16, "B=2 T=3 P=3 Pairs=8 value_norm=true zero_centered=true"}, "half", true, HeadParts::qk));
  s.test(spec({2, 1, 6, "B=1 T=3 P=3 Pairs=2"}, "interleaved", false, HeadParts::qk));
  for (const bool normed : {false, true}) s.test(spec({3, 0, 16, "B=2 T=3 P=3 Pairs=8"}, "half", normed, HeadParts::q));
  s.test(spec({2, 1, 16, "B=2 T=0 P=0 Pairs=8"}, "half", true));
  if constexpr (Gated) {
    s.large(spec({16, 4, 256, "B=3 T=301 P=4096 Pairs=32 zero_centered=true +positions"}, "half", true));
    s.refuses("B=1 T=3 W=18 P=3 Pairs=2 heads=1 kv_heads=1", "2 * 1 + 2 * 1 heads of one size");
    s.bench("gated_split_rope", spec({16, 4, 256, "B=4 T=2048 P=2048 Pairs=32 zero_centered=true"}, "half", true));
    return;
  }
  for (const char* style : names_of(RopeStyle{})) {
    for (const bool normed : {false, true}) {
      s.test(spec({2, 1, 7, "B=2 T=3 P=9 Pairs=3 eps=0.1 +positions"}, style, normed));
      s.test(spec({5, 2, 64, "B=2 T=3 P=5 Pairs=32"}, style, normed));
      s.test(spec({3, 1, 56, "B=2 T=3 P=6 Pairs=16 eps=0.1 +positions"}, style, normed));
      s.large(spec({16, 8, 128, "B=3 T=701 P=4096 Pairs=64 +positions"}, style, normed));
    }
  }
  s.large(spec({4, 1, 256, "B=3 T=701 P=701 Pairs=128 zero_centered=true"}, "half", true));
  s.large(spec({8, 2, 512, "B=3 T=301 P=301 Pairs=256 value_norm=true"}, "half", true, HeadParts::qk));
  s.large(spec({8, 0, 256, "B=3 T=301 P=301 Pairs=128"}, "half", true, HeadParts::q));
  s.test(spec({1, 1, 512, "B=1 T=2 P=2 Pairs=256"}, "half", true));
  s.test(spec({1, 1, 528, "B=1 T=2 P=2 Pairs=8"}, "half", false));

  s.refuses("B=1 T=3 W=12 P=3 Pairs=2", "heads and kv_heads must be given");
  s.refuses("B=1 T=3 W=13 P=3 Pairs=2 heads=1 kv_heads=1", "heads of one size");
  const std::string small = "B=1 T=3 W=48 heads=1 kv_heads=1 ";
  s.refuses(small + "P=3 Pairs=9", "1 to D / 2 columns");
  s.refuses(small + "P=3 Pairs=0", "1 to D / 2 columns");
  s.refuses(small + "P=2 Pairs=8", "a row for each");
  s.refuses(small + "P=3 Pairs=8 Dn=16 +q_norm", "k_norm is missing");
  s.refuses(small + "P=3 Pairs=8 Dn=8 +q_norm +k_norm", "the size of a head");
  s.refuses(small + "P=3 Pairs=8 parts=q", "kv_heads must be 0");
  s.refuses("B=1 T=3 W=16 P=3 Pairs=8 heads=1 parts=q Dn=16 +q_norm +k_norm", "k_norm must be absent");
  s.refuses(small + "P=3 Pairs=8 eps=-1", "eps");
  detail::refuse_stray_positions(s, small + "P=4 Pairs=8 +positions");
  s.bench("split_rope", spec({12, 2, 128, "B=4 T=2048 P=2048 Pairs=64"}, "half", false));
  s.bench("split_rope_norm", spec({16, 8, 128, "B=4 T=2048 P=2048 Pairs=64"}, "half", true));
}

template void SplitRope::shapes(Dims&) const;
template void SplitRope::compose();
template bool SplitRope::cuda_applies() const;
template void SplitRope::samples(Samples&);
template void GatedSplitRope::shapes(Dims&) const;
template void GatedSplitRope::compose();
template bool GatedSplitRope::cuda_applies() const;
template void GatedSplitRope::samples(Samples&);

}  // namespace ops

namespace {

template <class Op>
Op call_head_split(const Tensor& x, const HeadLayout& layout, const RopeTables& tables, const RopeOptions& options,
                   const QkNorm& norm, Location where) {
  return call(Op{x, tables.cos, tables.sin, options.positions, norm.q, norm.k, layout.heads, layout.kv_heads,
                 options.style, norm.eps, norm.zero_centered, norm.values, layout.parts},
              where);
}

}  // namespace

SplitRopeResult split_rope(const Tensor& x, Index heads, Index kv_heads, const RopeTables& tables,
                           const RopeOptions& options, const QkNorm& norm, Location where) {
  return split_rope(x, HeadLayout{heads, kv_heads}, tables, options, norm, where);
}

SplitRopeResult split_rope(const Tensor& x, const HeadLayout& layout, const RopeTables& tables,
                           const RopeOptions& options, const QkNorm& norm, Location where) {
  const auto op = call_head_split<ops::SplitRope>(x, layout, tables, options, norm, where);
  return {op.q, op.k, op.v};
}

GatedSplitRopeResult gated_split_rope(const Tensor& x, const HeadLayout& layout, const RopeTables& tables,
                                      const RopeOptions& options, const QkNorm& norm, Location where) {
  const auto op = call_head_split<ops::GatedSplitRope>(x, layout, tables, options, norm, where);
  return {op.q, op.k, op.v, op.gate};
}

}  // namespace pb
