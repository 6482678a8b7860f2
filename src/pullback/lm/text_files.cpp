#include <pullback/io/file.h>
#include <pullback/lm/naming.h>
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

std::string decode_text(std::string_view bytes) { return TextDecoder().push(bytes); }

std::string read_text(const fs::path& path) {
  const std::string bytes = read_file(path);
  return naming(path.native(), [&] { return decode_text(bytes); });
}

Corpus read_corpus(const fs::path& path) {
  WholeDocuments documents;
  std::vector<std::string> skipped = read_in_pieces(path, documents);
  return {std::move(documents.all), std::move(skipped)};
}

}  // namespace pb::lm
