#include <pullback/core/error.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/text_pieces.h>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

struct WholeDocuments final : DocumentSink {
  void add(std::string_view text) override { current += text; }
  void end_document() override { all.push_back(std::exchange(current, {})); }
  void drop_document() override { current.clear(); }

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
  std::string all;
  decode_file(path, [&](std::string_view piece) {
    require<InputError>(piece.size() <= most_bytes - all.size(), path.native(), ": it is longer than ", most_bytes,
                        " bytes");
    all += piece;
  });
  return all;
}

Corpus read_corpus(const fs::path& path) {
  WholeDocuments documents;
  std::vector<std::string> skipped = read_in_pieces(path, documents);
  return {std::move(documents.all), std::move(skipped)};
}

}  // namespace pb::lm
