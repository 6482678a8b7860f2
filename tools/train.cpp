#include <pullback/cli/print.h>
#include <pullback/lm/generate.h>
#include <pullback/lm/run.h>
#include <pullback/lm/unicode.h>
#include <unistd.h>

#include <cmath>
#include <iostream>

#include "lm_commands.h"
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

void describe(const lm::Run& run) {
  const lm::RunSettings& s = run.settings();
  report_skipped(run.skipped_files());
  note(text(*s.preset, ": ", run.model().decoder.parameter_count(), " parameters in ", *s.dtype, " on ",
            backend(*s.device).info().name));
  note(text(run.training_tokens(), " tokens of ", s.data.value_or("pullback's own sources and docs"), "; ", *s.steps,
            " steps of ", *s.batch * *s.accumulate, " x ", *s.seq_len, ", peak rate ", *s.lr));
  const Index taken = run.trainer().steps_taken();
  note(text(taken > 0 ? text("resuming after step ", taken, " in ") : "writing to ", run.folder().path().string()));
}

struct Train {
  lm::RunSettings settings;
  lm::RunOptions run_options;
  Shared shared;
  bool recompute = false;
  Index max_tokens = 256;
  Progress* progress = nullptr;  // while steps are being taken
  std::exception_ptr output_error;

  std::vector<Option> options() {
    lm::RunSettings& s = settings;
    std::vector<Option> all = shared.after({
        option("--preset", s.preset, "tiny (the default) or llama-124m"),
        option(
            "--layers", s.layers,
            text("Each layer's token mixer, such as attention,attention; from: ", comma_separated(lm::mixer_names()))),
        option("--data", s.data, "A text file or a folder (default: pullback's own sources and docs)"),
        option("--val", s.val, "A file or a folder to validate on, or the fraction of the data to hold out"),
        option("--tokenizer", s.tokenizer, "A folder with a tokenizer.json (default: a token for each byte)"),
        option("--out", run_options.out, "The folder for the results (default: a new one under runs/)"),
        option("--resume", run_options.resume, "Continue the run in --out, with its settings"),
        option("--steps", s.steps, "Updates to make (default: the preset's)"),
        option("--epochs", s.epochs, "Passes over the data, in place of --steps"),
        option("--batch", s.batch, "Rows in a micro-batch (default: the preset's)"),
        option("--accumulate", s.accumulate, "Micro-batches in a step (default: 1)"),
        option("--seq-len", s.seq_len, "Tokens in a row (default: the preset's)"),
        option("--lr", s.lr, "The peak learning rate (default: the preset's)"),
        option("--warmup", s.warmup, "Steps to reach it (default: the preset's, at most a tenth of the run)"),
        option("--weight-decay", s.weight_decay, "Of the matrices (default: 0.1)"),
        option("--clip", s.clip, "The largest gradient norm; 0 for no limit (default: 1)"),
        option("--save-every", s.save_every, "Steps between checkpoints; 0 for the end only (default: the preset's)"),
        option("--recompute", recompute, "Save memory by running each layer again in backward"),
        option("--max-tokens", max_tokens, "The length of the sample at the end"),
    });
    // A resumed run has to tell a seed of 0 from none.
    *std::ranges::find(all, "--seed", &Option::name) = option("--seed", s.seed, "Of weights and batches (default: 0)");
    return all;
  }

  int run(const Program& /*program*/) {
    require<InputError>(max_tokens >= 0, "--max-tokens must be at least 0, got ", max_tokens);
    settings.device = shared.device;
    settings.dtype = shared.dtype;
    if (shared.deterministic) settings.deterministic = true;
    if (recompute) settings.recompute = true;

    run_options.default_text = builtin_text();
    run_options.on_step = [this](const lm::StepRecord& record) { show(record); };
    lm::Run run(settings, run_options);
    describe(run);
    try {
      if (const int status = train(run); status != 0) return status;
      conclude(run);
    } catch (OutOfMemory& error) {
      error.wrap("", "\n  try --recompute, a smaller --batch with a larger --accumulate, or a shorter --seq-len");
      throw;
    }
    return 0;
  }

  void show(const lm::StepRecord& record) {
    try {
      if (shared.json && !output_error) print_line(to_json(record));
    } catch (const Error&) {
      output_error = std::current_exception();  // it waits until the run has saved
    }
    // On one terminal, the lines and the bar would overwrite each other.
    if (!shared.json || isatty(STDOUT_FILENO) == 0) progress->update(record);
  }

  /// The exit status if a signal stopped the run, else 0.
  int train(lm::Run& run) {
    const StopSignals signals;
    {
      Progress bar(*run.settings().steps);
      const Scoped shown(progress, &bar);
      run.train([&] { return StopSignals::received() != 0 || output_error; });
    }
    if (run.trainer().finished()) return 0;
    note(text("stopped after step ", run.trainer().steps_taken(), "; to continue: pullback train --resume --out ",
              shell_word(run.folder().path().string())));
    if (StopSignals::received() == 0) std::rethrow_exception(output_error);
    return 128 + StopSignals::received();
  }

  void conclude(lm::Run& run) const {
    const std::string out = run.folder().path().string();
    const std::optional<lm::Evaluation> validation = run.validate();
    if (shared.json) {
      JsonObject summary{{"out", out}, {"steps", run.trainer().steps_taken()}};
      if (validation)
        summary.insert(summary.end(), {{"val_loss", validation->loss}, {"val_tokens", validation->tokens}});
      print_json(summary);
    }
    const auto say = [&](const std::string& line) {
      shared.json ? note(line) : print_line(lm::valid_utf8(line, true));
    };
    if (validation) {
      say(text("validation loss ", std::round(validation->loss * 1e4) / 1e4, " over ", validation->tokens, " tokens"));
    }
    if (max_tokens > 0) {
      const lm::SamplingOptions sampling{.max_tokens = max_tokens, .seed = *run.settings().seed};
      const lm::Tokenizer& tokenizer = *run.model().tokenizer;
      say(text("sample:\n", tokenizer.decode(generate(run.model(), tokenizer.encode("\n"), sampling)), '\n'));
    }
    say(text(out, " holds ", run.folder().checkpoint().filename().string(), ", ",
             run.folder().log().filename().string(), " and ", run.folder().curve().filename().string()));
  }
};

}  // namespace

void note(const std::string& line) { std::cerr << lm::valid_utf8(line, true) + '\n'; }

void report_skipped(const std::vector<std::string>& skipped) {
  constexpr std::size_t most = 5;
  for (std::size_t i = 0; i < std::min(most, skipped.size()); ++i) note("skipping " + skipped[i]);
  if (skipped.size() > most) note(text("skipping ", skipped.size() - most, " more files"));
}

Command train_command() { return command<Train>("train", "Train a language model from scratch"); }

}  // namespace pb::cli
// NOLINTEND(bugprone-unchecked-optional-access)
