#include <pullback/nn/membership.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

namespace pb::detail {
namespace {

constinit std::atomic<std::uint64_t> ticks = 0;

/// This thread's latest copy or assignment of a module. The members of the derived class follow it, as far apart.
struct ModuleCopy {
  const void *to = nullptr, *from = nullptr;

  std::uintptr_t distance() const {
    return reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
  }
};
constinit thread_local ModuleCopy latest_copy;

/// The tensors of all living modules. A tied tensor has several entries.
struct Table {
  struct Entry {
    std::string name;
    ModuleRecord* module;
  };
  std::mutex mutex;  // for the records too
  std::unordered_multimap<const void*, Entry> entries;

  auto of(const Tensor& tensor) {
    const auto [first, last] = entries.equal_range(&tensor.self());
    return std::ranges::subrange(first, last);
  }
};

Table& table() {
  static auto* const one = new Table;  // modules may be globals
  return *one;
}

}  // namespace

struct ModuleRecord : Pinned {
  ~ModuleRecord() {
    const std::scoped_lock lock(table().mutex);
    for (const Tensor& tensor : tensors) {
      const auto entries = table().of(tensor);
      table().entries.erase(std::ranges::find_if(entries, [&](const auto& e) { return e.second.module == this; }));
    }
    for (const auto& child : children) child->parent = child->parent == this ? nullptr : child->parent;
  }

  ModuleRecord& root() { return parent != nullptr ? parent->root() : *this; }

  std::vector<Tensor> tensors;
  std::vector<std::shared_ptr<ModuleRecord>> children;
  ModuleRecord* parent = nullptr;
  const std::uint64_t made = ++ticks;
  std::atomic<std::uint64_t> placed = made;  // when it was last copied or moved
  bool is_trained = false;
};

Membership::Membership() : record_(std::make_shared<ModuleRecord>()) {}

Membership& Membership::operator=(const Membership& other) noexcept {  // NOLINT(bugprone-unhandled-self-assignment)
  record_ = other.record_;
  record_->placed = ++ticks;
  latest_copy = {this, &other};
  return *this;
}

Membership::~Membership() {
  if (latest_copy.to == this || latest_copy.from == this) latest_copy = {};
}

void Membership::add(const std::string& name, const Tensor& tensor) const {
  const std::scoped_lock lock(table().mutex);
  table().entries.emplace(&tensor.self(), Table::Entry{name, record_.get()});
  record_->tensors.push_back(tensor);
}

void Membership::add(const Membership& child) const {
  const std::scoped_lock lock(table().mutex);
  if (&record_->root() == child.record_.get()) return;  // an earlier copy of this module
  record_->children.push_back(child.record_);
  child.record_->parent = record_.get();
}

void note_trained(const Tensor& tensor) {
  const std::scoped_lock lock(table().mutex);
  for (const auto& [key, entry] : table().of(tensor)) entry.module->root().is_trained = true;
}

bool is_part_of_module_copy(const void* to, const void* from) noexcept {
  return ModuleCopy{to, from}.distance() == latest_copy.distance();
}

void refuse_if_declared(const Tensor& member) {
  require(member.defined(), "module: a parameter that the module was made without cannot be assigned, since it would ",
          "be neither trained nor saved\n  make the module with it");
  const std::scoped_lock lock(table().mutex);
  for (const auto& [key, entry] : table().of(member)) {
    fail("module: cannot replace ", entry.name, " (", member, ") with =, since the old tensor would still be the one ",
         "trained and saved\n  to set its values, call assign(", entry.name,
         ", values); to tie it, construct the layer from the tensor, as in Linear(embedding->weight)");
  }
}

void refuse_if_forgotten(const Tensor& reached, const Tensor& trained) {
  const std::scoped_lock lock(table().mutex);
  const auto owners = table().of(reached), models = table().of(trained);
  if (owners.empty() || models.empty()) return;
  for (const auto& [key, entry] : owners) {
    const ModuleRecord& root = entry.module->root();
    if (root.is_trained || root.placed < models.begin()->second.module->root().made) return;
  }
  fail("the loss depends on ", owners.begin()->second.name, " (", reached, ") of a module that no optimizer has, ",
       "so it would never train\n  make that module a Child, as in Child<Linear> up = child(\"up\", ",
       "Linear(4, 16)); or, if it is not to train, call set_frozen() on it");
}

}  // namespace pb::detail
