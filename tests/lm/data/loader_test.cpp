#include <pullback/autograd/tape.h>
#include <pullback/lm/data/loader.h>

#include <set>

#include "lm/small_model.h"
#include "lm/varied_examples.h"
#include "testing.h"

using namespace pb;
using namespace pb::lm;
using lm::detail::Loader;
using testing::VariedExamples;

DEVICE_TEST_CASE("packing and padding a batch changes neither the loss nor a gradient") {
  const auto data = std::make_shared<VariedExamples>(11, 90);
  for (const char* mixer : {"attention", "mla", "kda", "nsa", "ttt"}) {
    DecoderConfig config = testing::small_config;
    config.vocabulary = 256;
    config.kv_heads = config.heads;
    config.layers = {mixer};
    const Decoder decoder = testing::lively_decoder(config, {DType::fp32, device});
    const auto results = [&](const Batch& batch) {
      const auto moved = [&](const Tensor& t) { return t.defined() ? t.copy({t.dtype(), device}) : t; };
      const Packing packing{moved(batch.packing.cu_seqlens), moved(batch.packing.positions)};
      Tape tape;
      const Tensor loss = decoder.loss(moved(batch.ids), moved(batch.targets), {.packing = packing});
      return std::pair(loss, tape.backward(loss));
    };
    Loader plain(data, {.batch = 3}), padded(data, {.batch = 3, .pack = true, .pad = true});
    Index padding = 0;
    for (Index step = 0; step < 4; ++step) {
      INFO(std::string(mixer), " at step ", step);
      const Batch exact = plain.at(step)[0], longer = padded.at(step)[0];
      REQUIRE(longer.packing.cu_seqlens.defined());
      padding += longer.ids.numel() - longer.packing.cu_seqlens.to_vector<Index>().back();
      CHECK(longer.trained == exact.trained);
      const auto [loss, gradients] = results(longer);
      const auto [expected_loss, expected] = results(exact);
      CHECK(testing::relative_error(loss, expected_loss) < 1e-5);
      for (const auto& [name, parameter] : decoder.parameters()) {
        const double error = testing::relative_error(gradients[parameter], expected[parameter]);
        CHECK_MESSAGE(error < 1e-4, name);
      }
    }
    CHECK(padding > 0);
  }
}

TEST_CASE("padded batches come in few shapes, and waste little") {
  for (const bool pack : {false, true}) {
    const auto data = std::make_shared<VariedExamples>(402, 1000);
    Loader plain(data, {.batch = 4, .pack = pack}), padded(data, {.batch = 4, .pack = pack, .pad = true});
    std::set<std::pair<Index, Index>> shapes;
    Index exact = 0, all = 0;
    for (Index step = 0; step < 101; ++step) {
      const Batch batch = padded.at(step)[0];
      if (pack) CHECK(batch.packing.cu_seqlens.numel() == 5);
      shapes.emplace(batch.ids.size(0), batch.ids.size(1));
      all += batch.ids.numel();
      exact += plain.at(step)[0].ids.numel();
    }
    CHECK(shapes.size() <= 24);
    CHECK(all < exact * 106 / 100);
  }
  Loader even(std::make_shared<VariedExamples>(std::vector<Index>(6, 100)), {.batch = 3, .pad = true});
  CHECK(even.at(0)[0].ids.shape() == Shape{3, 100});
  CHECK_FALSE(even.largest_after(0, 10).has_value());
}

TEST_CASE("the largest batch is that of the steps still to come") {
  const auto data = std::make_shared<VariedExamples>(60, 500);
  Loader loader(data, {.batch = 3, .accumulate = 2, .pack = true});
  const auto tried = [&](Index first, Index end) {
    return loader.largest_after(first, end).value_or(loader.at(first)[0]).trained;
  };
  for (Index first = 0; first < 15; ++first) {
    Index most = 0;
    for (Index step = first; step < 15; ++step) {
      for (const Batch& part : loader.at(step)) most = std::max(most, part.trained);
    }
    CHECK(tried(first, 15) == most);
  }
  std::vector<Index> sorted = data->targets;
  std::ranges::sort(sorted, std::greater());
  CHECK(tried(0, INT32_MAX) == sorted[0] + sorted[1] + sorted[2]);
}
