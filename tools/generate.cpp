#include <pullback/cli/print.h>
#include <pullback/lm/generate.h>
#include <pullback/lm/unicode.h>
#include <unistd.h>

#include <iostream>

#include "lm_commands.h"
#include "model_options.h"

namespace pb::cli {
namespace {

struct Generate {
  lm::ModelSource source;
  std::string prompt;
  lm::SamplingOptions sampling;
  Shared shared;

  std::vector<Option> options() {
    return shared.after(model_options(
        source, {
                    option("--prompt", prompt, "The text to continue (default: start a document)"),
                    option("--max-tokens", sampling.max_tokens, "Stop after this many tokens"),
                    option("--temperature", sampling.temperature, "0 always takes the likeliest token"),
                    option("--top-p", sampling.top_p, "Draw among the likeliest tokens that reach this probability"),
                }));
  }

  int run(const Program& /*program*/) {
    const TensorOptions options = shared.apply();
    const lm::Model model = load_model(source, options);
    const std::vector<lm::Token> ids = model.tokenizer->encode(prompt);
    sampling.seed = shared.seed;
    if (shared.json) {
      const std::vector<lm::Token> drawn = generate(model, ids, sampling);
      print_json({{"prompt", lm::valid_utf8(prompt)},
                  {"text", lm::valid_utf8(model.tokenizer->decode(drawn))},
                  {"ids", std::vector<Index>(drawn.begin(), drawn.end())}});
      return 0;
    }
    lm::Utf8Stream stream(isatty(STDOUT_FILENO) != 0);
    std::string unprinted = stream.push(prompt);  // held back until the options have proved good
    generate(model, ids, sampling, [&](lm::Token token) {
      std::cout << std::exchange(unprinted, {}) << stream.push(model.tokenizer->decode({&token, 1})) << std::flush;
      require(std::cout.good(), "cannot write to standard output");
    });
    print_line(unprinted + stream.finish());
    return 0;
  }
};

}  // namespace

Command generate_command() { return command<Generate>("generate", "Continue a prompt"); }

}  // namespace pb::cli
