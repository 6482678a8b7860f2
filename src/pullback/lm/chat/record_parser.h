// Recognising the form of one record (docs/records.md).
#pragma once

#include <pullback/lm/records.h>
#include <pullback/lm/text/columns.h>

namespace pb::lm {

/// A value with no keys that make a record.
class NoForm : public InputError {
 public:
  using InputError::InputError;
};

/// Null fields count as absent, and keys may be in any case. What is unclear is an `InputError` with the remedy.
class RecordParser {
 public:
  struct Field {
    std::string key{}, name{};  ///< As it is written, and its `key_name`.
    jinja::Value value;
    bool is_read = false;
  };

  /// In a table, a list may be JSON text.
  RecordParser(const jinja::Value& object, const Columns& columns, bool in_table);

  /// Nothing if it is labelled as an answer to avoid, or its text is null.
  std::optional<Record> record();
  /// For pretraining: the text of that, unless it is empty.
  std::optional<std::string> document();

  /// After either of those: what it was read as, in words, and from which fields.
  std::string_view form() const { return form_; }
  const std::vector<Field>& fields() const { return fields_; }

 private:
  using Fields = std::vector<Field*>;

  bool is_chosen(Part part) const;
  bool has_key(Part part) const;
  Fields all(Part part);
  Field* first(Part part);
  Field* optional(Part part);
  Field* only(const Fields& found, Part part);
  Field* named(const Fields& found, std::string_view name) const;

  bool is_avoided();
  void check_text_repeats(const Field* user, const Field& answer);
  void check_question_is_whole(const Field& user, std::initializer_list<std::string_view> names) const;
  bool holds_turns(const Field& field) const;
  std::string string(Field& field);
  std::string question(Field& user);

  Record from_messages(Field& messages);
  Record from_exchange(Field& user, Field& answer, bool is_plain);
  Chat opening(bool has_own_system);
  void add_history(Chat& chat, Field& history);
  void add_turns(Chat& chat, Field& field, bool trained);
  void add_answer(Chat& chat, Field& answer);
  Record finish(Chat chat, bool has_bare_tools = false);
  [[noreturn]] void fail_for_keys(const Field* user) const;

  std::vector<Field> fields_;
  const Columns* columns_;
  bool in_table_;
  std::string_view form_;
};

}  // namespace pb::lm
