#include <pullback/ops/add_rms_norm.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {

void AddRmsNorm::shapes(Dims& d) const { RmsNorm{.x = x, .weight = weight, .eps = eps}.shapes(d); }

void AddRmsNorm::compose() {
  const RmsNormOptions norms{eps, zero_centered};
  sum = x + (residual_weight.defined() ? rms_norm(residual, residual_weight, norms) : Tensor(residual));
  if (scale.defined()) sum = sum * scale;
  y = rms_norm(sum, weight, norms);
}

void AddRmsNorm::samples(Samples& s) {
  for (const char* sizes : {"N=2x3 D=7", "N= D=8", "N=5 D=130 eps=0.1", "N=67 D=64", "N=5 D=768", "N=0 D=8", "N=3 D=0"})
    s.test(sizes);
  for (const char* sizes : {"N=70001 D=128", "N=4099 D=1536", "N=2051 D=4096", "N=700 D=4099", "N=700 D=20008"})
    s.large(sizes);
  s.test("N=4 D=96", [](Draw& d) { d.map("residual", [](Index i, double x) { return i % 96 == 5 ? 3000 * x : x; }); });
  s.test("N=5 D=24 zero_centered=true");
  s.test("N=5 D=24 +scale");
  for (const char* sizes : {"N=2x3 D=7 +scale", "N=67 D=16 eps=0.1", "N=3 D=264 +scale zero_centered=true", "N=0 D=8"})
    s.test(text(sizes, " +residual_weight"));
  for (const char* sizes :
       {"N=4099 D=1152 zero_centered=true", "N=2051 D=5376 +scale", "N=700 D=4099 +scale", "N=700 D=20008 +scale"})
    s.large(text(sizes, " +residual_weight"));
  s.refuses("N=2 D=8 eps=-1", "eps");
  constexpr double bytes = 2.0 * 8192 * 1536;  // of one tensor; each pass of the plain form moves four
  s.bench("add_rms_norm", "N=8192 D=1536").work({.bytes = 4 * bytes}, {.bytes = 4 * bytes});
  s.bench("add_rms_norm_sandwich", "N=8192 D=1536 +residual_weight zero_centered=true")
      .work({.bytes = 4 * bytes}, {.bytes = 6 * bytes});
}

void BranchRmsNorm::shapes(Dims& d) const { RmsNorm{.x = x, .weight = weight, .eps = eps}.shapes(d); }

void BranchRmsNorm::compose() {
  y = rms_norm(x, weight, RmsNormOptions{eps, zero_centered});
  skip = reshape(x, x.shape());
}

void BranchRmsNorm::samples(Samples& s) {
  for (const char* sizes : {"N=2x3 D=7", "N=5 D=130 eps=0.1", "N=67 D=64 zero_centered=true", "N=0 D=8", "N=3 D=0"})
    s.test(sizes);
  for (const char* sizes : {"N=4099 D=1536", "N=700 D=20008"}) s.large(sizes);
  s.refuses("N=2 D=8 eps=-1", "eps");
}

}  // namespace ops

AddRmsNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, double eps,
                              Location where) {
  return add_rms_norm(x, residual, weight, AddRmsNormOptions{{eps}}, where);
}

AddRmsNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                              const AddRmsNormOptions& options, Location where) {
  const auto op = call(ops::AddRmsNorm{x, residual, weight, options.norms.eps, options.residual_weight, options.scale,
                                       options.norms.zero_centered},
                       where);
  return {op.y, op.sum};
}

AddRmsNormResult branch_rms_norm(const Tensor& x, const Tensor& weight, const RmsNormOptions& options, Location where) {
  const auto op = call(ops::BranchRmsNorm{x, weight, options.eps, options.zero_centered}, where);
  return {op.y, op.skip};
}

}  // namespace pb
