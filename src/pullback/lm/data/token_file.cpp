#include <fcntl.h>
#include <pullback/core/error.h>
#include <pullback/lm/token_file.h>
#include <pullback/lm/tokenizer/settled_tokens.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

int open_nameless(const fs::path& folder) {
  if (const int file = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600); file >= 0) return file;
  std::string name = folder / ".pullback-XXXXXX.tmp";  // for file systems such as NFS
  const int file = mkostemps(name.data(), 4, O_CLOEXEC);
  if (file >= 0) unlink(name.c_str());
  return file;
}

}  // namespace

TokenWriter::TokenWriter(const Tokenizer& tokenizer, fs::path folder, std::size_t piece)
    : tokenizer_(tokenizer), folder_(std::move(folder)), piece_(std::max(piece, least_to_settle)), due_(piece_) {
  constexpr std::string_view sample = "a 1.\né";
  const std::vector<Token> framed = tokenizer.encode(sample);
  const auto bare = std::ranges::search(framed, tokenizer.encode(sample, TextKind::bare));
  before_.assign(framed.begin(), bare.begin());
  after_.assign(bare.end(), framed.end());
  after_.push_back(tokenizer.end_of_text());
  const std::vector<Token> opening = tokenize({}, tokenizer);

  descriptor_ = open_nameless(folder_);
  if (descriptor_ < 0) {
    const std::string reason = std::generic_category().message(errno);
    fail<InputError>(folder_.string(), ": cannot write in the folder: ", reason);
  }
  try {
    write(opening);
  } catch (...) {
    close(descriptor_);
    throw;
  }
  document_start_ = written_;
}

TokenWriter::~TokenWriter() { close(descriptor_); }

void TokenWriter::add(std::string_view text) {
  waiting_ += text;
  if (waiting_.size() < due_) return;
  encode_most();
  due_ = std::max(piece_, 2 * waiting_.size());  // doubling keeps the work linear in text that cannot be cut
}

void TokenWriter::encode_most() {
  const bool is_bytes = dynamic_cast<const ByteTokenizer*>(&tokenizer_) != nullptr;  // which may be cut anywhere
  const auto [bytes, tokens] = is_bytes ? Settled{waiting_.size(), tokenizer_.encode(waiting_, TextKind::part)}
                                        : settle(tokenizer_, waiting_, waiting_kind());
  if (!tokens.empty()) write_text(tokens);
  waiting_.erase(0, bytes);
}

void TokenWriter::end_document() {
  write_text(tokenizer_.encode(waiting_, waiting_kind()));
  write(after_);
  document_start_ = written_;
  waiting_.clear();
  due_ = piece_;
}

void TokenWriter::write_text(std::span<const Token> tokens) {
  if (written_ == document_start_) {
    const auto opens = [&](std::span<const Token> run) { return !run.empty() && run[0] == tokenizer_.start_of_text(); };
    write(std::span(before_).subspan(opens(before_) && opens(tokens) && !repeats_start_ ? 1 : 0));
  }
  write(tokens);
}

void TokenWriter::write(std::span<const Token> tokens) {
  for (std::span bytes = std::as_bytes(tokens); !bytes.empty();) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(written_));
    if (count < 0 && errno != EINTR) fail_to("write");
    if (count < 0) continue;
    bytes = bytes.subspan(count);
    written_ += count;
  }
}

MappedTokens TokenWriter::finish() const {
  const std::size_t bytes = document_start_;
  if (bytes == 0) return {};
  void* start = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (start == MAP_FAILED) fail_to("map");
  return {{static_cast<const Token*>(start), bytes / sizeof(Token)},
          std::shared_ptr<void>(start, [bytes](void* address) { munmap(address, bytes); })};
}

void TokenWriter::fail_to(const char* verb) const {
  const std::string reason = std::generic_category().message(errno);
  fail(folder_.string(), ": cannot ", verb, " the data's tokens, which take 4 bytes each there: ", reason);
}

std::shared_ptr<const Dataset> cut_into_rows(MappedTokens stream, Index length) {
  return std::make_shared<TextDataset>(stream.tokens, std::move(stream.mapping), length);
}

}  // namespace pb::lm
