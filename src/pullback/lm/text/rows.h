// The objects of JSON text and the rows of tables, one at a time.
#pragma once

#include <pullback/lm/text/value.h>
#include <pullback/lm/text_pieces.h>

namespace pb::lm {

struct RowPlace {
  std::size_t line = 0;
  std::size_t item = 0;  ///< Counted from 1, in JSON whose objects do not have a line each.
  bool in_table = false;
};

/// Each returns whether to go on.
class RowSink {
 public:
  virtual ~RowSink() = default;
  virtual bool row(const jinja::Value& value, RowPlace place) = 0;
  /// In place of a row that cannot be read.
  virtual bool fault(std::string_view cause, RowPlace place) = 0;
};

/// JSON Lines, a JSON array, or indented objects one after the other.
void read_json_rows(const TextSource& more, RowSink& rows);

}  // namespace pb::lm
