// Which losses count as divergence, and which must not.
#include <pullback/lm/run/divergence.h>

#include <random>

#include "lm/varied_examples.h"
#include "testing.h"

using namespace pb;
using namespace pb::lm;
using Losses = std::vector<double>;

namespace {

std::vector<StepRecord> log_of(Index steps, const std::function<double(Index)>& loss) {
  std::vector<StepRecord> log;
  for (Index step = 1; step <= steps; ++step) log.push_back({step, loss(step)});
  return log;
}

/// Whether the last of these scores of 8 examples is refused.
bool diverges(const std::vector<Losses>& scores, const std::vector<StepRecord>& log = {}, Index examples = 1000) {
  lm::detail::DivergenceCheck check(testing::VariedExamples(examples, 4), 1);
  bool refused = false;
  for (const Losses& losses : scores) refused = check.judge(losses, log).has_value();
  return refused;
}

Losses all(double loss) { return Losses(8, loss); }

}  // namespace

TEST_CASE("weights are judged against the best so far, not the last or the first") {
  CHECK(diverges({all(5.5), all(2), all(3.3)}));
  CHECK(diverges({all(2), all(2.3), all(2.6)}));
  CHECK(diverges({all(2), all(NAN)}));
  CHECK_FALSE(diverges({all(2), all(80), all(2.2)}));
  CHECK_FALSE(diverges({all(11), all(11.4)}));
}

TEST_CASE("a loss near zero may wander, and a few examples may get worse") {
  CHECK_FALSE(diverges({all(1e-5), all(0.2)}));
  CHECK(diverges({all(1e-5), all(3)}));
  const Losses two_wrong{0, 0, 9, 0, 0, 0, 7, 0};
  CHECK_FALSE(diverges({all(0), two_wrong}));
  CHECK(diverges({all(0), two_wrong}, {}, 8));  // when they are a quarter of all the data
}

TEST_CASE("a rise on a few examples is a divergence where the steps bear it out") {
  const auto is_refused = [](double rare_loss) {
    const auto loss = [&](Index step) { return step % 4 != 0 ? 0.01 : step <= 60 ? 0.5 : rare_loss; };
    lm::detail::DivergenceCheck check(testing::VariedExamples(1000, 4), 1);
    REQUIRE_FALSE(check.judge(all(0.1), log_of(30, loss)));
    return check.judge({0, 0, 30, 0, 0, 0, 0, 0}, log_of(100, loss)).has_value();
  };
  CHECK(is_refused(15));
  CHECK_FALSE(is_refused(0.5));
}

TEST_CASE("the log shows a divergence that came between two scores, or before the run was resumed") {
  const auto collapse = [](Index step) { return step < 60 ? 2.0 : 3.3; };
  CHECK(diverges({all(5.5), all(3.3)}, log_of(100, collapse)));
  CHECK(diverges({all(3.3)}, log_of(100, collapse)));
  CHECK_FALSE(diverges({all(5.5), all(2.1)}, log_of(100, collapse)));                   // it has just recovered
  CHECK_FALSE(diverges({all(5.5), all(3.3)}, log_of(100, [](Index) { return 2.0; })));  // the examples are hard ones
}

TEST_CASE("batches of one easy or hard example are no divergence") {
  std::mt19937 random(0);
  for (const unsigned hard_in_10 : {1, 3, 5, 7, 9}) {
    for (const Index steps : {3, 20, 40, 100, 300, 2000}) {
      for (int run = 0; run < 6; ++run) {
        CHECK_FALSE(diverges({all(6)}, log_of(steps, [&](Index) { return random() % 10 < hard_in_10 ? 6 : 0.01; })));
      }
    }
  }
}
