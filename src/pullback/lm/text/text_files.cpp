#include <pullback/lm/text/input_file.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/text_pieces.h>

namespace pb::lm {

std::string decode_text(std::string_view bytes) {
  TextDecoder decoder;
  std::string all = decoder.push(bytes);
  decoder.finish();
  return all;
}

std::string read_text(const std::filesystem::path& path, std::size_t most_bytes) {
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

}  // namespace pb::lm
