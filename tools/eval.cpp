#include <pullback/cli/print.h>
#include <pullback/lm/evaluate.h>
#include <pullback/lm/model_files.h>
#include <pullback/lm/text_files.h>

#include <cmath>

#include "lm_commands.h"
#include "model_options.h"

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
  std::optional<Index> seq_len;
  Index batch = 16;
  Shared shared;

  std::vector<Option> options() {
    return shared.after(model_options(
        source, {
                    option("--data", data, "A text file or a folder").required(),
                    option("--seq-len", seq_len, "Tokens predicted in each example (default: as in training)"),
                    option("--batch", batch, "Examples scored at once"),
                }));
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
    const lm::ModelFiles files(source);
    const lm::Corpus corpus = lm::read_corpus(data);
    report_skipped(corpus.skipped);
    const lm::Model model = files.load(options);
    const Index context = model.decoder.config().context;
    const lm::TextDataset examples(tokenize(corpus.documents, *model.tokenizer),
                                   seq_len.value_or(context > 0 ? context : 1024));

    const auto [loss, tokens] = score(model, examples);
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

Command eval_command() { return command<Eval>("eval", "Measure a model's loss and perplexity on a text"); }

}  // namespace pb::cli
