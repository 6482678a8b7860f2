#include <pullback/autograd/dispatch.h>
#include <pullback/check/draw.h>
#include <pullback/check/replay.h>
#include <pullback/check/trial.h>

#include <charconv>
#include <cmath>

namespace pb {
namespace {

using detail::Target;

constexpr Index most_saved_bytes = Index{256} << 20;

/// The metadata of a saved failure.
class Notes {
 public:
  explicit Notes(const Metadata& notes) : notes_(notes) {}

  static Metadata of(const Sample& sample, const Finding& failure) {
    Metadata notes{{"check", text(failure.check)},         {"device", text(failure.options.device)},
                   {"dtype", text(failure.options.dtype)}, {"kernels", text(failure.path)},
                   {"seed", text(failure.seed)},           {"sample", sample.spec}};
    if (sample.kind == Sample::Kind::refused) notes["refusal"] = sample.label;
    if (const auto& bound = sample.elementwise_bound)
      notes["rtol"] = text(bound->rtol), notes["atol"] = text(bound->atol);
    for (const auto& [dtype, bound] : sample.tolerances) notes[text("tolerance.", dtype)] = text(bound);
    for (const auto& [name, size] : sample.scales) notes["cancels." + name] = text(size);
    return notes;
  }

  template <class T>
  std::optional<T> get(const std::string& key) const {
    const auto found = notes_.find(key);
    if (found == notes_.end()) return {};
    const std::string& word = found->second;
    if constexpr (std::is_enum_v<T>) {
      return parse_enum<T>(word, "the metadata " + key);
    } else if constexpr (std::is_arithmetic_v<T>) {
      T value{};
      const auto [end, status] = std::from_chars(word.data(), word.data() + word.size(), value);
      require<InputError>(status == std::errc() && end == word.data() + word.size() && std::isfinite(value),
                          "the metadata ", key, " must be a number, got \"", word, '"');
      return value;
    } else {
      return word;
    }
  }

  Sample sample() const {
    Sample made{.spec = get<std::string>("sample").value_or(""), .label = get<std::string>("refusal").value_or("")};
    if (const auto rtol = get<double>("rtol")) made.elementwise(*rtol, get<double>("atol").value_or(0));
    for (const auto& [key, value] : notes_) {
      const std::string rest = key.substr(key.find('.') + 1);
      if (key.starts_with("cancels.")) made.cancels(rest, get<double>(key).value_or(0));
      if (key.starts_with("tolerance.")) made.tolerance(parse_enum<DType>(rest, key), get<double>(key).value_or(0));
    }
    return made;
  }

  Target target(const ReplayOptions& options) const {
    const Device device = options.device.value_or(
        options.dtype == DType::fp64 ? Device::cpu : get<Device>("device").value_or(default_device()));
    const DType usual = device == Device::cuda ? DType::bf16 : DType::fp64, noted = get<DType>("dtype").value_or(usual);
    const DType dtype = options.dtype.value_or(device == Device::cuda && noted == DType::fp64 ? DType::fp32 : noted);
    require<InputError>(is_float(dtype) && (device == Device::cpu || dtype != DType::fp64), "a case cannot run on ",
                        device, " in ", dtype);
    require<InputError>(device == Device::cpu || has_cuda(), "the case is to run on the GPU, but ", why_no_cuda(),
                        "; choose the CPU to run it there");
    const bool same_device = get<Device>("device") == device;
    const KernelPath limit = same_device ? get<KernelPath>("kernels").value_or(kernel_limit()) : kernel_limit();
    return {{dtype, device}, std::min(limit, kernel_limit()), options.deterministic};
  }

 private:
  const Metadata& notes_;
};

void require_fitting_cotangents(const Case& subject, const NamedTensors& outputs, const std::string& prefix) {
  for (const auto& [name, cotangent] : subject.cotangents) {
    const auto output = outputs.find(prefix + name);
    require<InputError>(output != outputs.end(), "there is cot.", name, ", but this call has no such output");
    require<InputError>(cotangent.shape() == output->second.shape(), "cot.", name, " must have shape ",
                        output->second.shape(), ", got ", cotangent);
  }
}

/// Mistakes in a file are the user's to correct, and not failures of the op.
void require_fitting(const Case& subject, DType dtype) {
  const AnyOp op = subject.make_op(dtype);
  for (const auto& [name, input] : subject.inputs) {
    op.set(name, Tensor::placeholder(input.shape(), {subject.input_dtype(name, dtype)}));
  }
  if (!detail::is_inferable(*subject.op)) return;
  detail::blame_input([&] { infer(op, detail::in_checker); });
  require_fitting_cotangents(subject, op.tensors(Role::output), "");
}

/// For the mistakes that only a run can show, such as an index out of range. The CPU's forward decides.
void require_accepted(const Case& subject, DType dtype) {
  detail::blame_input([&] {
    const NamedTensors results = detail::execute({subject.op, subject.attrs, subject.inputs}, {{dtype, Device::cpu}});
    require_fitting_cotangents(subject, results, "out.");
  });
}

}  // namespace

Replay replay(const Case& subject, const ReplayOptions& options) {
  const Notes notes(subject.notes);
  const Target target = notes.target(options);
  const std::optional<Check> failed = notes.get<Check>("check");
  if (!failed) require_fitting(subject, target.options.dtype);

  // These judge the reference itself, so results that the file states cannot stand in for it.
  const bool of_reference = failed == Check::reference || failed == Check::gradcheck || failed == Check::second_order ||
                            failed == Check::shapes;
  const bool in_fp64 = target.options.dtype == DType::fp64;
  Case tried = subject;
  if (of_reference && in_fp64) tried.expected.clear();

  detail::Trial trial(std::move(tried), notes.sample(), notes.get<std::uint64_t>("seed").value_or(0));
  Replay replayed;
  if (failed) {
    replayed.report = trial.run(of_reference && !in_fp64 ? Check::parity : *failed, target);
    trial.run_as_given(target, replayed.results);
  } else {
    replayed.report = trial.run_as_given(target, replayed.results);
    if (replayed.results.empty()) require_accepted(subject, target.options.dtype);
  }
  return replayed;
}

std::filesystem::path detail::save_failure(const std::filesystem::path& folder, Case subject, const Sample& sample,
                                           const Finding& failure) {
  // Where the reference itself is in doubt, a replay must compute it afresh.
  if (failure.options.dtype == DType::fp64) subject.expected.clear();
  subject.notes = Notes::of(sample, failure);

  // The name follows from the contents, so one failure never replaces another.
  std::string identity = subject.attrs;
  for (const auto& [key, value] : subject.notes) identity += key + value;
  Index bytes = 0;
  for (const NamedTensors* group : {&subject.inputs, &subject.cotangents, &subject.expected}) {
    for (const auto& [name, tensor] : *group) bytes += tensor.bytes();
  }
  require(bytes <= most_saved_bytes, "the case takes ", bytes >> 20, " MiB; its sample and seed reproduce it");
  for (const auto& [name, input] : subject.inputs) {
    const Tensor dense = input.dense();
    identity +=
        text(dense, fingerprint({static_cast<const char*>(dense.address()), static_cast<std::size_t>(dense.bytes())}));
  }
  std::string name = text(failure.op, '-', failure.check, '-', failure.options.device, '-', failure.options.dtype, '-',
                          fingerprint(identity) % 100'000'000);
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-'; }, '_');

  std::error_code status;
  std::filesystem::create_directories(folder, status);
  require(!status, folder.string(), ": cannot create it: ", status.message());
  std::filesystem::path path = folder / (name + ".safetensors");
  save_case(path, subject);
  return path;
}

}  // namespace pb
