#include <pullback/cli/print.h>
#include <pullback/lm/evaluate.h>
#include <pullback/lm/model_files.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/token_file.h>

#include <cmath>

#include "data_options.h"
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

/// Makes the file of tokens only if there is text.
struct Texts final : lm::DocumentSink {
  explicit Texts(const lm::Tokenizer& tokenizer) : tokenizer(tokenizer) {}

  void add(std::string_view text) override { writer().add(text); }
  void end_document() override { writer().end_document(); }
  lm::TokenWriter& writer() {
    if (!tokens) tokens = std::make_unique<lm::TokenWriter>(tokenizer, std::filesystem::temp_directory_path());
    return *tokens;
  }

  const lm::Tokenizer& tokenizer;
  std::unique_ptr<lm::TokenWriter> tokens;
};

using Datasets = std::vector<std::shared_ptr<const lm::Dataset>>;

struct Eval {
  lm::ModelSource source;
  std::vector<std::filesystem::path> data;
  std::optional<std::string> columns;
  std::optional<std::filesystem::path> template_file;
  std::optional<Index> seq_len;
  Index batch = 16;
  Shared shared;

  std::vector<Option> options() {
    return shared.after(model_options(
        source,
        {option("--data", data, "Files or folders of records or text; - for standard input").required(),
         columns_option(columns), option("--chat-template", template_file, chat_template_help),
         option("--seq-len", seq_len, "Tokens predicted in each piece of a text (default: as in training, or 1024)"),
         option("--batch", batch, "Examples scored at once")}));
  }

  /// The records, each scored whole, and then the text files, as one stream.
  Datasets read_examples(const lm::ModelFiles& files) const {
    Texts texts(*files.base.tokenizer());
    const lm::Records records = lm::read_records({{data.begin(), data.end()}, columns.value_or("")}, &texts);
    report(records.notes);
    Datasets all;
    if (!records.items.empty()) all.push_back(as_examples(records, files));
    const Index context = files.base.config().context;
    if (texts.tokens)
      all.push_back(cut_into_rows(texts.tokens->finish(), seq_len.value_or(context > 0 ? context : 1024)));
    return all;
  }

  std::unique_ptr<lm::Dataset> as_examples(const lm::Records& records, const lm::ModelFiles& files) const {
    auto examples = std::make_unique<lm::RecordDataset>(
        records, *files.base.tokenizer(), records.has_chats() ? open_template(files, template_file) : std::nullopt);
    if (seq_len) note("--seq-len applies to plain text only: records are scored whole");
    for (const std::string& line : examples->notes()) note(line);
    return examples;
  }

  lm::Evaluation score(const lm::Model& model, const Datasets& all) const {
    try {
      lm::Evaluation total;
      for (const auto& examples : all) {
        const auto [loss, tokens] = evaluate(model.decoder, *examples, batch, shared.json ? print_example : nullptr);
        total.tokens += tokens;
        total.loss += (loss - total.loss) * (static_cast<double>(tokens) / static_cast<double>(total.tokens));
      }
      return total;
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
    const Datasets examples = read_examples(files);
    const auto [loss, tokens] = score(files.load(options), examples);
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
