#include <pullback/autograd/dispatch.h>
#include <pullback/check/differences.h>
#include <pullback/check/draw.h>
#include <pullback/check/second_order.h>
#include <pullback/check/trial.h>
#include <pullback/ops/arithmetic.h>

#include <nlohmann/json.hpp>

namespace pb::detail {
namespace {

/// The process's switches, as a target wants them until the scope ends.
class Switches : Pinned {
 public:
  explicit Switches(const Target& target) {
    set_kernel_limit(target.limit);
    set_deterministic(target.deterministic);
  }
  ~Switches() {
    set_kernel_limit(limit_);
    set_deterministic(deterministic_);
  }

 private:
  KernelPath limit_ = kernel_limit();
  bool deterministic_ = deterministic();
};

/// The message, if `f` throws an error that counts as a refusal.
std::optional<std::string> refusal_of(const std::function<void()>& f) {
  try {
    f();
    return {};
  } catch (const Violation&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

void append(std::vector<Finding>& all, std::vector<Finding> more, const std::string& circumstance) {
  for (Finding& found : more) {
    if (found.status == Status::fail && !circumstance.empty()) found.detail += text(" (", circumstance, ')');
    all.push_back(std::move(found));
  }
}

std::vector<Finding> free_of_nan(const NamedTensors& results) {
  std::vector<Finding> findings;
  for (const auto& [name, result] : results) {
    Finding& found = findings.emplace_back(judge(result, result, {.tolerance = 0}));
    found.tensor = name;
    found.detail = found.detail.substr(0, found.detail.find(", expected"));
  }
  return findings;
}

/// The dtype that the case's inputs were rounded to.
DType precision_of(const Case& subject) {
  const auto is_bf16 = [](const auto& input) { return input.second.dtype() == DType::bf16; };
  const auto is_real = [](const auto& input) { return is_float(input.second.dtype()); };
  const bool narrow = std::ranges::any_of(subject.inputs, is_bf16) || std::ranges::none_of(subject.inputs, is_real);
  return narrow ? DType::bf16 : DType::fp32;
}

/// What an op's own comparison is told: the inputs as `dtype` runs them, and numeric attributes as tensors of rank 0.
NamedTensors arguments_of(const Case& subject, DType dtype) {
  NamedTensors arguments;
  for (const auto& [name, input] : subject.inputs) {
    const TensorOptions run{subject.input_dtype(name, dtype), Device::cpu};
    arguments[name] = input.options() == run ? input : input.copy(run);
  }
  const auto attrs = nlohmann::json::parse(subject.make_op(dtype).attrs());
  for (const auto& attr : attrs.items()) {
    if (attr.value().is_number()) arguments[attr.key()] = full({}, attr.value().get<double>(), {DType::fp64});
  }
  return arguments;
}

}  // namespace

Trial::Trial(Case subject, Sample sample, std::uint64_t seed, Target reference)
    : case_(std::move(subject)),
      sample_(std::move(sample)),
      samples_(samples_of(*case_.op)),
      seed_(seed),
      reference_(reference) {}

Report Trial::run(Check check, const Target& target) {
  return conclude(check, target, [&] { return dispatch(check, target.options); });
}

void Trial::require_accepted() const {
  blame_input([&] { run_reference({case_.op, case_.attrs, case_.inputs}); });
}

Report Trial::run_as_given(const Target& target, NamedTensors& results) {
  return conclude(Check::parity, target, [&] {
    results = execute(case_, {target.options});
    Findings findings = case_.expected.empty() ? Findings() : against_reference(results, target.options.dtype);
    for (Finding& found : free_of_nan(results)) {
      if (case_.expected.contains(found.tensor)) continue;
      if (found.status == Status::pass) found.status = Status::skip, found.detail = "the case has no expected result";
      findings.push_back(std::move(found));
    }
    return findings;
  });
}

std::map<std::string, bool> Trial::rejects_zeros(const Target& target,
                                                 const std::function<bool(const std::string&)>& wanted) {
  const DType dtype = target.options.dtype;
  NamedTensors blank;
  for (const auto& [name, result] : expected()) {
    if (result.numel() == 0 || !wanted(name)) continue;
    blank[name] = zeros(result.shape(), {is_float(result.dtype()) ? dtype : result.dtype()});
  }
  std::map<std::string, bool> rejected;
  if (blank.empty()) return rejected;
  const auto is_blank = [&](const std::string& name) { return blank.contains(name); };
  for (const Finding& found : dtype == DType::fp64 ? gradcheck(blank) : against_reference(blank, dtype, is_blank)) {
    if (found.status != Status::skip) rejected[found.tensor] = found.status == Status::fail;
  }
  return rejected;
}

std::optional<bool> Trial::depends_on(const std::string& attrs) {
  const NamedTensors& before = expected();
  auto changed = nlohmann::json::parse(case_.attrs);
  changed.update(nlohmann::json::parse(attrs));
  NamedTensors after;
  if (refusal_of([&] { after = run_reference({case_.op, changed.dump(), case_.inputs, case_.cotangents}); })) return {};
  return std::ranges::any_of(before, [&](const auto& result) {
    return !after.contains(result.first) || judge(after[result.first], result.second, {}).status == Status::fail;
  });
}

Report Trial::conclude(Check check, const Target& target, const std::function<Findings()>& body) {
  const Switches switches(target);
  Findings findings;
  take_path_used();
  try {
    findings = body();
  } catch (Error& error) {
    forget_checker(error);
    findings = {failure(error.what())};
  }
  const KernelPath path = take_path_used();
  if (check > Check::parity && !findings.empty()) {
    const auto badness = [](const Finding& f) { return std::tuple(f.status, f.by_terms, f.error); };
    findings = {std::ranges::max(findings, {}, badness)};
  }
  for (Finding& found : findings) {
    found.op = case_.op->name;
    found.sample = sample_.spec;
    found.seed = seed_;
    found.check = check;
    found.options = target.options;
    found.path = path;
  }
  return {std::move(findings)};
}

Trial::Findings Trial::dispatch(Check check, TensorOptions options) {
  if (check == Check::refusal) return refused(options, sample_.label);
  if (check == Check::empty) return emptied(options);
  if (check == Check::shapes) return misshapen();
  if (check == Check::padding && !has_padding()) return {};
  expected();
  switch (check) {
    case Check::reference: return free_of_nan(expected());
    case Check::gradcheck: return gradcheck(expected());
    case Check::second_order: return is_gradchecked() ? check_second_order(case_, seed_) : Findings();
    case Check::transposed: return laid_out(Layout::transposed, options);
    case Check::sliced: return laid_out(Layout::sliced, options);
    case Check::misaligned: return laid_out(Layout::misaligned, options);
    case Check::broadcast: return broadcast(options);
    case Check::frozen: return frozen(options);
    case Check::unused: return unused(options);
    case Check::padding: return padded(options);
    case Check::repeat: return repeated(options);
    case Check::taped: return against_reference(execute(case_, {.options = options, .taped = true}), options.dtype);
    default: return against_reference(execute(case_, {options}), options.dtype);
  }
}

NamedTensors Trial::run_reference(const Case& subject, const Setup& setup) const {
  const Switches switches(reference_);
  return execute(subject, {.options = reference_.options, .make_cotangents = setup.make_cotangents});
}

const NamedTensors& Trial::expected() {
  if (!case_.expected.empty()) return case_.expected;
  const auto draw = [&](const NamedTensors& outputs) {
    if (case_.cotangents.empty()) case_.cotangents = draw_cotangents(outputs, precision_of(case_), seed_);
    return case_.cotangents;
  };
  return case_.expected = run_reference(case_, {.make_cotangents = draw});
}

Finding Trial::judge_result(const std::string& name, const Tensor& got, const Tensor& wanted, Criteria criteria,
                            DType dtype) {
  // An output may be narrower than the dtype under test, as a cast's is.
  if (is_float(got.dtype())) dtype = coarser(dtype, got.dtype());
  criteria.tolerance = sample_.tolerances.contains(dtype) ? sample_.tolerances[dtype] : default_tolerance(dtype);
  criteria.elementwise = sample_.elementwise_bound;
  if (sample_.scales.contains(name)) criteria.term_size = std::max(criteria.term_size, sample_.scales[name]);

  Finding found;
  if (!samples_.comparison || got.shape() != wanted.shape()) {
    found = judge(got, wanted, criteria);
  } else if (const auto problem = samples_.comparison(name, got, wanted, arguments_of(case_, dtype))) {
    found = failure(*problem);
  }
  found.tensor = name;
  return found;
}

Trial::Findings Trial::against_reference(const NamedTensors& got, DType dtype,
                                         const std::function<bool(const std::string&)>& keeps) {
  if (!reruns_) {
    const auto rerun = [this](const NamedTensors& cotangents) {
      return run_reference({case_.op, case_.attrs, case_.inputs, cotangents});
    };
    reruns_.emplace(case_.cotangents, rerun,
                    [this] { return run_reference({case_.op, case_.attrs, poisoned(case_.inputs)}); });
  }
  Findings findings;
  for (const auto& [name, wanted] : expected()) {
    if (keeps && !keeps(name)) continue;
    Criteria criteria;
    reruns_->attach(criteria, name);
    findings.push_back(got.contains(name) ? judge_result(name, got.at(name), wanted, criteria, dtype)
                                          : failure("the op did not compute it", name));
  }
  return findings;
}

/// Both are runs of the target. Other cotangents may make a gradient cancel, so the reference's size is the floor.
Trial::Findings Trial::against_own(const NamedTensors& got, const NamedTensors& own, DType dtype) {
  Findings findings;
  for (const auto& [name, wanted] : own) {
    const Criteria criteria{.term_size =
                                expected().contains(name) ? root_mean_square(expected().at(name).to_vector()) : 0};
    findings.push_back(judge_result(name, got.at(name), wanted, criteria, dtype));
  }
  return findings;
}

Trial::Findings Trial::gradcheck(const NamedTensors& gradients) {
  if (case_.cotangents.empty()) return {};
  const std::string& reason =
      samples_.no_gradcheck_reason.empty() ? sample_.no_gradcheck_reason : samples_.no_gradcheck_reason;
  if (!reason.empty()) return {{.status = Status::skip, .detail = reason}};

  NamedTensors point;
  for (const auto& [name, input] : case_.inputs) {
    point[name] = input.copy({case_.input_dtype(name, DType::fp64), Device::cpu});
  }
  const AnyOp blank = case_.make_op(DType::fp64);
  const auto evaluate = [&] {
    const AnyOp op = blank;  // NOLINT(performance-unnecessary-copy-initialization): the call changes it
    for (const auto& [name, input] : point) {
      op.set(name, is_overwritten(*case_.op, case_.field(name)) ? input.copy() : input);
    }
    forward(op, in_checker);
    return op.tensors(Role::output);
  };
  const Scoped<Generator> as_in_execute(generator(), {});
  FiniteDifferences differences(evaluate, case_.cotangents, seed_);
  Findings findings;
  for (const std::string& input : differentiable_inputs(case_)) {
    const std::string name = "grad." + input;
    if (!gradients.contains(name)) continue;
    const double term_size = sample_.scales.contains(name) ? sample_.scales[name] : 0;
    findings.emplace_back(differences.check(point.at(input), gradients.at(name), term_size)).tensor = name;
  }
  return findings;
}

Trial::Findings Trial::laid_out(Layout layout, TensorOptions options) {
  // A kernel that looks at one operand's layout and assumes the others' is only caught if they differ.
  constexpr std::size_t most_operands = 6;
  std::vector<std::string> operands;
  bool may_refuse = false;
  for (const auto& [name, input] : case_.inputs) {
    const FieldDef& field = case_.field(name);
    if (field.has(Flag::strided)) operands.push_back("in." + name);
    may_refuse |= field.has(Flag::strided) && is_overwritten(*case_.op, field);
  }
  for (const auto& [name, cotangent] : case_.cotangents) {
    if (case_.field(name).has(Flag::strided)) operands.push_back("cot." + name);
  }
  if (operands.size() < 2 || operands.size() > most_operands || layout == Layout::sliced) operands.clear();
  operands.emplace(operands.begin());

  Findings findings;
  for (const std::string& only : operands) {
    NamedTensors got;
    if (const auto message = refusal_of([&] { got = execute(case_, {options, layout, only}); })) {
      findings.push_back(may_refuse ? Finding{.detail = "refused: " + *message} : failure(*message));
    } else {
      append(findings, against_reference(got, options.dtype), only.empty() ? "" : text("with only ", only, " so"));
    }
  }
  return findings;
}

Trial::Findings Trial::broadcast(TensorOptions options) {
  Case spread{case_.op, case_.attrs, case_.inputs, case_.cotangents};
  const auto repeat_along = [](Tensor& tensor, int axes) {
    const Tensor dense = tensor.dense();
    Shape strides = dense.strides();
    for (int axis = 0; axis < std::min(axes, tensor.rank()); ++axis) strides[axis] = 0;
    tensor = dense.view(tensor.shape(), strides);
  };
  for (auto& [name, cotangent] : spread.cotangents) repeat_along(cotangent, max_rank);
  bool any = !spread.cotangents.empty();
  for (auto& [name, input] : spread.inputs) {
    const FieldDef& field = case_.field(name);
    if (!field.has(Flag::strided) || !is_float(input.dtype()) || is_overwritten(*case_.op, field)) continue;
    repeat_along(input, 1);
    any = true;
  }
  if (!any) return {};
  return against_own(execute(spread, {options, Layout::as_given}), execute(spread, {options}), options.dtype);
}

Trial::Findings Trial::frozen(TensorOptions options) {
  if (case_.cotangents.empty()) return {};
  std::vector<std::set<std::string>> choices(1);
  if (const auto inputs = differentiable_inputs(case_); inputs.size() > 1) {
    for (const std::string& input : inputs) choices.push_back({input});
  }
  Findings findings;
  for (const auto& wanted : choices) {
    const NamedTensors got = execute(case_, {.options = options, .wanted = wanted});
    const auto keeps = [&](const std::string& name) {
      return name.starts_with("out.") || wanted.contains(name.substr(5));
    };
    append(findings, against_reference(got, options.dtype, keeps),
           wanted.empty() ? "with every input frozen" : text("with every input but ", *wanted.begin(), " frozen"));
  }
  return findings;
}

Trial::Findings Trial::unused(TensorOptions options) {
  Findings findings;
  if (case_.cotangents.size() < 2) return findings;
  for (const auto& [name, cotangent] : case_.cotangents) {
    Case missing{case_.op, case_.attrs, case_.inputs, case_.cotangents}, zeroed = missing;
    missing.cotangents.erase(name);
    zeroed.cotangents[name] = zeros(cotangent.shape(), cotangent.options());
    append(findings, against_own(execute(missing, {options}), execute(zeroed, {options}), options.dtype),
           text("with ", name, " unused"));
  }
  return findings;
}

Tensor Trial::padding_of_case() const {
  if (!samples_.find_padding) return {};
  const Tensor is_padding = samples_.find_padding(arguments_of(case_, precision_of(case_)));
  return is_padding.defined() && std::ranges::count(is_padding.to_vector(), 1) > 0 ? is_padding : Tensor();
}

/// Deterministic mode may have other kernels, so it runs in both.
Trial::Findings Trial::padded(TensorOptions options) {
  const Tensor is_padding = padding_of_case();
  Case spoilt{case_.op, case_.attrs, case_.inputs, case_.cotangents};
  for (const std::string& name : samples_.padded_fields) {
    NamedTensors& tensors = case_.field(name).role == Role::input ? spoilt.inputs : spoilt.cotangents;
    if (!tensors.contains(name)) continue;
    Shape shape = is_padding.shape();
    while (shape.rank() < tensors[name].rank()) shape.push_back(1);
    tensors[name] = where(is_padding.reshaped(shape), NAN, tensors[name]);
  }
  Findings findings;
  for (const bool repeatable : {false, true}) {
    const Switches mode({options, kernel_limit(), repeatable});
    append(findings, against_reference(execute(spoilt, {options}), options.dtype), "with NaN in the padding");
  }
  return findings;
}

Trial::Findings Trial::repeated(TensorOptions options) {
  const Switches repeatable({options, kernel_limit(), true});
  const NamedTensors first = execute(case_, {options});
  const NamedTensors second = execute(case_, {.options = options, .gives_cotangents = true});
  Findings findings;
  append(findings, against_reference(first, options.dtype), "in deterministic mode");
  for (const auto& [name, result] : first) {
    const Finding same = judge_bits(second.at(name), result);
    if (same.status == Status::fail) findings.push_back(failure("a second run differs: " + same.detail, name));
  }
  return findings;
}

Trial::Findings Trial::emptied(TensorOptions options) {
  if (refusal_of([&] { expected(); })) return refused(options, "");
  return against_reference(execute(case_, {options}), options.dtype);
}

/// A shape that breaks the patterns must be refused. One that fits them is the op's to refuse or to handle.
Trial::Findings Trial::misshapen() {
  if (refusal_of([&] { expected(); })) return {Finding{}};
  Dims dims;
  for (const auto& [name, input] : case_.inputs) {
    const Pattern& pattern = case_.field(name).shape;
    if (!pattern.match(input.shape(), dims)) return {failure(text(input, " was accepted for ", pattern), "in." + name)};
  }
  std::vector<std::string> shapes;
  for (const auto& [name, input] : case_.inputs) shapes.push_back(text(name, input.shape()));
  Findings findings;
  append(findings, free_of_nan(expected()), "the op accepted " + comma_separated(shapes));
  return findings;
}

Trial::Findings Trial::refused(TensorOptions options, std::string_view words) {
  const auto draw = [&](const NamedTensors& outputs) { return draw_cotangents(outputs, DType::bf16, seed_); };
  const auto message = refusal_of([&] { execute(case_, {.options = options, .make_cotangents = draw}); });
  if (!message)
    return {failure(words.empty() ? "the reference refuses the call, but this run did not"
                                  : text("the call must be refused with \"", words, "\", but it ran"))};
  if (message->find(words) == std::string::npos) return {failure(text("no \"", words, "\" in the error: ", *message))};
  return {Finding{}};
}

}  // namespace pb::detail
