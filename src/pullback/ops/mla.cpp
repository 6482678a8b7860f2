#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/detail/checks.h>
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/mla.h>

namespace pb {
namespace ops {
namespace {

void check_d_nope(Index d_nope) { require(d_nope >= 0, "d_nope must be given, and at least 0; got ", d_nope); }

/// `channels` must turn, and `source` says where that number comes from.
void check_tables(Dims& d, const Tensor& cos, const Tensor& positions, Index channels, const char* source) {
  require(d["Pairs"] >= 1 && 2 * d["Pairs"] == channels,
          "cos and sin must have R / 2 columns, and at least one, with R = ", channels, " (", source, "), got ", cos);
  detail::check_table_rows(cos, positions, d["T"]);
}

}  // namespace

template <bool InPlace>
void MlaQRotary<InPlace>::shapes(Dims& d) const {
  check_d_nope(d_nope);
  check_tables(d, cos, positions, d["D"] - d_nope, "the channels of q after d_nope");
}

template <bool InPlace>
void MlaQRotary<InPlace>::samples(Samples& s) {
  s.fill(detail::draw_positions);
  s.test("B=2 T=3 H=1 D=2 P=3 Pairs=1 d_nope=0");
  s.test("B=2 T=5 H=3 D=9 P=9 Pairs=3 d_nope=3 +positions");
  s.test("B=2 T=3 H=12 D=192 P=11 Pairs=32 d_nope=128");
  s.test("B=3 T=4 H=5 D=80 P=3 Pairs=10 d_nope=60 +positions");
  s.test("B=2 T=3 H=7 D=56 P=6 Pairs=24 d_nope=8 +positions");
  s.test("B=1 T=2 H=2 D=528 P=2 Pairs=264 d_nope=0");
  s.test("B=2 T=0 H=3 D=8 P=0 Pairs=2 d_nope=4");
  s.large("B=2 T=300 H=80 D=192 P=4096 Pairs=32 d_nope=128 +positions");

  s.refuses("B=1 T=3 H=1 D=6 P=3 Pairs=3", "d_nope must be given");
  s.refuses("B=1 T=3 H=1 D=6 P=3 Pairs=1 d_nope=2", "R / 2 columns");
  s.refuses("B=1 T=3 H=1 D=6 P=3 Pairs=3 d_nope=2", "R / 2 columns");
  s.refuses("B=1 T=3 H=1 D=6 P=3 Pairs=0 d_nope=6", "R / 2 columns");
  s.refuses("B=1 T=3 H=1 D=6 P=2 Pairs=2 d_nope=2", "a row for each");
  detail::refuse_stray_positions(s, "B=1 T=3 H=2 D=24 P=4 Pairs=8 d_nope=8 +positions");
}

template void MlaQRope::shapes(Dims&) const;
template void MlaQRope::samples(Samples&);
template void MlaQRopeInPlace::shapes(Dims&) const;
template void MlaQRopeInPlace::samples(Samples&);

void MlaKvAssemble::shapes(Dims& d) const {
  check_d_nope(d_nope);
  require(d["D"] > d_nope, "kv_latent must have channels left for v after d_nope = ", d_nope, ", got ", kv_latent);
  require(cos.defined() == sin.defined(), "cos and sin must be given together, but ", cos.defined() ? "sin" : "cos",
          " is missing");
  require(cos.defined() || !positions.defined(), "positions need cos and sin");
  if (cos.defined()) check_tables(d, cos, positions, d["R"], "the channels of k_pe");
  d["Dk"] = d_nope + d["R"];
  d["Dv"] = d["D"] - d_nope;
}

void MlaKvAssemble::forward() {
  const Tensor shared = k_pe.reshaped({k.size(0), k.size(1), 1, k_pe.cols()});
  assign(k.narrowed(3, 0, d_nope), kv_latent.narrowed(3, 0, d_nope));
  assign(k.narrowed(3, d_nope, k_pe.cols()), cos.defined() ? mla_q_rope(shared, 0, {cos, sin}, positions) : shared);
  v = kv_latent.narrowed(3, d_nope, kv_latent.cols() - d_nope);
}

void MlaKvAssemble::vjp() {
  if (kv_latent.wants_grad()) kv_latent.grad = concat({k.grad.narrowed(3, 0, d_nope), v.grad}, 3);
  if (!k_pe.wants_grad()) return;

  const Index batch = k.size(0), tokens = k.size(1), channels = k_pe.cols();
  const Tensor terms = k.grad.narrowed(3, d_nope, channels);
  std::array<Tensor, accumulators> sums;
  sums.fill(zeros({batch, tokens, 1, channels}, k.options(widened(k.dtype()))));
  for (Index h = 0; h < k.size(2); ++h) sums[h % accumulators] = sums[h % accumulators] + terms.narrowed(2, h, 1);
  Tensor total = (sums[0] + sums[1] + sums[2] + sums[3]).copy(k.options());
  if (cos.defined()) {
    const Tensor pairs = total.reshaped({batch, tokens, 2, channels / 2}).transposed().reshaped(total.shape());
    total = rope(pairs, {cos, -sin}, {positions, RopeStyle::interleaved});
  }
  k_pe.grad = total.reshaped(k_pe.shape());
}

void MlaKvAssemble::samples(Samples& s) {
  s.fill(detail::draw_positions);
  s.test("B=2 T=3 H=1 D=1 R=2 d_nope=0");
  s.test("B=2 T=3 H=7 D=8 R=11 d_nope=3");
  s.test("B=1 T=3 H=19 D=256 R=64 d_nope=128");
  s.test("B=2 T=3 H=12 D=256 R=64 P=5 Pairs=32 d_nope=128 +cos +sin");
  s.test("B=3 T=4 H=5 D=67 R=20 P=3 Pairs=10 d_nope=60 +cos +sin +positions");
  s.test("B=2 T=2 H=3 D=288 R=80 P=6 Pairs=40 d_nope=264 +cos +sin +positions");
  s.test("B=2 T=0 H=3 D=8 R=4 P=0 Pairs=2 d_nope=4 +cos +sin");
  s.large("B=2 T=300 H=80 D=256 R=64 P=4096 Pairs=32 d_nope=128 +cos +sin +positions");

  s.refuses("B=1 T=3 H=1 D=6 R=4", "d_nope must be given");
  s.refuses("B=1 T=3 H=1 D=6 R=4 d_nope=6", "channels left for v");
  s.refuses("B=1 T=3 H=1 D=6 R=4 P=3 Pairs=2 d_nope=2 +cos", "sin is missing");
  s.refuses("B=1 T=3 H=1 D=6 R=4 P=3 Pairs=2 d_nope=2 +sin", "cos is missing");
  s.refuses("B=1 T=3 H=1 D=6 R=4 P=3 d_nope=2 +positions", "positions need cos and sin");
  s.refuses("B=1 T=3 H=1 D=6 R=4 P=3 Pairs=1 d_nope=2 +cos +sin", "R / 2 columns");
  s.refuses("B=1 T=3 H=1 D=6 R=5 P=3 Pairs=2 d_nope=2 +cos +sin", "R / 2 columns");
  s.refuses("B=1 T=3 H=1 D=6 R=4 P=2 Pairs=2 d_nope=2 +cos +sin", "a row for each");
  detail::refuse_stray_positions(s, "B=1 T=3 H=2 D=16 R=16 P=4 Pairs=8 d_nope=8 +cos +sin +positions");
}

}  // namespace ops

Tensor mla_q_rope(const Tensor& q, Index d_nope, const RopeTables& tables, const Tensor& positions, Location where) {
  return call(ops::MlaQRope{q, tables.cos, tables.sin, positions, d_nope}, where).q_out;
}

Tensor mla_q_rope_(const Tensor& q, Index d_nope, const RopeTables& tables, const Tensor& positions, Location where) {
  return call(ops::MlaQRopeInPlace{q, tables.cos, tables.sin, positions, d_nope}, where).q_out;
}

MlaKvAssembleResult mla_kv_assemble(const Tensor& kv_latent, const Tensor& k_pe, Index d_nope, const RopeTables& tables,
                                    const Tensor& positions, Location where) {
  const auto op = call(ops::MlaKvAssemble{kv_latent, k_pe, tables.cos, tables.sin, positions, d_nope}, where);
  return {op.k, op.v};
}

}  // namespace pb
