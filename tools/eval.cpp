#include <pullback/cli/print.h>
#include <pullback/lm/evaluate.h>
#include <pullback/lm/model_files.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/text_files.h>

#include <cmath>

#include "data_kind.h"
#include "lm_commands.h"
#include "model_options.h"
#include "notes.h"

namespace pb::cli {
namespace {

void print_example(const lm::Example& example, const std::vector<double>& token_losses) {
  print_json({{"ids", std::vector<Index>(example.ids.begin(), example.ids.end())},
              {"trained", std::vector<Index>(example.trained.begin(), example.trained.end())},
              {"token_losses", token_losses}});
}

struct Eval {
  lm::ModelSource source;
  std::filesystem::path data;
  std::optional<std::filesystem::path> template_file;
  std::optional<Index> seq_len;
  Index batch = 16;
  Shared shared;

  std::vector<Option> options() {
    return shared.after(model_options(
        source,
        {option("--data", data, "A JSONL file, a text file or a folder of text").required(),
         option("--chat-template", template_file, chat_template_help),
         option("--seq-len", seq_len, "Tokens predicted in each piece of a text (default: as in training, or 1024)"),
         option("--batch", batch, "Examples scored at once")}));
  }

  std::unique_ptr<lm::Dataset> read_examples(const lm::ModelFiles& files) const {
    if (holds_records(data, "")) return as_examples(lm::read_records(data), files);
    const lm::Corpus corpus = lm::read_corpus(data);
    report_skipped(corpus.skipped);
    if (holds_records(data, corpus.documents[0])) {
      return as_examples(lm::parse_records(corpus.documents[0], data.string()), files);
    }
    warn_of_records(data);
    const Index context = files.base.config().context;
    return std::make_unique<lm::TextDataset>(tokenize(corpus.documents, *files.base.tokenizer()),
                                             seq_len.value_or(context > 0 ? context : 1024));
  }

  std::unique_ptr<lm::Dataset> as_examples(const lm::Records& records, const lm::ModelFiles& files) const {
    auto examples = std::make_unique<lm::RecordDataset>(
        records, *files.base.tokenizer(), records.has_chats() ? files.chat_template(template_file) : std::nullopt);
    if (seq_len) note("--seq-len applies to plain text only: records are scored whole");
    if (examples->dropped() > 0) note(text("examples left out, with nothing to score: ", examples->dropped()));
    return examples;
  }

  lm::Evaluation score(const lm::Model& model, const lm::Dataset& examples) const {
    try {
      return evaluate(model.decoder, examples, batch, shared.json ? print_example : nullptr);
    } catch (OutOfMemory& error) {
      error.wrap("", "\n  try a smaller --batch, or a shorter --seq-len");
      throw;
    }
  }

  int run(const Program& /*program*/) const {
    require<InputError>(seq_len.value_or(1) > 0, "--seq-len must be at least 1, got ", seq_len.value_or(1));
    require<InputError>(batch > 0, "--batch must be at least 1, got ", batch);
    const TensorOptions options = shared.apply();
    const lm::ModelFiles files = open_model(source);
    const std::unique_ptr<lm::Dataset> examples = read_examples(files);
    const auto [loss, tokens] = score(files.load(options), *examples);
    require(std::isfinite(loss), "the model's loss is ", loss);
    if (shared.json) {
      print_json({{"loss", loss}, {"tokens", tokens}});
    } else {
      print_line(text("loss ", std::round(loss * 1e4) / 1e4, ", perplexity ", std::round(std::exp(loss) * 100) / 100,
                      ", over ", tokens, " tokens"));
    }
    return 0;
  }
};

}  // namespace

Command eval_command() { return command<Eval>("eval", "Measure a model's loss and perplexity on a text or on chats"); }

}  // namespace pb::cli
