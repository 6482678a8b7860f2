#include <fcntl.h>
#include <pullback/io/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>

namespace pb {
namespace {

namespace fs = std::filesystem;

/// Throws with the reason that the last system call gave.
template <class E>
[[noreturn]] void fail_to(const char* verb, const fs::path& path) {
  const std::string reason = std::generic_category().message(errno);
  fail<E>(path.string(), ": cannot ", verb, " it: ", reason);
}

struct OpenFile : Pinned {
  OpenFile(const fs::path& path, int flags) : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | flags)) {}
  ~OpenFile() {
    if (descriptor >= 0) close(descriptor);
  }
  int descriptor;
};

}  // namespace

std::string read_file(const fs::path& path) {
  const OpenFile file(path, 0);
  if (file.descriptor < 0) fail_to<InputError>("read", path);
  std::string bytes;
  std::array<char, 1 << 14> chunk{};
  while (const ssize_t count = read(file.descriptor, chunk.data(), chunk.size())) {
    if (count > 0) bytes.append(chunk.data(), static_cast<std::size_t>(count));
    if (count < 0 && errno != EINTR) fail_to<InputError>("read", path);
  }
  return bytes;
}

MappedFile::MappedFile(const fs::path& path) {
  const OpenFile file(path, O_NONBLOCK);  // opening a pipe would otherwise wait for a writer
  struct stat status{};
  if (file.descriptor < 0 || fstat(file.descriptor, &status) != 0) fail_to<InputError>("read", path);
  require<InputError>(S_ISREG(status.st_mode), path.string(), ": expected a file, got ",
                      S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return;
  const void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
  if (data == MAP_FAILED) fail_to<InputError>("map", path);
  bytes_ = {static_cast<const char*>(data), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

FileWriter::FileWriter(fs::path path) : path_(std::move(path)) {
  std::error_code absent;
  const fs::file_status status = fs::status(path_, absent);
  // Renaming would replace a device or a pipe with a plain file.
  require<InputError>(!fs::exists(status) || fs::is_regular_file(status), path_.string(), ": cannot write it: it is ",
                      fs::is_directory(status) ? "a folder" : "not a regular file");
  static std::atomic<unsigned> count = 0;
  do {
    temporary_ = path_.parent_path() / text(".pullback-", getpid(), '-', count++, ".tmp");
    descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (descriptor_ < 0 && errno == EEXIST);
  if (descriptor_ < 0) fail_to<InputError>("write", path_);
  if (fs::exists(status)) fchmod(descriptor_, static_cast<mode_t>(status.permissions() & fs::perms::all));
}

FileWriter::~FileWriter() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void FileWriter::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count > 0) bytes.remove_prefix(static_cast<std::size_t>(count));
    if (count < 0 && errno != EINTR) fail_to<Error>("write", path_);
  }
}

void FileWriter::commit() {
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0 ||
      std::rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail_to<Error>("write", path_);
  }
  temporary_.clear();
  // The new name lasts through a power cut once the folder is flushed too. Not every file system can do that.
  const OpenFile folder(path_.has_parent_path() ? path_.parent_path() : ".", O_DIRECTORY);
  if (folder.descriptor >= 0) fsync(folder.descriptor);
}

void write_file(const fs::path& path, std::string_view bytes) {
  FileWriter file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace pb
