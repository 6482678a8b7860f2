// Muon (Jordan et al., 2024): momentum, orthogonalised by Newton-Schulz steps.
#pragma once

#include <pullback/nn/optimizer.h>

namespace pb {

/// What a matrix's learning rate is multiplied by, so that one rate suits every shape.
enum class MuonScale : std::uint8_t {
  original,        ///< sqrt(max(1, rows / columns))
  match_rms_adamw  ///< 0.2 sqrt(max(rows, columns)), so that AdamW's rate and decay carry over (Liu et al., 2025).
};

struct MuonOptions {
  double lr = 1e-3;
  double momentum = 0.95;
  bool nesterov = true;
  Index ns_steps = 5;
  double eps = 1e-7;
  MuonScale scale = MuonScale::original;
  double weight_decay = 0.1;
  double clip_norm = 0;  ///< Gradients are scaled down to this global norm; 0 for no limit.
};

/// For the matrices of hidden layers; `merge` an `AdamW` for the other parameters. As `torch.optim.Muon`:
///   m = momentum m + (1 - momentum) g     u = momentum m + (1 - momentum) g with `nesterov`, else m
///   w = w (1 - lr weight_decay) - lr scale newton_schulz(u / max(|u|, eps))
/// The Newton-Schulz steps run in the parameter's dtype, on batches of matrices of one shape.
class Muon : public Optimizer {
 public:
  explicit Muon(const NamedTensors& matrices, const MuonOptions& options = {});

 private:
  void require_supported(const std::string& name, const Tensor& parameter) const final;
  Index temporary_bytes(const Update& update) const final;
  void apply(const Update& update, Location where) final;
  void apply_to_batch(const Update& update, std::span<const std::size_t> items, Location where) const;

  MuonOptions options_;
};

}  // namespace pb
