#include <pullback/cli/print.h>
#include <pullback/lm/finetuning.h>

#include <cmath>
#include <set>

#include "data_options.h"
#include "job.h"
#include "lm_commands.h"
#include "model_options.h"
#include "notes.h"
#include "run_command.h"

// NOLINTBEGIN(bugprone-unchecked-optional-access): a run fills in its settings.
namespace pb::cli {
namespace {

template <class Number>
std::string counted(Number count, const char* noun) {
  return text(count, ' ', noun, count == 1 ? "" : "s");
}

void describe_examples(const char* use, const lm::RecordDataset& examples) {
  note(text(counted(examples.size(), "example"), " to ", use, ", of up to ", examples.longest(), " tokens"));
  for (const std::string& line : examples.notes()) note(line);
}

/// What the user should know of the data and the template.
void describe_data(const lm::FinetuningInputs& inputs) {
  report(inputs.notes);
  for (const std::string& warning : inputs.warnings) note(warning);
  describe_examples("train on", *inputs.training);
  if (inputs.validation) describe_examples("validate on", *inputs.validation);
}

bool trains_eos(const lm::FinetuningInputs& inputs) {
  const lm::ModelFolder& base = inputs.files.base;
  const lm::RecordDataset& examples = *inputs.training;
  std::set<lm::Token> stops(base.stop_tokens().begin(), base.stop_tokens().end());
  stops.insert(base.tokenizer()->end_of_text());
  if (inputs.turn_end) stops.insert(*inputs.turn_end);
  for (Index i = 0; i < examples.size(); ++i) {
    const lm::Example example = examples.at(i);
    for (std::size_t t = 0; t < example.ids.size(); ++t) {
      if (example.trained[t] && stops.contains(example.ids[t])) return true;
    }
  }
  return false;
}

/// What an adapter trains beside its matrices.
void describe_other_parts(const lm::LoraConfig& lora, const lm::Tokenizer& tokenizer) {
  if (!lora.saved_modules.empty()) note("also training the whole of " + comma_separated(lora.saved_modules));
  std::set<Index> tokens(lora.embedding_tokens.begin(), lora.embedding_tokens.end());
  tokens.insert(lora.head_tokens.begin(), lora.head_tokens.end());
  constexpr std::size_t most = 8;
  std::vector<std::string> shown;
  for (const Index token : tokens) {
    const auto id = static_cast<lm::Token>(token);
    if (shown.size() < most) shown.push_back(text(token, " \"", tokenizer.decode_part({&id, 1}), '"'));
  }
  if (tokens.size() > most) shown.push_back(text("and ", tokens.size() - most, " more"));
  if (!tokens.empty())
    note(text("also training the rows of the tokens ", comma_separated(shown), "; see --trainable-tokens"));
}

void describe(const lm::FinetuningRun& run) {
  const lm::RunSettings& s = run.settings();
  const lm::FinetuningInputs& inputs = run.inputs();
  Index trained = 0;
  for (const auto& [name, weight] : run.model().decoder.parameters())
    trained += weight.wants_grad() ? weight.numel() : 0;
  note(text(*s.model, inputs.files.quant == lm::Quant::nf4 ? " in NF4" : "", ": training ", trained, " parameters in ",
            *s.dtype, " on ", backend(*s.device).info().name));
  if (const auto& lora = inputs.lora) {
    note(text("LoRA of rank ", lora->rank, ", alpha ", lora->alpha, ", dropout ", lora->dropout, " on ",
              comma_separated(lora->targets), s.adapter ? "; continuing " + *s.adapter : ""));
  }
  if (inputs.lora) describe_other_parts(*inputs.lora, *inputs.files.base.tokenizer());
  describe_data(inputs);
  note(text(counted(*s.steps, "step"), s.epochs ? text(" (", counted(*s.epochs, "epoch"), ')') : "", " of up to ",
            *s.batch * *s.accumulate * *s.ranks, *s.pack ? " packed" : " padded", " examples; peak lr ", *s.lr,
            ", warm-up ", *s.warmup, ", weight decay ", *s.weight_decay, ", clip ", *s.clip, ", seed ", *s.seed));
  if (!trains_eos(inputs)) {
    note(
        "warning: no example trains one of the model's EOS tokens, so it may not learn to stop"
        "\n  look at the data with --show-masks; the template may be the cause");
  }
}

struct Finetune : RunCommand {
  bool full = false, show_masks = false;

  std::vector<Option> options() {
    lm::RunSettings& s = settings_;
    return with_run_options({
        path_option("--model", s.model, model_help),
        data_option(s, "Files or folders of chats, completions or texts; - for standard input"),
        columns_option(s.columns),
        path_option("--val", s.val,
                    "A file to validate on, or the fraction of the records to hold out (default: none)"),
        path_option("--chat-template", s.chat_template, chat_template_help),
        option("--show-masks", show_masks, "Print the examples, with [[ ]] round what is trained, and exit"),
        option("--quant", s.quant,
               "nf4 or none (default: nf4; with --adapter, what that was trained on, if recorded, else none)"),
        option("--full", full, "Train all the weights, and write a model instead of an adapter"),
        path_option("--adapter", s.adapter, "An adapter to continue, with its rank, scale and targets"),
        option("--lora-rank", s.lora_rank, "Of the adapter's matrices (default: 16)"),
        option("--lora-alpha", s.lora_alpha, "The adapter's scale times its rank (default: twice the rank)"),
        option("--lora-dropout", s.lora_dropout, "Of the adapter's inputs (default: 0)"),
        option("--lora-targets", s.lora_targets,
               "Projections to adapt, such as q_proj,v_proj, or all-linear (default: all but a mixer's gates, "
               "compressors and rates)"),
        option("--trainable-tokens", s.trainable_tokens,
               "Ids whose embedding and head rows train too, such as 1,2, or none (default: those in the data that the "
               "base never learnt)"),
        option("--epochs", s.epochs, "Passes over the data (default: 3)"),
        option("--steps", s.steps, "Updates to make, in place of --epochs"),
        option("--batch", s.batch, "Examples in a micro-batch (default: 8, or fewer for a small file)"),
        option("--seq-len", s.seq_len,
               "Tokens that the model reads of an example, at most (default: the longest example's, up to the model's "
               "context)"),
        flag_option("--no-packing", s.pack, false, "Pad a micro-batch's examples, instead of joining them in one row"),
        flag_option("--packing", s.pack, true, "Join them, which is the default unless ttt layers make it slow"),
        option("--lr", s.lr, "The peak learning rate (default: 2e-4; 2e-5 for --full on a Hugging Face model)"),
        option("--warmup", s.warmup, "Steps to reach it (default: a tenth of the run, at most 100)"),
        option("--weight-decay", s.weight_decay, "Of the matrices (default: 0)"),
    });
  }

  void print_masks() {
    if (run_options_.resume) settings_.inherit(lm::RunSettings::load(lm::run_settings_file(run_options_.out)));
    const auto inputs = lm::FinetuningInputs::read(settings_, false);
    const lm::RecordDataset& examples = *inputs.training;
    for (Index i = 0; i < examples.size(); ++i) {
      const auto line = static_cast<Index>(examples.line(i));
      const std::string shown = marked_text(examples.at(i), *inputs.files.base.tokenizer());
      const std::string file = examples.file(i);
      JsonObject object{{"line", line}, {"text", shown}};
      if (!file.empty()) object.emplace_back("file", file);
      shared_.json ? print_json(object) : print_line(text(file, file.empty() ? "" : ": ", "line ", line, ":\n", shown));
    }
    describe_data(inputs);
  }

  int run(const Program& /*program*/) {
    return as_rank([&] { return finetune_model(); });
  }

  int finetune_model() {
    prepare();
    if (full) settings_.full = true;
    if (show_masks) {
      if (job().rank() == 0) print_masks();
      return 0;
    }

    double guessing = 0;  // the loss of a model that knows nothing
    run_options_.on_step = [&guessing, show = run_options_.on_step](const lm::StepRecord& record) {
      if (record.step == 1 && record.loss > guessing) {
        note(text("warning: the first loss, ", std::round(record.loss * 100) / 100, ", is above ln(vocabulary) = ",
                  std::round(guessing * 100) / 100, ": the model does worse than guessing",
                  "\n  look at the data with --show-masks, and check the model with pullback probe"));
      }
      show(record);
    };
    lm::FinetuningRun run(settings_, run_options_);
    guessing = std::log(static_cast<double>(run.model().decoder.config().vocabulary));
    if (!run_options_.resume) note_base(run.inputs().files, settings_.quant);
    describe(run);
    if (const int status = carry_out(run, "finetune"); status != 0) return status;
    say(text(run.folder().path().string(), run.inputs().lora
                                               ? " holds the adapter; give it to eval, generate or merge as --adapter"
                                               : " holds the model; give it to eval or generate as --model"));
    return 0;
  }
};

}  // namespace

Command finetune_command() {
  return command<Finetune>("finetune", "Fine-tune a model with QLoRA, LoRA or all its weights");
}

}  // namespace pb::cli
// NOLINTEND(bugprone-unchecked-optional-access)
