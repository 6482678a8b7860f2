#include <pullback/autograd/call_site.h>
#include <pullback/backends/newton_schulz.h>
#include <pullback/nn/muon.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/optimizer_step.h>

#include <cmath>

namespace pb {
namespace {

/// Of [count, rows, columns].
Tensor orthogonalized(const Tensor& matrices, Index steps) {
  const bool tall = matrices.size(1) > matrices.size(2);
  Tensor x = tall ? matrices.transposed() : matrices;
  for (Index i = 0; i < steps; ++i) x = detail::TensorNewtonSchulzStep::apply(x);
  return tall ? x.transposed() : x;
}

double rate_factor(MuonScale scale, const Shape& shape) {
  const auto rows = static_cast<double>(shape[0]), columns = static_cast<double>(shape[1]);
  return scale == MuonScale::original ? std::sqrt(std::max(1.0, rows / columns))
                                      : 0.2 * std::sqrt(std::max(rows, columns));
}

/// The indices of the matrices, in batches of one shape.
std::vector<std::vector<std::size_t>> batches_of(const std::vector<Tensor>& matrices) {
  constexpr Index most_batch_elements = 1 << 25;  // enough to fill a GPU, and a bound on the temporaries
  std::vector<std::vector<std::size_t>> batches;
  std::map<std::pair<Index, Index>, std::size_t> latest;
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const Tensor& w = matrices[i];
    if (w.numel() == 0) continue;
    std::size_t& at = latest.try_emplace({w.size(0), w.size(1)}, batches.size()).first->second;
    if (at == batches.size() || std::ssize(batches[at]) >= most_batch_elements / w.numel()) {
      at = batches.size();
      batches.emplace_back();
    }
    batches[at].push_back(i);
  }
  return batches;
}

}  // namespace

Muon::Muon(const NamedTensors& matrices, const MuonOptions& options)
    : Optimizer(options.lr, options.weight_decay, {"momentum"}, options.clip_norm), options_(options) {
  require(options.momentum >= 0 && options.momentum < 1, "Muon: momentum must be at least 0 and below 1, got ",
          options.momentum);
  require(options.ns_steps >= 0, "Muon: ns_steps must not be negative, got ", options.ns_steps);
  require(options.eps > 0, "Muon: eps must be positive, got ", options.eps);
  add_group(matrices);
}

void Muon::require_supported(const std::string& name, const Tensor& parameter) const {
  require(parameter.rank() == 2, "Muon: ", name, " must be a matrix, got ", parameter,
          "\n  give such parameters to an AdamW, and merge that");
}

// A Newton-Schulz step holds up to eight tensors of a batch's size, and an op may copy or widen its three operands.
Index Muon::temporary_bytes(const Update& update) const {
  Index elements = 0;
  for (const std::vector<std::size_t>& items : batches_of(update.weights))
    elements = std::max(elements, std::ssize(items) * update.weights[items[0]].numel());
  const Index workspaces = update.lr.device() == Device::cuda ? 64 << 20 : 4 << 10;
  return elements * (8 * size_of(update.dtype) + 3 * size_of(update.lr.dtype())) + workspaces;
}

void Muon::apply(const Update& update, Location where) {
  detail::called_at(where, [&] {
    for (const std::vector<std::size_t>& items : batches_of(update.weights)) apply_to_batch(update, items, where);
  });
}

void Muon::apply_to_batch(const Update& update, std::span<const std::size_t> items, Location where) const {
  const Shape shape = update.weights[items[0]].shape();
  const Index count = std::ssize(items);
  const Tensor directions = empty(Shape{count} + shape, update.lr.options(update.dtype));
  for (Index k = 0; k < count; ++k) {
    const Tensor& m = update.moments[0][items[k]];
    const Tensor fresh = (1 - options_.momentum) * update.gradients[items[k]];
    assign(m, options_.momentum * m + fresh, where);
    const Tensor u = options_.nesterov ? options_.momentum * m + fresh : m;
    assign(directions.narrowed(0, k, 1), u / maximum(global_norm({u}), options_.eps), where);
  }
  const Tensor rate = update.lr * rate_factor(options_.scale, shape), kept = 1 - update.lr * update.weight_decay;
  const Tensor moves = rate * to(orthogonalized(directions, options_.ns_steps), rate.dtype());
  for (Index k = 0; k < count; ++k) {
    const Tensor& w = update.weights[items[k]];
    assign(w, kept * w - moves.narrowed(0, k, 1).reshaped(shape), where);
  }
}

}  // namespace pb
