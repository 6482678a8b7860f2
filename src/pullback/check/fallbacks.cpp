#include <pullback/check/fallbacks.h>
#include <pullback/check/profile.h>

#include <cmath>

namespace pb {
namespace {

/// For the other ops, the general kernel is the fast one.
constexpr std::array<std::string_view, 8> tuned_ops{
    "attention", "gated_attention", "mla_attention", "kda", "gated_kda", "nsa", "nsa_select", "ttt"};

bool has_tuned_kernels(const OpEvent& event) {
  return event.depth == 0 && std::ranges::count(tuned_ops, event.op.def().name) > 0;
}

/// Such as "ttt (bf16, B=8 L=512 d=96 dh=96)", alike in both passes.
std::string call_of(const OpEvent& event) {
  if (!has_tuned_kernels(event)) return event.op.def().name;
  Dims dims;
  std::string sizes;
  for (const FieldRef& field : event.op.fields()) {
    const Dims known = dims;
    if (field.def->role != Role::input || !field->defined() || !field.def->shape.match(field->shape(), dims)) continue;
    if (sizes.empty()) sizes = text(field->dtype(), ',');
    for (const Pattern::Term& term : field.def->shape.terms()) {
      if (const Index* size = dims.find(term.name); size && !known.find(term.name))
        sizes += text(' ', term.name, '=', *size);
    }
  }
  return text(event.op.def().name, " (", sizes, ')');
}

}  // namespace

void Fallbacks::before(const OpEvent& event) {
  if (event.pass == Pass::forward && has_tuned_kernels(event)) earlier_path_ = take_path_used();
}

void Fallbacks::after(const OpEvent& event) {
  if (event.pass != Pass::forward || !has_tuned_kernels(event)) return;
  const KernelPath path = take_path_used();
  if (path == KernelPath::general) calls_.insert(call_of(event));
  use_path(std::max(path, earlier_path_));  // for whoever else asks
}

std::vector<std::string> Fallbacks::warnings(const Workload& workload, Device device) const {
  if (calls_.empty()) return {};
  const Profile found = profile(workload, device, 1, call_of);
  std::vector<std::string> sentences;
  for (const std::string& call : calls_) {
    double ms = 0;
    for (const Profile::Row& row : found.rows) ms += row.op == call ? row.ms : 0;
    if (ms <= large_share * found.total_ms) continue;
    sentences.push_back(text(call, " takes ", std::lround(100 * ms / found.total_ms),
                             "% of the time of forward and backward, in its general kernel\n  ",
                             kernel_limit() == KernelPath::general
                                 ? "PULLBACK_KERNELS=general rules out the tuned ones"
                                 : text("its tuned kernels take bf16 at common sizes; `bench --sweep ",
                                        call.substr(0, call.find(' ')), "` shows which")));
  }
  return sentences;
}

}  // namespace pb
