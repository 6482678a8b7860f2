#include <pullback/io/file.h>
#include <sys/resource.h>

#include <csignal>

#include "testing.h"

using namespace pb;
namespace fs = std::filesystem;

namespace {

Index entries_in(const fs::path& folder) { return std::distance(fs::directory_iterator(folder), {}); }

/// Makes writes fail as on a full disk.
class FileSizeLimit : Pinned {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &previous_);
    const rlimit lowered{bytes, previous_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &lowered);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &previous_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  rlimit previous_{};
  void (*handler_)(int);
};

}  // namespace

TEST_CASE("a file reads back as it was written") {
  const testing::TempDir dir;
  const fs::path path = dir.path / "naïve name.bin";
  for (const std::string& bytes : {std::string(100'000, '\0') + "\r\nend", std::string("short"), std::string()}) {
    write_file(path, bytes);
    CHECK(read_file(path) == bytes);
    CHECK((MappedFile(path).bytes() == bytes));
  }
  CHECK(entries_in(dir.path) == 1);
}

TEST_CASE("a file that cannot be read or written is named") {
  const testing::TempDir dir;
  CHECK_THROWS_AS(read_file(dir.path / "absent"), InputError);
  CHECK_ERROR(read_file(dir.path / "absent"), "absent", "No such file");
  CHECK_ERROR(read_file(dir.path), dir.path.string(), "directory");
  CHECK_ERROR(MappedFile(dir.path), dir.path.string(), "a folder");
  CHECK_ERROR(write_file(dir.path, "x"), dir.path.string(), "a folder");
  CHECK_ERROR(write_file(dir.path / "absent" / "file", "x"), "absent/file", "No such file");
}

TEST_CASE("a write that fails or is abandoned keeps the old file, and leaves nothing behind") {
  const testing::TempDir dir;
  const fs::path path = dir.path / "checkpoint";
  write_file(path, "old");
  FileWriter(path).write("abandoned");
  const auto overflow = [&] {
    const FileSizeLimit limit(100);
    write_file(path, std::string(1000, 'x'));
  };
  CHECK_ERROR(overflow(), "checkpoint", "cannot write");
  CHECK(read_file(path) == "old");
  CHECK(entries_in(dir.path) == 1);
}

TEST_CASE("a replaced file keeps its permissions") {
  const testing::TempDir dir;
  const fs::path path = dir.path / "private";
  write_file(path, "old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  write_file(path, "new");
  CHECK(fs::status(path).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
}
