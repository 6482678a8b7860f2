// The data that a run's settings name.
#pragma once

#include <pullback/lm/record_dataset.h>
#include <pullback/lm/run/run_settings.h>

namespace pb::lm {

/// --data and --val, each without the other where one lies within it. The second has no paths if --val names none.
struct RunSources {
  /// It settles `settings.reading`.
  static RunSources of(RunSettings& settings);

  DataSource data, held;
};

/// For resuming from another folder.
void make_data_paths_absolute(RunSettings& settings);

struct RunRecords {
  Records training, held;
};

/// Holds out the share or reads the files that --val gives, and makes the paths absolute.
RunRecords read_run_records(RunSettings& settings);

/// Whether version 0.1 began the run. It goes on with the data as that read it, which its fingerprints describe.
inline bool began_with_release(const RunSettings& settings) { return settings.reading == 1; }

/// For such a run: every file as plain text, JSON too, less those that cannot be decoded. No link to a folder is
/// followed.
DataNotes read_released_documents(const DataSource& source, DocumentSink& documents);
/// For such a run: the first of five forms that fits each record, with its other keys ignored.
Records read_released_records(const std::string& path);

struct ReleasedExamples {
  std::vector<Example> examples;
  std::vector<std::size_t> lines;
};
/// For such a run: every message of the assistant is trained, and examples are cut after `max_tokens`.
ReleasedExamples released_examples(const Records& records, const Tokenizer& tokenizer,
                                   const std::optional<ChatTemplate>& chat_template, Index max_tokens);

}  // namespace pb::lm
