#include <pullback/nn/accumulator.h>
#include <pullback/ops/arithmetic.h>

namespace pb {

void Accumulator::add(Tape& tape, const Tensor& mean_loss, Index count) {
  require(mean_loss.numel() == 1, "accumulator: the loss must have one element, got ", mean_loss);
  require(count >= 0 && count <= total_ - added_, "accumulator: a part has ", count, " items, but ", total_ - added_,
          " of the ", total_, " are left");
  const double share = count == 0 ? 0 : static_cast<double>(count) / static_cast<double>(total_);
  tape.backward({{mean_loss, full(mean_loss.shape(), share, mean_loss.options())}}, gradients_);
  added_ += count;

  const Untaped untaped;
  const Tensor part = share == 1 ? mean_loss : mean_loss.copy(mean_loss.options(widened(mean_loss.dtype()))) * share;
  loss_ = loss_.defined() ? loss_ + part : part;
}

}  // namespace pb
