#include <pullback/lm/evaluate.h>

#include "lm/small_model.h"
#include "lm/varied_examples.h"
#include "testing.h"

using namespace pb;
using namespace pb::lm;

TEST_CASE("one long example does not pad the others, and the losses come in the data's order") {
  const Model model = testing::small_byte_model({DType::fp64});
  const auto peak = [&](std::vector<Index> targets) {
    reset_peak_memory(Device::cpu);
    evaluate(model.decoder, testing::VariedExamples(std::move(targets)), 4);
    return memory_stats(Device::cpu).peak;
  };
  CHECK(peak({3, 40, 2, 3}) == peak({40}));

  const testing::VariedExamples data({3, 12, 1, 4, 10, 4});
  const auto losses = [&](Index batch) {
    std::vector<double> all;
    std::size_t next = 0;
    evaluate(model.decoder, data, batch, [&](const Example& example, const std::vector<double>& own) {
      CHECK(example.ids == data.at(static_cast<Index>(next)).ids);
      CHECK(std::ssize(own) == data.targets[next++]);
      all.insert(all.end(), own.begin(), own.end());
    });
    return tensor(all, {std::ssize(all)});
  };
  CHECK(testing::relative_error(losses(4), losses(1)) < 1e-12);
  CHECK(evaluate(model.decoder, data, 4).loss == doctest::Approx(evaluate(model.decoder, data, 1).loss).epsilon(1e-12));
}
