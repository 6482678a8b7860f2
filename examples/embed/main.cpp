// Training inside a host program: it lends its own buffers, teaches a small convolutional network to tell shapes apart,
// saves it, and tests a reloaded copy on fresh images.
#include <pullback/nn/layers.h>
#include <pullback/nn/schedule.h>
#include <pullback/nn/stepper.h>
#include <pullback/pullback.h>

#include <cmath>
#include <iostream>
#include <random>
#include <sstream>

namespace {

constexpr int side = 24, batch_size = 32;

enum Kind : std::uint8_t { disc, ring, cross, triangle, kinds };

/// Whether a shape of radius 1, centred on the origin, covers the point (x, y).
bool covers(int kind, float x, float y) {
  const float distance = std::hypot(x, y);
  switch (kind) {
    case disc: return distance < 1;
    case ring: return distance < 1 && distance > 0.6F;
    case cross: return distance < 1 && std::min(std::abs(x), std::abs(y)) < 0.25F;
    default: return y < 1 && 2 * std::abs(x) < y + 1;
  }
}

/// The host's side, which knows nothing of tensors.
struct Batch {
  std::vector<float> pixels = std::vector<float>(std::size_t{batch_size} * side * side);
  std::vector<int> labels = std::vector<int>(batch_size);

  void draw(std::mt19937& random) {
    const auto between = [&](float low, float high) { return std::uniform_real_distribution(low, high)(random); };
    auto pixel = pixels.begin();
    for (int& label : labels) {
      label = std::uniform_int_distribution(0, kinds - 1)(random);
      const float radius = between(5, 9), left = -between(radius, side - radius), top = -between(radius, side - radius);
      for (int row = 0; row < side; ++row) {
        for (int column = 0; column < side; ++column) {
          const float x = (left + static_cast<float>(column)) / radius, y = (top + static_cast<float>(row)) / radius;
          *pixel++ = (covers(label, x, y) ? 1.0F : 0.0F) + between(-0.4F, 0.4F);
        }
      }
    }
  }
};

struct Classifier : pb::Module {
  explicit Classifier(pb::TensorOptions options)
      : edges(child("edges", pb::Conv2d(1, 8, 3, options, {.padding = 1}))),
        parts(child("parts", pb::Conv2d(8, 16, 3, options, {.padding = 1}))),
        shapes(child("shapes", pb::Conv2d(16, 32, 3, options, {.padding = 1}))),
        drop(child("drop", pb::Dropout(0.1))),
        head(child("head", pb::Linear(32, kinds, options))) {}

  /// From images [N, 1, H, W] to logits [N, kinds].
  pb::Tensor operator()(pb::Tensor x) const {
    x = relu(max_pool2d(edges(x), 2));
    x = relu(max_pool2d(parts(x), 2));
    x = relu(max(shapes(x), {2, 3}));
    return head(drop(x));
  }

  pb::Child<pb::Conv2d> edges, parts, shapes;
  pb::Child<pb::Dropout> drop;
  pb::Child<pb::Linear> head;
};

/// Returns the accuracy of the reloaded model.
double train_and_test(pb::Device device, unsigned seed, const std::filesystem::path& file) {
  std::mt19937 random(seed);
  pb::seed(seed);

  // These tensors are the batch's own memory, so they show each new drawing. On the CPU, `to` copies nothing either.
  Batch batch;
  const pb::Tensor images = pb::borrow(batch.pixels, {batch_size, 1, side, side});
  const pb::Tensor labels = pb::borrow(batch.labels, {batch_size});

  const Classifier model({.device = device});
  pb::AdamW optimizer(model.parameters(), {.clip_norm = 1});
  const auto loss = [&](std::span<const pb::Tensor> in) { return cross_entropy(model(in[0]), in[1]); };
  pb::Stepper stepper(model, optimizer, loss, {.graph = true});  // on a GPU, a step is one launch of a CUDA graph
  const pb::Schedule schedule{.peak = 1e-2, .warmup = 20, .steps = 300};
  for (pb::Index step = 1; step <= schedule.steps; ++step) {
    batch.draw(random);
    optimizer.set_lr(schedule(step));
    stepper.step({images, labels});
    if (step % 50 == 0) std::cout << "step " << step << ": loss " << stepper.loss().item() << '\n';
  }
  model.save(file);

  const Classifier reloaded({.device = device});
  reloaded.load(file);
  reloaded.set_training(false);
  constexpr int test_batches = 32;
  double accuracy = 0;
  for (int i = 0; i < test_batches; ++i) {
    batch.draw(random);
    const pb::Tensor guesses = argmax(reloaded(to(images, device)), -1);
    accuracy += mean(guesses == to(labels, device)).item() / test_batches;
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
  const double accuracy = train_and_test(device, seed, "shapes.safetensors");
  std::cout << "accuracy on fresh images: " << 100 * accuracy << "% on " << device << '\n';
  return accuracy >= 0.95 ? 0 : 1;
} catch (const pb::Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
