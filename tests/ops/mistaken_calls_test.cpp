// Calls that look right, and would compute something else.
#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;

namespace {

template <class T>
constexpr std::array takes_as_axis{requires(Tensor x, T axis){max(x, axis);
}
, requires(Tensor x, T axis) { sum(x, axis); }, requires(Tensor x, T axis) { mean(x, {0, axis}); },
    requires(Tensor x, T axis) { softmax(x, axis); }, requires(Tensor x, T axis) { cumsum(x, axis); },
    requires(Tensor x, T axis) { concat({x, x}, axis); }, requires(Tensor x, T axis) { unsqueeze(x, axis); },
    requires(Tensor x, T size) { max_pool2d(x, size); }
}
;

template <class T>
constexpr bool takes_as_keep = requires(Tensor x, T keep) { sum(x, 0, keep); };

}  // namespace

TEST_CASE("an axis is an integer, and keep a bool") {
  CHECK(std::ranges::count(takes_as_axis<double>, true) == 0);
  CHECK(std::ranges::count(takes_as_axis<bool>, true) == 0);
  CHECK(std::ranges::count(takes_as_axis<int>, false) == 0);
  CHECK(std::ranges::count(takes_as_axis<std::size_t>, false) == 0);
  CHECK(takes_as_keep<bool>);
  CHECK(!takes_as_keep<int>);
}

DEVICE_TEST_CASE("a comparison rounds its number to the tensor's dtype") {
  for (const DType dtype : {DType::bf16, DType::fp32}) {
    const Tensor x = full({9}, 0.1, {dtype, device});
    for (const Tensor& holds : {x == 0.1, x <= 0.1, 0.1 <= x}) CHECK(sum(holds).item() == 9);
    for (const Tensor& fails : {x != 0.1, x < 0.1, x > 0.1, x == 0.101}) CHECK(sum(fails).item() == 0);
    CHECK(sum(call(op_def<ops::Equal>(), {{"a", x}}, R"({"number": 0.1})").at("y")).item() == 9);
  }
  CHECK_ERROR(call(ops::Less{.a = ones({1}), .b = ones({1}, {DType::bf16})}), "b must be fp32");
}

TEST_CASE("an input that an op has no gradient for must not want one") {
  const Tensor x = ones({1, 1, 1, 2}).set_wants_grad(), table = ones({1, 1}).set_wants_grad();
  const Tensor weight = ones({2, 2}).set_wants_grad(), fixed = table.detached();
  Tape tape;
  CHECK_ERROR(call(ops::Rope{.x = x, .cos = table * 2, .sin = fixed}), "rope: the tape tracks cos", "stop_gradient");
  CHECK_ERROR(lora_linear(x, weight, {}, {}), "the tape tracks weight");
  CHECK_ERROR(global_norm({x}), "the tape tracks parts.0");
  const Tensor y = call(ops::Rope{.x = x, .cos = stop_gradient(table), .sin = fixed}).y;
  CHECK(tape.backward(sum(y))[x].to_vector() == std::vector{2.0, 0.0});
}
