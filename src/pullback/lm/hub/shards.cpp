#include <pullback/lm/hub/other_weights.h>
#include <pullback/lm/hub/shards.h>
#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/json_fields.h>

#include <set>

namespace pb::lm {

Shards::Shards(Safetensors file) : path_(file.path()) { add(std::move(file)); }

Shards::Shards(const std::filesystem::path& folder) : path_(folder / "model.safetensors") {
  if (is_there(path_)) {
    add(Safetensors(path_));
    return;
  }
  path_ += ".index.json";
  if (!is_there(path_)) {
    fail<InputError>(folder.string(), ": the folder holds neither model.safetensors nor model.safetensors.index.json",
                     other_weights(folder));
  }
  const JsonFields map = JsonFields::read(path_).object("weight_map");
  std::set<std::string> opened;
  for (const std::string& name : map.keys()) {
    const std::string shard = map.string(name);
    map.expect(shard.find_first_of(std::string_view("/\0", 2)) == std::string::npos && shard.ends_with(".safetensors"),
               name, "a shard must be a safetensors file in the same folder");
    if (opened.insert(shard).second) {
      std::error_code error;
      require<InputError>(std::filesystem::exists(folder / shard, error) || error, path_.native(), ": the shard ",
                          shard, " is missing; download the model again");
      add(Safetensors(folder / shard));
    }
    map.expect(contains(name) && file_of(name).path().filename() == shard, name, "that file holds no such tensor");
  }
}

void Shards::add(Safetensors file) {
  for (const std::string& name : file.names()) {
    if (homes_.emplace(name, files_.size()).second) continue;
    fail<InputError>(file.path().string(), ": the tensor ", name, " is also in ", file_of(name).path().string());
  }
  files_.push_back(std::move(file));
}

std::vector<std::string> Shards::names() const {
  std::vector<std::string> all;
  all.reserve(homes_.size());
  for (const auto& [name, home] : homes_) all.push_back(name);
  return all;
}

const Safetensors& Shards::file_of(std::string_view name) const {
  const auto found = homes_.find(name);
  require<InputError>(found != homes_.end(), path_.native(), ": the tensor ", name, " is missing");
  return files_[found->second];
}

}  // namespace pb::lm
