// What an op's samples leave unchecked. Internal.
#pragma once

#include <pullback/check/trial.h>

namespace pb::detail {

/// Sees each small sample pass, and then fails whatever could be wrong without any of them noticing.
class Coverage {
 public:
  explicit Coverage(const OpDef& def) : def_(def) {}

  /// The sample has passed on `target`, with kernels up to `path`.
  void add(Trial& trial, const Target& target, KernelPath path);
  /// Keeps a sample, whose reference is sound, for the questions about inputs and attributes.
  void keep(std::unique_ptr<Trial> trial) { trials_.push_back(std::move(trial)); }

  /// The findings of `Check::coverage` and `Check::zeros`. The first belong to `options`.
  Report conclude(TensorOptions options, std::uint64_t seed);

 private:
  using Route = std::tuple<Device, DType, KernelPath>;

  /// What is wrong, if anything.
  std::string fault_of(const FieldDef& input) const;
  std::string fault_of(const AttrDef& attr) const;
  /// Those in which a wrong VJP would show.
  std::vector<Trial*> telling_trials() const;

  const OpDef& def_;
  std::vector<std::unique_ptr<Trial>> trials_;
  /// For each result, with a list's items as one: a sample in which zeros would fail.
  std::map<Route, std::map<std::string, std::optional<std::string>>> witnesses_;
};

}  // namespace pb::detail
