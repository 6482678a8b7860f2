// The C functions: they check pointers, and turn exceptions into statuses.
#include <pullback/backends/external_stream.h>
#include <pullback/core/registry.h>
#include <pullback/core/settings.h>

#include <limits>
#include <mutex>
#include <tuple>

#include "call.h"
#include "describe.h"

struct pb_call : pb::c_api::Call {
  using Call::Call;
};

namespace pb::c_api {

/// Written by `pullback_add_c_library`.
void add_ops(Registry& registry);

namespace {

struct Catalogue {
  Catalogue() {
    add_ops(registry);
    all = registry.ops();
  }

  /// The op with these attributes. Reading them costs as much as the rest of a small call, so recent ones are kept.
  AnyOp configured(std::string_view name, std::string_view attrs) {
    constexpr std::size_t most_kept = 1024, longest_kept = 1024;
    const std::lock_guard lock(mutex);
    const auto found = recent.find(std::tuple(name, attrs));
    if (found != recent.end()) return found->second;
    AnyOp op(registry.at(name));
    op.set_attrs(attrs);
    if (recent.size() == most_kept) recent.clear();
    if (attrs.size() <= longest_kept) recent.emplace(std::tuple(std::string(name), std::string(attrs)), op);
    return op;
  }

  Registry registry;
  std::vector<const OpDef*> all;
  std::mutex mutex;
  std::map<const OpDef*, std::string> descriptions;
  std::map<std::tuple<std::string, std::string>, AnyOp, std::less<>> recent;
};

Catalogue& catalogue() {
  static auto* const instance = new Catalogue;  // never destroyed: other threads may call while the process ends
  return *instance;
}

// A plain array, so that reporting needs no memory and works while a thread ends. It has room for the list of all ops.
constinit thread_local std::array<char, 4096> last_error{};

pb_status report(pb_status status, std::string_view message) noexcept {
  constexpr std::array<std::string_view, 2> places{"\n  called at C:0", " (C:0)"};  // see `from_c`
  std::size_t size = 0;
  while (!message.empty() && size + 1 < last_error.size()) {
    const auto place = std::ranges::find_if(places, [&](std::string_view p) { return message.starts_with(p); });
    if (place == places.end()) last_error[size++] = message.front();
    message.remove_prefix(place == places.end() ? 1 : place->size());
  }
  last_error[size] = '\0';
  return status;
}

template <class F>
pb_status guarded(const F& f) noexcept {
  try {
    f();
    return PB_OK;
  } catch (const InputError& error) {
    return report(PB_BAD_INPUT, error.what());
  } catch (const OutOfMemory& error) {
    return report(PB_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return report(PB_OUT_OF_MEMORY, "out of memory on cpu");
  } catch (const std::exception& error) {
    return report(PB_FAILED, error.what());
  } catch (...) {
    return report(PB_FAILED, "an op threw something that is not an exception");
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  require<InputError>(pointer != nullptr, "the argument `", name, "` is null");
  return pointer;
}

/// Where a result goes. It is left empty if the function fails.
template <class T>
T& result(T* pointer, const char* name) {
  return *given(pointer, name) = T{};
}

template <class List>
const auto& entry(const List& list, std::size_t index) {
  require<InputError>(index < list.size(), "the index ", index, " is outside [0, ", list.size(), ')');
  return list[index];
}

struct Option {
  const char* name;
  std::int64_t most;
  int (*get)();
  void (*set)(int value);
};

template <auto Get, auto Set>
constexpr Option option(const char* name) {
  using T = decltype(Get());
  return {name, std::numeric_limits<T>::max(), [] { return int{Get()}; },
          [](int value) { Set(static_cast<T>(value)); }};
}

const Option& find_option(std::string_view name) {
  static constexpr std::array options{
      option<deterministic, set_deterministic>("deterministic"), option<tf32_allowed, set_tf32_allowed>("tf32"),
      option<debug_mode, set_debug_mode>("debug"), option<cpu_threads, set_cpu_threads>("cpu_threads")};
  std::vector<const char*> names;
  for (const Option& candidate : options) {
    if (candidate.name == name) return candidate;
    names.push_back(candidate.name);
  }
  fail<InputError>("there is no option \"", name, "\"; the options are ", comma_separated(names));
}

}  // namespace
}  // namespace pb::c_api

using namespace pb;
using namespace pb::c_api;

int32_t pb_api_version() { return PB_API_VERSION; }

const char* pb_version() { return PB_RELEASE; }

const char* pb_last_error() { return last_error.data(); }

pb_status pb_check_cuda() {
  return guarded([] { require<InputError>(has_cuda(), "cuda is not available: ", why_no_cuda()); });
}

pb_status pb_synchronize(void* stream) {
  return guarded([&] {
    const detail::ExternalStream external(detail::ExternalStream::any_gpu, static_cast<Stream>(stream));
    synchronize(Device::cuda);
  });
}

pb_status pb_release_cached_memory() {
  return guarded([] {
    if (!has_cuda()) return;
    const detail::ExternalStream external(detail::ExternalStream::any_gpu, nullptr);
    release_cached_memory(Device::cuda);
  });
}

pb_status pb_set_option(const char* name, int64_t value) {
  return guarded([&] {
    const Option& found = find_option(given(name, "name"));
    require<InputError>(value >= 0 && value <= found.most, name, " must be from 0 to ", found.most, ", got ", value);
    try {
      found.set(static_cast<int>(value));
    } catch (const Error& error) {
      throw InputError(error.what());
    }
  });
}

pb_status pb_get_option(const char* name, int64_t* value) {
  return guarded([&] {
    int64_t& out = result(value, "value");
    out = find_option(given(name, "name")).get();
  });
}

pb_status pb_op_count(size_t* count) {
  return guarded([&] { result(count, "count") = catalogue().all.size(); });
}

pb_status pb_op_name(size_t index, const char** name) {
  return guarded([&] {
    const char*& out = result(name, "name");
    out = entry(catalogue().all, index)->name;
  });
}

pb_status pb_op_describe(const char* op, const char** json) {
  return guarded([&] {
    const char*& out = result(json, "json");
    const OpDef& def = catalogue().registry.at(given(op, "op"));
    const std::lock_guard lock(catalogue().mutex);
    std::string& description = catalogue().descriptions[&def];
    if (description.empty()) description = describe(def);
    out = description.c_str();
  });
}

pb_status pb_call_new(const char* op, const char* attrs, pb_call** call) {
  return guarded([&] {
    pb_call*& out = result(call, "call");
    out = new pb_call(catalogue().configured(given(op, "op"), attrs != nullptr ? attrs : "{}"));
  });
}

void pb_call_free(pb_call* call) { delete call; }

pb_status pb_call_set_stream(pb_call* call, void* stream) {
  return guarded([&] { given(call, "call")->set_stream(static_cast<Stream>(stream)); });
}

pb_status pb_call_set_allocator(pb_call* call, pb_allocate_fn allocate, pb_release_fn release, void* context) {
  return guarded(
      [&] { given(call, "call")->set_allocator(given(allocate, "allocate"), given(release, "release"), context); });
}

pb_status pb_call_set_seed(pb_call* call, uint64_t seed) {
  return guarded([&] { given(call, "call")->set_seed(seed); });
}

pb_status pb_call_set(pb_call* call, pb_group group, const char* name, DLManagedTensorVersioned* tensor,
                      uint32_t flags) {
  return guarded([&] {
    Managed managed(given(tensor, "tensor"));
    given(call, "call")->set(group, given(name, "name"), std::move(managed), flags);
  });
}

pb_status pb_call_count(const pb_call* call, pb_group group, size_t* count) {
  return guarded([&] {
    size_t& out = result(count, "count");
    out = given(call, "call")->results(group).size();
  });
}

pb_status pb_call_name(const pb_call* call, pb_group group, size_t index, const char** name) {
  return guarded([&] {
    const char*& out = result(name, "name");
    out = entry(given(call, "call")->results(group), index).first.c_str();
  });
}

pb_status pb_call_get(const pb_call* call, pb_group group, const char* name, DLManagedTensorVersioned** tensor) {
  return guarded([&] {
    DLManagedTensorVersioned*& out = result(tensor, "tensor");
    out = given(call, "call")->get(group, given(name, "name")).release();
  });
}

pb_status pb_call_infer(pb_call* call) {
  return guarded([&] { given(call, "call")->infer(); });
}

pb_status pb_call_forward(pb_call* call) {
  return guarded([&] { given(call, "call")->forward(); });
}

pb_status pb_call_vjp(pb_call* call) {
  return guarded([&] { given(call, "call")->vjp(); });
}
