#include <pullback/lm/chat/message_parts.h>
#include <pullback/lm/chat/record_parser.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>

namespace pb::lm {

using namespace jinja;

namespace {

using Field = RecordParser::Field;

constexpr std::string_view plain_text = "read as plain text", no_text = "left out, with no text";
constexpr std::size_t most_choices = 32;  // that are looked for in their question, since each costs a pass over it

std::string quoted(const Field& field) { return text('"', field.key.substr(0, 80), '"'); }

Value one_message(const char* role, const Value& content) {
  return Value(List{Value(Members{{"role", Value(std::string(role))}, {"content", content}})});
}

/// Whether `whole` is text with `part` in it, as a column that was rendered from the others is.
bool repeats(const Field& whole, const Field& part) {
  if (!whole.value.is(Kind::string) || !part.value.is(Kind::string)) return false;
  return find_text(whole.value.as_string(), strip_left(strip_right(part.value.as_string()))) != std::string_view::npos;
}

/// A list of strings as one, with a line for each. Any other list stays as it is.
Value as_lines(const Value& list) {
  std::string lines;
  for (const Value& item : list.as_list()) {
    if (!item.is(Kind::string)) return list;
    lines += (lines.empty() ? "" : "\n") + item.as_string();
  }
  return Value(std::move(lines));
}

bool is_list_or_its_text(const Value& value) {
  return value.is(Kind::list) || (value.is(Kind::string) && strip_left(value.as_string()).starts_with('['));
}

bool starts_with_system(const Value& messages) {
  if (!messages.is(Kind::list) || !messages.truthy()) return false;
  const Value role = in_any_case(messages.as_list()[0], "role");
  const std::string name = key_name((role.is_absent() ? in_any_case(messages.as_list()[0], "from") : role).str());
  return name == "system" || name == "developer";
}

}  // namespace

RecordParser::RecordParser(const Value& object, const Columns& columns, bool in_table)
    : columns_(&columns), in_table_(in_table) {
  if (!object.is(Kind::object)) {
    fail<NoForm>("expected an object such as {\"messages\": [...]}, got ", object.description());
  }
  for (const auto& [key, value] : object.as_object()) fields_.push_back({key, key_name(key), value});

  // The choice is for the records that have its keys. Others, as of another file, are read in the usual way.
  const auto& chosen = columns.chosen();
  const bool names_keys = std::ranges::any_of(chosen, [](const auto& choice) { return !choice.second.empty(); });
  if (names_keys && std::ranges::none_of(fields_, [&](const Field& field) { return columns.is_chosen(field.name); })) {
    static const Columns none;
    columns_ = &none;
  }
}

bool RecordParser::is_chosen(Part part) const {
  return columns_->chosen().contains(part) && !columns_->chosen().at(part).empty();
}

/// Whether it has one of a part's usual keys, even a blank one.
bool RecordParser::has_key(Part part) const {
  const auto is_usual = [&](const Field& field) { return std::ranges::count(usual_keys(part), field.name) > 0; };
  return !columns_->chosen().contains(part) && std::ranges::any_of(fields_, is_usual);
}

/// The fields that may hold a part, the likeliest first.
RecordParser::Fields RecordParser::all(Part part) {
  Fields found;
  const auto add = [&](std::string_view name) {
    Field* best = nullptr;
    for (Field& field : fields_) {
      if (field.name == name && !field.value.is_absent() && (!best || field.key == name)) best = &field;
    }
    if (best) found.push_back(best);
  };
  if (is_chosen(part)) add(columns_->chosen().at(part));
  if (columns_->chosen().contains(part)) return found;
  for (const std::string_view name : usual_keys(part)) {
    if (!columns_->is_chosen(name)) add(name);
  }
  // These two also name an id, or a plain text.
  std::erase_if(found, [](const Field* field) {
    return (field->name == "conversation" || field->name == "contents") && !is_list_or_its_text(field->value);
  });
  return found;
}

Field* RecordParser::first(Part part) {
  const Fields found = all(part);
  return found.empty() ? nullptr : found[0];
}

/// A part that a record may lack, unless it is empty.
Field* RecordParser::optional(Part part) {
  for (Field* field : all(part)) {
    if (field->value.truthy()) return field;
  }
  return nullptr;
}

Field* RecordParser::named(const Fields& found, std::string_view name) const {
  const auto place = std::ranges::find(found, name, &Field::name);
  return place == found.end() ? nullptr : *place;
}

/// The first, if the others are copies of it or, for the user's part, its context or a rendering of it.
Field* RecordParser::only(const Fields& found, Part part) {
  if (found.empty()) return nullptr;
  const Fields context = part == Part::user ? all(Part::context) : Fields();
  for (const Field* other : found) {
    if (other->value == found[0]->value || !other->value.truthy() || named(context, other->name)) continue;
    if (part == Part::user && repeats(*other, *found[0])) continue;
    const char* name = part == Part::user ? "user" : "assistant";
    fail<InputError>("both ", quoted(*found[0]), " and ", quoted(*other), " may be the ", name,
                     "'s text; choose one, as with --columns ", name, '=', found[0]->name);
  }
  return found[0];
}

bool RecordParser::is_avoided() {
  Field* label = first(Part::label);
  if (!label) return false;
  const std::optional<bool> flag = as_flag(label->value);
  const bool is_word = key_name(label->value.str()) == "false";
  if (is_chosen(Part::label)) {
    require<InputError>(flag.has_value(), quoted(*label), " must be true, false, 1 or 0");
  } else {
    require<InputError>(flag != false || is_word, quoted(*label), " is 0, which may be a class, or mark an answer to ",
                        "avoid; leave such records out with --columns label=", label->name,
                        ", or train them with --columns label=");
  }
  label->is_read = flag.has_value();
  if (flag == false) form_ = "left out, labelled as answers to avoid";
  return flag == false;
}

/// A text beside an exchange is most often its rendering. If not, it may be a passage that the question is about.
void RecordParser::check_text_repeats(const Field* user, const Field& answer) {
  const Field* whole = optional(Part::text);
  if (!whole || (repeats(*whole, answer) && (!user || repeats(*whole, *user)))) return;
  fail<InputError>("it fits two forms, since ", quoted(*whole), " does not repeat ",
                   user ? quoted(*user) + " and " : "", quoted(answer), "\n  say what ", quoted(*whole),
                   " is: --columns ", user ? "context=" : "user=", whole->name, " for part of the question, ",
                   "text=", whole->name, " to train it alone", user ? ", or text= to leave it out" : "");
}

/// Without a field of one of these names, the answer would be trained on part of its question.
void RecordParser::check_question_is_whole(const Field& user, std::initializer_list<std::string_view> names) const {
  if (columns_->chosen().contains(Part::context)) return;
  for (const Field& field : fields_) {
    if (&field == &user || std::ranges::count(names, field.name) == 0 || columns_->is_chosen(field.name)) continue;
    const Value texts = field.value.is(Kind::string) ? Value(List{field.value}) : field.value;
    const auto is_lost = [&](const Value& part) { return part.is(Kind::string) && !repeats(user, {.value = part}); };
    if (!texts.is(Kind::list)) continue;
    const List& items = texts.as_list();
    if (std::ranges::none_of(std::span(items).first(std::min(items.size(), most_choices)), is_lost)) continue;
    fail<InputError>(quoted(field), " may be part of the question, but ", quoted(user), " does not repeat it\n  ",
                     "add it with --columns context=", field.name, ", or leave it out with --columns context=");
  }
}

bool RecordParser::holds_turns(const Field& field) const {
  if (!in_table_ || !field.value.is(Kind::string)) return field.value.is(Kind::list);
  const std::string_view cell = field.value.as_string(), start = cell.substr(0, 32);
  return cell.starts_with("[{") && (start.find("role") != start.npos || start.find("content") != start.npos);
}

std::string RecordParser::string(Field& field) {
  field.is_read = true;
  if (!field.value.is(Kind::string)) {
    fail<InputError>(quoted(field), " must be a string, got ", field.value.description());
  }
  return field.value.as_string();
}

std::string RecordParser::question(Field& user) {
  std::string joined = string(user);
  for (Field* more : all(Part::context)) {
    if (more == &user || !more->value.truthy() || (more->value == user.value && more->name != "input")) continue;
    if (more->value.is(Kind::list) && is_chosen(Part::context)) more->value = as_lines(more->value);
    joined += (joined.empty() ? "" : "\n\n") + string(*more);
  }
  return joined;
}

std::optional<Record> RecordParser::record() {
  const bool as_plain = is_chosen(Part::prompt) || is_chosen(Part::completion), as_text = is_chosen(Part::text);
  const bool as_exchange = is_chosen(Part::user) || (is_chosen(Part::assistant) && !is_chosen(Part::messages));
  // The richer forms come first, since published sets often carry a `prompt` or a `text` beside them.
  if (Field* messages = as_plain || as_text || as_exchange ? nullptr : first(Part::messages)) {
    return is_avoided() ? std::nullopt : std::optional(from_messages(*messages));
  }

  const Fields users = as_text ? Fields() : all(is_chosen(Part::prompt) ? Part::prompt : Part::user);
  const Fields answers = as_text ? Fields() : all(is_chosen(Part::completion) ? Part::completion : Part::assistant);
  Field *user = named(users, "instruction"), *answer = named(answers, "output");
  if (!user || !answer) user = named(users, "prompt"), answer = named(answers, "completion");
  if ((!user || !answer) && !answers.empty()) {
    user = only(users, Part::user), answer = only(answers, Part::assistant);
    if (!as_plain && !as_exchange) check_text_repeats(user, *answer);
  }
  if (user && answer) {
    if (is_avoided()) return std::nullopt;
    const bool is_plain = as_plain || (!as_exchange && user->name == "prompt" && answer->name == "completion");
    if (answer->name == "answer" && !as_exchange) check_question_is_whole(*user, {"choices", "options"});
    return from_exchange(*user, *answer, is_plain);
  }

  const bool may_be_text = !as_plain && !as_exchange && !is_chosen(Part::messages);
  Field* whole = may_be_text ? first(Part::text) : nullptr;
  const auto is_text = [&](const Field& field) {
    return field.name == (as_text ? columns_->chosen().at(Part::text) : "text");
  };
  if (may_be_text && !whole && users.empty() && answers.empty() && std::ranges::any_of(fields_, is_text)) {
    form_ = no_text;
    return std::nullopt;
  }
  const auto is_role = [](const Field& field) { return field.name == "role"; };  // of a lone message
  const bool lacks_answer = whole && !users.empty() && has_key(Part::assistant) && !repeats(*whole, *users[0]);
  if (!whole || lacks_answer || (whole->name == "content" && !as_text && std::ranges::any_of(fields_, is_role))) {
    fail_for_keys(answers.empty() && !users.empty() ? users[0] : nullptr);
  }
  if (answer && is_avoided()) return std::nullopt;
  form_ = plain_text;
  return Record{.completion = string(*whole)};
}

std::optional<std::string> RecordParser::document() {
  const bool as_other = std::ranges::any_of(
      columns_->chosen(), [](const auto& choice) { return choice.first < Part::text && !choice.second.empty(); });
  Field* whole = as_other ? nullptr : first(Part::text);
  const Field* answer = is_chosen(Part::text) ? nullptr : first(Part::assistant);
  const bool has_chat = !is_chosen(Part::text) && first(Part::messages) != nullptr;

  std::string all;
  if (whole && (answer || has_chat)) {
    if (answer) check_text_repeats(nullptr, *answer);
    if (is_avoided()) return std::nullopt;
    form_ = plain_text;
    all = string(*whole);
  } else {
    std::optional<Record> read = record();
    if (!read) return std::nullopt;
    require<InputError>(!read->chat, "it is a chat, and pretraining takes plain text\n  train on chats with ",
                        "finetune, or name the key that holds the text with --columns text=KEY");
    all = read->prompt + read->completion;
  }
  if (!all.empty()) return all;
  form_ = no_text;
  return std::nullopt;
}

Record RecordParser::from_messages(Field& messages) {
  form_ = "read as chat messages";
  if (is_list_or_its_text(messages.value)) messages.value = decoded(messages.value, quoted(messages));
  Chat chat = opening(starts_with_system(messages.value));
  add_turns(chat, messages, true);
  require<InputError>(messages.value.truthy(), "the list of messages is empty");
  const Fields answers = all(Part::assistant);
  if (!answers.empty() && (chat.role(chat.size() - 1) != "assistant" || is_chosen(Part::assistant))) {
    chat.trained_.assign(chat.size(), false);  // they are the prompt of that answer
    add_answer(chat, *only(answers, Part::assistant));
  }
  return finish(std::move(chat), !in_any_case(messages.value.as_list()[0], "from").is_absent());
}

Record RecordParser::from_exchange(Field& user, Field& answer, bool is_plain) {
  const bool has_turns = holds_turns(user) || holds_turns(answer);
  if (is_plain && !has_turns && !optional(Part::system) && !optional(Part::history) && !is_chosen(Part::context)) {
    form_ = "read as a plain prompt and completion";
    if (!is_chosen(Part::prompt)) check_question_is_whole(user, {"instruction", "input", "context"});
    return {.prompt = string(user), .completion = string(answer)};
  }
  form_ = has_turns ? "read as chat messages, with the prompt as context" : "read as a question and an answer";
  if (holds_turns(user)) user.value = decoded(user.value, quoted(user));
  Chat chat = opening(starts_with_system(user.value));
  if (user.value.is(Kind::list)) {
    add_turns(chat, user, false);
  } else {
    chat.add("user", question(user));
  }
  add_answer(chat, answer);
  require<InputError>(chat.size() > 0, "the list of messages is empty");
  return finish(std::move(chat));
}

/// The system message and the history.
Chat RecordParser::opening(bool has_own_system) {
  Chat chat;
  if (Field* system = has_own_system ? nullptr : optional(Part::system)) {
    system->is_read = true;
    if (const Value parts = system->value["parts"]; parts.is(Kind::list)) system->value = parts;  // Gemini's
    chat.add_messages(one_message("system", system->value.is(Kind::list) ? system->value : Value(string(*system))));
  }
  if (Field* history = optional(Part::history)) naming(quoted(*history), [&] { add_history(chat, *history); });
  return chat;
}

/// Its answers are trained too, as LLaMA-Factory trains them.
void RecordParser::add_history(Chat& chat, Field& history) {
  history.is_read = true;
  const char* expected =
      "expected a list of [question, answer] pairs, or of messages; --columns history= leaves it out";
  const Value turns = decoded(history.value, expected);
  require<InputError>(turns.is_absent() || turns.is(Kind::list), expected);
  for (const Value& turn : turns.iterate()) {
    if (turn.is(Kind::object)) {
      chat.add_messages(Value(List{turn}));
      continue;
    }
    require<InputError>(turn.is(Kind::list) && turn.as_list().size() == 2, expected);
    chat.add_messages(one_message("user", turn.as_list()[0]));
    chat.add_messages(one_message("assistant", turn.as_list()[1]));
  }
}

void RecordParser::add_turns(Chat& chat, Field& field, bool trained) {
  field.is_read = true;
  chat.add_messages(is_list_or_its_text(field.value) ? decoded(field.value, quoted(field)) : field.value, trained);
}

void RecordParser::add_answer(Chat& chat, Field& answer) {
  // A whole number has one spelling. But it may count among the choices of the question.
  const auto is_choices = [](const Field& field) { return field.name == "choices" || field.name == "options"; };
  if (answer.value.is(Kind::integer) && std::ranges::none_of(fields_, is_choices))
    answer.value = Value(answer.value.str());
  holds_turns(answer) ? add_turns(chat, answer, true) : chat.add("assistant", string(answer));
}

/// ShareGPT's tools, and OpenAI's older "functions", lack the object round each that templates expect.
Record RecordParser::finish(Chat chat, bool has_bare_tools) {
  Value tools, variables;
  if (Field* given = optional(Part::tools)) {
    given->is_read = true;
    tools = decoded(given->value, "tools");
    if (has_bare_tools || given->name == "functions") tools = standard_tools(tools);
  }
  for (Field& field : fields_) {
    if (field.name != "chat_template_kwargs" || field.value.is_absent()) continue;
    field.is_read = true;
    variables = field.value;
  }
  chat.set_context(tools, variables);
  return {.chat = std::move(chat)};
}

void RecordParser::fail_for_keys(const Field* user) const {
  std::vector<std::string> keys;
  for (const Field& field : fields_) {
    const char* blank = in_table_ ? " (blank)" : " (null)";
    if (keys.size() < 12) keys.push_back(excerpt(field.key) + (field.value.is_absent() ? blank : ""));
  }
  const std::string got = keys.empty() ? "no keys" : comma_separated(keys);
  for (const auto& [part, key] : columns_->chosen()) {
    const auto has_it = [&name = key](const Field& field) { return field.name == name && !field.value.is_absent(); };
    require<InputError>(part > Part::text || key.empty() || std::ranges::any_of(fields_, has_it), '"', key,
                        "\" is missing, which --columns names; got ", got);
  }
  const char* missing = !user                         ? "expected \"messages\", a question and an answer, or \"text\""
                        : user->name == "instruction" ? "\"output\" is missing"
                        : user->name == "prompt"      ? "\"completion\" is missing"
                                                      : "the answer is missing";
  // The keys of a form, with a blank among them, make a faulty record, and not something else.
  const bool has_form =
      (has_key(Part::user) && has_key(Part::assistant)) || std::ranges::count(fields_, "messages", &Field::name) > 0;
  require<InputError>(!has_form, missing, "; got ", got, "\n  fill in what is missing, or remove the record");
  fail<NoForm>(missing, "; got ", got);
}

}  // namespace pb::lm
