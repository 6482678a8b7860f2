#include <pullback/autograd/kernel_run.h>
#include <pullback/check/check.h>
#include <pullback/check/coverage.h>
#include <pullback/check/draw.h>
#include <pullback/check/replay.h>
#include <pullback/check/trial.h>
#include <pullback/ops/fp8_support.h>

#include <cmath>

namespace pb {
namespace {

using detail::Target;
using detail::Trial;

constexpr std::array variations{Check::transposed, Check::sliced,  Check::misaligned, Check::broadcast, Check::frozen,
                                Check::unused,     Check::padding, Check::repeat,     Check::taped};

/// Beyond this, a benchmark's fp64 reference would take minutes.
constexpr double most_reference_flop = 5e10;

/// Each input with one axis resized, or with an axis added.
std::vector<Case> misshapen_cases(const Case& sound) {
  constexpr std::size_t most = 48;
  std::vector<Case> cases;
  for (const auto& [name, input] : sound.inputs) {
    if (cases.size() >= most) break;
    const auto add = [&, &name = name](const Tensor& changed) {
      cases.push_back({sound.op, sound.attrs, sound.inputs});
      cases.back().inputs[name] = changed.copy();
    };
    if (input.rank() < max_rank) add(input.expanded(Shape{2} + input.shape()));
    for (int axis = 0; axis < input.rank(); ++axis) {
      Shape wider = input.shape();
      wider[axis] = 2;
      if (input.size(axis) == 1) add(input.expanded(wider));
      if (input.size(axis) > 1) add(input.narrowed(axis, 0, input.size(axis) - 1));
    }
  }
  return cases;
}

/// Why the op cannot be checked on a GPU; empty if it can.
std::string why_not_on_gpu(const OpDef& def) {
  const auto lacks = [&](Pass pass) {
    return detail::choose_kernel(def, pass, Device::cuda, false).kind == detail::KernelChoice::Kind::none;
  };
  if (!PB_WITH_CUDA) return why_no_cuda();
  if (lacks(Pass::forward)) return text(def.name, " has no compiled cuda(), and no forward() or compose()");
  if (def.differentiable() && lacks(Pass::vjp)) return text(def.name, " has no compiled cuda_vjp(), and no vjp()");
  return why_no_cuda();
}

/// Decides which checks a sample gets, and where.
class Checker {
 public:
  /// If the op refuses a sample that it `declared`, the op fails. Any other such sample is the caller's mistake.
  Checker(const OpDef& def, const CheckOptions& options, bool declared)
      : def_(def), options_(options), declared_(declared), coverage_(def) {
    for (const Device device : {Device::cpu, Device::cuda}) {
      for (const DType dtype : {DType::fp64, DType::fp32, DType::bf16}) {
        const bool chosen = options.device.value_or(device) == device && options.dtype.value_or(dtype) == dtype;
        if (chosen && (device == Device::cpu || dtype != DType::fp64)) wanted_.push_back({dtype, device});
      }
    }
    require<InputError>(!wanted_.empty(),
                        "checks run on the CPU in fp64, fp32 or bf16, and on the GPU in fp32 or bf16");
  }

  void check(const Sample& sample) {
    const bool needs_gpu = sample.kind == Sample::Kind::large || sample.kind == Sample::Kind::bench;
    targets_.clear();
    // On the GPU, fp8 is for bf16 alone.
    const bool is_fp8 = sample.spec.find("fp8=true") != std::string::npos;
    for (const TensorOptions& target : wanted_) {
      if (is_fp8 && target == TensorOptions{DType::fp32, Device::cuda}) continue;
      std::string obstacle = target.device == Device::cuda ? why_not_on_gpu(def_) : "";
      if (obstacle.empty() && is_fp8) obstacle = detail::why_no_fp8(target);
      if (!obstacle.empty()) {
        skip(sample, target, obstacle);
      } else if (target.device == Device::cuda || !needs_gpu) {
        targets_.push_back(target);
      } else if (options_.device == Device::cpu) {
        skip(sample, target, "samples of this size are only checked on a GPU");
      }
    }
    if (targets_.empty()) return;
    switch (sample.kind) {
      case Sample::Kind::test: return check_small(sample);
      case Sample::Kind::refused: return check_refused(sample);
      default: return check_large(sample);
    }
  }

  /// After all of an op's small samples. Where one has failed, what they leave out cannot be told.
  void check_coverage() {
    if (report.passed() && first_target_) report.add(coverage_.conclude(*first_target_, options_.seed));
  }

  Report report;

 private:
  void skip(const Sample& sample, TensorOptions target, const std::string& reason) {
    report.findings.push_back({.op = def_.name,
                               .sample = sample.spec,
                               .seed = options_.seed,
                               .options = target,
                               .status = Status::skip,
                               .detail = reason});
  }

  Case draw(const Sample& sample, DType dtype) const { return draw_case(def_, sample, {dtype}, options_.seed); }
  Target reference() const { return {.deterministic = options_.deterministic}; }

  /// Whether nothing failed.
  bool run(Trial& trial, Check check, const Target& target) {
    Report found = trial.run(check, target);
    const auto failed = std::ranges::find(found.findings, Status::fail, &Finding::status);
    if (failed != found.findings.end() && !options_.failures.empty()) {
      try {
        failed->case_file = detail::save_failure(options_.failures, trial.subject(), trial.sample(), *failed);
      } catch (const Error& error) {
        failed->detail += text("\n  not saved: ", error.what());
      }
    }
    report.add(found);
    return failed == found.findings.end();
  }

  /// Calls `body` under each kernel limit that changes the route, down from the present one. The first check that it
  /// runs shows the route.
  template <class Body>
  void for_each_path(TensorOptions options, const Body& body) {
    Target target{options, limit_, options_.deterministic};
    while (true) {
      const std::size_t first = report.findings.size();
      body(target);
      if (first == report.findings.size()) return;
      const KernelPath used = std::min(report.findings[first].path, target.limit);
      if (used == KernelPath::general) return;
      target.limit = static_cast<KernelPath>(static_cast<int>(used) - 1);
    }
  }

  /// The dispatcher widens other dtypes on the CPU, so they would only vary the same kernel again.
  bool has_own_kernel(TensorOptions target) const {
    return target.device == Device::cuda || options_.dtype || target.dtype == DType::fp64 ||
           (target.dtype == DType::fp32 && def_.native_fp32);
  }

  void check_small(const Sample& sample) {
    // Inputs that bf16 can hold would hide an fp32 kernel that rounds them, so each precision has a reference.
    auto kept = std::make_unique<Trial>(draw(sample, DType::fp32), sample, options_.seed, reference());
    Trial& wide = *kept;
    coverage_.keep(std::move(kept));
    first_target_ = targets_.front();
    Trial narrow(draw(sample, DType::bf16), sample, options_.seed, reference());
    if (!declared_) wide.require_accepted();
    if (targets_.front().dtype == DType::fp64) {
      if (!run(wide, Check::reference, reference())) return;
      if (run(wide, Check::gradcheck, reference())) run(wide, Check::second_order, reference());
    }
    for (const TensorOptions& options : targets_) {
      Trial& trial = options.dtype == DType::bf16 ? narrow : wide;
      for_each_path(options, [&](const Target& target) {
        bool sound = options.dtype == DType::fp64 || run(trial, Check::parity, target);
        if (sound && declared_ && !report.findings.empty()) {
          coverage_.add(trial, target,
                        options.device == Device::cuda ? report.findings.back().path : KernelPath::general);
        }
        for (const Check check : variations) sound = sound && has_own_kernel(options) && run(trial, check, target);
      });
    }
    if (!forms_.insert(detail::form_of(def_, sample.spec)).second) return;
    check_emptied(sample);
    if (targets_.front().dtype != DType::fp64) return;
    for (const Case& misshapen : misshapen_cases(wide.subject())) {
      Trial trial(misshapen, sample, options_.seed, reference());
      if (!run(trial, Check::shapes, reference())) break;
    }
  }

  void check_emptied(Sample sample) {
    for (const std::string& spec : detail::emptied_specs(def_, sample.spec)) {
      sample.spec = spec;
      Case drawn;
      try {
        drawn = draw(sample, DType::bf16);
      } catch (const InputError&) {
        continue;  // the filler needs that size, as for indices into it
      }
      Trial trial(std::move(drawn), sample, options_.seed, reference());
      run_on_kernels(trial, Check::empty);
    }
  }

  void check_refused(const Sample& sample) {
    Trial trial(draw(sample, DType::bf16), sample, options_.seed, reference());
    run_on_kernels(trial, Check::refusal);
  }

  void run_on_kernels(Trial& trial, Check check) {
    for (const TensorOptions& options : targets_) {
      if (has_own_kernel(options)) for_each_path(options, [&](const Target& target) { run(trial, check, target); });
    }
  }

  /// One reference serves both dtypes. A benchmark is checked as it is timed.
  void check_large(const Sample& sample) {
    const bool is_bench = sample.kind == Sample::Kind::bench;
    const bool too_slow = is_bench && sample.forward_work.flop + sample.backward_work.flop > most_reference_flop;
    Trial trial(draw(sample, DType::bf16), sample, options_.seed,
                too_slow ? Target{{DType::fp32, Device::cuda}} : reference());
    if (!declared_) trial.require_accepted();
    if (is_bench) {
      const std::size_t first = report.findings.size();
      run(trial, Check::parity, {targets_.back(), limit_, options_.deterministic});
      for (Finding& found : std::span(report.findings).subspan(first)) {
        if (too_slow) found.detail += text(found.detail.empty() ? "" : "; ", "against the general kernels in fp32");
      }
      return;
    }
    for (const TensorOptions& options : targets_) {
      for_each_path(options, [&](const Target& target) {
        const bool sound = run(trial, Check::parity, target) && run(trial, Check::padding, target);
        if (sound && options.dtype == targets_.back().dtype) run(trial, Check::repeat, target);
      });
    }
  }

  const OpDef& def_;
  const CheckOptions& options_;
  bool declared_;
  KernelPath limit_ = kernel_limit();  // read first, so that a bad PULLBACK_KERNELS is not blamed on the op
  std::vector<TensorOptions> wanted_, targets_;
  std::set<std::string> forms_;  // one sample of each is enough for empty and wrong shapes
  detail::Coverage coverage_;
  std::optional<TensorOptions> first_target_;  // of the small samples
};

}  // namespace

Report check_op(const OpDef& def, const CheckOptions& options) {
  Checker checker(def, options, true);
  const auto add_failure = [&](const std::string& spec, const std::string& detail) {
    checker.report.findings.push_back({.op = def.name,
                                       .sample = spec,
                                       .seed = options.seed,
                                       .check = Check::reference,
                                       .status = Status::fail,
                                       .error = HUGE_VAL,
                                       .detail = detail});
  };
  const Samples samples = samples_of(def);
  if (std::ranges::count(samples.all, Sample::Kind::test, &Sample::kind) == 0) add_failure("", "it has no test sample");
  for (const Sample& sample : samples.all) {
    if ((sample.kind == Sample::Kind::refused ? Sample::Kind::test : sample.kind) != options.kind) continue;
    try {
      checker.check(sample);
    } catch (const Error& error) {
      add_failure(sample.spec, error.what());
    }
  }
  checker.check_coverage();
  return std::move(checker.report);
}

Report check_sample(const OpDef& def, const Sample& sample, const CheckOptions& options) {
  Checker checker(def, options, false);
  checker.check(sample);
  return std::move(checker.report);
}

}  // namespace pb
