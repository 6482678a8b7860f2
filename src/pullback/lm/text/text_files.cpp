#include <pullback/lm/input_file.h>
#include <pullback/lm/naming.h>
#include <pullback/lm/records.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/text_pieces.h>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

struct WholeDocuments final : DocumentSink {
  void add(std::string_view text) override { current += text; }
  void end_document() override { all.push_back(std::exchange(current, {})); }

  std::vector<std::string> all;
  std::string current;
};

}  // namespace

std::string decode_text(std::string_view bytes) {
  TextDecoder decoder;
  std::string all = decoder.push(bytes);
  decoder.finish();
  return all;
}

std::string read_text(const fs::path& path, std::size_t most_bytes) {
  return naming(path.native(), [&] {
    InputFile file(path);
    const TextSource more = text_of(file);
    std::string all;
    for (std::string piece; !(piece = more()).empty(); all += piece) {
      require<InputError>(piece.size() <= most_bytes - all.size(), "it is longer than ", most_bytes, " bytes");
    }
    return all;
  });
}

Corpus read_corpus(const fs::path& path) {
  WholeDocuments documents;
  DataNotes notes = read_documents({.paths = {path}}, documents);
  return {std::move(documents.all), std::move(notes.skipped)};
}

}  // namespace pb::lm
