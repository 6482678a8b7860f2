#include "run_command.h"

#include <poll.h>
#include <pullback/cli/print.h>
#include <pullback/core/settings.h>
#include <pullback/lm/unicode.h>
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
                 option("--recompute", recompute_, "Save memory by running each layer again in backward"),
                 option("--no-graph", no_graph_,
                        "On the GPU, queue each step's kernels anew instead of replaying a CUDA graph"),
             });
  std::vector<Option> all = shared_.after(std::move(own));
  // A resumed run has to tell a seed of 0 from none.
  *std::ranges::find(all, "--seed", &Option::name) = option("--seed", s.seed, "Of weights and batches (default: 0)");
  return all;
}

void RunCommand::prepare() {
  settings_.device = shared_.device;
  settings_.dtype = shared_.dtype;
  if (shared_.deterministic) settings_.deterministic = true;
  if (recompute_) settings_.recompute = true;
  if (no_graph_) settings_.graph = false;
  run_options_.world = job();
  run_options_.on_step = [this](const lm::StepRecord& record) { show(record); };
  run_options_.on_validation = [this](const lm::Validation& validation) { show(validation); };
}

int RunCommand::carry_out(lm::Run& run, std::string_view command) {
  if (job()) note(describe_job(*run.settings().device));
  const Index taken = run.trainer().steps_taken();
  note(text(taken > 0 ? text("resuming after step ", taken, " in ") : "writing to ", run.folder().path().string()));
  try {
    if (const int status = train(run, command); status != 0) return status;
    summarize(run);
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
  if (isatty(STDERR_FILENO) != 0) std::cerr << "\r\033[K";  // in place of the bar, which the next step draws below
  note(text(describe(validation), ", after step ", validation.step));
}

void RunCommand::show(const lm::StepRecord& record) {
  if (job().rank() > 0) return;
  print_while_training(to_json(record));
  // On one terminal, the lines and the bar would overwrite each other.
  if (!shared_.json || isatty(STDOUT_FILENO) == 0) progress_->update(record);
}

int RunCommand::train(lm::Run& run, std::string_view command) {
  const StopSignals signals;
  {
    Progress bar(*run.settings().steps);
    const Scoped shown(progress_, &bar);
    run.train([&] { return StopSignals::received() != 0 || output_error_; });
  }
  for (const std::string& line : held_lines_) print_line(line);
  if (run.trainer().finished()) return 0;
  note(text("stopped after step ", run.trainer().steps_taken(), "; to continue",
            job().size() > 1 ? text(", on ", job().size(), " ranks") : "", ": pullback ", command, " --resume --out ",
            shell_word(run.folder().path().string())));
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
  if (job().rank() == 0) shared_.json ? note(line) : print_line(lm::valid_utf8(line, true));
}

}  // namespace pb::cli
// NOLINTEND(bugprone-unchecked-optional-access)
