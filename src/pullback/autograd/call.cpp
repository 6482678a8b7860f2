#include <pullback/autograd/call.h>
#include <pullback/autograd/call_site.h>
#include <pullback/autograd/recording.h>
#include <pullback/autograd/unfused.h>

namespace pb {
namespace {

constinit thread_local bool unfused = false;

}  // namespace

constinit thread_local const Location* detail::call_site = nullptr;

Unfused::Unfused(bool on) : scoped_(unfused, on) {}

bool Unfused::active() { return unfused; }

void call(OpRef op, Location where) {
  if (detail::call_site != nullptr) where = *detail::call_site;
  detail::with_op_context(op, where, [&] {
    detail::Invocation invocation(op, where);
    detail::Recording* tape = detail::Recording::current();
    if (tape != nullptr) tape->check_frozen(invocation);
    if (invocation.is_plain_composition()) {
      invocation.run_inline();
    } else if (tape != nullptr) {
      tape->run(invocation);
    } else {
      invocation.run();
    }
  });
}

NamedTensors call(const OpDef& def, const NamedTensors& inputs, std::string_view attrs, Location where) {
  const AnyOp op(def);
  for (const auto& [name, tensor] : inputs) op.set(name, tensor);
  op.set_attrs(attrs);
  call(op, where);
  return op.tensors(Role::output);
}

}  // namespace pb
