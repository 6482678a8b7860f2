#include <pullback/lm/hub/bnb.h>

#include <bit>
#include <cmath>

namespace pb::lm {
namespace {

constexpr const char* state_suffix = ".quant_state.bitsandbytes__nf4";

/// The F16 that `Safetensors::load` widened to `value`, which loses no bit, not even of a NaN.
std::uint16_t half_bits(float value) {
  const float size = std::abs(value);
  const auto rest = std::bit_cast<std::uint32_t>(std::isfinite(size) ? size * 0x1p-112F : size);
  return static_cast<std::uint16_t>((std::signbit(value) ? 0x8000U : 0U) | (rest >> 13 & 0x7FFFU));
}

/// The packed bytes may be labelled with any dtype.
Tensor as_bytes(const Tensor& stored, Index count) {
  if (stored.bytes() == count) return stored.reinterpreted(DType::uint8, {count}, {1});
  std::vector<std::uint16_t> halves(stored.numel());
  std::transform(stored.data<float>(), stored.data<float>() + stored.numel(), halves.begin(), half_bits);
  return from_host(halves.data(), count, {count}, {DType::uint8});
}

Index block_size_in(const JsonFields& state, const std::string& key) {
  const Index size = state.integer(key);
  state.expect(size >= 32 && size <= 4096 && (size & (size - 1)) == 0, key,
               "it must be a power of two from 32 to 4096");
  return size;
}

}  // namespace

bool declares_nf4(const JsonFields& config) {
  if (!config.is_set("quantization_config")) return false;
  constexpr const char* remedy = "only bitsandbytes' NF4 is supported; use the unquantised model, with --quant nf4";
  const JsonFields fields = config.object("quantization_config");
  fields.expect(fields.string("quant_method", "") == "bitsandbytes", "quant_method", remedy);
  for (const char* key : {"load_in_8bit", "_load_in_8bit"}) fields.expect(!fields.flag(key), key, remedy);
  fields.expect(fields.string("bnb_4bit_quant_type", "") == "nf4", "bnb_4bit_quant_type", remedy);
  return true;
}

bool StoredNf4::is_in(const Shards& shards, const std::string& name) {
  require<InputError>(!shards.contains(name + ".quant_state.bitsandbytes__fp4"), shards.path().native(), ": ", name,
                      " is stored as fp4, and only NF4 is supported");
  return shards.contains(name + state_suffix);
}

StoredNf4::StoredNf4(const Shards& shards, std::string name, const std::optional<Shape>& shape)
    : name_(std::move(name)), parts_{name_, name_ + state_suffix} {
  const std::string origin = text(shards.file_of(parts_[1]).path().native(), ": ", parts_[1]);
  const Tensor json = shards.load(parts_[1]);
  const JsonFields state({static_cast<const char*>(json.address()), static_cast<std::size_t>(json.bytes())}, origin);
  state.expect(state.string("quant_type") == "nf4", "quant_type", "only nf4 is supported");
  const std::vector<Index> sizes = state.integers("shape");
  if (shape) state.expect(std::ranges::equal(sizes, *shape), "shape", text("config.json implies ", *shape));
  const auto is_size = [](Index size) { return size > 0 && size < 1 << 30; };
  state.expect(sizes.size() == 2 && std::ranges::all_of(sizes, is_size), "shape", "it must be that of a matrix");
  shape_ = Shape(sizes);
  block_size_ = block_size_in(state, "blocksize");

  const auto expect_part = [&](const char* suffix, DType dtype, Index count) {
    const std::string& part = parts_.emplace_back(name_ + suffix);
    const Safetensors& file = shards.file_of(part);
    require<InputError>(file.dtype(part) == dtype && file.shape(part) == Shape{count}, file.path().native(), ": ", part,
                        " must be ", dtype, Shape{count}, ", got ", file.dtype(part), file.shape(part));
  };
  const Index blocks = ceil_div(shape_.numel(), block_size_), bytes = ceil_div(shape_.numel(), 2);
  if (state.has("nested_blocksize")) {
    nested_block_size_ = block_size_in(state, "nested_blocksize");
    nested_offset_ = state.number("nested_offset");
    expect_part(".nested_absmax", DType::fp32, ceil_div(blocks, nested_block_size_));
    expect_part(".nested_quant_map", DType::fp32, 256);
  }
  expect_part(".absmax", nested_block_size_ > 0 ? DType::uint8 : DType::fp32, blocks);
  expect_part(".quant_map", DType::fp32, std::ssize(nf4_levels));
  require<InputError>(std::ranges::equal(shards.load(parts_.back()).to_vector<float>(), nf4_levels),
                      shards.path().native(), ": ", parts_.back(), " does not hold the levels of NF4");

  const Safetensors& file = shards.file_of(name_);
  const Index count = file.shape(name_).numel();
  const bool may_be_half = file.dtype(name_) == DType::fp32;
  require<InputError>(count * size_of(file.dtype(name_)) == bytes || (may_be_half && 2 * count == bytes),
                      file.path().native(), ": ", name_, " must have ", bytes, " bytes, got ", file.dtype(name_),
                      file.shape(name_));
}

Nf4Tensor StoredNf4::load(const Shards& shards, Device device) const {
  const Tensor packed = as_bytes(shards.load(name_), ceil_div(shape_.numel(), 2));
  Tensor absmax = shards.load(name_ + ".absmax");
  if (nested_block_size_ > 0) {
    absmax = nf4_expand_absmax(absmax, shards.load(name_ + ".nested_quant_map"), shards.load(name_ + ".nested_absmax"),
                               nested_offset_, nested_block_size_);
  }
  if (device == Device::cpu) return {packed, absmax, shape_, block_size_};
  return {packed.copy({DType::uint8, device}), absmax.copy({DType::fp32, device}), shape_, block_size_};
}

}  // namespace pb::lm
