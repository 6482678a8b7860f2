#include <pullback/autograd/recording.h>

namespace pb {

Tape::Tape(TapeOptions options) : recording_(std::make_unique<detail::Recording>(options)) {}
Tape::~Tape() = default;

Gradients Tape::backward(const Tensor& loss) {
  Gradients gradients;
  backward(loss, gradients);
  return gradients;
}

Gradients Tape::backward(std::vector<Seed> seeds) {
  Gradients gradients;
  backward(std::move(seeds), gradients);
  return gradients;
}

void Tape::backward(const Tensor& loss, Gradients& total) {
  require(loss.numel() == 1, "backward: the loss must have one element, got ", loss,
          "\n  reduce it, or give a cotangent");
  backward(std::vector{Seed{loss, ones(loss.shape(), loss.options())}}, total);
}

void Tape::backward(std::vector<Seed> seeds, Gradients& total) { recording_->backward(std::move(seeds), total); }
void Tape::watch(const Tensor& intermediate) { recording_->watch(intermediate); }
bool Tape::tracks(const Tensor& tensor) const { return recording_->tracks(tensor); }

Untaped::Untaped() : scoped_(detail::pause_count(), detail::pause_count() + 1) {}

std::vector<Tensor> recompute_all(std::function<std::vector<Tensor>()> block, Location where) {
  detail::Recording* tape = detail::Recording::current();
  return tape != nullptr ? tape->run_block(std::move(block), where) : block();
}

}  // namespace pb
