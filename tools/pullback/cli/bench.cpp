#include <pullback/check/bench.h>
#include <pullback/check/draw.h>
#include <pullback/check/profile.h>
#include <pullback/cli/builtin.h>
#include <pullback/cli/sweep.h>

#include <charconv>
#include <chrono>
#include <iostream>
#include <thread>

namespace pb::cli {
namespace {

constexpr double mebibyte = 1 << 20;
constexpr int repeats = 20, sweep_repeats = 5;

/// Measuring the roofline drives a GPU to its power limit, and its clock takes a while to recover.
constexpr std::chrono::seconds rest_after_roofline{3};

/// A benchmark answers to its own name, and to its op's.
struct Entry {
  Benchmark benchmark;
  std::string op;
};

std::vector<Entry> entries_of(const Program& program) {
  std::vector<Entry> entries;
  for (const OpDef* op : program.registry.ops()) {
    for (const Benchmark& benchmark : benchmarks_of(*op)) entries.push_back({benchmark, op->name});
  }
  for (const Benchmark& benchmark : program.benchmarks) entries.push_back({benchmark});
  return entries;
}

std::vector<std::string> names_in(const std::vector<Entry>& entries) {
  std::vector<std::string> names;
  for (const Entry& entry : entries) {
    if (names.empty() || names.back() != entry.benchmark.name) names.push_back(entry.benchmark.name);
  }
  return names;
}

/// The case of this name, or the op's first; of an op that has none, its first `large` sample or else its first test.
std::pair<const OpDef*, Sample> sample_named(const Registry& registry, const std::string& name) {
  for (const OpDef* op : registry.ops()) {
    for (const Sample& sample : samples_of(*op).all) {
      if (sample.kind == Sample::Kind::bench && sample.label == name) return {op, sample};
    }
  }
  const OpDef* op = chosen_ops(registry, {name}).at(0);
  const Samples samples = samples_of(*op);
  for (const auto kind : {Sample::Kind::bench, Sample::Kind::large, Sample::Kind::test}) {
    const auto found = std::ranges::find(samples.all, kind, &Sample::kind);
    if (found != samples.all.end()) return {op, *found};
  }
  return {op, {}};
}

JsonValue number_or_word(const std::string& word) {
  Index number = 0;
  const auto [stop, status] = std::from_chars(word.data(), word.data() + word.size(), number);
  return status == std::errc() && *stop == '\0' ? JsonValue(number) : word;
}

JsonValue gpu_name(Device device) { return device == Device::cuda ? JsonValue(backend(device).info().name) : nullptr; }

void print_profile(const Benchmark& benchmark, TensorOptions target, const Profile& found, bool json) {
  const Table table{{"op", 28}, {"pass", 9}, {"calls", 8}, {"ms", 11}, {"share", 0}};
  if (!json) {
    print_line(text('\n', benchmark.name, ' ', benchmark.phase, ", ", target.device, ' ', target.dtype, ": ",
                    fixed(found.total_ms, 3), " ms"));
    table.print_header();
  }
  std::vector<Profile::Row> rows = found.rows;
  rows.push_back({.ms = found.outside_ms});
  std::ranges::sort(rows, std::greater(), &Profile::Row::ms);
  for (const auto& [op, pass, calls, ms] : rows) {
    const double share = found.total_ms > 0 ? ms / found.total_ms : 0;
    const bool is_op = !op.empty();
    if (!json) {
      table.print({is_op ? op : "(outside ops)", is_op ? text(pass) : "-", is_op ? text(calls) : "-", fixed(ms, 3),
                   fixed(100 * share, 1) + '%'});
      continue;
    }
    print_json({{"case", benchmark.name},
                {"phase", benchmark.phase},
                {"op", is_op ? JsonValue(op) : nullptr},
                {"pass", is_op ? JsonValue(text(pass)) : nullptr},
                {"calls", is_op ? JsonValue(calls) : nullptr},
                {"ms", ms},
                {"share", share},
                {"gpu", gpu_name(target.device)},
                {"device", text(target.device)},
                {"dtype", text(target.dtype)}});
  }
}

struct Bench {
  std::vector<std::string> names, varied;
  std::optional<std::string> spec;
  bool list = false, by_op = false, sweeps = false;
  int status = 0;
  Shared shared;
  std::map<std::pair<Device, DType>, Roofline> rooflines;
  std::chrono::steady_clock::time_point rested;
  const Table table{{"case", 22},     {"phase", 9},     {"target", 19}, {"ms", 11},
                    {"peak MiB", 10}, {"roofline", 10}, {"us/op", 0}};

  std::vector<Option> options() {
    return shared.after({
        option("CASE", names, "Cases, or ops whose cases to time (default: all, or on the CPU the light ones)"),
        option("--sample", spec, "Time the named ops on this call, such as \"N=4096 D=1024\""),
        option("--sweep", sweeps, "Time the named ops or cases over a range of each of their sizes"),
        option("--vary", varied, "With --sweep, only these sizes or attributes, such as D=64,96,128 or K,V=32:256:32"),
        option("--profile", by_op, "Print where the time of the named cases goes, by op"),
        option("--list", list, "Print the names of the cases"),
    });
  }

  std::vector<Benchmark> choose(const Program& program, Device device) const {
    std::vector<Benchmark> chosen;
    require<InputError>(!by_op || !names.empty(), "--profile needs the name of a case; --list prints them");
    if (spec) {
      require<InputError>(!names.empty(), "--sample needs the name of an op");
      for (const OpDef* op : chosen_ops(program.registry, names)) {
        const Sample sample{.kind = Sample::Kind::bench, .spec = *spec, .label = op->name, .times_forward = true};
        std::ranges::move(benchmarks_of(*op, sample), std::back_inserter(chosen));
      }
      return chosen;
    }
    const std::vector<Entry> entries = entries_of(program);
    for (const std::string& name : names) {
      const std::size_t before = chosen.size();
      for (const auto& [benchmark, op] : entries) {
        if (name == benchmark.name || (name == op && !op.empty())) chosen.push_back(benchmark);
      }
      if (chosen.size() > before) continue;
      for (const OpDef* op : program.registry.ops()) {
        require<InputError>(name != op->name, name, " declares no benchmark\n  time a call with `bench ", name,
                            " --sample SPEC`; `ops ", name, "` prints specs to start from");
      }
      fail<InputError>("there is no case \"", name, "\"; the cases are ", comma_separated(names_in(entries)));
    }
    if (!names.empty()) return chosen;
    for (const auto& [benchmark, op] : entries) {
      if (device == Device::cuda || benchmark.is_light) chosen.push_back(benchmark);
    }
    if (chosen.size() < entries.size()) std::cerr << "Cases sized for a GPU run on the CPU only by name; see --list.\n";
    return chosen;
  }

  /// The share of the roofline, if the work is known.
  std::optional<double> share(Work work, double ms, TensorOptions target) {
    if (work.flop == 0 && work.bytes == 0) return {};
    const auto [roofline, is_new] = rooflines.try_emplace({target.device, target.dtype});
    if (is_new) {
      roofline->second = Roofline::measured(target);
      if (target.device == Device::cuda) rested = std::chrono::steady_clock::now() + rest_after_roofline;
    }
    return roofline->second.ms(work) / ms;
  }

  void time(const Benchmark& benchmark, TensorOptions usual, const JsonObject& more) {
    const Device device = benchmark.device.value_or(usual.device);
    const DType dtype =
        shared.dtype.value_or(benchmark.dtype.value_or(device == usual.device ? usual.dtype : DType::fp32));
    Workload workload = benchmark.make({dtype, device});
    if (by_op) return print_profile(benchmark, {dtype, device}, profile(workload, device), shared.json);
    std::this_thread::sleep_until(rested);
    const Timing timing = measure(workload, device, sweeps ? sweep_repeats : repeats);
    workload.run = workload.prepare = nullptr;  // makes room for measuring the roofline
    const std::optional<double> reached = share(workload.work, timing.ms, {dtype, device});
    const double peak = static_cast<double>(timing.peak_bytes) / mebibyte;
    const double op_us = workload.ops > 0 ? 1e3 * timing.ms / static_cast<double>(workload.ops) : 0;
    const bool gpu = device == Device::cuda;
    if (!shared.json) {
      return table.print({benchmark.name, benchmark.phase, text(device, ' ', dtype, gpu ? text(' ', timing.path) : ""),
                          fixed(timing.ms, 3), fixed(peak, 1), reached ? fixed(100 * *reached, 0) + '%' : "-",
                          workload.ops > 0 ? fixed(op_us, 2) : "-"});
    }
    JsonObject row{{"case", benchmark.name},
                   {"phase", benchmark.phase},
                   {"ms", timing.ms},
                   {"peak_mib", peak},
                   {"gpu", gpu_name(device)},
                   {"device", text(device)},
                   {"dtype", text(dtype)},
                   {"deterministic", shared.deterministic},
                   {"fastest_ms", timing.fastest_ms},
                   {"slowest_ms", timing.slowest_ms}};
    if (gpu) row.emplace_back("path", text(timing.path));
    if (reached) row.emplace_back("roofline", *reached);
    if (workload.ops > 0) row.emplace_back("us_per_op", op_us);
    row.insert(row.end(), more.begin(), more.end());
    print_json(row);
  }

  /// A case too big for this card does not stop the others.
  void try_to_time(const Program& program, const Benchmark& benchmark, TensorOptions usual,
                   const JsonObject& more = {}) {
    try {
      time(benchmark, usual, more);
    } catch (const InputError&) {
      throw;
    } catch (const Error& error) {
      std::cerr << program.name << ": " << benchmark.name << ": " << printable(error.what()) << '\n';
      status = 1;
    }
  }

  struct Series {
    const OpDef* op;
    Sample base;
    Sweep sweep;
  };

  std::vector<Series> choose_sweeps(const Program& program) const {
    require<InputError>(!names.empty(), "--sweep needs the name of an op, before any --vary");
    std::vector<Sweep> given;
    std::ranges::transform(varied, std::back_inserter(given), Sweep::parse);
    std::vector<Series> all;
    for (const std::string& name : names) {
      const auto [op, own] = sample_named(program.registry, name);
      // The work that a sample declares holds only for its own sizes.
      const Sample base{
          .kind = Sample::Kind::bench, .spec = spec.value_or(own.spec), .filler = spec ? Filler() : own.filler};
      for (const Sweep& sweep : given.empty() ? Sweep::around(*op, base.spec) : given) all.push_back({op, base, sweep});
    }
    return all;
  }

  /// Goes on past sizes that the op refuses, and returns whether it took any.
  bool time_series(const Program& program, const Series& series, TensorOptions usual) {
    const auto& [op, base, sweep] = series;
    if (!shared.json) print_line(text('\n', op->name, ' ', sweep.applied(base.spec, "?")));
    bool took_any = false;
    for (const std::string& value : sweep.values) {
      Sample sample = base;
      sample.spec = sweep.applied(base.spec, value);
      sample.label = shared.json ? op->name : text(sweep.label(), '=', value);
      try {
        try_to_time(program, benchmarks_of(*op, sample).at(0), usual,
                    {{"vary", sweep.label()}, {"value", number_or_word(value)}, {"sample", sample.spec}});
        took_any = true;
      } catch (const InputError& refusal) {
        std::cerr << text(sweep.label(), '=', value, " is refused: ", printable(refusal.what()), '\n');
      }
    }
    return took_any;
  }

  int run(const Program& program) {
    if (list) {
      for (const std::string& name : names_in(entries_of(program))) {
        print_line(shared.json ? to_json({{"case", name}}) : name);
      }
      return 0;
    }
    const TensorOptions usual = shared.apply();
    require<InputError>(sweeps || varied.empty(), "--vary needs --sweep");
    require<InputError>(!sweeps || !by_op, "give either --sweep or --profile");
    const std::vector<Series> all_series = sweeps ? choose_sweeps(program) : std::vector<Series>();
    const std::vector<Benchmark> chosen = sweeps ? std::vector<Benchmark>() : choose(program, usual.device);
    if (!shared.json) {
      print_line(backend(usual.device).info().name);
      if (!by_op) table.print_header();
    }
    for (const Benchmark& benchmark : chosen) try_to_time(program, benchmark, usual);
    for (const Series& series : all_series) {
      require<InputError>(time_series(program, series, usual), series.op->name, " refuses every value of ",
                          series.sweep.label());
    }
    if (shared.json) return status;
    for (const auto& [target, roofline] : rooflines) {
      print_line(text("Roofline of ", target.first, ' ', target.second, ": copies at ",
                      fixed(roofline.bytes_per_s / 1e9, 0), " GB/s, multiplies at ",
                      fixed(roofline.flop_per_s / 1e12, 2), " TFLOP/s"));
    }
    return status;
  }
};

}  // namespace

Command bench_command() { return command<Bench>("bench", "Time ops and whole steps"); }

}  // namespace pb::cli
