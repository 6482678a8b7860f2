#include <pullback/core/error.h>
#include <pullback/lm/text/input_file.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include <cerrno>

namespace pb::lm {
namespace {

constexpr std::size_t piece_bytes = std::size_t{1} << 16;

[[noreturn]] void fail_to(const char* action) {
  const std::string reason = std::generic_category().message(errno);
  fail<InputError>("cannot ", action, ": ", reason);
}

}  // namespace

/// zlib reads every file, and passes on as it is what is not gzip.
struct InputFile::Streams {
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file{nullptr, gzclose};
  std::unique_ptr<ZSTD_DCtx, std::size_t (*)(ZSTD_DCtx*)> zstd{nullptr, ZSTD_freeDCtx};
  std::string packed;
  std::size_t taken = 0;
  bool in_frame = false;

  std::string read_file() const {
    std::string piece(piece_bytes, '\0');
    const int count = gzread(file.get(), piece.data(), piece_bytes);
    int status = Z_OK;
    gzerror(file.get(), &status);
    if (status == Z_ERRNO) fail_to("read it");
    require<InputError>(status == Z_OK, "its gzip data is ", status == Z_BUF_ERROR ? "cut short" : "damaged");
    piece.resize(count);
    return piece;
  }

  std::string read() {
    if (!zstd) return read_file();
    std::string piece(piece_bytes, '\0');
    ZSTD_outBuffer out{piece.data(), piece.size(), 0};
    while (out.pos < out.size) {
      if (taken == packed.size()) {
        packed = read_file();
        taken = 0;
      }
      if (packed.empty() && !in_frame) break;
      ZSTD_inBuffer in{packed.data(), packed.size(), taken};
      const std::size_t before = out.pos, status = ZSTD_decompressStream(zstd.get(), &out, &in);
      if (ZSTD_isError(status) != 0) fail<InputError>("its zstd data cannot be unpacked: ", ZSTD_getErrorName(status));
      in_frame = status != 0;
      require<InputError>(!in_frame || !packed.empty() || out.pos > before, "its zstd data is cut short");
      taken = in.pos;
    }
    piece.resize(out.pos);
    return piece;
  }
};

InputFile::InputFile(const std::filesystem::path& path) : path_(path), streams_(std::make_unique<Streams>()) {
  streams_->file.reset(path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rbe"));
  if (!streams_->file) fail_to("read it");
  next_ = streams_->read();
  if (next_.starts_with("\x28\xB5\x2F\xFD") || next_.starts_with("\x50\x2A\x4D\x18")) {  // pzstd opens with the second
    streams_->zstd.reset(ZSTD_createDCtx());
    if (!streams_->zstd) throw std::bad_alloc();
    streams_->packed = std::move(next_);
    next_ = streams_->read();
  }
}

InputFile::~InputFile() = default;

std::string InputFile::read() { return std::exchange(next_, next_.size() < piece_bytes ? "" : streams_->read()); }

bool InputFile::is_compressed() const { return streams_->zstd || gzdirect(streams_->file.get()) == 0; }

std::unique_ptr<std::FILE, InputFile::Close> InputFile::seekable() {
  std::error_code ignored;
  const bool as_it_is = !is_compressed() && path_ != "-" && is_regular_file(path_, ignored);
  std::unique_ptr<std::FILE, Close> file(as_it_is ? std::fopen(path_.c_str(), "rbe") : std::tmpfile());
  if (!file) fail_to(as_it_is ? "read it" : "copy it to a temporary file");
  if (as_it_is) return file;
  for (std::string piece; !(piece = read()).empty();) {
    if (std::fwrite(piece.data(), 1, piece.size(), file.get()) < piece.size()) fail_to("copy it to a temporary file");
  }
  if (std::fseek(file.get(), 0, SEEK_SET) != 0) fail_to("copy it to a temporary file");
  return file;
}

}  // namespace pb::lm
