#include <pullback/io/file.h>
#include <pullback/lm/text/folders.h>

namespace pb::lm {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool make_folder(const fs::path& path) {
  std::error_code error;
  const bool made = fs::create_directories(path, error);
  require<InputError>(!error, path.string(), ": cannot make the folder: ", error.message());
  return made;
}

void write_files(const fs::path& folder, const SmallFiles& files) {
  make_folder(folder);
  for (const auto& [name, bytes] : files) {
    make_folder((folder / name).parent_path());
    write_file(folder / name, bytes);
  }
}

}  // namespace pb::lm
