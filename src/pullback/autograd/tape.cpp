#include <pullback/autograd/recording.h>

namespace pb {
namespace {

std::vector<Seed> seed_of(const Tensor& loss) {
  require(loss.numel() == 1, "backward: the loss must have one element, got ", loss,
          "\n  reduce it, or give a cotangent");
  return {Seed{loss, ones(loss.shape(), loss.options())}};
}

}  // namespace

Tape::Tape(TapeOptions options)
    : recording_(detail::Recording::current_or_new(options)), first_node_(recording_->node_count()) {
  recording_->join(*this, options);
}

Tape::~Tape() {
  if (recording_) recording_->leave(*this);
}

Gradients Tape::backward(const Tensor& loss) { return backward(seed_of(loss)); }

Gradients Tape::backward(std::vector<Seed> seeds) {
  Gradients total;
  backward(std::move(seeds), total);
  return total;
}

void Tape::backward(const Tensor& loss, Gradients& total) { backward(seed_of(loss), total); }
void Tape::backward(std::vector<Seed> seeds, Gradients& total) { finish(std::move(seeds), total, false); }

std::vector<Tensor> Tape::gradients(const Tensor& loss, const std::vector<Tensor>& inputs) {
  return gradients(seed_of(loss), inputs);
}

std::vector<Tensor> Tape::gradients(std::vector<Seed> seeds, const std::vector<Tensor>& inputs) {
  for (const Tensor& input : inputs) {
    require(tracks(input), "gradients: the tape does not track this ", input,
            " input\n  call set_wants_grad() on it before the ops that read it");
    watched_.push_back(input);
  }
  Gradients total;
  finish(std::move(seeds), total, true);
  std::vector<Tensor> found;
  found.reserve(inputs.size());
  for (const Tensor& input : inputs) {
    // Zeros have a history too, for the next derivative to start from.
    found.push_back(total.contains(input)
                        ? total[input]
                        : detail::recorded_sum({zeros(input.shape(), input.options())}, widened(input.dtype())));
  }
  return found;
}

void Tape::finish(std::vector<Seed> seeds, Gradients& total, bool watched_only) {
  require(recording_ != nullptr, "backward: this tape has been used; record a new one for each backward pass");
  recording_->check_seeds(seeds, *this);
  const std::shared_ptr<detail::Recording> recording = std::move(recording_);
  const std::vector<Tensor> watched = std::move(watched_);
  used_id_ = recording->id();
  try {
    if (recording->is_nested()) {
      recording->backward_nested(seeds, watched, {first_node_, recording->is_outermost(*this), watched_only}, total);
    } else {
      recording->backward(std::move(seeds), watched, total);
    }
  } catch (...) {
    recording->leave(*this);
    throw;
  }
  recording->leave(*this);
}

void Tape::watch(const Tensor& intermediate) {
  if (!recording_) {  // a recomputed block watches its results again, in backward
    detail::Recording* rerunning = detail::Recording::current();
    require(rerunning != nullptr && rerunning->id() == used_id_ && rerunning->is_rerunning() && tracks(intermediate),
            "watch: this tape has been used");
    return rerunning->watch(intermediate);
  }
  require(tracks(intermediate), "watch: this ", intermediate,
          " tensor was not computed on this tape from anything that wants a gradient");
  watched_.push_back(intermediate);
}

bool Tape::tracks(const Tensor& tensor) const {
  return tensor.self().tape == (recording_ ? recording_->id() : used_id_) || tensor.wants_grad();
}

Untaped::Untaped() : scoped_(detail::pause_count(), detail::pause_count() + 1) {}

std::vector<Tensor> recompute_all(std::function<std::vector<Tensor>()> block, Location where) {
  detail::Recording* tape = detail::Recording::current();
  return tape != nullptr ? tape->run_block(std::move(block), where) : block();
}

}  // namespace pb
