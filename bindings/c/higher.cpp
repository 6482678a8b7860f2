#include "higher.h"

#include <pullback/autograd/recording.h>

#include <charconv>

namespace pb::c_api {
namespace {

Tensor as_variable(const Tensor& tensor) { return tensor.detached().set_wants_grad(); }

/// The VJP of one order, on the current tape. It adds its cotangents to `variables`, for the next order.
TensorList derive(int order, const Saved& saved, const NamedTensors& first, NamedTensors& higher,
                  TensorList& variables) {
  TensorList results;
  if (order == 1) {
    const std::vector<FieldRef> fields = saved.op.fields();
    for (const FieldRef& field : fields) {
      const bool varies = field->wants_grad() || detail::carries_gradient(field, Role::output);
      if (!varies) continue;
      if (!field->is_placeholder()) field->set(variables.emplace_back(field.name(), as_variable(*field)).second);
      if (const auto given = first.find(field.name()); given != first.end()) {
        field->grad = variables.emplace_back("1:" + given->first, as_variable(given->second)).second;
      }
    }
    detail::pull_back_recorded(saved, fields);
    for (const FieldRef& input : fields) {
      if (input->wants_grad()) results.emplace_back(input.name(), input->grad);
    }
    return results;
  }

  Tape tape;
  const TensorList lower = derive(order - 1, saved, first, higher, variables);
  results = variables;
  std::vector<Seed> seeds;
  for (const auto& [name, result] : lower) {
    const auto given = higher.extract(text(order, ':', name));
    if (given.empty()) continue;
    detail::check_cotangent(given.mapped(), result, name);
    const Tensor cotangent = variables.emplace_back(given.key(), as_variable(given.mapped())).second;
    if (tape.tracks(result)) seeds.push_back({result, cotangent});
  }
  const Gradients gradients = seeds.empty() ? Gradients() : tape.backward(std::move(seeds));
  for (auto& [name, x] : results) x = gradients.contains(x) ? gradients[x] : zeros(x.shape(), x.options());
  return results;
}

}  // namespace

int order_of(std::string_view cotangent) {
  int order = 1;
  std::from_chars(cotangent.data(), cotangent.data() + cotangent.size(), order);
  return order;
}

TensorList higher_vjp(const Saved& saved, const NamedTensors& first, const NamedTensors& higher) {
  constexpr int highest_order = 16;
  int order = 2;
  for (const auto& [name, cotangent] : higher) order = std::max(order, order_of(name));
  const char* op = saved.op.def().name;
  require<InputError>(order <= highest_order, op, ": a cotangent's order must be at most ", highest_order, ", got ",
                      order);
  const Untaped hide_outer_tapes;
  NamedTensors unused = higher;
  TensorList variables;
  TensorList results = derive(order, saved, first, unused, variables);
  if (!unused.empty())
    fail<InputError>(op, ": the cotangent \"", unused.begin()->first, "\" names no gradient of the order below");
  return results;
}

}  // namespace pb::c_api
