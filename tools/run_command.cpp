#include "run_command.h"

#include <fmt/format.h>
#include <poll.h>
#include <pullback/cli/print.h>
#include <pullback/core/settings.h>
#include <unistd.h>

#include <cmath>
#include <iostream>

#include "job.h"
#include "notes.h"
#include "progress.h"
#include "stop_signals.h"

// NOLINTBEGIN(bugprone-unchecked-optional-access): a run fills in its settings.
namespace pb::cli {
namespace {

/// As one word of a shell command.
std::string shell_word(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '/' || c == '.' || c == '_' || c == '-';
  };
  if (std::ranges::all_of(word, plain)) return word;
  std::string out = "'";
  for (const char c : word) out += c == '\'' ? "'\\''" : std::string(1, c);
  return out + '\'';
}

std::string describe(const lm::Validation& validation) {
  return text("validation loss ", std::round(validation.loss * 1e4) / 1e4, " over ", validation.tokens, " tokens");
}

/// Whether standard output can take a line before a signal asks for a stop. A reader that has stalled, as mpirun does
/// once it is interrupted, must not keep the run from saving.
bool wait_for_reader() {
  pollfd output{.fd = STDOUT_FILENO, .events = POLLOUT};
  while (poll(&output, 1, 50) <= 0) {
    if (StopSignals::received() != 0) return false;
  }
  return true;
}

/// Runs in a signal's handler. A long step or save would otherwise invite the second Ctrl-C that loses it.
void answer_ctrl_c() {
  constexpr std::string_view line = "\nstopping to save; another Ctrl-C quits at once, and loses what is not saved\n";
  pollfd errors{.fd = STDERR_FILENO, .events = POLLOUT};
  if (StopSignals::received() != SIGINT || poll(&errors, 1, 0) <= 0) return;
  std::ignore = write(STDERR_FILENO, line.data(), line.size());
}

/// In place of the bar, which the next step draws below.
void note_while_training(const std::string& line) {
  if (isatty(STDERR_FILENO) != 0) std::cerr << "\r\033[K";
  note(line);
}

std::string resume_command(const lm::Run& run, std::string_view command) {
  return text(job().size() > 1 ? text(", on ", job().size(), " ranks") : "", ": pullback ", command, " --resume --out ",
              shell_word(run.folder().path().string()));
}

Option save_every_option(std::optional<Index>& setting) {
  Option made = option(
      "--save-every", setting,
      "Steps between checkpoints, 0 for the end only, or auto: by time, at least every 10 minutes (default: auto)");
  made.set = [&setting, read = made.set](const std::string& word) {
    if (word == "auto") return void(setting = lm::RunSettings::by_time);
    read(word);
    require<InputError>(setting >= 0, "--save-every must be at least 0, got ", word);
  };
  return made;
}

std::string describe_fp8(const lm::Decoder& decoder) {
  const auto count =
      std::ranges::count_if(decoder.projections(), [](const auto& entry) { return entry.second->is_fp8(); });
  return text("fp8: ", count, " of ", decoder.projections().size(), " projections");
}

std::string describe_job(Device device) {
  return text("data parallel: ", job().size(), job().size() == 1 ? " rank" : " ranks", " over ", job().engine(device),
              device == Device::cpu ? text("; threads on rank 0: ", cpu_threads()) : "");
}

}  // namespace

Option path_option(const std::string& name, std::optional<std::string>& setting, const std::string& help) {
  Option made = option(name, setting, help);
  made.type = "PATH";
  made.set = [name, &setting](const std::string& word) {
    std::filesystem::path path;
    detail::parse(word, name, path);
    setting = path.native();
  };
  return made;
}

Option flag_option(const std::string& name, std::optional<bool>& setting, bool value, const std::string& help) {
  const auto set = [name, &setting, value](const std::string&) {
    require<InputError>(setting != !value, name, " cannot go with its opposite");
    setting = value;
  };
  return {.name = name, .help = help, .kind = Option::Kind::flag, .set = set};
}

std::vector<Option> RunCommand::with_run_options(std::vector<Option> own) {
  lm::RunSettings& s = settings_;
  own.insert(own.end(),
             {
                 option("--out", run_options_.out, "The folder for the results (default: a new one under runs/)"),
                 option("--resume", run_options_.resume, "Continue the run in --out, with its settings"),
                 option("--accumulate", s.accumulate, "Micro-batches in a step, for each rank (default: 1)"),
                 option("--val-every", s.val_every,
                        "Steps between validations; 0 for the end only (default: 0 in train, an epoch in finetune)"),
                 option("--clip", s.clip, "The largest gradient norm; 0 for no limit (default: 1)"),
                 save_every_option(s.save_every),
                 flag_option("--recompute", s.recompute, true, "Gradient checkpointing: less memory, more time"),
                 flag_option("--no-recompute", s.recompute, false, "Undo --recompute when resuming"),
                 flag_option("--fp8", s.fp8, true,
                             "Multiply the projections in fp8 while training; needs bf16, and sm_89 or later"),
                 flag_option("--no-fp8", s.fp8, false, "Undo --fp8 when resuming"),
                 flag_option("--no-graph", s.graph, false,
                             "On the GPU, queue each step's kernels anew instead of replaying a CUDA graph"),
                 flag_option("--graph", s.graph, true, "Undo --no-graph when resuming"),
                 flag_option("--no-deterministic", s.deterministic, false, "Undo --deterministic when resuming"),
             });
  std::vector<Option> all = shared_.after(std::move(own));
  // A resumed run has to tell a seed of 0 from none.
  *std::ranges::find(all, "--seed", &Option::name) = option("--seed", s.seed, "Of weights and batches (default: 0)");
  Option& deterministic = *std::ranges::find(all, "--deterministic", &Option::name);
  deterministic = flag_option(deterministic.name, s.deterministic, true, deterministic.help);
  return all;
}

void RunCommand::prepare() {
  settings_.device = shared_.device;
  settings_.dtype = shared_.dtype;
  run_options_.world = job();
  run_options_.on_step = [this](const lm::StepRecord& record) { show(record); };
  run_options_.on_validation = [this](const lm::Validation& validation) { show(validation); };
  run_options_.on_warning = [](const std::string& warning) { note_while_training("warning: " + warning); };
}

int RunCommand::carry_out(lm::Run& run, std::string_view command) {
  if (job()) note(describe_job(*run.settings().device));
  if (*run.settings().fp8) note(describe_fp8(run.model().decoder));
  const Index taken = run.trainer().steps_taken();
  note(text(taken > 0 ? text("resuming after step ", taken, " in ") : "writing to ", run.folder().path().string()));
  try {
    if (const int status = train(run, command); status != 0) return status;
    summarize(run);
  } catch (lm::Diverged& error) {
    if (run.saved_step() == *run.settings().steps) throw;
    error.wrap("", text("\n  to go on from there with a lower learning rate", resume_command(run, command), " --lr ",
                        fmt::format("{:.2g}", *run.settings().lr / 10)));
    throw;
  } catch (OutOfMemory& error) {
    error.wrap("", text("\n  try ", *run.settings().recompute ? "" : "--recompute, ",
                        "a smaller --batch with a larger --accumulate, or a shorter --seq-len"));
    throw;
  }
  return 0;
}

void RunCommand::print_while_training(const std::string& json) {
  if (!shared_.json || output_error_) return;
  if (!held_lines_.empty() || !wait_for_reader()) return held_lines_.push_back(json);
  try {
    print_line(json);
  } catch (const Error&) {
    output_error_ = std::current_exception();  // it waits until the run has saved
  }
}

void RunCommand::show(const lm::Validation& validation) {
  if (job().rank() > 0) return;
  print_while_training(to_json(validation));
  note_while_training(text(describe(validation), ", after step ", validation.step));
}

void RunCommand::show(const lm::StepRecord& record) {
  if (job().rank() > 0) return;
  print_while_training(to_json(record));
  // On one terminal, the lines and the bar would overwrite each other.
  if (!shared_.json || isatty(STDOUT_FILENO) == 0) progress_->update(record);
}

int RunCommand::train(lm::Run& run, std::string_view command) {
  const StopSignals signals([&] {
    run.folder().announce_end();
    answer_ctrl_c();
  });
  bool is_lost = false;
  try {
    Progress bar(*run.settings().steps);
    const Scoped shown(progress_, &bar);
    run.train([&] { return StopSignals::received() != 0 || output_error_; });
  } catch (const JobLost&) {  // as when mpirun ends the other ranks, which is a stop like any other if all is saved
    if (StopSignals::received() == 0 || run.saved_step() < run.trainer().steps_taken()) throw;
    is_lost = true;
  }
  for (const std::string& line : held_lines_) print_line(line);
  if (run.trainer().finished() && !is_lost) return 0;
  const Index taken = run.trainer().steps_taken();
  const bool is_spiking = run.saved_step() < taken;
  note(text("stopped after step ", taken,
            is_spiking ? text(", while the loss was spiking, and kept step ", run.saved_step()) : "", "; to continue",
            resume_command(run, command), is_spiking ? "\n  if it was diverging, add a lower --lr" : ""));
  if (StopSignals::received() != 0) return 128 + StopSignals::received();
  if (output_error_) std::rethrow_exception(output_error_);
  return 128 + SIGTERM;  // another rank got the signal
}

void RunCommand::summarize(lm::Run& run) const {
  const std::string out = run.folder().path().string();
  const std::optional<lm::Validation> validation = run.validate();
  if (shared_.json && job().rank() == 0) {
    JsonObject summary{{"out", out}, {"steps", run.trainer().steps_taken()}};
    if (validation) summary.insert(summary.end(), {{"val_loss", validation->loss}, {"val_tokens", validation->tokens}});
    print_json(summary);
  }
  if (validation) say(describe(*validation));
}

void RunCommand::say(const std::string& line) const {
  if (job().rank() == 0) shared_.json ? note(line) : print_line(line);
}

}  // namespace pb::cli
// NOLINTEND(bugprone-unchecked-optional-access)
