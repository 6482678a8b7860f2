#include <pullback/autograd/recording.h>
#include <pullback/autograd/unfused.h>
#include <pullback/check/draw.h>
#include <pullback/check/exact_call.h>
#include <pullback/check/execute.h>
#include <pullback/check/judge.h>
#include <pullback/check/probe_run.h>
#include <pullback/check/replay.h>

#include <cmath>

namespace pb {
namespace {

using detail::ExactCall;
using detail::has_nan;

Tensor host_copy(const Tensor& tensor) { return tensor.detached().copy({tensor.dtype(), Device::cpu}); }

/// What the fp64 run has in place of the real run's tensors. It forgets those that are freed.
class Shadows {
 public:
  void set(const Tensor& real, Tensor exact) {
    std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
    entries_[key(real)] = {real.self().storage, std::move(exact)};
  }
  /// Undefined if no replayed op made `real`.
  Tensor find(const Tensor& real) const {
    const auto found = entries_.find(key(real));
    return found != entries_.end() ? found->second.exact : Tensor();
  }

 private:
  struct Entry {
    std::weak_ptr<Storage> storage;
    Tensor exact;
  };
  static std::string key(const Tensor& real) {
    return text(real.storage().serial(), ' ', real.storage().version(), ' ', real.self().offset, real, real.strides());
  }
  std::map<std::string, Entry> entries_;
};

/// A whole run in fp64, beside the real one.
struct ExactRun {
  Shadows shadows;
  std::map<std::int32_t, Tensor> cotangents;  ///< So far, by the tape's number for an output.
};

/// An entry for each `ExactRun`: that with the decoded weights, then any with the unquantised ones.
using EachRun = std::vector<NamedTensors>;

/// A forward call, kept for its VJP. Weights stay where they are until they are needed.
struct Record {
  ExactCall call;
  EachRun shadows;  ///< Of those inputs that have one.
  DType dtype = DType::fp64;
};

class Prober : public Observer {
 public:
  Prober(const Tape& tape, const ProbeOptions& options)
      : tape_(tape), options_(options), runs_(options.unquantized ? 2 : 1) {}

  void before(const OpEvent& event) override {
    file_record();
    const auto depth = static_cast<std::size_t>(event.depth);
    frames_.resize(depth);
    Frame frame{event.pass, detail::pause_count()};
    if (depth > 0) {
      Frame& outer = frames_.back();
      frame.in_kernel = outer.in_kernel || outer.pass == Pass::vjp || frame.pauses != outer.pauses;
      if (!frame.in_kernel) outer.record.reset();  // a plain composition: the tape sees its parts, and so do we
    }
    if (!frame.in_kernel) {
      require(event.pass == Pass::forward || in_backward_, "probe: the function must not run a backward pass itself");
      if (selects(event.scope)) event.pass == Pass::forward ? begin_forward(event, frame) : begin_vjp(event, frame);
    }
    frames_.push_back(std::move(frame));
  }

  void after(const OpEvent& event) override {
    file_record();
    frames_.resize(static_cast<std::size_t>(event.depth) + 1);
    const Frame frame = std::move(frames_.back());
    frames_.pop_back();
    if (frame.in_kernel) return;
    const EachRun exact = frame.record ? replay(event, frame) : EachRun(runs_.size());
    if (event.pass == Pass::vjp) {
      pass_gradients_on(event.op, exact);
    } else if (frame.record) {
      keep_outputs(event.op, exact, frame.record);
    }
  }

  void begin_backward(const Seed& seed) {
    file_record();
    in_backward_ = true;
    for (ExactRun& run : runs_) add_cotangent(run, seed.output.self().value, seed.cotangent);
  }

  ProbeReport finish() {
    for (const std::string& scope : options_.scopes) {
      require<InputError>(seen_.contains(scope), "probe: no op ran in the scope \"", scope, '"');
    }
    require<InputError>(!report_.rows.empty(), "probe: the function ran no op");
    return std::move(report_);
  }

 private:
  /// An op that is running. One with no record is not replayed.
  struct Frame {
    Pass pass = Pass::forward;
    int pauses = 0;  // a kernel suspends the tape, which tells the ops that it calls from those of a composition
    bool in_kernel = false;
    std::shared_ptr<Record> record{};
    ExactCall call{};  // on the host, as it really was
    EachRun exact_cotangents{};
  };

  bool selects(std::string_view name) {
    bool any = options_.scopes.empty();
    for (const std::string& scope : options_.scopes) {
      if (name != scope && !name.starts_with(scope + '.')) continue;
      seen_.insert(scope);
      any = true;
    }
    return any;
  }

  void begin_forward(const OpEvent& event, Frame& frame) const {
    frame.call = {{&event.op.def(), event.op.attrs()}, {}, generator()};
    frame.record = std::make_shared<Record>(Record{frame.call, EachRun(runs_.size())});
    Record& record = *frame.record;
    for (const FieldRef& field : event.op.fields()) {
      if (field.def->role != Role::input && !field.def->has(Flag::held)) continue;
      if (!field->defined() || field->is_placeholder()) continue;
      const std::string name = field.name();
      const Tensor copy = frame.call.subject.inputs[name] = host_copy(*field);
      for (std::size_t i = 0; i < runs_.size(); ++i) {
        if (const Tensor shadow = runs_[i].shadows.find(*field); shadow.defined()) record.shadows[i][name] = shadow;
      }
      const bool may_change = record.shadows[0].contains(name) || detail::is_overwritten(event.op.def(), *field.def);
      record.call.subject.inputs[name] = may_change ? copy : field->detached();
      if (is_float(copy.dtype()) && !field.def->has(Flag::fixed_dtype)) {
        record.dtype = coarser(record.dtype, copy.dtype());
      }
    }
  }

  void begin_vjp(const OpEvent& event, Frame& frame) {
    NamedTensors cotangents, saved_outputs;
    std::set<std::string> wanted;
    frame.exact_cotangents.resize(runs_.size());
    for (const FieldRef& field : event.op.fields()) {
      if (field.def->role == Role::input && field->wants_grad()) wanted.insert(field.name());
      if (field.def->role != Role::output) continue;
      if (auto found = records_.extract(field->state.value)) frame.record = std::move(found.mapped());
      if (field->defined() && !field->is_placeholder() && is_float(field->dtype())) {
        saved_outputs[field.name()] = host_copy(*field);
      }
      if (!field->grad.defined()) continue;
      const Tensor real = cotangents[field.name()] = host_copy(field->grad);
      for (std::size_t i = 0; i < runs_.size(); ++i) {
        const auto exact = runs_[i].cotangents.extract(field->state.value);
        frame.exact_cotangents[i][field.name()] = exact ? exact.mapped() : real;
      }
    }
    require(frame.record != nullptr, "probe: this VJP belongs to no call of the function");
    frame.call = frame.record->call;
    for (auto& [name, input] : frame.call.subject.inputs) input = host_copy(input);
    frame.call.subject.cotangents = std::move(cotangents);
    frame.call.wanted = std::move(wanted);
    frame.call.saved_outputs = std::move(saved_outputs);
  }

  static NamedTensors results_of(const OpEvent& event) {
    NamedTensors results;
    for (const FieldRef& field : event.op.fields()) {
      if (event.pass == Pass::vjp) {
        if (field.def->role == Role::input && field->wants_grad()) results["grad." + field.name()] = field->grad;
      } else if (field->defined() && (field.def->role == Role::output || field.def->has(Flag::mutated))) {
        results["out." + field.name()] = *field;
      }
    }
    return results;
  }

  /// The op's results in `runs_[run]`.
  NamedTensors results_in(std::size_t run, const Frame& frame) const {
    const Record& record = *frame.record;
    ExactCall whole = frame.call;
    whole.saved_outputs.clear();
    for (const auto& [name, shadow] : record.shadows[run]) whole.subject.inputs[name] = shadow;
    if (frame.pass == Pass::vjp) whole.subject.cotangents = frame.exact_cotangents[run];
    if (run > 0) {
      whole.unquantized = [&](const auto& name) { return options_.unquantized(record.call.subject.inputs.at(name)); };
    }
    return whole.results();
  }

  /// Adds the op's rows to the report, and returns its results in the fp64 runs.
  EachRun replay(const OpEvent& event, const Frame& frame) {
    const Record& record = *frame.record;
    NamedTensors got = results_of(event);
    TensorOptions options{record.dtype, Device::cpu};
    for (auto& [name, result] : got) {
      options.device = std::max(options.device, result.device());
      result = host_copy(result);
    }

    ExactCall own = frame.call;
    own.subject.expected = own.results();
    const bool same_inputs = event.pass == Pass::forward && record.shadows[0].empty();
    EachRun exact{same_inputs ? own.subject.expected : results_in(0, frame)};
    if (options_.unquantized) exact.push_back(results_in(1, frame));

    const ExactCall::Verdict verdict = own.judge(got, record.dtype);
    for (const Finding& found : verdict.findings) {
      ProbeRow row{std::string(event.scope), event.op.def().name, event.pass, found.tensor, found.status, found.error,
                   found.tolerance};
      row.detail = found.detail;
      if (got.contains(row.tensor) && exact[0].contains(row.tensor)) {
        const auto error_against = [&](const NamedTensors& results) {
          return judge(got.at(row.tensor), results.at(row.tensor), {.tolerance = HUGE_VAL}).error;
        };
        row.accumulated = error_against(exact[0]);
        if (options_.unquantized) row.unquantized = error_against(exact[1]);
        row.has_nan = has_nan(got.at(row.tensor));
      }
      if (row.has_nan) row.detail += nan_source(own.subject);
      if (row.status == Status::fail && !report_.first_failure) blame(row, own.subject, verdict.sample, options);
      if (options_.on_row) options_.on_row(row);
      report_.rows.push_back(std::move(row));
    }
    return exact;
  }

  static std::string nan_source(const Case& subject) {
    for (const auto& [name, input] : subject.inputs) {
      if (has_nan(input)) return text("; in.", name, " already held NaN");
    }
    for (const auto& [name, cotangent] : subject.cotangents) {
      if (has_nan(cotangent)) return text("; cot.", name, " already held NaN");
    }
    return {};
  }

  /// A case that cannot be saved must not cost the finding.
  void blame(ProbeRow& row, const Case& subject, const Sample& sample, TensorOptions options) {
    if (!options_.failures.empty()) {
      try {
        const Finding failure{.op = row.op, .seed = options_.seed, .options = options, .path = kernel_limit()};
        report_.case_file = detail::save_failure(options_.failures, subject, sample, failure);
      } catch (const Error& error) {
        const std::string_view cause = error.what();
        row.detail += text(" (not saved: ", cause.substr(0, cause.find(';')), ')');
      }
    }
    report_.first_failure = row;
  }

  void keep_outputs(OpRef op, const EachRun& exact, std::shared_ptr<Record> record) {
    for (const FieldRef& field : op.fields()) {
      const std::string name = "out." + field.name();
      if (!exact[0].contains(name) || !field->defined() || !is_float(field->dtype())) continue;
      for (std::size_t i = 0; i < runs_.size(); ++i) runs_[i].shadows.set(*field, exact[i].at(name));
      if (field.def->role == Role::output) unfiled_outputs_.push_back(*field);
    }
    unfiled_ = std::move(record);
  }

  /// The tape numbers an op's outputs only once observers have seen them.
  void file_record() {
    for (const Tensor& output : std::exchange(unfiled_outputs_, {})) {
      if (tape_.tracks(output) && output.self().value > 0) records_[output.self().value] = unfiled_;
    }
    unfiled_.reset();
  }

  /// An op that was not replayed passes on its real gradients.
  void pass_gradients_on(OpRef op, const EachRun& exact) {
    for (const FieldRef& input : op.fields()) {
      if (input.def->role != Role::input || !input->wants_grad()) continue;
      for (std::size_t i = 0; i < runs_.size(); ++i) {
        const auto found = exact[i].find("grad." + input.name());
        add_cotangent(runs_[i], input->state.value, found != exact[i].end() ? found->second : input->grad);
      }
    }
  }

  void add_cotangent(ExactRun& run, std::int32_t value, const Tensor& term) const {
    if (!records_.contains(value)) return;
    std::vector<double> sum = term.to_vector();
    if (const auto earlier = run.cotangents.extract(value)) {
      std::ranges::transform(sum, earlier.mapped().to_vector(), sum.begin(), std::plus());
    }
    run.cotangents[value] = tensor(sum, term.shape());
  }

  const Tape& tape_;
  const ProbeOptions& options_;
  ProbeReport report_;
  std::set<std::string> seen_;
  bool in_backward_ = false;
  std::vector<Frame> frames_;

  std::vector<ExactRun> runs_;
  std::map<std::int32_t, std::shared_ptr<Record>> records_;  // by the tape's number for an output
  std::shared_ptr<Record> unfiled_;
  std::vector<Tensor> unfiled_outputs_;
};

Tensor cotangent_for(const Tensor& result, std::uint64_t seed) {
  const Untaped untaped;
  if (result.numel() == 1) return ones(result.shape(), result.options());
  return draw_cotangents({{"result", result}}, DType::fp32, seed).at("result").copy(result.options());
}

}  // namespace

std::string ProbeReport::failure() const {
  if (!first_failure) return {};
  const ProbeRow& row = *first_failure;
  return text("FAIL ", row.op, " (", row.pass, ')', row.module.empty() ? "" : " in ", row.module, "\n  ", row.tensor,
              ": ", row.detail, case_file.empty() ? "" : "\n  saved for `replay` as ", case_file.string());
}

ProbeReport probe_run(const std::function<Tensor()>& f, const ProbeOptions& options) {
  const Untaped hide_outer_tapes;
  const Unfused unfused(!options.fusions || Unfused::active());
  Tape tape;
  Prober prober(tape, options);
  const Tensor result = [&] {
    const ObserverScope observing(prober);
    return f();
  }();
  require(result.defined(), "probe: the function returned no tensor");
  if (tape.tracks(result)) {
    std::vector<Seed> seeds{{result, cotangent_for(result, options.seed)}};
    prober.begin_backward(seeds[0]);
    const ObserverScope observing(prober);
    tape.backward(std::move(seeds));
  }
  synchronize(result.device());
  return prober.finish();
}

}  // namespace pb
