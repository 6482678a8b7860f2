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

void SplitRope::shapes(Dims& d) const {
  require(heads >= 1 && kv_heads >= 1, "heads and kv_heads must be given, and at least 1; got ", heads, " and ",
          kv_heads);
  require(std::max(heads, kv_heads) < d["W"] && d["W"] % (heads + 2 * kv_heads) == 0, "the last axis of x must hold ",
          heads, " + 2 * ", kv_heads, " heads of one size, got ", x);
  const Index size = head_size();
  require(d["Pairs"] >= 1 && 2 * d["Pairs"] <= size, "cos and sin must have 1 to D / 2 columns with D = ", size,
          " (the size of a head), got ", cos);
  detail::check_table_rows(cos, positions, d["T"]);
  require(q_norm.defined() == k_norm.defined(), "q_norm and k_norm must be given together, but ",
          q_norm.defined() ? "k_norm" : "q_norm", " is missing");
  require(!q_norm.defined() || q_norm.numel() == size, "q_norm and k_norm must have the size of a head, ", size,
          ", got ", q_norm);
  detail::check_eps(eps);
  d["H"] = heads;
  d["G"] = kv_heads;
  d["D"] = size;
}

void SplitRope::compose() {
  const Tensor all = reshape(x, {x.size(0), x.size(1), heads + 2 * kv_heads, head_size()});
  const std::vector<Tensor> parts = split(all, {heads, kv_heads, kv_heads}, 2);
  const auto normalized = [&](const Tensor& part, const Tensor& weight, const char* name) {
    const NameScope scope(name);
    return weight.defined() ? rms_norm(part, weight, eps) : part;
  };
  q = rope(normalized(parts[0], q_norm, "q_norm"), {cos, sin}, {positions, style});
  k = rope(normalized(parts[1], k_norm, "k_norm"), {cos, sin}, {positions, style});
  v = clone(parts[2]);
}

void SplitRope::samples(Samples& s) {
  s.fill(detail::draw_positions);
  struct Sizes {
    int heads, kv_heads, size;
    const char* others;
  };
  const auto spec = [](const Sizes& z, const char* style, bool normed) {
    return text(z.others, " W=", (z.heads + 2 * z.kv_heads) * z.size, " heads=", z.heads, " kv_heads=", z.kv_heads,
                " style=", style, normed ? text(" Dn=", z.size, " +q_norm +k_norm") : "");
  };
  for (const char* style : names_of(RopeStyle{})) {
    for (const bool normed : {false, true}) {
      s.test(spec({2, 1, 7, "B=2 T=3 P=9 Pairs=3 eps=0.1 +positions"}, style, normed));
      s.test(spec({5, 2, 64, "B=2 T=3 P=5 Pairs=32"}, style, normed));
      s.test(spec({3, 1, 56, "B=2 T=3 P=6 Pairs=16 eps=0.1 +positions"}, style, normed));
      s.large(spec({16, 8, 128, "B=3 T=701 P=4096 Pairs=64 +positions"}, style, normed));
    }
  }
  s.test(spec({1, 1, 512, "B=1 T=2 P=2 Pairs=256"}, "half", true));
  s.test(spec({1, 1, 528, "B=1 T=2 P=2 Pairs=8"}, "half", false));
  s.test(spec({2, 1, 16, "B=2 T=0 P=0 Pairs=8"}, "half", true));

  s.refuses("B=1 T=3 W=12 P=3 Pairs=2", "heads and kv_heads must be given");
  s.refuses("B=1 T=3 W=13 P=3 Pairs=2 heads=1 kv_heads=1", "heads of one size");
  const std::string small = "B=1 T=3 W=48 heads=1 kv_heads=1 ";
  s.refuses(small + "P=3 Pairs=9", "1 to D / 2 columns");
  s.refuses(small + "P=3 Pairs=0", "1 to D / 2 columns");
  s.refuses(small + "P=2 Pairs=8", "a row for each");
  s.refuses(small + "P=3 Pairs=8 Dn=16 +q_norm", "k_norm is missing");
  s.refuses(small + "P=3 Pairs=8 Dn=8 +q_norm +k_norm", "the size of a head");
  s.refuses(small + "P=3 Pairs=8 eps=-1", "eps");
  detail::refuse_stray_positions(s, small + "P=4 Pairs=8 +positions");
  s.bench("split_rope", spec({12, 2, 128, "B=4 T=2048 P=2048 Pairs=64"}, "half", false));
  s.bench("split_rope_norm", spec({16, 8, 128, "B=4 T=2048 P=2048 Pairs=64"}, "half", true));
}

}  // namespace ops

SplitRopeResult split_rope(const Tensor& x, Index heads, Index kv_heads, const RopeTables& tables,
                           const RopeOptions& options, const QkNorm& norm, Location where) {
  const auto op = call(ops::SplitRope{x, tables.cos, tables.sin, options.positions, norm.q, norm.k, heads, kv_heads,
                                      options.style, norm.eps},
                       where);
  return {op.q, op.k, op.v};
}

}  // namespace pb
