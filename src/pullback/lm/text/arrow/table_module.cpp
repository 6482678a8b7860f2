#include <arrow/array.h>
#include <arrow/csv/reader.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <pullback/lm/text/arrow/table_module.h>
#include <unistd.h>

#include <mutex>

namespace pb::lm::table_module {
namespace {

using namespace arrow;

constexpr int rows_in_a_batch = 256, csv_block_bytes = 16 << 20;

template <class A>
const A& as(const Array& array) {
  return static_cast<const A&>(array);
}

void emit(const Array& array, std::int64_t row, Events& events);

template <class A>
void emit_list(const A& lists, std::int64_t row, Events& events) {
  events.open();
  for (std::int64_t i = 0; i < lists.value_length(row); ++i) emit(*lists.values(), lists.value_offset(row) + i, events);
  events.close(false);
}

void emit_map(const MapArray& maps, std::int64_t row, Events& events) {
  events.open();
  for (std::int64_t i = maps.value_offset(row); i < maps.value_offset(row + 1); ++i) {
    events.key(maps.keys()->GetScalar(i).ValueOr(MakeNullScalar(null()))->ToString());
    emit(*maps.items(), i, events);
  }
  events.close(true);
}

/// A struct has the fields of every row, and those that this row lacks are null.
void emit_struct(const StructArray& structs, std::int64_t row, Events& events) {
  events.open();
  for (int i = 0; i < structs.num_fields(); ++i) {
    if (structs.field(i)->IsNull(row)) continue;
    events.key(structs.type()->field(i)->name());
    emit(*structs.field(i), row, events);
  }
  events.close(true);
}

void emit(const Array& array, std::int64_t row, Events& events) {
  if (array.IsNull(row)) return events.null();
  switch (array.type_id()) {
    case Type::BOOL: return events.boolean(as<BooleanArray>(array).Value(row));
    case Type::INT8: return events.integer(as<Int8Array>(array).Value(row));
    case Type::INT16: return events.integer(as<Int16Array>(array).Value(row));
    case Type::INT32: return events.integer(as<Int32Array>(array).Value(row));
    case Type::INT64: return events.integer(as<Int64Array>(array).Value(row));
    case Type::UINT8: return events.integer(as<UInt8Array>(array).Value(row));
    case Type::UINT16: return events.integer(as<UInt16Array>(array).Value(row));
    case Type::UINT32: return events.integer(as<UInt32Array>(array).Value(row));
    case Type::FLOAT: return events.real(as<FloatArray>(array).Value(row));
    case Type::DOUBLE: return events.real(as<DoubleArray>(array).Value(row));
    case Type::STRING:
    case Type::BINARY: return events.string(as<BinaryArray>(array).GetView(row));
    case Type::LARGE_STRING:
    case Type::LARGE_BINARY: return events.string(as<LargeBinaryArray>(array).GetView(row));
    case Type::STRING_VIEW:
    case Type::BINARY_VIEW: return events.string(as<BinaryViewArray>(array).GetView(row));
    case Type::LIST: return emit_list(as<ListArray>(array), row, events);
    case Type::LARGE_LIST: return emit_list(as<LargeListArray>(array), row, events);
    case Type::FIXED_SIZE_LIST: return emit_list(as<FixedSizeListArray>(array), row, events);
    case Type::MAP: return emit_map(as<MapArray>(array), row, events);
    case Type::STRUCT: return emit_struct(as<StructArray>(array), row, events);
    case Type::EXTENSION: return emit(*as<ExtensionArray>(array).storage(), row, events);
    case Type::DICTIONARY:
      return emit(*as<DictionaryArray>(array).dictionary(), as<DictionaryArray>(array).GetValueIndex(row), events);
    default: return events.string(array.GetScalar(row).ValueOr(MakeNullScalar(null()))->ToString());  // such as dates
  }
}

/// `next` gives null after the last batch.
Status emit_batches(const std::function<Result<std::shared_ptr<RecordBatch>>()>& next, Events& events) {
  while (true) {
    ARROW_ASSIGN_OR_RAISE(const std::shared_ptr<RecordBatch> batch, next());
    if (!batch || batch->num_columns() == 0) return Status::OK();
    ARROW_RETURN_NOT_OK(batch->ValidateFull());
    for (std::int64_t row = 0; row < batch->num_rows(); ++row) {
      events.open();
      for (int column = 0; column < batch->num_columns(); ++column) {
        events.key(batch->column_name(column));
        emit(*batch->column(column), row, events);
      }
      events.close(true);
      if (!events.end_row()) return Status::OK();
    }
  }
}

/// Arrow reads ahead on a thread that may outlive its reader. Once closed, this no longer calls `more`.
class TextStream final : public io::InputStream {
 public:
  explicit TextStream(std::function<std::string()> more) : more_(std::move(more)) {}

  Status Close() override {
    const std::scoped_lock lock(mutex_);
    more_ = nullptr;
    return Status::OK();
  }
  bool closed() const override { return false; }
  Result<std::int64_t> Tell() const override { return Status::NotImplemented("Tell"); }
  Result<std::int64_t> Read(std::int64_t /*count*/, void* /*out*/) override { return Status::NotImplemented("Read"); }
  Result<std::shared_ptr<Buffer>> Read(std::int64_t count) override {
    const std::scoped_lock lock(mutex_);
    std::string block;
    for (std::string piece; more_ && std::ssize(block) < count && !(piece = more_()).empty();) block += piece;
    return Buffer::FromString(std::move(block));
  }

 private:
  std::mutex mutex_;
  std::function<std::string()> more_;
};

/// Every cell is text, so "007" and "NA" stay as they are.
Status read_csv(const std::shared_ptr<TextStream>& text, char delimiter, Events& events) {
  auto reading = csv::ReadOptions::Defaults();
  reading.use_threads = false;
  reading.block_size = csv_block_bytes;
  auto parsing = csv::ParseOptions::Defaults();
  parsing.delimiter = delimiter;
  parsing.newlines_in_values = true;
  parsing.ignore_empty_lines = false;  // so that rows have the numbers that a spreadsheet shows
  parsing.invalid_row_handler = [](const csv::InvalidRow& row) {
    const bool is_blank = row.text.find_first_not_of(" \t,;") == std::string_view::npos;
    return is_blank ? csv::InvalidRowResult::Skip : csv::InvalidRowResult::Error;
  };
  auto converting = csv::ConvertOptions::Defaults();
  converting.default_column_type = utf8();
  converting.null_values = {""};
  converting.strings_can_be_null = true;
  ARROW_ASSIGN_OR_RAISE(const auto reader,
                        csv::StreamingReader::Make(io::default_io_context(), text, reading, parsing, converting));
  return emit_batches([&] { return reader->Next(); }, events);
}

Status read_parquet(const std::shared_ptr<io::ReadableFile>& file, Events& events) {
  // These keep a page in memory, and not a row group, which may be the whole file.
  parquet::ReaderProperties reading;
  reading.enable_buffered_stream();
  reading.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties converting;
  converting.set_pre_buffer(false);
  converting.set_batch_size(rows_in_a_batch);

  parquet::arrow::FileReaderBuilder builder;
  ARROW_RETURN_NOT_OK(builder.Open(file, reading));
  ARROW_ASSIGN_OR_RAISE(const auto table, builder.properties(converting)->Build());
  ARROW_ASSIGN_OR_RAISE(const auto reader, table->GetRecordBatchReader());
  return emit_batches([&] { return reader->Next(); }, events);
}

Status read_file(const Table& table, Events& events) {
  ARROW_ASSIGN_OR_RAISE(const auto file, io::ReadableFile::Open(dup(table.descriptor)));
  if (table.format == Table::Format::parquet) return read_parquet(file, events);
  auto options = ipc::IpcReadOptions::Defaults();
  options.use_threads = false;
  if (table.format == Table::Format::arrow_stream) {
    ARROW_ASSIGN_OR_RAISE(const auto reader, ipc::RecordBatchStreamReader::Open(file, options));
    return emit_batches([&] { return reader->Next(); }, events);
  }
  ARROW_ASSIGN_OR_RAISE(const auto reader, ipc::RecordBatchFileReader::Open(file, options));
  int next = 0;
  return emit_batches(
      [&]() -> Result<std::shared_ptr<RecordBatch>> {
        if (next == reader->num_record_batches()) return nullptr;
        return reader->ReadRecordBatch(next++);
      },
      events);
}

}  // namespace

extern "C" void pullback_read_table_1(const Table& table, Events& events, std::string& error) {
  const auto text = std::make_shared<TextStream>(table.more);
  try {
    const bool is_csv = table.format == Table::Format::csv;
    const Status status = is_csv ? read_csv(text, table.delimiter, events) : read_file(table, events);
    if (!status.ok()) error = status.message();
  } catch (const std::exception& thrown) {
    error = thrown.what();
  }
  static_cast<void>(text->Close());
}

}  // namespace pb::lm::table_module
