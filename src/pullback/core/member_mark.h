// Telling a module's own handles from copies of them. Internal.
#pragma once

namespace pb::detail {

/// Whether `to` and `from` are one member of two modules, while this thread copies or assigns one module to the other.
/// Defined by nn/.
bool is_part_of_module_copy(const void* to, const void* from) noexcept;

/// Set in the handle that a module returns when it declares a member. Assigning to that handle would part what the
/// module computes with from what it trains and saves. A move keeps the mark, and a copy loses it, unless the whole
/// module is copied.
class MemberMark {
 public:
  MemberMark() = default;
  MemberMark(const MemberMark& other) noexcept : is_set_(other.is_set_ && is_part_of_module_copy(this, &other)) {}
  MemberMark(MemberMark&& other) noexcept = default;
  MemberMark& operator=(const MemberMark& other) noexcept {
    if (other.is_set_ && is_part_of_module_copy(this, &other)) is_set_ = true;
    return *this;
  }
  MemberMark& operator=(MemberMark&& other) noexcept {
    is_set_ |= other.is_set_;
    return *this;
  }

  void set() { is_set_ = true; }
  /// Whether assigning the handle that has `other` would replace a member.
  bool forbids(const MemberMark& other) const { return is_set_ && !is_part_of_module_copy(this, &other); }

 private:
  bool is_set_ = false;
};

}  // namespace pb::detail
