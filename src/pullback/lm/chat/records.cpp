#include <pullback/lm/chat/form_tally.h>
#include <pullback/lm/text/data_files.h>
#include <pullback/lm/text/input_file.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/tables.h>
#include <pullback/lm/text_files.h>

#include <algorithm>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;
using namespace jinja;

constexpr std::size_t faults_shown = 5;

std::string name_of(const std::string& path) { return path == "-" ? "standard input" : path; }

bool starts_as_json(std::string_view start) {
  const auto take = [&](std::string_view marks) {
    start = strip_left(start);
    const bool found = !start.empty() && marks.find(start[0]) != marks.npos;
    if (found) start.remove_prefix(1);
    return found;
  };
  take("[");
  return take("{") && take("\"'");
}

/// The one reader of data. What it finds becomes `records`, or else documents. Text files go to `texts`, if it is set.
class DataReader final : RowSink {
 public:
  DataReader(const DataSource& source, std::vector<Record>* records, DocumentSink* texts)
      : source_(source), columns_(source.columns), tally_(columns_), records_(records), texts_(texts) {}

  std::string name() const {
    const std::vector<std::string>& paths = source_.paths;
    require<InputError>(!paths.empty(), "no data is named");
    return paths.size() == 1 ? name_of(paths[0]) : text(name_of(paths[0]), " and ", paths.size() - 1, " more");
  }

  DataNotes read() {
    for (const std::string& path : source_.paths) {
      std::error_code ignored;
      if (path != "-" && fs::is_directory(path, ignored)) {
        read_folder(path);
      } else {
        const std::size_t before = found_;
        const bool is_text = read_file(path, false) == FileKind::text;
        require<InputError>(found_ > before, *file_, is_text ? ": the file is empty" : ": the file holds no examples");
      }
    }
    return finish();
  }

  DataNotes parse(std::string_view json) {
    open(source_.paths[0], false);
    read_json_rows([&] { return std::string(std::exchange(json, {})); }, *this);
    throw_faults();
    require<InputError>(found_ > 0, *file_, ": the file holds no examples");
    return finish();
  }

 private:
  DataNotes finish() {
    if (source_.needs_columns) tally_.require_columns(name());
    std::ranges::move(tally_.lines(name()), std::back_inserter(notes_.forms));
    if (text_files_ > 0 && (!texts_ || !notes_.forms.empty())) {
      notes_.forms.push_back(
          text(name(), ": ", text_files_, text_files_ == 1 ? " file" : " files", " read as plain text"));
    }
    require<InputError>(kept_ > 0, name(), ": every record is left out\n  ", comma_separated(notes_.forms));
    return std::move(notes_);
  }

  void read_folder(const fs::path& folder) {
    const std::size_t before = found_, skipped = notes_.skipped.size();
    const std::vector<fs::path> files = list_files(folder, source_.left_out);
    in_data_set_ = is_data_set(files);
    for (const fs::path& file : files) {
      std::error_code error;
      if (!fs::exists(file, error) && fs::is_symlink(file, error)) {
        notes_.skipped.push_back(file.string() + ": cannot read it: it is a broken link");
      } else if (in_data_set_ && is_readme(file)) {
        notes_.skipped.push_back(file.string() + ": it describes the data set");
      } else {
        read_file_of_folder(file);
      }
    }
    require<InputError>(found_ > before, folder.string(), ": the folder holds no text or records",
                        notes_.skipped.size() > skipped ? "\n  " + notes_.skipped[skipped] : "");
  }

  /// Folders hold images, settings and the like. But a file that is named as data, or was partly read, must be whole.
  void read_file_of_folder(const fs::path& file) {
    const FileKind named = kind_by_name(file);
    try {
      read_file(file, named == FileKind::unknown || named == FileKind::json || named == FileKind::csv);
    } catch (const NotText& error) {
      if (named != FileKind::unknown || has_begun_) throw;
      notes_.skipped.emplace_back(error.what());
    } catch (const NoForm& error) {
      if (named != FileKind::unknown) return notes_.skipped.push_back(error.what());
      // Such as a script or a notebook: among sources it is text, but beside examples it is none of them.
      if (records_ && in_data_set_) return notes_.skipped.push_back(file.string() + ": it holds no records");
      read_file(file, false, FileKind::text);
    }
  }

  void open(const std::string& path, bool may_be_other) {
    file_ = std::make_shared<const std::string>(name_of(path));
    may_be_other_ = may_be_other;
    has_begun_ = false;
  }

  /// If it `may_be_other` than records, and its first is none, that is a `NoForm`.
  FileKind read_file(const std::string& path, bool may_be_other, std::optional<FileKind> forced = {}) {
    open(path, may_be_other);
    const FileKind kind = naming(*file_, [&] {
      InputFile file(path);
      const FileKind named = kind_by_name(path);
      if (!forced && is_columnar(file.peek()) && (!may_be_other || file.peek()[0] != '\xFF')) {
        read_columnar_rows(file, *this);
        return FileKind::columnar;
      }
      const TextSource rest = text_of(file);
      std::string start = rest();
      const CsvHeader header = named == FileKind::text && texts_ ? CsvHeader() : CsvHeader::find(start, columns_);
      const FileKind found = forced.value_or(kind_of(named, start, header));
      const bool is_blank = strip_left(start).empty() && file.peek().empty();
      const TextSource all = [&] { return start.empty() ? rest() : std::exchange(start, {}); };
      has_begun_ = true;
      if (found == FileKind::text) {
        require<NoForm>(!may_be_other || !records_ || !in_data_set_, "it is plain text");
        read_text_file(all);
      } else if (found != FileKind::csv) {
        read_json_rows(all, *this);
      } else if (!is_blank) {
        if (header.lines_above > 0) {
          notes_.forms.push_back(text(*file_, ": the columns are named in line ", header.lines_above + 1));
        }
        read_csv_rows(all, header, *this);
      }
      return found;
    });
    throw_faults();
    return kind;
  }

  /// By its name or, where that does not tell, as for a pipe, by how it starts.
  FileKind kind_of(FileKind named, std::string_view start, const CsvHeader& header) const {
    const std::string_view words = strip_left(start);
    require<InputError>(named != FileKind::columnar || start.empty(), "it is text, not a Parquet or an Arrow table");
    if (named == FileKind::json || named == FileKind::json_lines) {
      // JSON under a comment or a Markdown fence is left to the parser, which names those.
      if (words.empty() || words[0] == '{' || words[0] == '[' || words.find("\n{") != words.npos ||
          words.find("\n[") != words.npos) {
        return named;
      }
      fail<InputError>("it is not JSON: it starts with ", excerpt(words.substr(0, words.find('\n'))),
                       "\n  name a CSV table .csv, and plain text .txt");
    }
    if (named > FileKind::text) return named;
    // Where text files are what is expected, .txt has anything read as it is.
    if (named == FileKind::text && texts_) return named;
    return starts_as_json(start) ? FileKind::json_lines : header.is_evident ? FileKind::csv : FileKind::text;
  }

  void read_text_file(const TextSource& more) {
    if (texts_) {
      if (!texts_->add_document(more)) return;
    } else {
      Record record{.line = 1, .source = file_};
      for (std::string piece; !(piece = more()).empty();) record.completion += piece;
      if (record.completion.empty()) return;
      records_->push_back(std::move(record));
    }
    ++text_files_, ++found_, ++kept_;
  }

  bool row(const Value& value, RowPlace place) override {
    try {
      RecordParser parser(value, columns_, place.in_table);
      if (!records_) {
        if (const std::optional<std::string> document = parser.document()) {
          texts_->add(*document);
          texts_->end_document();
          ++kept_;
        }
      } else if (std::optional<Record> record = parser.record()) {
        record->line = place.line;
        record->source = file_;
        record->is_row = place.in_table;
        records_->push_back(std::move(*record));
        ++kept_;
      }
      tally_.add(parser);
    } catch (const NoForm& error) {
      if (may_be_other_) fail<NoForm>("it holds no records: ", error.what());
      lacks_keys_ |= value.is(Kind::object);
      return fault(error.what(), place);
    } catch (const InputError& error) {
      return fault(error.what(), place);
    }
    may_be_other_ = false;
    ++found_;
    return true;
  }

  bool fault(std::string_view cause, RowPlace place) override {
    // Among sources, a .json file that does not start as JSON is a tool's settings, with comments.
    const bool is_settings = !in_data_set_ && cause.starts_with("it is not valid JSON");
    if (may_be_other_ && (is_settings || kind_by_name(*file_) == FileKind::unknown)) fail<NoForm>(cause);
    may_be_other_ = false;
    if (cause != last_cause_ || cause.find('\n') == cause.npos) {  // a remedy is told once
      faults_ += text(faults_.empty() ? "" : "\n", *file_, place.in_table ? ": row " : ": line ", place.line,
                      place.item > 0 ? text(", item ", place.item) : "", ": ", cause);
    }
    last_cause_ = cause;
    return ++fault_count_ < faults_shown;
  }

  void throw_faults() const {
    require<InputError>(
        faults_.empty(), faults_,
        lacks_keys_ ? "\n  name other keys with --columns, as in user=KEY,assistant=KEY or text=KEY" : "");
  }

  const DataSource& source_;
  Columns columns_;
  FormTally tally_;
  std::vector<Record>* records_;
  DocumentSink* texts_;
  DataNotes notes_;
  std::size_t found_ = 0, kept_ = 0, text_files_ = 0;
  bool in_data_set_ = false;  // whether the folder that is being read holds mostly records

  // Of the file that is being read.
  std::shared_ptr<const std::string> file_;
  bool may_be_other_ = false, has_begun_ = false, lacks_keys_ = false;
  std::string faults_, last_cause_;
  std::size_t fault_count_ = 0;
};

struct WholeDocuments final : DocumentSink {
  void add(std::string_view text) override { current += text; }
  void end_document() override { all.push_back(std::exchange(current, {})); }

  std::vector<std::string> all;
  std::string current;
};

}  // namespace

bool Records::has_chats() const {
  return std::ranges::any_of(items, [](const Record& record) { return record.chat.has_value(); });
}

Records read_records(const DataSource& source, DocumentSink* texts) {
  Records records;
  DataReader reader(source, &records.items, texts);
  records.source = reader.name();
  records.notes = reader.read();
  return records;
}

Records read_records(const fs::path& path) { return read_records(DataSource{.paths = {path}}); }

Records parse_records(std::string_view text, std::string source, const std::string& columns) {
  const DataSource named{{source}, columns};
  Records records{std::move(source), {}};
  records.notes = DataReader(named, &records.items, nullptr).parse(text);
  return records;
}

DataNotes read_documents(const DataSource& source, DocumentSink& documents) {
  return DataReader(source, nullptr, &documents).read();
}

Corpus read_corpus(const fs::path& path) {
  WholeDocuments documents;
  DataNotes notes = read_documents({.paths = {path}}, documents);
  return {std::move(documents.all), std::move(notes.skipped)};
}

}  // namespace pb::lm
