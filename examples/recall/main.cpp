// Memory from test-time training alone. Two chunks of tokens pair keys with values, drawn afresh for each sequence, and
// a third chunk asks for each key's value. The model has no attention, so the answers can only come through its fast
// weights. With an inner learning rate of 0 they never change, and the same model is left guessing.
#include <pullback/nn/optimizer.h>
#include <pullback/nn/schedule.h>
#include <pullback/nn/ttt_layer.h>
#include <pullback/pullback.h>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <random>
#include <sstream>

namespace {

constexpr int symbols = 16, blank = symbols;  // of keys and of values; a question's value is blank
constexpr int chunk = 4, pairs = 2 * chunk, length = pairs + chunk;
constexpr int width = 32, batch_size = 32;

/// Keys and values are [N, length], and the answers [N, chunk].
struct Batch {
  pb::Tensor keys, values, answers;
};

Batch draw(std::mt19937& random, pb::Device device) {
  std::vector<int> keys, values, answers, order(symbols), value_of(symbols);
  std::iota(order.begin(), order.end(), 0);
  for (int n = 0; n < batch_size; ++n) {
    std::shuffle(order.begin(), order.end(), random);
    for (int t = 0; t < pairs; ++t) {
      keys.push_back(order[t]);
      values.push_back(value_of[order[t]] = std::uniform_int_distribution(0, symbols - 1)(random));
    }
    std::shuffle(order.begin(), order.begin() + pairs, random);
    for (int t = 0; t < chunk; ++t) {
      keys.push_back(order[t]);
      values.push_back(blank);
      answers.push_back(value_of[order[t]]);
    }
  }
  return {pb::tensor(keys, {batch_size, length}, device), pb::tensor(values, {batch_size, length}, device),
          pb::tensor(answers, {batch_size, chunk}, device)};
}

struct Recaller : pb::Module {
  Recaller(double inner_rate, pb::TensorOptions options)
      : key(child("key", pb::Embedding(symbols, width, options))),
        value(child("value", pb::Embedding(symbols + 1, width, options))),
        memory(child("memory",
                     pb::TttLayer(width, options,
                                  {.head_size = 16, .base_lr = inner_rate, .context = false, .chunk_size = chunk}))),
        head(child("head", pb::Linear(width, symbols, options))) {}

  /// The logits [N, chunk, symbols] of the answers.
  pb::Tensor operator()(const Batch& batch) const {
    return head(slice(memory(key(batch.keys) + value(batch.values)).y, 1, pairs, length));
  }

  pb::Child<pb::Embedding> key, value;
  pb::Child<pb::TttLayer> memory;
  pb::Child<pb::Linear> head;
};

/// Returns the share of right answers in fresh sequences.
double train_and_test(double inner_rate, pb::Device device, unsigned seed) {
  std::mt19937 random(seed);
  pb::seed(seed);
  const Recaller model(inner_rate, {.device = device});
  pb::AdamW optimizer(model.parameters(), {.clip_norm = 1});
  const pb::Schedule schedule{.peak = 2e-2, .warmup = 20, .steps = 200};
  for (pb::Index step = 1; step <= schedule.steps; ++step) {
    const Batch batch = draw(random, device);
    pb::Tape tape;
    const pb::Tensor loss = cross_entropy(model(batch), batch.answers);
    optimizer.set_lr(schedule(step));
    optimizer.step(tape.backward(loss));
    if (step % 50 == 0)
      std::cout << "inner rate " << inner_rate << ", step " << step << ": loss " << loss.item() << '\n';
  }

  constexpr int test_batches = 16;
  double accuracy = 0;
  for (int i = 0; i < test_batches; ++i) {
    const Batch batch = draw(random, device);
    accuracy += mean(argmax(model(batch), -1) == batch.answers).item() / test_batches;
  }
  return accuracy;
}

}  // namespace

int main(int argc, char** argv) try {
  pb::Device device = pb::default_device();
  unsigned seed = 0;
  for (int i = 1; i < argc; i += 2) {
    const std::string option = argv[i], value = i + 1 < argc ? argv[i + 1] : "";
    if (option == "--device") {
      device = pb::parse_enum<pb::Device>(value, option);
    } else if (option != "--seed" || !(std::istringstream(value) >> seed)) {
      std::cerr << "usage: " << argv[0] << " [--device cpu|cuda] [--seed N]\n";
      return 2;
    }
  }
  const double learning = train_and_test(0.01, device, seed), fixed = train_and_test(0, device, seed);
  constexpr double chance = 1.0 / symbols;
  std::cout << "recalled on " << device << ": " << 100 * learning << "%, and " << 100 * fixed
            << "% with an inner rate of 0; chance is " << 100 * chance << "%\n";
  return learning >= 0.9 && fixed <= 2 * chance ? 0 : 1;
} catch (const pb::Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
