#include <pullback/core/generator.h>
#include <pullback/core/tensor.h>

#include <cmath>
#include <numeric>

#include "testing.h"

using namespace pb;
using Values = std::vector<double>;

namespace {

Tensor counting(const Shape& shape, Device device = Device::cpu) {
  std::vector<float> values(static_cast<std::size_t>(shape.numel()));
  std::iota(values.begin(), values.end(), 0.0F);
  return tensor(values, shape, device);
}

}  // namespace

TEST_CASE("bf16 rounds to nearest even, and keeps NaN and infinity") {
  CHECK(float{BFloat16(1 + 0x1p-8F)} == 1);
  CHECK(float{BFloat16(1 + 0x3p-8F)} == 1 + 0x1p-6F);
  CHECK(float{BFloat16(1 + 0x1.01p-8F)} == 1 + 0x1p-7F);
  CHECK(std::isnan(float{BFloat16(NAN)}));
  CHECK(float{BFloat16(-INFINITY)} == -INFINITY);
}

DEVICE_TEST_CASE("conversions to integers truncate and saturate") {
  const Tensor x = tensor({-2.7F, 2.7F, 300.0F, 1e20F, -1e20F, NAN}, device);
  CHECK(x.copy(x.options(DType::int32)).to_vector() == Values{-2, 2, 300, INT32_MAX, INT32_MIN, 0});
  CHECK(x.copy(x.options(DType::uint8)).to_vector() == Values{0, 2, 255, 255, 0, 0});
  const Tensor big = tensor({Index{1} << 32, -(Index{1} << 32), Index{7}}, device);
  CHECK(big.copy(big.options(DType::int32)).to_vector() == Values{INT32_MAX, INT32_MIN, 7});
}

TEST_CASE("impossible shapes are refused") {
  CHECK_ERROR(empty({Index{1} << 40, Index{1} << 40}), "overflows");
  CHECK_ERROR(empty({0, Index{1} << 40, Index{1} << 40}), "overflows");
  CHECK_ERROR(empty({2, -1}), "negative");
  CHECK_ERROR(empty({1, 1, 1, 1, 1, 1, 1, 1, 1}), "at most 8 axes");
  CHECK_ERROR(tensor(Values{1, 2, 3}, {2, 2}), "needs 4 values, got 3");
  CHECK_ERROR(counting({6}).view({3, 2}, {2, 1}, 1), "leaves the storage");
  CHECK_ERROR(counting({6}).view({2}, {-1}, 3), "leaves the storage");
  CHECK_ERROR(Tensor().shape(), "undefined");
  CHECK_ERROR(Tensor().set_wants_grad(false), "undefined");
  CHECK_ERROR(counting({2}).data<double>(), "fp32 tensor was read as fp64");
}

DEVICE_TEST_CASE("views read the right elements") {
  const Tensor x = counting({2, 3}, device);
  CHECK(x.transposed().to_vector() == Values{0, 3, 1, 4, 2, 5});
  CHECK(x.narrowed(1, 1, 2).to_vector() == Values{1, 2, 4, 5});
  CHECK(x.narrowed(1, 2, 1).expanded({2, 2, 2}).to_vector() == Values{2, 2, 5, 5, 2, 2, 5, 5});
  CHECK(x.narrowed(0, 1, 1).narrowed(1, 1, 1).reshaped({}).item() == 4);
  CHECK(x.narrowed(0, 2, 0).to_vector().empty());
}

TEST_CASE("reshaping gives a view exactly when the strides allow one") {
  const Tensor x = counting({4, 3, 8}).narrowed(2, 0, 4);
  for (const Shape& shape : {Shape{12, 4}, Shape{2, 6, 2, 2}, Shape{1, 12, 1, 4, 1}}) {
    CHECK(&x.reshaped(shape).storage() == &x.storage());
    CHECK(x.reshaped(shape).to_vector() == x.to_vector());
  }
  for (const Shape& shape : {Shape{48}, Shape{4, 12}, Shape{16, 3}}) {
    CHECK(&x.reshaped(shape).storage() != &x.storage());
    CHECK(x.reshaped(shape).to_vector() == x.to_vector());
  }
}

DEVICE_TEST_CASE("a copy between overlapping views acts as if through a temporary") {
  const Tensor line = counting({5000}, device);
  assign(line.narrowed(0, 1, 4999), line.narrowed(0, 0, 4999));
  CHECK(line.narrowed(0, 1, 4999).to_vector() == counting({4999}).to_vector());

  const Tensor square = counting({2, 2}, device);
  assign(square, square.transposed());
  CHECK(square.to_vector() == Values{0, 2, 1, 3});

  CHECK_ERROR(assign(counting({1}, device).expanded({3}), counting({3}, device)), "assign", "overlaps itself");
  CHECK_ERROR(assign(square, counting({3}, device)), "assign", "cannot broadcast");
}

DEVICE_TEST_CASE("assign converts, broadcasts and crosses devices into a strided view") {
  const Tensor x = zeros({2, 3}, {DType::bf16, device});
  assign(x.narrowed(1, 1, 2), tensor({1.0, 2.0}));
  CHECK(x.to_vector() == Values{0, 1, 2, 0, 1, 2});
  const Tensor host = zeros({3, 2}, {DType::fp64});
  assign(host.transposed(), x);
  CHECK(host.to_vector() == Values{0, 0, 1, 1, 2, 2});
}

DEVICE_TEST_CASE("a readback holds the values as they were when it began") {
  for (const Index count : {Index{3}, Index{3} << 20}) {
    const Tensor x = counting({count}, device);
    Readback read(x);
    fill(x, -1);
    CHECK(testing::identical(read.get(), counting({count})));
  }
}

DEVICE_TEST_CASE("running out of memory is an error with the sizes, after which smaller tensors work") {
  const Index before = memory_stats(device).live;
  CHECK_THROWS_AS(empty({Index{1} << 50}, {.device = device}), OutOfMemory);
  set_memory_limit(device, before + (Index{3} << 20));
  {
    const Tensor held = empty({1 << 19}, {.device = device});
    CHECK_ERROR(empty({1 << 19}, {.device = device}), "out of memory", "asked for 2.0 MiB", "tensors hold");
    CHECK(ones({1 << 10}, {.device = device}).to_vector()[5] == 1);
  }
  set_memory_limit(device, 0);
  CHECK(memory_stats(device).live == before);
}

TEST_CASE("asking for a GPU that is not there is an error" * doctest::skip(has_cuda())) {
  CHECK_ERROR(zeros({1}, {.device = Device::cuda}), "cuda is not available", why_no_cuda());
}

TEST_CASE("philox gives the known answers of its authors' Random123") {
  const auto words = [](RandomBits bits) { return std::vector(bits.word, bits.word + 4); };
  CHECK(words(philox(0, 0, 0)) == std::vector<std::uint32_t>{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(words(philox(0x299f31d0a4093822, 0x0370734413198a2e, 0x85a308d3243f6a88)) ==
        std::vector<std::uint32_t>{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

DEVICE_TEST_CASE("a tensor can be read as bools") {
  CHECK(tensor({0.0F, 2.0F, 0.0F}, device).to_vector<bool>() == std::vector{false, true, false});
  CHECK(!zeros({}, {DType::boolean, device}).item<bool>());
}
