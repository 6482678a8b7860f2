#include <pullback/cli/command.h>
#include <pullback/core/generator.h>
#include <pullback/core/settings.h>
#include <pullback/nn/launcher.h>

#include <charconv>
#include <cmath>

namespace pb::cli {
namespace {

template <class T>
void parse_number(const std::string& word, const std::string& name, const char* kind, T& target) {
  const char* end = word.data() + word.size();
  const auto [stop, status] = std::from_chars(word.data(), end, target);
  require<InputError>(status != std::errc::result_out_of_range, name, " is out of range: ", word);
  require<InputError>(status == std::errc() && stop == end && std::isfinite(target), name, " must be ", kind,
                      ", got \"", word, '"');
}

}  // namespace

namespace detail {

void parse(const std::string& word, const std::string& name, int& target) {
  parse_number(word, name, "a whole number", target);
}
void parse(const std::string& word, const std::string& name, Index& target) {
  parse_number(word, name, "a whole number", target);
}
void parse(const std::string& word, const std::string& name, std::uint64_t& target) {
  parse_number(word, name, "a whole number, 0 or more", target);
}
void parse(const std::string& word, const std::string& name, double& target) {
  parse_number(word, name, "a number", target);
}
void parse(const std::string& word, const std::string& /*name*/, std::string& target) { target = word; }
void parse(const std::string& word, const std::string& name, std::filesystem::path& target) {
  require<InputError>(!word.empty(), name, " must be a path, got nothing");
  target = word;
}

}  // namespace detail

Option option(const std::string& name, bool& target, const std::string& help) {
  return {.name = name, .help = help, .kind = Option::Kind::flag, .set = [&](const std::string&) { target = true; }};
}

std::vector<Option> Shared::after(std::vector<Option> own) {
  own.push_back(option("--device", device, "cpu or cuda"));
  own.push_back(option("--dtype", dtype, "fp64, fp32 or bf16"));
  own.back().set = [this](const std::string& word) {
    require<InputError>(word == "fp64" || word == "fp32" || word == "bf16",
                        "--dtype must be one of fp64, fp32, bf16; got \"", word, '"');
    dtype = parse_enum<DType>(word, "--dtype");
  };
  own.push_back(option("--seed", seed, "The seed of the random numbers"));
  own.push_back(option("--deterministic", deterministic, "Repeat bit for bit, at some cost in speed"));
  own.push_back(option("--json", json, "Print one JSON object a line"));
  return own;
}

TensorOptions Shared::apply(DType gpu_dtype) const {
  if (device == Device::cuda) {
    require<InputError>(dtype != DType::fp64, "--dtype fp64 runs only on the CPU; use --device cpu");
    require<InputError>(has_cuda(), "--device cuda: there is no usable GPU: ", why_no_cuda());
  }
  if (!device && dtype != DType::fp64) pb::detail::refuse_unusable_gpu();
  pb::seed(seed);
  set_deterministic(deterministic);
  const Device chosen = device ? *device : dtype == DType::fp64 ? Device::cpu : default_device();
  return {dtype.value_or(chosen == Device::cuda ? gpu_dtype : DType::fp32), chosen};
}

}  // namespace pb::cli
