#include <pullback/autograd/tape.h>
#include <pullback/core/generator.h>
#include <pullback/io/safetensors.h>
#include <pullback/nn/layers.h>
#include <pullback/ops/reduce.h>

#include <set>

#include "testing.h"

using namespace pb;
using testing::identical;

namespace {

struct Block : Module {
  explicit Block(TensorOptions options)
      : norm(child("norm", LayerNorm(4, options))), linear(child("linear", Linear(4, 3, options))) {}
  Tensor operator()(const Tensor& x) const { return linear(norm(x)); }

  Child<LayerNorm> norm;
  Child<Linear> linear;
};

struct Net : Module {
  explicit Net(TensorOptions options = {})
      : table(child("table", Embedding(5, 4, options))), block(child("block", Block(options))) {
    parameter("alias", table->weight);
  }
  Tensor operator()(const Tensor& ids) const { return block(table(ids)); }

  Child<Embedding> table;
  Child<Block> block;
};

bool same_weights(const Module& module, const NamedTensors& expected) {
  return std::ranges::all_of(module.parameters(), [&](auto& p) { return identical(p.second, expected.at(p.first)); });
}

}  // namespace

TEST_CASE("a module names its parameters and its ops") {
  const Net net;
  std::vector<std::string> names;
  for (const auto& [name, parameter] : net.parameters()) names.push_back(name);
  CHECK(comma_separated(names) ==
        "block.linear.bias, block.linear.weight, block.norm.bias, block.norm.weight, table.weight");
  CHECK(net.parameter_count() == 43);

  struct Scopes : Observer {
    void before(const OpEvent& event) override { seen.emplace(event.scope); }
    std::set<std::string> seen;
  } scopes;
  const ObserverScope observing(scopes);
  net(tensor({1, 2}));
  CHECK(comma_separated(scopes.seen) == "block.linear, block.norm, table");

  struct Twice : Module {
    Tensor a = parameter("a", ones({1})), b = parameter("a", ones({1}));
  };
  CHECK_ERROR(Twice(), "declared twice");
}

TEST_CASE("frozen parameters get no gradient") {
  const Net net;
  net.block->set_frozen();
  Tape tape;
  const Gradients gradients = tape.backward(sum(net(tensor({1, 2}))));
  CHECK(gradients.size() == 1);
  CHECK(gradients.contains(net.table->weight));
}

DEVICE_TEST_CASE("initial weights depend only on the seed") {
  seed(3);
  const Net reference({DType::fp64, Device::cpu});
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    seed(3);
    for (const auto& [name, parameter] : Net({dtype, device}).parameters()) {
      CHECK(testing::relative_error(parameter, reference.parameters().at(name).copy({dtype})) < 1e-6);
    }
  }
}

DEVICE_TEST_CASE("a module loads what it saved, and a wrong file changes nothing") {
  const testing::TempDir folder;
  const std::filesystem::path file = folder.path / "weights.safetensors";
  const Net saved({DType::fp32, device}), net({DType::fp32, device});
  NamedTensors before = net.parameters();
  for (auto& [name, tensor] : before) tensor = tensor.copy();

  const auto load_with = [&](const char* name, const Tensor& replacement) {
    NamedTensors tensors = saved.parameters();
    tensors.erase(name);
    if (replacement.defined()) tensors[name] = replacement;
    save_safetensors(file, tensors);
    net.load(file);
  };
  CHECK_ERROR(load_with("table.weight", {}), "table.weight is missing");
  CHECK_ERROR(load_with("table.weight", zeros({4, 5})), "table.weight must be fp32[5, 4], got fp32[4, 5]");
  CHECK_ERROR(load_with("table.weight", zeros({5, 4}, {DType::int32})), "got int32");
  CHECK_ERROR(load_with("zebra", zeros({1})), "zebra is not expected");
  saved.save(file);
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  CHECK_ERROR(net.load(file), "weights.safetensors");
  CHECK(same_weights(net, before));

  saved.save(file);
  CHECK_THROWS_AS(save_safetensors(file, {{"a", ones({2})}, {"b", Tensor::placeholder({2}, {})}}), Error);
  net.load(file);
  CHECK(same_weights(net, saved.parameters()));
  CHECK(!same_weights(net, before));
}
