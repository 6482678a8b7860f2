// The C API's rules: DLPack, ownership, memory, errors and threads.
#include <pullback/core/registry.h>
#include <pullback/pullback.h>

#include <numeric>
#include <thread>

#include "c_caller.h"

using namespace pb;
using namespace pb::testing;

namespace {

/// C++'s message for the same call, without the caller's place.
std::string message_of(const char* op, const NamedTensors& inputs, const char* attrs) {
  try {
    call(builtin_ops().at(op), inputs, attrs);
  } catch (const Error& error) {
    const std::string message = error.what();
    return message.substr(0, message.find("\n  called at"));
  }
  return "nothing was thrown";
}

}  // namespace

DEVICE_TEST_CASE("C API: tensors cross with no copy") {
  std::vector<float> values(24);
  std::iota(values.begin(), values.end(), 0.0F);
  const Tensor x = tensor(values, {24}, device).view({4, 3}, {6, 2}, 1);
  const CCall slice("slice", R"({"axis": 0, "start": 1, "stop": 3})");
  slice.set(PB_INPUT, "x", x);
  ok(pb_call_forward(slice));
  const Tensor y = slice.get(PB_OUTPUT, "y");
  CHECK(y.address() == x.narrowed(0, 1, 2).address());
  CHECK(y.to_vector() == std::vector<double>{7, 9, 11, 13, 15, 17});

  const Tensor z = ones({8}, {.device = device});
  const CCall cube("cube"), scale("scale_");
  cube.set(PB_INPUT, "x", z, PB_WANTS_GRAD);
  ok(pb_call_forward(cube));
  CHECK(cube.get(PB_SAVED, "x").address() == z.address());
  scale.set(PB_INPUT, "x", z);
  ok(pb_call_forward(scale));
  CHECK(scale.get(PB_OUTPUT, "y").address() == z.address());
  CHECK(z.to_vector() == std::vector<double>(8, 2));
}

DEVICE_TEST_CASE("C API: an output is row-major unless PB_KEEP_LAYOUT allows its input's layout") {
  const Tensor x = tensor({1.F, -2.F, 3.F, -4.F, 5.F, 6.F}, device).view({2, 3}, {1, 2});
  for (const bool keep : {false, true}) {
    const CCall call("relu");
    call.set(PB_INPUT, "x", x, keep ? PB_KEEP_LAYOUT : 0);
    ok(pb_call_forward(call));
    const Tensor y = call.get(PB_OUTPUT, "y");
    CHECK(y.strides() == (keep ? Shape{1, 2} : Shape{3, 1}));
    CHECK(y.to_vector() == std::vector<double>{1, 3, 5, 0, 0, 6});
  }
}

TEST_CASE("C API: null strides, a byte offset and no deleter") {
  float values[] = {9, 1, 2, 3, 4};
  const CCall call("cube");
  {
    std::int64_t shape[] = {2, 2};
    const auto gone = std::make_unique<DLManagedTensorVersioned>();
    *gone = {.version = {1, 99}, .dl_tensor = {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 4}};
    ok(pb_call_set(call, PB_INPUT, "x", gone.get(), 0));
    gone->deleter = [](DLManagedTensorVersioned* /*self*/) { FAIL("the struct was read later"); };
  }
  ok(pb_call_forward(call));
  CHECK(call.get(PB_OUTPUT, "y").to_vector() == std::vector<double>{1, 8, 27, 64});
}

TEST_CASE("C API: empty tensors and single entries need no data or sensible strides") {
  for (const Index size : {0, 1}) {
    DLManagedTensorVersioned* x = lend(full({size, 3}, 2));
    x->dl_tensor.strides[0] = -5;
    const CCall call("cube");
    ok(pb_call_set(call, PB_INPUT, "x", x, 0));
    ok(pb_call_forward(call));
    DLManagedTensorVersioned* y = call.take(PB_OUTPUT, "y");
    CHECK((y->dl_tensor.data == nullptr) == (size == 0));
    CHECK(identical(adopt(y), full({size, 3}, 8)));
  }
}

TEST_CASE("C API: a bad tensor is refused, and deleted once") {
  using Managed = DLManagedTensorVersioned;
  const std::vector<std::pair<std::string, void (*)(Managed&)>> faults{
      {"x must be of DLPack 1.x, got 2.0", [](Managed& x) { x.version.major = 2; }},
      {"x must have 1 lane, got 4", [](Managed& x) { x.dl_tensor.dtype.lanes = 4; }},
      {"got fp16", [](Managed& x) { x.dl_tensor.dtype.bits = 16; }},
      {"got DLPack's type 200", [](Managed& x) { x.dl_tensor.dtype.code = 200; }},
      {"got DLPack's device 8", [](Managed& x) { x.dl_tensor.device.device_type = kDLMetal; }},
      {"x is on cuda:-1", [](Managed& x) { x.dl_tensor.device = {kDLCUDA, -1}; }},
      {"0 to 8 axes, got 9", [](Managed& x) { x.dl_tensor.ndim = 9; }},
      {"0 to 8 axes, got -1", [](Managed& x) { x.dl_tensor.ndim = -1; }},
      {"the shape of x is null", [](Managed& x) { x.dl_tensor.shape = nullptr; }},
      {"x has a negative size", [](Managed& x) { x.dl_tensor.shape[0] = -2; }},
      {"x has the negative stride -1", [](Managed& x) { x.dl_tensor.strides[1] = -1; }},
      {"past any memory", [](Managed& x) { x.dl_tensor.strides[1] = INT64_MAX; }},
      {"the data of x is null", [](Managed& x) { x.dl_tensor.data = nullptr; }},
      {"not aligned for fp32", [](Managed& x) { x.dl_tensor.byte_offset = 2; }},
      {"x, whose elements overlap", [](Managed& x) { x.dl_tensor.strides[0] = 0; }},
      {"x, which is read-only", [](Managed& x) { x.flags = DLPACK_FLAG_BITMASK_READ_ONLY; }}};
  for (const auto& [words, spoil] : faults) {
    std::atomic<int> deleted = 0;
    {
      const CCall call("scale_");
      Managed* x = lend(ones({2, 3}), &deleted);
      spoil(*x);
      CHECK_STATUS(pb_call_set(call, PB_INPUT, "x", x, 0), PB_BAD_INPUT, "scale_: ", words);
      CHECK(deleted == 1);
    }
    CHECK(deleted == 1);
  }
}

TEST_CASE("C API: a view of a read-only tensor is read-only") {
  for (const char* op : {"stop_gradient", "cube"}) {
    const CCall call(op);
    DLManagedTensorVersioned* x = lend(ones({3}));
    x->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    ok(pb_call_set(call, PB_INPUT, "x", x, 0));
    ok(pb_call_forward(call));
    DLManagedTensorVersioned* y = call.take(PB_OUTPUT, "y");
    CHECK(y->flags == (std::string(op) == "cube" ? 0 : DLPACK_FLAG_BITMASK_READ_ONLY));
    y->deleter(y);
  }
}

DEVICE_TEST_CASE("C API: a deleter runs once, as soon as nothing needs the tensor") {
  const Tensor x = ones({4}, {.device = device});
  for (const std::uint32_t flags : {0, int{PB_WANTS_GRAD}, int{PB_SHAPE_ONLY}}) {
    std::atomic<int> replaced = 0, input = 0, cotangent = 0;
    {
      const CCall call("cube");
      ok(pb_call_set(call, PB_INPUT, "x", lend(x, &replaced), 0));
      ok(pb_call_set(call, PB_INPUT, "x", lend(x, &input), flags));
      CHECK(replaced == 1);
      CHECK(input == (flags == PB_SHAPE_ONLY ? 1 : 0));
      if (flags != PB_SHAPE_ONLY) ok(pb_call_forward(call));
      CHECK(input == (flags == PB_WANTS_GRAD ? 0 : 1));
      ok(pb_call_set(call, PB_COTANGENT, "y", lend(x, &cotangent), 0));
      ok(pb_call_vjp(call));
      CHECK((input == 1 && cotangent == 1));
    }
    CHECK((replaced == 1 && input == 1 && cotangent == 1));
  }

  std::atomic<int> viewed = 0;
  DLManagedTensorVersioned* view = nullptr;
  {
    const CCall call("stop_gradient");
    ok(pb_call_set(call, PB_INPUT, "x", lend(x, &viewed), 0));
    ok(pb_call_forward(call));
    view = call.take(PB_OUTPUT, "y");
  }
  CHECK(viewed == 0);
  std::thread(view->deleter, view).join();
  CHECK(viewed == 1);
}

DEVICE_TEST_CASE("C API: the caller's allocator gives all memory, and a call survives running out") {
  Arena small(512, device), large(1 << 20, device);
  Tensor y, gradient;
  {
    const CCall call("cube");
    call.set(PB_INPUT, "x", full({1000}, 2, {.device = device}), PB_WANTS_GRAD);
    call.set(PB_COTANGENT, "y", ones({1000}, {.device = device}));
    small.serve(call);
    CHECK_STATUS(pb_call_forward(call), PB_OUT_OF_MEMORY, "cube: ", "asked for 4000 bytes");
    large.serve(call);
    const Index before = memory_stats(device).live;
    ok(pb_call_forward(call));
    CHECK(memory_stats(device).live - before == large.live);
    y = call.get(PB_OUTPUT, "y");
    ok(pb_call_vjp(call));
    gradient = call.get(PB_GRADIENT, "x");
  }
  CHECK((large.holds(y) && large.holds(gradient)));
  CHECK(large.live == 8000);
  CHECK(identical(y, full({1000}, 8)));
  CHECK(identical(gradient, full({1000}, 12)));
  y = gradient = {};
  CHECK((small.live == 0 && large.live == 0));
}

TEST_CASE("C API: bad input has C++'s message") {
  const auto check = [](const char* op, const NamedTensors& inputs, const char* attrs) {
    pb_call* call = nullptr;
    pb_status status = pb_call_new(op, attrs, &call);
    for (const auto& [name, input] : inputs) {
      if (status == PB_OK) status = pb_call_set(call, PB_INPUT, name.c_str(), lend(input), 0);
    }
    if (status == PB_OK) status = pb_call_forward(call);
    CHECK(status == PB_BAD_INPUT);
    CHECK_EQ(std::string(pb_last_error()), message_of(op, inputs, attrs));
    pb_call_free(call);
  };
  const Tensor x = ones({2, 3});
  check("rms_norm", {{"x", x}, {"weight", ones({4})}}, "{}");
  check("rms_norm", {{"x", x}, {"weight", ones({3}, {DType::bf16})}}, "{}");
  check("rms_norm", {{"x", x}}, "{}");
  check("rms_norm", {{"z", x}}, "{}");
  check("rms_norm", {}, R"({"eps": "small"})");
  check("rms_norm", {}, R"({"epsilon": 1})");
  check("rms_norm", {}, "{");
  check("reshape", {{"x", x}}, R"({"shape": [4]})");
  if (has_cuda()) check("rms_norm", {{"x", x}, {"weight", ones({3}, {.device = Device::cuda})}}, "{}");

  pb_call* call = nullptr;
  CHECK_STATUS(pb_call_new("nothing", nullptr, &call), PB_BAD_INPUT, "there is no op \"nothing\"", "uniform");
  CHECK(call == nullptr);
}

DEVICE_TEST_CASE("C API: a bad index is a failure, by the next synchronisation") {
  const CCall call("cross_entropy");
  call.set(PB_INPUT, "logits", ones({1, 4}, {.device = device}));
  call.set(PB_INPUT, "targets", tensor({Index{4}}, device));
  pb_status status = pb_call_forward(call);
  if (device == Device::cuda && status == PB_OK) status = pb_synchronize(current_stream());
  CHECK_STATUS(status, PB_FAILED, "targets holds 4");
  if (device == Device::cuda) ok(pb_synchronize(current_stream()));
}

TEST_CASE("C API: steps out of order, and wrong saved tensors and cotangents") {
  const Tensor x = full({2}, 2);
  DLManagedTensorVersioned* got = nullptr;
  const CCall call("cube");
  CHECK_STATUS(pb_call_get(call, PB_OUTPUT, "y", &got), PB_BAD_INPUT, "only after");
  CHECK_STATUS(pb_call_get(call, PB_INPUT, "x", &got), PB_BAD_INPUT, "the group 0");
  CHECK_STATUS(pb_call_set(call, PB_OUTPUT, "y", lend(x), 0), PB_BAD_INPUT, "the group 1");
  CHECK_STATUS(pb_call_set(call, PB_INPUT, "x", lend(x), 64), PB_BAD_INPUT, "the flags 64");
  CHECK_STATUS(pb_call_set(call, PB_INPUT, "x", lend(tensor({1})), PB_WANTS_GRAD), PB_BAD_INPUT, "only float");
  call.set(PB_INPUT, "x", x, PB_WANTS_GRAD);
  ok(pb_call_forward(call));
  CHECK_STATUS(pb_call_forward(call), PB_BAD_INPUT, "already run");
  CHECK_STATUS(pb_call_infer(call), PB_BAD_INPUT, "already run");
  CHECK_STATUS(pb_call_set(call, PB_INPUT, "x", lend(x), 0), PB_BAD_INPUT, "already run");
  CHECK_STATUS(pb_call_get(call, PB_OUTPUT, "z", &got), PB_BAD_INPUT, "no output \"z\"; this call has y");
  CHECK_STATUS(pb_call_get(call, PB_GRADIENT, "x", &got), PB_BAD_INPUT, "pb_call_vjp");
  call.set(PB_COTANGENT, "y", ones({3}));
  CHECK_STATUS(pb_call_vjp(call), PB_BAD_INPUT, "cotangent of y", "[2]");
  call.set(PB_COTANGENT, "y", ones({2}, {DType::bf16}));
  ok(pb_call_vjp(call));
  CHECK(identical(call.get(PB_GRADIENT, "x"), full({2}, 12)));
  CHECK_STATUS(pb_call_vjp(call), PB_BAD_INPUT, "already run");

  const CCall restored("cube");
  restored.set(PB_INPUT, "x", x, PB_WANTS_GRAD | PB_SHAPE_ONLY);
  CHECK_STATUS(pb_call_vjp(restored), PB_BAD_INPUT, "cube: the VJP reads x");
  restored.set(PB_SAVED, "x", ones({3}));
  CHECK_STATUS(pb_call_vjp(restored), PB_BAD_INPUT, "the saved x must be fp32[2], got fp32[3]");
  restored.set(PB_SAVED, "x", x);
  restored.set(PB_COTANGENT, "z", x);
  CHECK_STATUS(pb_call_vjp(restored), PB_BAD_INPUT, "no differentiable output \"z\"");
  restored.set(PB_SAVED, "y", x);
  CHECK_STATUS(pb_call_vjp(restored), PB_BAD_INPUT, "reads no \"y\"");
}

TEST_CASE("C API: inputs that only higher derivatives read are not saved, and are asked for by name") {
  const CCall call("linear_cross_entropy", "{}");
  call.set(PB_INPUT, "x", ones({1, 2}), PB_WANTS_GRAD);
  call.set(PB_INPUT, "weight", ones({3, 2}));
  call.set(PB_INPUT, "targets", zeros({1}, {DType::int32}));
  ok(pb_call_forward(call));
  CHECK(!call.get_all(PB_SAVED).contains("x"));
  call.set(PB_COTANGENT, "loss", ones({}));
  call.set(PB_COTANGENT, "2:x", ones({1, 2}));
  CHECK_STATUS(pb_call_vjp(call), PB_BAD_INPUT, "order 2 or more reads x");
}

TEST_CASE("C API: null arguments are errors") {
  const CCall call("cube");
  const char* name = nullptr;
  std::size_t count = 0;
  std::int64_t value = 0;
  pb_call* made = nullptr;
  DLManagedTensorVersioned* got = nullptr;
  std::atomic<int> deleted = 0;
  const pb_allocate_fn allocate = [](void* /*context*/, std::size_t /*bytes*/) -> void* { return nullptr; };
  const pb_release_fn release = [](void* /*context*/, void* /*data*/, std::size_t /*bytes*/) {};
  const auto refused = [](pb_status status, const char* argument) {
    CHECK_STATUS(status, PB_BAD_INPUT, text('`', argument, "` is null"));
  };
  refused(pb_set_option(nullptr, 0), "name");
  refused(pb_get_option("debug", nullptr), "value");
  refused(pb_get_option(nullptr, &value), "name");
  refused(pb_op_count(nullptr), "count");
  refused(pb_op_name(0, nullptr), "name");
  refused(pb_op_describe(nullptr, &name), "op");
  refused(pb_op_describe("cube", nullptr), "json");
  refused(pb_call_new(nullptr, nullptr, &made), "op");
  refused(pb_call_new("cube", nullptr, nullptr), "call");
  refused(pb_call_set_stream(nullptr, nullptr), "call");
  refused(pb_call_set_seed(nullptr, 0), "call");
  refused(pb_call_set_allocator(nullptr, allocate, release, nullptr), "call");
  refused(pb_call_set_allocator(call, nullptr, release, nullptr), "allocate");
  refused(pb_call_set_allocator(call, allocate, nullptr, nullptr), "release");
  refused(pb_call_set(nullptr, PB_INPUT, "x", lend(ones({1}), &deleted), 0), "call");
  refused(pb_call_set(call, PB_INPUT, nullptr, lend(ones({1}), &deleted), 0), "name");
  refused(pb_call_set(call, PB_INPUT, "x", nullptr, 0), "tensor");
  refused(pb_call_count(nullptr, PB_OUTPUT, &count), "call");
  refused(pb_call_count(call, PB_OUTPUT, nullptr), "count");
  refused(pb_call_name(nullptr, PB_OUTPUT, 0, &name), "call");
  refused(pb_call_name(call, PB_OUTPUT, 0, nullptr), "name");
  refused(pb_call_get(nullptr, PB_OUTPUT, "y", &got), "call");
  refused(pb_call_get(call, PB_OUTPUT, nullptr, &got), "name");
  refused(pb_call_get(call, PB_OUTPUT, "y", nullptr), "tensor");
  for (const auto step : {pb_call_infer, pb_call_forward, pb_call_vjp}) refused(step(nullptr), "call");
  pb_call_free(nullptr);
  CHECK(deleted == 2);
}

TEST_CASE("C API: versions, options and the GPU's absence") {
  CHECK(pb_api_version() == PB_API_VERSION);
  CHECK(std::ranges::count(std::string_view(pb_version()), '.') == 2);
  ok(pb_set_option("deterministic", 0));
  CHECK(!deterministic());
  ok(pb_set_option("deterministic", 1));
  std::int64_t value = 0;
  ok(pb_get_option("deterministic", &value));
  CHECK(value == 1);
  CHECK_STATUS(pb_set_option("tf32", 2), PB_BAD_INPUT, "tf32 must be from 0 to 1, got 2");
  CHECK_STATUS(pb_set_option("cpu_threads", 1 << 20), PB_BAD_INPUT, "got 1048576");
  CHECK_STATUS(pb_set_option("speed", 1), PB_BAD_INPUT, "no option \"speed\"", "deterministic");
  ok(pb_release_cached_memory());
  if (has_cuda()) return ok(pb_check_cuda());

  CHECK_STATUS(pb_check_cuda(), PB_BAD_INPUT, why_no_cuda());
  CHECK_STATUS(pb_synchronize(nullptr), PB_BAD_INPUT, why_no_cuda());
  const CCall call("cube");
  DLManagedTensorVersioned* x = lend(ones({2}));
  x->dl_tensor.device.device_type = kDLCUDA;
  ok(pb_call_set(call, PB_INPUT, "x", x, 0));
  CHECK_STATUS(pb_call_forward(call), PB_BAD_INPUT, why_no_cuda());
}

TEST_CASE("C API: managed memory goes with any GPU") {
  const auto place = [](const CCall& call, const char* name, DLDevice device) {
    DLManagedTensorVersioned* tensor = lend(ones({8}));
    tensor->dl_tensor.device = device;
    return pb_call_set(call, PB_INPUT, name, tensor, PB_SHAPE_ONLY | PB_VALID_ADDRESS);
  };
  for (const auto& [managed, plain] : {std::pair("x", "weight"), std::pair("weight", "x")}) {
    const CCall call("rms_norm");
    ok(place(call, managed, {kDLCUDAManaged, 0}));
    ok(place(call, plain, {kDLCUDA, 1}));
    ok(place(call, managed, {kDLCUDAManaged, 0}));
    CHECK_STATUS(place(call, managed, {kDLCUDA, 0}), PB_BAD_INPUT, "other tensors are on cuda:1");
  }
}

TEST_CASE("C API: calls with the same attributes share nothing") {
  for (int i = 0; i < 2200; ++i) {
    const int low = i / 2;
    const CCall call("clamp", text("{\"low\": ", low, '}'));
    CHECK_STATUS(pb_call_forward(call), PB_BAD_INPUT, "x is missing");
    call.set(PB_INPUT, "x", zeros({1}));
    ok(pb_call_forward(call));
    REQUIRE(identical(call.get(PB_OUTPUT, "y"), full({1}, low)));
  }
}

DEVICE_TEST_CASE("C API: threads keep their own messages, and can finish each other's calls") {
  constexpr int count = 4;
  std::array<std::unique_ptr<CCall>, count> calls;
  std::array<std::string, count> messages;
  std::array<pb_status, count> statuses{};
  const auto on_threads = [](const auto& f) {
    std::array<std::jthread, count> threads;
    for (int i = 0; i < count; ++i) threads[i] = std::jthread(f, i);
  };
  for (int i = 0; i < count; ++i) {
    calls[i] = std::make_unique<CCall>("cube");
    calls[i]->set(PB_INPUT, "x", full({100}, i, {.device = device}), PB_WANTS_GRAD);
    calls[i]->set(PB_COTANGENT, "y", ones({100}, {.device = device}));
  }
  CHECK(pb_op_count(nullptr) == PB_BAD_INPUT);
  on_threads([&](int i) {
    messages[i] = pb_last_error();
    pb_set_option(text(i).c_str(), 0);
    statuses[i] = pb_call_forward(*calls[i]);
    messages[i] += pb_last_error();
  });
  on_threads([&](int i) { statuses[i] |= pb_call_vjp(*calls[i]); });
  CHECK(std::string(pb_last_error()) == "the argument `count` is null");
  for (int i = 0; i < count; ++i) {
    REQUIRE(statuses[i] == PB_OK);
    CHECK(messages[i].starts_with(text("there is no option \"", i, '"')));
    CHECK(identical(calls[i]->get(PB_GRADIENT, "x"), full({100}, 3 * i * i)));
  }
}

DEVICE_TEST_CASE("C API: cotangents of higher orders give higher derivatives") {
  const auto number = [&](float value) { return tensor({value}, device); };
  const auto gradients = [&](const NamedTensors& cotangents) {
    const CCall call("pow", R"({"number": 3})");
    call.set(PB_INPUT, "a", number(2), PB_WANTS_GRAD);
    ok(pb_call_forward(call));
    call.set_all(PB_COTANGENT, cotangents);
    ok(pb_call_vjp(call));
    return call.get_all(PB_GRADIENT);
  };
  const NamedTensors second = gradients({{"y", number(5)}, {"2:a", number(1)}});
  CHECK(second.at("a").item() == doctest::Approx(5 * 12));
  CHECK(second.at("1:y").item() == doctest::Approx(12));
  CHECK(gradients({{"y", number(5)}, {"2:a", number(1)}, {"3:a", number(1)}}).at("a").item() == doctest::Approx(5 * 6));
  CHECK_ERROR(gradients({{"y", number(5)}, {"2:b", number(1)}}), "\"2:b\" names no gradient");
  CHECK_ERROR(gradients({{"17:a", number(1)}}), "at most 16");
}
