#include <pullback/lm/generate.h>
#include <pullback/lm/pretraining.h>

#include "builtin_text.h"
#include "data_options.h"
#include "job.h"
#include "lm_commands.h"
#include "notes.h"
#include "run_command.h"

// NOLINTBEGIN(bugprone-unchecked-optional-access): a run fills in its settings.
namespace pb::cli {
namespace {

void describe(const lm::PretrainingRun& run) {
  const lm::RunSettings& s = run.settings();
  report(run.data_notes());
  note(text(*s.preset, ": ", run.model().decoder.parameter_count(), " parameters in ", *s.dtype, " on ",
            backend(*s.device).info().name));
  note(text(run.training_tokens(), " tokens of ", s.data.value_or("pullback's own sources and docs"),
            s.more_data.empty() ? "" : text(" and ", s.more_data.size(), " more"), "; ", *s.steps, " steps of ",
            *s.batch * *s.accumulate * *s.ranks, " x ", *s.seq_len, ", peak lr ", *s.lr));
}

struct Train : RunCommand {
  Index max_tokens = 256;

  std::vector<Option> options() {
    lm::RunSettings& s = settings_;
    std::vector<Option> all{
        option("--preset", s.preset, "tiny (the default), llama-124m or hybrid-500m"),
        option(
            "--layers", s.layers,
            text("Each layer's token mixer, such as attention,attention; from: ", comma_separated(lm::mixer_names()))),
    };
    for (lm::MixerFlag& flag : s.mixer_flags) {
      const std::string help = text("Of ", comma_separated(flag.mixers), " layers: ", flag.help);
      all.push_back(std::visit([&](auto& value) { return option("--" + flag.name, value, help); }, flag.value));
    }
    const std::vector<Option> rest{
        data_option(s, "Files or folders of text or records; - for standard input (default: pullback's own sources)"),
        columns_option(s.columns),
        path_option("--val", s.val, "A file or a folder to validate on, or the fraction of the data to hold out"),
        path_option("--tokenizer", s.tokenizer,
                    "A folder with a tokenizer.json, or a hub name (default: a token for each byte)"),
        option("--steps", s.steps, "Updates to make (default: the preset's)"),
        option("--epochs", s.epochs, "Passes over the data, in place of --steps"),
        option("--batch", s.batch, "Sequences in a micro-batch (default: the preset's)"),
        option("--seq-len", s.seq_len, "Tokens in a row (default: the preset's)"),
        option("--lr", s.lr, "The peak learning rate (default: the preset's)"),
        option("--warmup", s.warmup, "Steps to reach it (default: the preset's, at most a tenth of the run)"),
        option("--weight-decay", s.weight_decay, "Of the matrices (default: 0.1)"),
        option("--max-tokens", max_tokens, "The length of the sample at the end"),
    };
    all.insert(all.end(), rest.begin(), rest.end());
    return with_run_options(std::move(all));
  }

  int run(const Program& /*program*/) {
    return as_rank([&] { return train_model(); });
  }

  int train_model() {
    require<InputError>(max_tokens >= 0, "--max-tokens must be at least 0, got ", max_tokens);
    prepare();
    run_options_.default_text = builtin_text();
    lm::PretrainingRun run(settings_, run_options_);
    describe(run);
    if (const int status = carry_out(run, "train"); status != 0) return status;
    if (max_tokens > 0 && job().rank() == 0) {
      const lm::SamplingOptions sampling{.max_tokens = max_tokens, .seed = *run.settings().seed};
      const lm::Tokenizer& tokenizer = *run.model().tokenizer;
      say(text("sample:\n", tokenizer.decode(generate(run.model(), tokenizer.encode("\n"), sampling)), '\n'));
    }
    say(text(run.folder().path().string(), " holds ", run.folder().checkpoint().filename().string(), ", ",
             run.folder().log().filename().string(), " and ", run.folder().curve().filename().string()));
    return 0;
  }
};

}  // namespace

Command train_command() { return command<Train>("train", "Train a language model from scratch"); }

}  // namespace pb::cli
// NOLINTEND(bugprone-unchecked-optional-access)
