#include <pullback/ops/copy.h>
#include <pullback/ops/detail/pointwise_fields.h>

namespace pb {
namespace {

void convert_into(Tensor& blank, const Tensor& x) {
  pointwise::adopt_layout(blank, std::array{&x});
  assign(blank, x);
}

}  // namespace

// A GPU's bf16 convolutions choose their own layout. It ends where a host casts their result to read it.
void ops::Cast::forward() { x.dtype() == DType::bf16 ? assign(y, x) : convert_into(y, x); }

void ops::Cast::vjp() {
  const bool widens = y.grad.dtype() == DType::bf16;
  x.grad = widens ? empty(x.shape(), x.options()) : static_cast<Tensor>(y.grad);
  if (widens) convert_into(x.grad, y.grad);
}

void ops::Cast::samples(Samples& s) {
  s.no_gradcheck("rounding is a step function, and the VJP is defined to ignore it");
  s.fill([](Draw& d) { d.map("x", [](Index /*i*/, double x) { return convert<double>(convert<BFloat16>(5 * x)); }); });
  for (const char* dtype : {"fp32", "bf16", "int64", "int32", "uint8", "bool"}) s.test(text("S=3x21 dtype=", dtype));
}

Tensor to(const Tensor& x, DType dtype, Location where) {
  if (x.defined() && x.dtype() == dtype) return x;
  return call(ops::Cast{.x = x, .dtype = dtype}, where).y;
}

Tensor to(const Tensor& x, Device device, Location where) {
  if (x.defined() && x.device() == device) return x;
  return call(ops::ToDevice{.x = x, .device = device}, where).y;
}

Tensor to(const Tensor& x, TensorOptions options, Location where) {
  // Casts happen on the CPU side, which has every dtype.
  if (options.device == Device::cpu) return to(to(x, options.device, where), options.dtype, where);
  return to(to(x, options.dtype, where), options.device, where);
}

Tensor clone(const Tensor& x, Location where) { return call(ops::Clone{.x = x}, where).y; }

}  // namespace pb
