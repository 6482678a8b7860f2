#include <dlfcn.h>
#include <pullback/lm/text/arrow/table_module.h>
#include <pullback/lm/text/input_file.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/tables.h>
#include <pullback/lm/text/unicode.h>

#include <algorithm>
#include <cstdlib>
#include <set>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;
using namespace jinja;
using table_module::Table;

constexpr int most_title_lines = 10;
/// For a table of one column, whose cells may then hold commas without quotes.
constexpr char no_delimiter = '\x1F';

struct Module {
  table_module::Read read = nullptr;
  std::string why_not;
};

/// Beside a built program, in an installed one's prefix, or wherever the system looks for libraries.
Module load_module() {
  std::error_code ignored;
  const fs::path folder = fs::read_symlink("/proc/self/exe", ignored).parent_path();
  fs::path file = table_module::file_name;
  for (const fs::path& place : {folder / file, folder / "../lib/pullback" / file}) {
    if (fs::exists(place, ignored)) file = place;
  }
  if (const char* chosen = std::getenv("PULLBACK_TABLES_MODULE")) file = chosen;
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* read = library ? dlsym(library, table_module::read_symbol) : nullptr;
  return {reinterpret_cast<table_module::Read>(read), read ? "" : dlerror()};
}

const Module& module() {
  static const Module loaded = load_module();
  return loaded;
}

/// Keeps the first exception of the calls that the module makes, to throw it once that has returned.
class Caught {
 public:
  template <class F>
  void run(const F& work) {
    try {
      if (!error_) work();
    } catch (...) {
      error_ = std::current_exception();
    }
  }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

class RowBuilder final : public table_module::Events {
 public:
  RowBuilder(RowSink& rows, std::size_t rows_above) : rows_(rows), row_(rows_above) {}

  void open() override {
    ++depth_;
    caught.run([&] { builder_.open(); });
  }
  void key(std::string_view name) override {
    caught.run([&] {
      // The same name twice would lose a column.
      if (depth_ == 1 && is_first_ && !strip_left(name).empty() && !names_.emplace(ascii_lower(name)).second) {
        fail<InputError>("two columns are named ", excerpt(name), "; rename one");
      }
      builder_.key(valid_utf8(name));
    });
  }
  void close(bool is_object) override {
    --depth_;
    caught.run([&] { builder_.close(is_object); });
  }
  void null() override { add(Value::none()); }
  void boolean(bool value) override { add(Value::boolean(value)); }
  void integer(std::int64_t value) override { add(Value::integer(value)); }
  void real(double value) override { add(Value::real(value)); }
  /// Of bytes that are no text, such as an image's, only the count is kept.
  void string(std::string_view value) override {
    caught.run([&] {
      const bool is_text = valid_length(value) == value.size();
      add(is_text ? Value(std::string(value)) : Value(Members{{"bytes", Value::integer(std::ssize(value))}}));
    });
  }
  bool end_row() override {
    is_first_ = false;
    bool goes_on = false;
    caught.run([&] {
      const auto is_blank = [](const auto& cell) {
        return cell.second.is_absent() || (cell.second.is(Kind::string) && strip_left(cell.second.as_string()).empty());
      };
      ++row_;
      goes_on = std::ranges::all_of(builder_.result().as_object(), is_blank) ||
                rows_.row(builder_.result(), {.line = row_, .in_table = true});
    });
    return goes_on;
  }

  Caught caught;

 private:
  void add(const Value& value) {
    caught.run([&] { builder_.add(value); });
  }

  RowSink& rows_;
  ValueBuilder builder_;
  std::set<std::string> names_;
  std::size_t row_;
  int depth_ = 0;
  bool is_first_ = true;
};

/// Returns Arrow's error, if there is one.
std::string read_table(const Table& table, const char* kind, RowSink& rows, std::size_t rows_above) {
  require<InputError>(can_read_tables(), "it is ", kind,
                      " table, and the module that reads tables cannot be loaded: ", module().why_not,
                      "\n  build it with `./run build` and PULLBACK_TABLES on, set PULLBACK_TABLES_MODULE to its file, "
                      "or export the table as JSON Lines");
  RowBuilder builder(rows, rows_above);
  std::string error;
  module().read(table, builder, error);
  builder.caught.rethrow();
  return valid_utf8(error.substr(0, 200));
}

/// Arrow takes any quotes, with no error: one that is never closed swallows rows, and `"Hi" she said` loses both.
class QuoteCheck {
 public:
  explicit QuoteCheck(const CsvHeader& header) : header_(header), line_(header.lines_above + 1) {}

  /// Returns the piece without the spaces that belong to delimiters. An empty one ends the text.
  std::string pass(std::string_view piece) {
    if (piece.empty() && state_ == quoted) refuse("is never closed");
    std::string passed;
    for (const char c : piece) {
      const bool is_space = header_.is_spaced && state_ == start && last_ == header_.delimiter && c == ' ';
      last_ = c;
      if (is_space) continue;
      passed += c;
      if (state_ == quoted) {
        if (c == '"') state_ = closed;
      } else if (c == '"' && state_ != bare) {
        if (state_ == start) opened_ = line_;
        state_ = quoted;
      } else if (c == header_.delimiter || c == '\n') {
        state_ = start;
      } else {
        if (state_ == closed) refuse("is closed before the cell ends");
        state_ = bare;
      }
      line_ += c == '\n' ? 1 : 0;
    }
    return passed;
  }

 private:
  [[noreturn]] void refuse(const char* how) const {
    fail<InputError>("line ", opened_, ": the quote that opens a cell ", how,
                     "; put the whole cell in quotes, and double those inside it");
  }

  enum : unsigned char { start, bare, quoted, closed } state_ = start;
  CsvHeader header_;
  char last_ = 0;
  std::size_t line_, opened_ = 0;
};

/// The cells of a line that are not blank, without their quotes.
std::vector<std::string> names_in(std::string_view line, char delimiter) {
  std::vector<std::string> names(1);
  bool quoted = false;
  for (const char c : line) {
    quoted ^= c == '"';
    if (c == delimiter && !quoted) {
      names.emplace_back();
    } else if (c != '"') {
      names.back() += c;
    }
  }
  for (std::string& name : names) name = key_name(name);
  std::erase(names, "");
  return names;
}

/// The first line, and those that a quoted cell runs on into.
std::string_view first_row(std::string_view text) {
  bool quoted = false;
  std::size_t end = 0;
  for (; end < text.size() && (quoted || text[end] != '\n'); ++end) {
    const bool may_open = end == 0 || std::string_view("\t,;|\"").find(text[end - 1]) != text.npos;
    if (text[end] == '"') quoted = !quoted && may_open;
  }
  return text.substr(0, quoted ? text.find('\n') : end);
}

char delimiter_of(std::string_view line) {
  char best = no_delimiter;
  for (const char mark : {'\t', ',', ';', '|'}) {
    if (names_in(line, mark).size() > names_in(line, best).size()) best = mark;
  }
  // One name, with blank columns beside it.
  const std::size_t mark = line.find_first_of("\t,;|", line.starts_with('"') ? line.rfind('"') : 0);
  return best == no_delimiter && mark != std::string_view::npos ? line[mark] : best;
}

}  // namespace

bool can_read_tables() { return module().read != nullptr; }

bool is_columnar(std::string_view start) {
  return start.starts_with("PAR1\x15") || start.starts_with({"ARROW1\0\0", 8}) || start.starts_with("\xFF\xFF\xFF\xFF");
}

void read_columnar_rows(InputFile& file, RowSink& rows) {
  using enum Table::Format;
  const auto format = file.peek().starts_with("ARROW1") ? arrow_file
                      : file.peek().starts_with('\xFF') ? arrow_stream
                                                        : parquet;
  const char* kind = format == parquet ? "a Parquet" : "an Arrow";
  const auto whole = file.seekable();
  const std::string error = read_table({format, fileno(whole.get())}, kind, rows, 0);
  require<InputError>(error.empty(), "it cannot be read as ", kind, " table: ", error);
}

CsvHeader CsvHeader::find(std::string_view start, const Columns& columns) {
  std::optional<CsvHeader> first;
  std::size_t offset = 0, widest = 0;
  for (std::size_t above = 0; above <= most_title_lines && offset < start.size(); ++above) {
    const std::string_view line = first_row(start.substr(offset));
    CsvHeader header{offset, above, delimiter_of(line)};
    offset += line.size() + 1;
    const std::vector<std::string> names = names_in(line, header.delimiter);
    const auto lacks_space = [&](char c, char next) { return c == header.delimiter && next != ' '; };
    header.is_spaced = names.size() > 1 && std::ranges::adjacent_find(line, lacks_space) == line.end();
    if (names.empty() || (line.size() == 5 && line.starts_with("sep="))) continue;  // Excel's hint
    if (names.size() > widest && std::ranges::any_of(names, [&](const auto& name) { return columns.knows(name); })) {
      // Prose has words between its commas, and a space after them. And it may have a heading such as "Problem".
      const auto has_space = [](const std::string& name) { return name.find(' ') != std::string::npos; };
      const bool is_prose = names.size() == 1 ? names[0] != "text" && !columns.is_chosen(names[0])
                                              : header.is_spaced && std::ranges::any_of(names, has_space);
      header.is_evident = !first && !is_prose;
      return header;
    }
    if (!first) first = header;
    if (!line.starts_with('#')) widest = std::max(widest, names.size());
  }
  return first.value_or(CsvHeader());
}

void read_csv_rows(const TextSource& more, const CsvHeader& header, RowSink& rows) {
  Caught caught;
  QuoteCheck quotes(header);
  std::size_t skip = header.offset;
  bool ends_line = true;  // Arrow needs the header's line to end
  const auto checked = [&] {
    std::string passed;
    caught.run([&] {
      std::string piece = quotes.pass(more().erase(0, std::exchange(skip, 0)));
      if (piece.empty()) piece = quotes.pass(more());  // the last may have been one space
      if (piece.empty() && !ends_line) piece = "\n";
      ends_line = piece.empty() || piece.ends_with('\n');
      passed = std::move(piece);
    });
    return passed;
  };
  const std::string error =
      read_table({Table::Format::csv, -1, checked, header.delimiter}, "a CSV", rows, header.lines_above + 1);
  caught.rethrow();
  require<InputError>(error.empty(), error,
                      "\n  every row needs as many cells as the header, and may be 16 MiB long; a cell with a "
                      "separator or a line break needs quotes");
}

}  // namespace pb::lm
