// Loads a pretrained ResNet-18, such as timm/resnet18.a1_in1k, and classifies a batch of images. If the batch has
// labels, it also takes one training step. tools/compare_resnet.py holds the results to PyTorch's.
#include <pullback/nn/optimizer.h>

#include <iostream>

#include "resnet.h"

namespace {

constexpr const char* usage = R"(usage: resnet WEIGHTS BATCH RESULTS [cpu|cuda]

All three are safetensors files. BATCH holds normalised `images` [N, 3, H, W], whose dtype the model takes, and may hold
`labels` [N]. RESULTS gets `logits`; with labels, also `loss`, each grad.NAME, and each state.NAME after a step of SGD.
)";

void train_once(const ResNet18& model, const pb::Tensor& images, const pb::Tensor& labels, pb::NamedTensors& results) {
  model.set_training();
  pb::Sgd optimizer(model.parameters(), {.lr = 0.01});
  pb::Tape tape;
  const pb::Tensor loss = results["loss"] = cross_entropy(model(images), labels);
  const pb::Gradients gradients = tape.backward(loss);
  optimizer.step(gradients);
  for (const auto& [name, parameter] : model.parameters()) results["grad." + name] = gradients[parameter];
  for (const auto& [name, tensor] : model.state()) results["state." + name] = tensor;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4 || argc > 5) {
    std::cerr << usage;
    return 2;
  }
  const pb::Device device = argc == 5 ? pb::parse_enum<pb::Device>(argv[4], "the device") : pb::default_device();
  const pb::Safetensors batch(argv[2]);
  const pb::Tensor images = batch.load("images", device);

  const ResNet18 model(images.options());
  model.load(argv[1]);
  model.set_training(false);
  pb::NamedTensors results{{"logits", model(images)}};
  std::cout << "classes: " << pb::comma_separated(argmax(results["logits"], -1).to_vector<pb::Index>()) << '\n';

  if (batch.contains("labels")) train_once(model, images, batch.load("labels", device), results);
  save_safetensors(argv[3], results);
} catch (const pb::Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
