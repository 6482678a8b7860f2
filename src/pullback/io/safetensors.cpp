#include <pullback/io/safetensors.h>
#include <pullback/io/safetensors_stream.h>

#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

namespace pb {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

/// In the order of `DType`, then the one that is read by conversion.
constexpr std::array stored_names{"F64", "F32", "BF16", "I64", "I32", "U8", "BOOL", "F16"};
constexpr std::string_view metadata_key = "__metadata__";
constexpr std::size_t size_bytes = 8;
constexpr int max_nesting = 16;
constexpr std::size_t max_values = std::size_t{1} << 22;  // a tensor takes about eight

template <class... Parts>
void expect(bool ok, const Parts&... parts) {
  require<InputError>(ok, parts...);
}

/// A value from the file, escaped and cut to suit a message.
std::string excerpt(const json& value) {
  const std::string all = value.dump(-1, ' ', true, json::error_handler_t::replace);
  return all.size() <= 200 ? all : all.substr(0, 200) + "...";
}

/// What a file with no safetensors header really is, and the remedy.
const char* identify(std::string_view bytes) {
  if (bytes.empty()) return "the file is empty";
  if (bytes.starts_with("version https://git-lfs")) {
    return "this is a Git LFS pointer, not the data it stands for; fetch that with `git lfs pull`";
  }
  if (bytes.starts_with("GGUF")) return "this is a GGUF file; use the model's safetensors weights";
  if (bytes.starts_with("PK\3\4")) {
    return "this is a zip archive, as torch.save and numpy.savez write; convert it to safetensors";
  }
  if (bytes.size() > 1 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5) {
    return "this is a pickle, as older versions of torch.save write; convert it to safetensors";
  }
  if (bytes.starts_with('<')) return "this is a web page, not a safetensors file; download the file again";
  if (bytes.size() <= size_bytes) return "the file is truncated: it ends before its header starts";
  return "this is not a safetensors file: there is no JSON header at byte 8";
}

/// Bounds the nesting and the values before a parser sees them, and counts the keys of the outer two levels, since a
/// parser drops repeated ones.
std::size_t count_keys(std::string_view header) {
  std::size_t keys = 0, values = 0;
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < header.size(); ++i) {
    const char c = header[i];
    if (c == '"') in_string = !in_string;
    if (!in_string && (c == ',' || c == '{' || c == '[')) {
      expect(++values <= max_values, "the header holds more than ", max_values, " values");
    }
    if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '{' || c == '[') {
      expect(++depth <= max_nesting, "the header is nested more than ", max_nesting, " deep at byte ", size_bytes + i);
    } else if (c == '}' || c == ']') {
      --depth;
    } else if (c == ':' && depth <= 2) {
      ++keys;
    }
  }
  return keys;
}

json parse_header(std::string_view header) {
  const std::size_t keys = count_keys(header);
  json parsed;
  try {
    parsed = json::parse(header);
  } catch (const json::parse_error& error) {
    fail<InputError>("the header is not valid JSON at byte ", size_bytes + error.byte - 1);
  } catch (const json::out_of_range&) {
    fail<InputError>("the header holds a number that is too large");
  }
  std::size_t kept = parsed.size();
  for (const json& entry : parsed) kept += entry.is_object() ? entry.size() : 0;
  expect(kept == keys, "the header gives one name to two tensors, or to two fields of one");
  return parsed;
}

const json& member(const json& object, const char* key) {
  expect(object.is_object() && object.contains(key), key, " is missing");
  return object[key];
}

Shape whole_numbers(const json& object, const char* key) {
  const json& list = member(object, key);
  const auto fits = [](const json& item) { return item.is_number_unsigned() && item.get<Index>() >= 0; };
  if (!list.is_array() || list.size() > max_rank || !std::all_of(list.begin(), list.end(), fits)) {
    fail<InputError>(key, " must be a list of at most ", max_rank, " whole numbers, got ", excerpt(list));
  }
  return Shape(list.get<std::vector<Index>>());
}

float from_half(std::uint16_t bits) {
  const std::uint32_t rest = bits & 0x7FFFU;
  // In an fp32's place, the exponent is short of its bias by 112. Multiplying also normalises subnormals.
  const float size =
      rest >= 0x7C00U ? std::bit_cast<float>(0x7F800000U | rest << 13) : std::bit_cast<float>(rest << 13) * 0x1p112F;
  return bits == rest ? size : -size;
}

}  // namespace

Safetensors::Safetensors(std::filesystem::path path)
    : path_(std::move(path)), file_(std::make_shared<MappedFile>(path_)) {
  try {
    read_header();
    check_layout();
  } catch (Error& error) {
    error.wrap(path_.string() + ": ");
    throw;
  }
}

void Safetensors::read_header() {
  const std::string_view bytes = file_->bytes();
  const std::size_t start = bytes.find_first_not_of(" \t\r\n", size_bytes);
  expect(start != bytes.npos && bytes[start] == '{', identify(bytes));
  std::uint64_t size = 0;
  std::memcpy(&size, bytes.data(), size_bytes);
  expect(size <= max_header_bytes, "the header claims ", size, " bytes, more than the limit of ", max_header_bytes);
  expect(size <= bytes.size() - size_bytes, "the file is truncated: it ends at byte ", bytes.size(),
         ", inside a header of ", size, " bytes");
  data_ = bytes.substr(size_bytes + size);

  const json header = parse_header(bytes.substr(size_bytes, size));
  for (const auto& [name, value] : header.items()) {
    if (name == metadata_key) {
      expect(value.is_object() || value.is_null(), metadata_key, " must be an object");
      for (const auto& [key, item] : value.items()) {
        expect(item.is_string(), "the metadata ", excerpt(key), " must be a string");
        metadata_[key] = item.get<std::string>();
      }
      continue;
    }
    try {
      const json& stored = member(value, "dtype");
      const auto* known = std::find(stored_names.begin(), stored_names.end(), stored);
      if (known == stored_names.end()) {
        fail<InputError>("dtype must be one of ", comma_separated(stored_names), "; got ", excerpt(stored));
      }
      const bool is_half = known == &stored_names.back();
      const DType dtype = is_half ? DType::fp32 : static_cast<DType>(known - stored_names.begin());
      const Shape shape = whole_numbers(value, "shape"), span = whole_numbers(value, "data_offsets");
      expect(span.rank() == 2 && span[0] <= span[1], "data_offsets must be a start and an end, got ", span);
      const Index needed = shape.numel() * (is_half ? 2 : size_of(dtype));
      expect(span[1] - span[0] == needed, *known, shape, " takes ", needed, " bytes, but data_offsets ", span, " span ",
             span[1] - span[0]);
      entries_[name] = {shape, dtype, is_half, span[0], span[1]};
    } catch (const Error& error) {  // `Shape`'s too, which are the file's fault here
      fail<InputError>("tensor ", excerpt(name), ": ", error.what());
    }
  }
}

/// The format has the tensors cover the data exactly.
void Safetensors::check_layout() const {
  std::multimap<std::pair<Index, Index>, const std::string*> spans;
  for (const auto& [name, entry] : entries_) spans.emplace(std::pair(entry.begin, entry.end), &name);
  Index covered = 0;
  const std::string* previous = nullptr;
  for (const auto& [span, name] : spans) {
    const auto [begin, end] = span;
    if (end > std::ssize(data_)) {
      fail<InputError>("the file is truncated: tensor ", excerpt(*name), " ends at byte ", end,
                       " of the data, which has ", data_.size());
    }
    if (begin < covered) fail<InputError>("tensors ", excerpt(*previous), " and ", excerpt(*name), " overlap");
    expect(begin == covered, "bytes ", covered, " to ", begin, " of the data belong to no tensor");
    covered = end;
    previous = name;
  }
  expect(covered == std::ssize(data_), "the last ", std::ssize(data_) - covered, " bytes belong to no tensor");
}

std::vector<std::string> Safetensors::names() const {
  std::vector<std::string> all;
  all.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) all.push_back(name);
  return all;
}

const Safetensors::Entry& Safetensors::entry(std::string_view name) const {
  const auto found = entries_.find(name);
  expect(found != entries_.end(), path_.native(), ": there is no tensor \"", name, '"');
  return found->second;
}

Tensor Safetensors::load(std::string_view name, Device device) const {
  const Entry& stored = entry(name);
  const char* bytes = data_.data() + stored.begin;
  const Index count = stored.shape.numel();
  if (stored.dtype == DType::boolean) {  // any byte but 0 is true
    return from_host(bytes, count, stored.shape, {DType::uint8, device}).copy({DType::boolean, device});
  }
  if (!stored.is_half) return from_host(bytes, count, stored.shape, {stored.dtype, device});
  const Buffer host = empty(stored.shape);
  auto* values = host.data<float>();
  for (Index i = 0; i < count; ++i) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, bytes + 2 * i, sizeof bits);
    values[i] = from_half(bits);
  }
  return device == Device::cpu ? Tensor(host) : host.copy({DType::fp32, device});
}

void save_safetensors(const std::filesystem::path& path, const NamedTensors& tensors, const Metadata& metadata) {
  stream_safetensors(path, tensors, [&](const std::string& name) { return tensors.at(name); }, metadata);
}

void stream_safetensors(const std::filesystem::path& path, const NamedTensors& tensors,
                        const std::function<Tensor(const std::string& name)>& produce, const Metadata& metadata) {
  // Wider elements go first, so that every tensor is aligned for readers that map the file.
  std::multimap<Index, const NamedTensors::value_type*, std::greater<>> ordered;
  for (const auto& named : tensors) {
    require(named.second.defined(), path.native(), ": tensor \"", named.first, "\" is undefined");
    require(named.first != metadata_key, path.native(), ": a tensor cannot be named ", metadata_key);
    ordered.emplace(size_of(named.second.dtype()), &named);
  }
  json header = json::object();
  for (const auto& [key, value] : metadata) header[std::string(metadata_key)][key] = value;
  Index offset = 0;
  for (const auto& [width, named] : ordered) {
    const auto& [name, tensor] = *named;
    json& entry = header[name];
    entry["dtype"] = stored_names.at(static_cast<std::size_t>(tensor.dtype()));
    entry["shape"] = std::vector(tensor.shape().begin(), tensor.shape().end());
    entry["data_offsets"] = std::vector{offset, offset + tensor.bytes()};
    offset += tensor.bytes();
  }
  std::string encoded;
  try {
    encoded = header.dump();
  } catch (const json::type_error&) {
    fail(path.native(), ": the names and the metadata must be valid UTF-8");
  }
  const Index size = round_up(std::ssize(encoded), size_bytes);
  require(size <= Safetensors::max_header_bytes, path.native(), ": the header needs ", size,
          " bytes, more than the limit of ", Safetensors::max_header_bytes);
  try {
    count_keys(encoded);  // so that what is written can be read
  } catch (const InputError& error) {
    fail(path.native(), ": ", error.what());
  }
  encoded.resize(static_cast<std::size_t>(size), ' ');

  FileWriter file(path);
  file.write({reinterpret_cast<const char*>(&size), size_bytes});
  file.write(encoded);
  for (const auto& [width, named] : ordered) {
    const auto& [name, promised] = *named;
    const Tensor tensor = produce(name);
    require(tensor.defined() && tensor.shape() == promised.shape() && tensor.dtype() == promised.dtype(), path.native(),
            ": tensor \"", name, "\" must be ", promised, ", got ", tensor);
    const Tensor host = tensor.device() == Device::cpu ? tensor.detached().dense()
                                                       : tensor.detached().copy({tensor.dtype(), Device::cpu});
    file.write({static_cast<const char*>(host.address()), static_cast<std::size_t>(host.bytes())});
  }
  file.commit();
}

}  // namespace pb
