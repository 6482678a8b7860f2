// The rows of CSV, TSV, Parquet and Arrow files, each as an object. Errors do not name the file.
#pragma once

#include <pullback/lm/text/columns.h>
#include <pullback/lm/text/rows.h>

namespace pb::lm {

/// Whether the module that reads tables can be loaded. Without it, reading one is an `InputError` with the remedy.
bool can_read_tables();

/// Whether these are the first bytes of a Parquet or an Arrow file.
bool is_columnar(std::string_view start);
void read_columnar_rows(InputFile& file, RowSink& rows);

/// The line of a CSV or TSV text that names the columns.
struct CsvHeader {
  /// It is the first line of `start`, unless a title or a comment stands above one with a name that `columns` knows.
  static CsvHeader find(std::string_view start, const Columns& columns);

  std::size_t offset = 0, lines_above = 0;
  char delimiter = ',';
  bool is_spaced = false;  ///< A space follows each delimiter, and is no part of a cell.
  /// Whether it shows a file of any name to be a table: it is the first line, has a known name, and is no prose.
  bool is_evident = false;
};

/// `more` starts at the start of the text. A blank cell is null, and a blank row is passed over.
void read_csv_rows(const TextSource& more, const CsvHeader& header, RowSink& rows);

}  // namespace pb::lm
